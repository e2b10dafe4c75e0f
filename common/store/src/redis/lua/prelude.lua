#!lua flags=allow-oom
-- The start of every script. All may run when Redis is full, so that work can still be reported and erased;
-- those that take in new data are told whether there is room.

-- The time by which workers' leases run. It follows the server's clock, but never goes back, and skips a gap too long
-- to be the wait between two heartbeats. So a step of that clock neither ends leases early nor draws them out.
local function now_ms(clock)
  local time = redis.call("TIME")
  local wall = time[1] * 1000 + math.floor(time[2] / 1000)
  local last_wall, last, longest_gap = unpack(redis.call("HMGET", clock, "wall", "now", "longest_gap"))
  local now = last and last + math.max(0, math.min(wall - last_wall, tonumber(longest_gap) or math.huge)) or wall
  redis.call("HSET", clock, "wall", wall, "now", now)
  return now
end

local function lease_is_live(leases, worker, now)
  return (tonumber(redis.call("ZSCORE", leases, worker)) or 0) > now
end

-- Reports what `owner` still owns, from ARGV[first] on. The reports come in sections, one for each page:
-- its run's bundle key, its slots key, a count, that many tokens, and a path and a slot for each.
-- An empty slot fills nothing.
-- The notice is one string, of tokens and slots between NUL bytes, which JSON cannot hold.
local function report(owners, started, inbox, owner, first)
  local args, at, notice, noted = ARGV, first, {}, 0
  local has_started = redis.call("EXISTS", started) == 1
  while at <= #args do
    local bundle, slots, count = args[at], args[at + 1], tonumber(args[at + 2])
    local reported, fills, freed, filled = {}, {}, 0, 0
    local current = redis.call("HMGET", owners, unpack(args, at + 3, at + 2 + count))
    for i = 1, count do
      if current[i] == owner then
        local token, path, slot = args[at + 2 + i], args[at + 1 + count + 2 * i], args[at + 2 + count + 2 * i]
        reported[freed + 1], notice[noted + 1], notice[noted + 2] = token, token, slot
        freed, noted = freed + 1, noted + 2
        if slot ~= "" then fills[filled + 1], fills[filled + 2], filled = path, slot, filled + 2 end
      end
    end
    if filled > 0 and redis.call("EXISTS", bundle) == 1 then redis.call("HSET", slots, unpack(fills)) end
    if freed > 0 then redis.call("HDEL", owners, unpack(reported)) end
    if freed > 0 and has_started then redis.call("SREM", started, unpack(reported)) end
    at = at + 3 * (count + 1)
  end
  if noted > 0 then redis.call("XADD", inbox, "*", "landed", table.concat(notice, "\0")) end
end

