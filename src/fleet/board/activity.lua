-- Reads one replica's recent activity, if it is new enough.
-- KEYS:  the activity, stored as the microsecond at which it was asked for, a space, and JSON
-- ARGV:  the earliest such time to accept
-- Reply: the JSON, or nil
local stamp = string.match(redis.call('GETRANGE', KEYS[1], 0, 20), '^%d+ ')
if stamp and tonumber(stamp) >= tonumber(ARGV[1]) then
  return redis.call('GETRANGE', KEYS[1], #stamp, -1)
end
return false
