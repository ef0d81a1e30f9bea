-- Stores a kill switch, for good, unless the stored one is as new.
-- KEYS:  switch
-- ARGV:  the switch, which starts with the microsecond at which it was set
-- Reply: 1 if it was stored
local function set_at(switch)
  return tonumber(string.match(switch or '', '^%d+')) or -1
end

if set_at(ARGV[1]) <= set_at(redis.call('GET', KEYS[1])) then
  return 0
end
-- Deleting comes first, so that a full Redis accepts the write.
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1])
return 1
