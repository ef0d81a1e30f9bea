-- Marks one member of a domain as alive, forgets those that have died, and tells what the others have said.
-- KEYS:  alive (member -> expiry), reports (member -> JSON), versions (rule version -> expiry), switch, asked
-- ARGV:  member, lifetime in milliseconds, report, rule version
-- Reply: time in microseconds, live members, 1 if this one was not among them, live versions, switch, asked
local alive, reports, versions = KEYS[1], KEYS[2], KEYS[3]
local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local now, expiry = string.format('%d', micros), string.format('%d', micros + ARGV[2] * 1000)

-- Deleting comes first: a full Redis then accepts the small writes below, and the kill switch still gets through.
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
local said = redis.call('MGET', KEYS[4], KEYS[5])
return { micros, redis.call('ZCARD', alive), added, redis.call('ZRANGE', versions, 0, -1), said[1], said[2] }
