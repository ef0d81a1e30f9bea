-- Adds events to the log that heartbeats read. An event that is there already moves to the end.
-- KEYS:   events (sorted set of JSON, scored by a time in microseconds that only rises)
-- ARGV:   the most events to keep, lifetime in milliseconds, then the events
-- Reply:  the score of the last event
-- Expiry: the log expires after the lifetime.
local function trim()
  redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -1 - ARGV[1])
end

local time = redis.call('TIME')
local newest = tonumber(redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]) or 0
local first = math.max(time[1] * 1000000 + time[2], newest + 1)
-- Redis checks maxmemory only on a script's first write. Deleting first lets events through when it is full.
trim()
for index = 3, #ARGV do
  redis.call('ZADD', KEYS[1], string.format('%d', first + index - 3), ARGV[index])
end
trim()
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return first + #ARGV - 3
