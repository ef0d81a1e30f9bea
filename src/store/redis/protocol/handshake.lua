-- Tries each command that a decision needs, with arguments that make it change nothing. It also reads the clock
-- through proxies that refuse TIME.
--
-- KEYS     one key that does not exist, or none on a Cluster node that has no slot
-- Reply    the two parts of TIME, and the error of each command that failed

local time = redis.pcall('TIME')
if time.err then return { err = 'ERR TIME in a script: ' .. time.err } end

local reply, key = { time[1], time[2] }, KEYS[1]
local commands = { { 'MGET', key }, { 'PSETEX', key, '0', '' }, { 'SETRANGE', key, '0', '' }, { 'PEXPIRE', key, '1' } }
for _, command in ipairs(key and commands or {}) do
  local result = redis.pcall(unpack(command))
  if type(result) == 'table' and result.err then reply[#reply + 1] = command[1] .. ' in a script: ' .. result.err end
end
return reply
