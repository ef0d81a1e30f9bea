-- Decides a batch of requests, in order, at one instant. bucket/state.rs and bucket/step.rs are its Rust twin.
--
-- KEYS     the distinct keys of the batch, all in one slot
-- ARGV[1]  a MessagePack array of integers, written by script.rs
--            the number of limits, then for each: stamp, the shape's two numbers, ceiling
--            for each key: where its limit starts, or 0 for a record
--            for each decision: deadline, number of charges, record key (0 none, negative to delete), and for each
--            charge: key, role + taking + 16 * slot, highest usage that has room, tokens to take
-- Reply    a MessagePack array: the time, the number of damaged keys, and for each decision LATE, or its record, or
--          the number of charges and for each: 2 * taken + room, used, two details
-- Value    stamp, used, time written, extra; then for a log, a time and a slot for each token in use
--
-- Times are microseconds. Every number is an integer below 2^53, and (a - a % b) / b is exact division.
-- Redis runs this whole chunk for every call, so it is flat: closures and tables are what a small batch pays for.

local call, pack, read = redis.call, struct.pack, struct.unpack
local REFILL, WINDOW, SLIDING, LOG, POOL = 1, 2, 3, 4, 5
local VETO, QUOTA, SHADOW, ALWAYS, UP_TO, LATE = 0, 1, 2, 4, 8, -1
local EXACT, MAX_TOKENS, LONGEST = 2 ^ 52, 1e15, 3153600000e6
local HEADER, ENTRY, MAX_ENTRIES = 28, 16, 10000

local time = call('TIME')
local now = time[1] * 1e6 + time[2]
local keys, args = KEYS, cmsgpack.unpack(ARGV[1])
local count, damaged, at = #keys, 0, 1 + 4 * args[1]

-- Load: bring each bucket up to now. `unpack` takes fewer than 8,000 values.
local buckets = count > 0 and call('MGET', unpack(keys, 1, count < 4000 and count or 4000))
for from = 4001, count, 4000 do
  for i, value in ipairs(call('MGET', unpack(keys, from, math.min(from + 3999, count)))) do
    buckets[from + i - 1] = value
  end
end

for k = 1, count do
  local limit = args[at + k]
  local stamp, a, b, ceiling = args[limit] or 0, args[limit + 1], args[limit + 2], args[limit + 3]
  local shape, value = stamp % 16, buckets[k]
  local used, written, extra, least, changed, log = 0, now, 0, 0, false, false
  if value and shape > 0 then
    local size, was = #value, -1
    if size == HEADER or (shape == LOG and size > HEADER and (size - HEADER) % ENTRY == 0) then
      was, used, written, extra = read('<I4ddd', value)
    end
    if was % 256 == stamp % 256 and used <= MAX_TOKENS and used >= (shape == POOL and -MAX_TOKENS or 0)
      and written >= 0 and written <= EXACT and extra >= 0 and extra <= EXACT then
      changed = was ~= stamp or now < written
      if was == stamp then ceiling = MAX_TOKENS end
    else
      value, used, written, extra, changed, damaged = false, 0, now, 0, true, damaged + 1
    end
  end
  local elapsed = now > written and now - written or 0

  if shape == REFILL then -- a tokens every b
    if used > ceiling then used, extra = ceiling, 0 end
    if used > 0 then
      local unit, rest = (EXACT - EXACT % b) / b, elapsed % b
      local part = (extra - extra % unit) / unit
      part = rest * a + (part < b and part or b - 1)
      extra = part % b
      used = used - (elapsed - rest) / b * a - (part - extra) / b
    end
    if used <= 0 then used, extra = 0, 0 end
  elseif shape == WINDOW then -- of length a, or of b calendar months
    if now >= extra then used = 0 end
    if b == 0 then
      extra = now - now % a + a
    elseif changed or now >= extra then
      local floor = math.floor
      local month = floor((now / 86400e6 - 5) / 30.436875) -- since 1970; never too high
      month = month - month % b
      repeat
        month = month + b
        local year = 1970 + floor((month - 2) / 12) -- starting in March, so that the leap day comes last
        local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
        extra = (365 * year + leap_days + floor((153 * ((month - 2) % 12) + 2) / 5) - 719468) * 86400e6
      until extra > now
    end
  elseif shape == SLIDING then -- of length a; the previous one's weight falls in steps of b
    local turned = now - now % a - (written - written % a)
    if turned > 0 then used, extra = 0, turned == a and used or 0 end
    if used > ceiling then used = ceiling end
    if extra > ceiling then extra = ceiling end
    local steps, left = (a - a % b) / b, a - now % a + b - 1
    local weight, rest = (left - left % b) / b, extra % steps
    if weight > steps then weight = steps end
    local part = rest * weight + steps - 1
    least = (extra - rest) / steps * weight + (part - part % steps) / steps
    used = used + least
  elseif shape == LOG then -- whose entries last a
    extra, log, used = extra + elapsed, '', 0
    if value then
      local low, high = 0, (#value - HEADER) / ENTRY
      while low < high do
        local middle = (low + high - (low + high) % 2) / 2
        if read('<d', value, HEADER + middle * ENTRY + 1) + a <= extra then low = middle + 1 else high = middle end
      end
      log = value:sub(HEADER + low * ENTRY + 1)
      used, changed = #log / ENTRY, changed or low > 0
    end
  elseif shape == POOL then
    least = -MAX_TOKENS
  else -- a record
    log = value
  end
  buckets[k] = { used, extra, least, changed, log, limit }
end

-- Decide: at one instant every algorithm is just a count of tokens in use.
local reply, length = { now, damaged, nil, nil, nil, nil, nil, nil, nil, nil, nil }, 2 -- sized for a lone call
at = at + count + 1
while args[at] do
  local charges, record, first_charge = args[at + 1], args[at + 2], at + 3
  local kept, late = record > 0 and buckets[record][5], now > args[at]
  at, length = first_charge + 4 * charges, length + 1
  if late then
    reply[length] = LATE
  elseif kept and kept:sub(1, 5) == pack('<BI4', 1, charges) then
    reply[length] = kept:sub(6)
  else
    reply[length] = charges
    local admitted, shadow_passed, quota = true, true, nil
    for i = first_charge, at - 1, 4 do
      local role, room = args[i + 1], buckets[args[i]][1] <= args[i + 2]
      if role > 3 then role = role % 4 end
      if role == QUOTA then
        quota = quota or room
      elseif not room then
        if role == VETO then admitted = false elseif role == SHADOW then shadow_passed = false end
      end
      if not room then args[i] = -args[i] end -- remembered in the key's sign
    end
    if quota == false then admitted = false end

    for i = first_charge, at - 1, 4 do
      local k, mode, take, room, slot = args[i], args[i + 1], args[i + 3], 1, 0
      if k < 0 then k, room = -k, 0 end
      local bucket = buckets[k]
      local before, first, second, log = bucket[1], bucket[2], bucket[3], bucket[5]
      local used, role = before, mode
      if mode > 3 then role, mode, slot = mode % 4, mode % 16, (mode - mode % 16) / 16 end
      if not (mode - role == ALWAYS or (room == 1 and admitted and (shadow_passed or role ~= SHADOW))) then
        take = 0
      elseif mode >= UP_TO then
        take = math.max(math.min(take, args[i + 2] + 1 - before), 0)
      end

      if log then
        if take > 0 then
          local entry = pack('<dd', first, slot)
          log = log .. (take == 1 and entry or entry:rep(math.min(take, MAX_ENTRIES)))
          if #log > MAX_ENTRIES * ENTRY then log = log:sub(-MAX_ENTRIES * ENTRY) end
          bucket[4] = true
        elseif take < 0 and slot > 0 then
          slot = pack('<d', slot)
          local found = log:find(slot, 9, true)
          while found do
            if found % ENTRY == 9 then
              local last = found + 7
              while log:sub(last + 9, last + ENTRY) == slot do last = last + ENTRY end
              log = log:sub(1, found - 9) .. log:sub(last + 1)
              found = found - 1
            end
            found = log:find(slot, found + 1, true)
          end
        elseif take < 0 then
          log = log:sub(1, math.max(before + take, 0) * ENTRY)
        end
        bucket[5], used = log, #log / ENTRY
        local nth, lasts = used - args[i + 2], args[bucket[6] + 1] - first
        second = take > 0 and first + lasts or used > 0 and read('<d', log, #log - ENTRY + 1) + lasts or 0
        first = nth >= 1 and nth <= used and read('<d', log, (nth - 1) * ENTRY + 1) + lasts or 0
      elseif take ~= 0 then
        used = before + take
        if used > MAX_TOKENS then
          used = MAX_TOKENS
        elseif used <= second then
          used = second
          if args[bucket[6]] % 16 == REFILL then bucket[2], first = 0, 0 end
        end
      end
      if used ~= before then bucket[1], bucket[4] = used, true end
      reply[length + 1], reply[length + 2] = 2 * (used - before) + room, used
      reply[length + 3], reply[length + 4], length = first, second, length + 4
    end

    if record > 0 and admitted then
      local readings = cmsgpack.pack({ now, unpack(reply, length - 4 * charges, length) })
      buckets[record][4], buckets[record][5] = true, pack('<BI4', 1, charges) .. readings
    elseif record < 0 then
      buckets[-record][4], buckets[-record][5] = true, ''
    end
  end
end

-- Store: each write sets its expiry. All are growing writes, so at maxmemory the first one fails and none is made.
local millis, expiry
for k = 1, count do
  local bucket = buckets[k]
  if bucket[4] and bucket[6] == 0 then
    call('PSETEX', keys[k], '60000', bucket[5])
  elseif bucket[4] then
    local used, extra, log, limit = bucket[1], bucket[2], bucket[5], bucket[6]
    local stamp, a = args[limit], args[limit + 1]
    local shape, lifetime = stamp % 16, a
    if shape == REFILL then
      local b = args[limit + 2]
      lifetime = used * b / a
      if extra > 0 then extra = extra * ((EXACT - EXACT % b) / b) end
    elseif shape == WINDOW or shape == SLIDING then
      lifetime, used = shape == WINDOW and extra - now or 2 * a - now % a, used - bucket[3]
      -- Windows end together, and Redis stalls when millions of keys expire in one second.
      lifetime = lifetime + now % 1000 * (a < 3e9 and a or 3e9) / 1e4
    elseif shape == LOG and used == 0 then
      lifetime = 0
    end
    -- The margin is short, since keys that linger crowd Redis's caches, and coarse, since formatting is slow.
    lifetime = lifetime >= 0 and lifetime < LONGEST and lifetime or LONGEST
    local rounded = (lifetime - lifetime % 5e4) / 1e3 + 100
    if rounded ~= millis then millis, expiry = rounded, string.format('%d', rounded) end
    local value = pack('<I4ddd', stamp, used, now, extra)
    call('PSETEX', keys[k], expiry, log and value .. log or value)
  end
end

return cmsgpack.pack(reply)
