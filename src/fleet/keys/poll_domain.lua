-- Reads what a domain's replicas share. While replicas of 0.1.0 serve the domain, it also joins the heartbeat that they
-- keep for it, so that both releases count each other. Only they write `versions`, so that key shows their presence.
-- KEYS:   switch, asked (the last request for activity), and the keys of 0.1.0: alive (sorted set of members, scored by
--         expiry), reports (hash of member to JSON), versions (sorted set of rule versions, scored by expiry)
-- ARGV:   member, lifetime in milliseconds, report
-- Reply:  time in microseconds, switch or nil, asked or nil, members of that heartbeat or 0, their rule versions
-- Expiry: `alive` and `reports`, and this member's score, expire after the lifetime.
local alive, reports = KEYS[3], KEYS[4]
local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local after_now = string.format('(%d', micros)
local shared = redis.call('MGET', KEYS[1], KEYS[2])

local members, versions = 0, redis.call('ZRANGEBYSCORE', KEYS[5], after_now, '+inf')
if #versions > 0 then
  -- Redis checks maxmemory only on a script's first write. Deleting first keeps this working when it is full.
  redis.call('HDEL', reports, ARGV[1])
  redis.call('HSET', reports, ARGV[1], ARGV[3])
  redis.call('ZADD', alive, string.format('%d', micros + ARGV[2] * 1000), ARGV[1])
  redis.call('PEXPIRE', alive, ARGV[2])
  redis.call('PEXPIRE', reports, ARGV[2])
  members = redis.call('ZCOUNT', alive, after_now, '+inf')
end
return { micros, shared[1], shared[2], members, versions }
