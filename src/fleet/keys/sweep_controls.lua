-- Deletes a few parts that have been replaced, or that were staged long ago and never committed.
-- KEYS:   parts, unused (see read_controls.lua)
-- ARGV:   none
-- Reply:  how many it deleted
-- Expiry: none.
local time = redis.call('TIME')
local now = string.format('%d', time[1] * 1000000 + time[2])
local names = redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now, 'LIMIT', 0, 50)
if #names > 0 then
  redis.call('HDEL', KEYS[1], unpack(names))
  redis.call('ZREM', KEYS[2], unpack(names))
end
return #names
