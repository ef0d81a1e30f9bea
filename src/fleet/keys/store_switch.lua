-- Stores a kill switch, unless the stored one is at least as new.
-- KEYS:   switch
-- ARGV:   the time at which it was set in microseconds, a space, and `shadow`, `off` or `clear`, as one string
-- Reply:  1 if it was stored, else 0
-- Expiry: none.
local function set_at(switch)
  return tonumber(string.match(switch or '', '^%d+')) or -1
end

if set_at(ARGV[1]) <= set_at(redis.call('GET', KEYS[1])) then
  return 0
end
-- Redis checks maxmemory only on a script's first write. Deleting first lets the switch be set when it is full.
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1])
return 1
