-- Marks one member of a domain as alive, drops the expired ones, and reads the state that the members share.
-- KEYS:   alive (sorted set of members, scored by expiry), reports (hash of member to JSON),
--         versions (sorted set of rule versions, scored by expiry), switch, asked (the last request for activity)
-- ARGV:   member, lifetime in milliseconds, report, rule version
-- Reply:  time in microseconds, number of members, 1 if this member is new, live versions, switch or nil, asked or nil
-- Expiry: the first three keys, and this member's scores in them, expire after the lifetime.
local alive, reports, versions = KEYS[1], KEYS[2], KEYS[3]
local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local now, expiry = string.format('%d', micros), string.format('%d', micros + ARGV[2] * 1000)

-- Redis checks maxmemory only on a script's first write. Deleting first keeps heartbeats working when it is full.
redis.call('ZREMRANGEBYSCORE', versions, '-inf', now)
for _, member in ipairs(redis.call('ZRANGEBYSCORE', alive, '-inf', now)) do
  redis.call('ZREM', alive, member)
  redis.call('HDEL', reports, member)
end

local added = redis.call('ZADD', alive, expiry, ARGV[1])
redis.call('HSET', reports, ARGV[1], ARGV[3])
redis.call('ZADD', versions, expiry, ARGV[4])
for index = 1, 3 do
  redis.call('PEXPIRE', KEYS[index], ARGV[2])
end
local shared = redis.call('MGET', KEYS[4], KEYS[5])
return { micros, redis.call('ZCARD', alive), added, redis.call('ZRANGE', versions, 0, -1), shared[1], shared[2] }
