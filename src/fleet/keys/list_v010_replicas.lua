-- Reads the kill switch of a domain, and the reports in the heartbeat that 0.1.0 keeps for it.
-- KEYS:   alive (sorted set of members, scored by expiry), reports (hash of member to JSON), switch
-- ARGV:   none
-- Reply:  time in microseconds, switch or nil, array of reports
-- Expiry: unchanged, since it writes nothing.
local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local reports = {}
for index, member in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], string.format('(%d', micros), '+inf')) do
  reports[index] = redis.call('HGET', KEYS[2], member)
end
return { micros, redis.call('GET', KEYS[3]), reports }
