-- Tries each command that a decision needs, and leaves no key behind. It also reads the clock through proxies that
-- refuse TIME.
--
-- KEYS     one key that does not exist, or none on a Cluster node that has no slot
-- Reply    the two parts of TIME, and the error of each command that failed

local time = redis.pcall('TIME')
if time.err then return { err = 'ERR TIME in a script: ' .. time.err } end
local reply, key = { time[1], time[2] }, KEYS[1]
if not key then return reply end

local function try(name, ...)
  local result = redis.pcall(name, key, ...)
  if type(result) ~= 'table' or not result.err then return true end
  reply[#reply + 1] = name .. ' in a script: ' .. result.err
end

try('MGET')
try('STRLEN')
try('GETRANGE', '0', '0')
try('SETRANGE', '0', '')
-- An expiry of 0 is an error, which comes only if the command is allowed.
try('PSETEX', '0', '')
-- APPEND creates the key, and PEXPIRE deletes it.
if try('PEXPIRE', '0') and try('APPEND', '') then try('PEXPIRE', '0') end
return reply
