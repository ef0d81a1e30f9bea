-- Decides a batch of requests, in order, at one instant. bucket/state.rs and bucket/step.rs do the same in Rust.
--
-- KEYS     the distinct keys of the batch, all in one slot: buckets and idempotency records
--          With no KEYS, they come first in ARGV, and may be in any slots of this Cluster node.
-- ARGV     ends with a MessagePack array of integers, written by mod.rs:
--            1 to write with MSETEX, else 0; the number of reads, and for each the last key that it covers
--            the number of limits, then for each: stamp, the shape's parameters a and b, ceiling
--            for each key: the index at which its limit starts, or 0 for a record
--            for each decision: deadline, number of charges, record's key (0 for none, negated to delete it), and
--            for each charge: key, mode (role + taking + 16 * slot or quota group), highest usage that has room, tokens to take
-- Reply    a MessagePack array: the time, the number of damaged keys, and for each decision LATE, or its record, or
--          the number of charges and for each: 2 * taken + room (1 or 0), used, the two numbers of `WaitBasis`
-- Value    stamp, used, time written, extra (see `Stored`); then for a log, a time and a slot for each token in use
--
-- Times are microseconds. Every number is an integer below 2^53, and (a - a % b) / b is exact division.
-- Redis runs this whole chunk for every call, so it defines no functions and uses arrays in place of named fields.

local call, pack, read = redis.call, struct.pack, struct.unpack
local REFILL, WINDOW, SLIDING, LOG, POOL = 1, 2, 3, 4, 5
local VETO, QUOTA, SHADOW, ALWAYS, UP_TO, LATE = 0, 1, 2, 4, 8, -1
local EXACT, MAX_TOKENS, LONGEST = 2 ^ 52, 1e15, 3153600000e6
local HEADER, ENTRY, MAX_ENTRIES, LOWERED = 28, 16, 10000, 256
-- Offsets in the array from a limit's stamp, from a decision's deadline, and from a charge's key.
local PARAM_A, PARAM_B, CEILING, CHARGES, RECORD, MODE, MOST_USED, TAKE = 1, 2, 3, 1, 2, 1, 2, 3
-- A loaded key: tokens in use, `extra`, the usage at which refunds stop, whether to write it back, the bytes of its
-- log or record, the index of its limit, and `Bucket::excess` if another limit wrote it.
local USED, EXTRA, LEAST, CHANGED, BYTES, LIMIT, EXCESS = 1, 2, 3, 4, 5, 6, 7

local time = call('TIME')
local now = time[1] * 1e6 + time[2]
local keys, args = KEYS[1] and KEYS or ARGV, cmsgpack.unpack(ARGV[#ARGV])
local reads = args[2]
local count, damaged, at = args[2 + reads], 0, 3 + reads + 4 * args[3 + reads]

-- Load: bring each bucket up to now. Every key is read before any is written, so a moved slot spoils nothing.
local buckets
for i = 3, 2 + reads do
  local before = i > 3 and args[i - 1] or 0
  local values = redis.pcall('MGET', unpack(keys, before + 1, args[i]))
  if values.err then return keys == ARGV and { err = 'NOTLOCAL ' .. values.err } or values end
  if buckets then
    for j = 1, #values do buckets[before + j] = values[j] end
  else
    buckets = values
  end
end

for k = 1, count do
  local limit = args[at + k]
  if limit > 0 then limit = limit + reads + 2 end
  local stamp, a, b = args[limit] or 0, args[limit + PARAM_A], args[limit + PARAM_B]
  local shape, value = stamp % 16, buckets[k]
  local used, written, extra, least, changed, log, excess = 0, now, 0, 0, false, false, false
  if value and shape > 0 then
    local size, old_stamp = #value, -1
    if size == HEADER or (shape == LOG and size > HEADER and (size - HEADER) % ENTRY == 0) then
      old_stamp, used, written, extra = read('<I4ddd', value)
    end
    if old_stamp % 256 == stamp % 256 and used <= MAX_TOKENS and used >= (shape == POOL and -MAX_TOKENS or 0)
      and written >= 0 and written <= EXACT and extra >= 0 and extra <= EXACT then
      changed, excess = now < written, old_stamp ~= stamp and 0
      if excess and shape == REFILL then
        excess = math.max(used - (old_stamp == (stamp + LOWERED) % 2 ^ 32 and extra or args[limit + CEILING]), 0)
        if excess > 0 then used, extra = used - excess, 0 end
      end
    else
      value, used, written, extra, changed, damaged = false, 0, now, 0, true, damaged + 1
    end
  end
  local elapsed = now > written and now - written or 0

  if shape == REFILL then -- a tokens come back every b microseconds
    if used > 0 or excess then
      local unit, rest = (EXACT - EXACT % b) / b, elapsed % b
      local part = (extra - extra % unit) / unit
      part = rest * a + (part < b and part or b - 1)
      extra = part % b
      used = used - (elapsed - rest) / b * a - (part - extra) / b
    end
    if used <= 0 then used, extra, excess = 0, 0, excess and math.max(excess + used, 0) end
    if excess and excess > 0 then extra = extra - extra % a end
  elseif shape == WINDOW then -- of length a, or of b calendar months
    local old_end = extra
    if now >= extra then used = 0 end
    if b == 0 then
      extra = now - now % a + a
      if written < extra - a then used = 0 end
    elseif changed or excess or now >= extra then
      local floor, since = math.floor, used > 0 and now - elapsed or now
      local month = floor((since / 86400e6 - 5) / 30.436875) -- since 1970; never too high
      month = month - month % b
      repeat
        month = month + b
        local year = 1970 + floor((month - 2) / 12) -- starting in March, so that the leap day comes last
        local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
        extra = (365 * year + leap_days + floor((153 * ((month - 2) % 12) + 2) / 5) - 719468) * 86400e6
        if extra > written and extra <= now then used = 0 end
      until extra > now
    end
    if extra > old_end and used > 0 then changed = true end
  elseif shape == SLIDING then -- of length a; the previous one's weight falls in steps of b
    local advanced = now - now % a - (written - written % a)
    if advanced > 0 then used, extra = 0, advanced == a and used or 0 end
    local steps, left = (a - a % b) / b, a - now % a + b - 1
    local weight, rest = (left - left % b) / b, extra % steps
    if weight > steps then weight = steps end
    local part = rest * weight + steps - 1
    least = (extra - rest) / steps * weight + (part - part % steps) / steps
    used = used + least
  elseif shape == LOG then -- whose entries last a microseconds; extra is the log's clock
    extra, log, used = extra + elapsed, '', 0
    if value then
      local low, high = 0, (#value - HEADER) / ENTRY
      while low < high do
        local middle = (low + high - (low + high) % 2) / 2
        if read('<d', value, HEADER + middle * ENTRY + 1) + a <= extra then low = middle + 1 else high = middle end
      end
      log = value:sub(HEADER + low * ENTRY + 1)
      used = #log / ENTRY
    end
  elseif shape == POOL then
    least = -MAX_TOKENS
  else -- a record
    log = value
  end
  buckets[k] = { used, extra, least, changed, log, limit, excess }
end

-- Decide: at one instant every algorithm is just a count of tokens in use.
local reply, length = { now, damaged, nil, nil, nil, nil, nil, nil, nil, nil, nil }, 2 -- sized for one call
at = at + count + 1
while args[at] do
  local charges, record, first_charge = args[at + CHARGES], args[at + RECORD], at + 3
  local recorded, late = record > 0 and buckets[record][BYTES], now > args[at]
  at, length = first_charge + 4 * charges, length + 1
  if late then
    reply[length] = LATE
  elseif recorded and recorded:sub(1, 5) == pack('<BI4', 1, charges) then
    reply[length] = recorded:sub(6)
  else
    reply[length] = charges
    local admitted, shadow_passed, group_has_room = true, true, nil
    for i = first_charge, at - 1, 4 do
      local role, room = args[i + MODE], buckets[args[i]][USED] <= args[i + MOST_USED]
      if role > 3 then role = role % 4 end
      if role == QUOTA then
        -- A quota charge has its group in place of a slot.
        local mode = args[i + MODE]
        local group = mode - mode % 16
        group_has_room = group_has_room or {}
        group_has_room[group], args[i + MODE] = room and group_has_room[group] ~= false, mode - group
      elseif not room then
        if role == VETO then admitted = false elseif role == SHADOW then shadow_passed = false end
      end
      -- A negated key tells the next loop that the charge had no room, without another table access.
      if not room then args[i] = -args[i] end
    end
    if group_has_room and admitted then
      admitted = false
      for _, room in pairs(group_has_room) do admitted = admitted or room end
    end

    for i = first_charge, at - 1, 4 do
      local k, mode, take, room, slot = args[i], args[i + MODE], args[i + TAKE], 1, 0
      if k < 0 then k, room = -k, 0 end
      local bucket = buckets[k]
      local before, extra, least, log = bucket[USED], bucket[EXTRA], bucket[LEAST], bucket[BYTES]
      local used, role = before, mode
      if mode > 3 then role, mode, slot = mode % 4, mode % 16, (mode - mode % 16) / 16 end
      if not (mode - role == ALWAYS or (room == 1 and admitted and (shadow_passed or role ~= SHADOW))) then
        take = 0
      elseif mode >= UP_TO then
        take = math.max(math.min(take, args[i + MOST_USED] + 1 - before), 0)
      end

      if log then
        if take > 0 then
          local entry = pack('<dd', extra, slot)
          log = log .. (take == 1 and entry or entry:rep(math.min(take, MAX_ENTRIES)))
          if #log > MAX_ENTRIES * ENTRY then log = log:sub(-MAX_ENTRIES * ENTRY) end
          bucket[CHANGED] = true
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
        bucket[BYTES], used = log, #log / ENTRY
        local nth, lasts = used - args[i + MOST_USED], args[bucket[LIMIT] + PARAM_A] - extra
        -- A log's reply has two waits in place of these: until it is empty, and until this charge has room.
        least = take > 0 and extra + lasts or used > 0 and read('<d', log, #log - ENTRY + 1) + lasts or 0
        extra = nth >= 1 and nth <= used and read('<d', log, (nth - 1) * ENTRY + 1) + lasts or 0
      elseif take ~= 0 then
        local excess = bucket[EXCESS] or 0
        used = before + take
        if used + excess > MAX_TOKENS then
          used = MAX_TOKENS - excess
        elseif used <= least then
          local repaid = excess < least - used and excess or least - used
          if repaid > 0 then before, bucket[EXCESS] = before + repaid, excess - repaid end
          used = least
          if args[bucket[LIMIT]] % 16 == REFILL then bucket[EXTRA], extra = 0, 0 end
        end
      end
      if used ~= before then bucket[USED], bucket[CHANGED] = used, true end
      reply[length + 1], reply[length + 2] = 2 * (used - before) + room, used
      reply[length + 3], reply[length + 4], length = extra, least, length + 4
    end

    if record > 0 and admitted then
      local readings = cmsgpack.pack({ now, unpack(reply, length - 4 * charges, length) })
      buckets[record][CHANGED], buckets[record][BYTES] = true, pack('<BI4', 1, charges) .. readings
    elseif record < 0 then
      buckets[-record][CHANGED], buckets[-record][BYTES] = true, ''
    end
  end
end

-- Store: each write sets its expiry. At maxmemory Redis refuses the first PSETEX, so a batch is never half written.
local millis, expiry
local groups = args[1] == 1 and {}
for k = 1, count do
  local bucket = buckets[k]
  local changed, limit, excess = bucket[CHANGED], bucket[LIMIT], bucket[EXCESS]
  if limit == 0 then
    if changed then call('PSETEX', keys[k], '60000', bucket[BYTES]) end
  elseif changed or excess and bucket[USED] ~= 0 then
    local used, extra, log, written = bucket[USED], bucket[EXTRA], bucket[BYTES], now
    local stamp, a = args[limit], args[limit + PARAM_A]
    local shape, lifetime = stamp % 16, a
    if shape == REFILL then
      local b = args[limit + PARAM_B]
      lifetime = used * b / a
      if excess and excess > 0 then
        stamp, written = (stamp + LOWERED) % 2 ^ 32, now - extra / a
        used, extra = used + excess, used
      elseif extra > 0 then
        extra = extra * ((EXACT - EXACT % b) / b)
      end
    elseif shape == WINDOW or shape == SLIDING then
      lifetime, used = shape == WINDOW and extra - now or 2 * a - now % a, used - bucket[LEAST]
      -- Windows end together, and Redis stalls when millions of keys expire in one second.
      lifetime = lifetime + now % 1000 * (a < 3e9 and a or 3e9) / 1e4
    elseif shape == LOG and used == 0 then
      lifetime = 0
    end
    -- The expiry is soon, to keep Redis's tables small, and rounded to 50 ms, so that its slow formatting is reused.
    lifetime = lifetime >= 0 and lifetime < LONGEST and lifetime or LONGEST
    local rounded = (lifetime - lifetime % 5e4) / 1e3 + 100
    if rounded ~= millis then millis, expiry = rounded, string.format('%d', rounded) end
    local value = pack('<I4ddd', stamp, used, written, extra)
    if log then value = value .. log end
    local group = groups and groups[expiry]
    if excess and (excess > 0 or not changed) then
      -- The limit that wrote the key may come back, so its expiry only moves later. Redis 6.2 has no GT.
      if changed then call('SETRANGE', keys[k], '0', value) end
      if not tonumber(redis.pcall('PEXPIRE', keys[k], expiry, 'GT'))
        and (tonumber(redis.pcall('PTTL', keys[k])) or 0) < millis then
        call('PEXPIRE', keys[k], expiry)
      end
    elseif group then
      local size = #group
      group[size + 1], group[size + 2] = keys[k], value
    else
      call('PSETEX', keys[k], expiry, value)
      if groups then groups[expiry] = {} end
    end
  end
end
if groups then
  for group_expiry, group in pairs(groups) do
    local size = #group
    group[size + 1], group[size + 2] = 'PX', group_expiry
    if size > 0 and redis.pcall('MSETEX', size / 2, unpack(group)) ~= 1 then
      for i = 1, size, 2 do call('PSETEX', group[i], group_expiry, group[i + 1]) end
    end
  end
end

return cmsgpack.pack(reply)
