-- Reads the replicas that are alive or missing, and those of their domain lists that the caller lacks.
-- KEYS:   alive, reports, roster, domains (see heartbeat.lua)
-- ARGV:   1 to read the reports too, then the ids of the domain lists that the caller has
-- Reply:  for each replica: its id, microseconds since it expired, roster entry, report or nil, domain list or nil.
--         The time is negative while it is alive. A domain list comes only with the first replica that has it.
-- Expiry: unchanged, since it writes nothing.
local known = {}
for index = 2, #ARGV do
  known[ARGV[index]] = true
end

local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local alive = redis.call('ZRANGEBYSCORE', KEYS[1], '(0', '+inf', 'WITHSCORES')
local replicas = {}
for index = 1, #alive, 2 do
  local replica = alive[index]
  local entry = redis.call('HGET', KEYS[3], replica)
  if entry then
    local id = string.match(entry, '^%S+')
    local report = ARGV[1] == '1' and redis.call('HGET', KEYS[2], replica)
    local list = not known[id] and redis.call('HGET', KEYS[4], id)
    known[id] = true
    replicas[#replicas + 1] = { replica, micros - alive[index + 1], entry, report, list }
  end
end
return replicas
