-- Stores one part of a batch of controls, which no replica reads until the batch is committed.
-- KEYS:   parts, unused (see read_controls.lua)
-- ARGV:   name, part, the milliseconds after which it may be deleted if it is still not committed
-- Reply:  1
-- Expiry: none.
local time = redis.call('TIME')
-- Redis checks maxmemory only on a script's first write. Deleting first lets a block be set when it is full.
redis.call('HDEL', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('ZADD', KEYS[2], string.format('%d', time[1] * 1000000 + time[2] + ARGV[3] * 1000), ARGV[1])
return 1
