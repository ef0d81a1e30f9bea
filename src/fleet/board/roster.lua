-- Reads a domain's live members without becoming one.
-- KEYS:  alive (member -> expiry), reports (member -> JSON), switch
-- Reply: time in microseconds, switch, reports
local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local reports = {}
for index, member in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], string.format('(%d', micros), '+inf')) do
  reports[index] = redis.call('HGET', KEYS[2], member)
end
return { micros, redis.call('GET', KEYS[3]), reports }
