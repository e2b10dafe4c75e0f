#!lua flags=allow-oom
-- The start of every script. All may run when Redis is full, so that work can still land and be erased; those that
-- take in new data call has_room() first.

local function now_ms()
  local time = redis.call("TIME")
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function lease_is_live(leases, worker)
  return (tonumber(redis.call("ZSCORE", leases, worker)) or 0) > now_ms()
end

-- The last fifth of `maxmemory` is kept for the results of runs that are under way.
local function has_room()
  local info = redis.call("INFO", "memory")
  local most = tonumber(string.match(info, "\nmaxmemory:(%d+)"))
  return most == 0 or tonumber(string.match(info, "\nused_memory:(%d+)")) < most * 0.8
end

-- Lands what `holder` still holds, from ARGV[first] on. The landings come in sections, one for each page:
-- its run's bundle key, its slots key, a count, and that many of (token, path, slot). An empty slot fills nothing.
local function land(holders, inbox, holder, first)
  local at = first
  while at <= #ARGV do
    local bundle, slots, count = ARGV[at], ARGV[at + 1], tonumber(ARGV[at + 2])
    local tokens, landed, fills, notice = {}, {}, {}, {"landed", ""}
    for i = 1, count do tokens[i] = ARGV[at + 3 * i] end
    for i, current in ipairs(redis.call("HMGET", holders, unpack(tokens))) do
      if current == holder then
        local token, path, slot = tokens[i], ARGV[at + 3 * i + 1], ARGV[at + 3 * i + 2]
        landed[#landed + 1] = token
        notice[#notice + 1], notice[#notice + 2] = token, slot
        if slot ~= "" then fills[#fills + 1], fills[#fills + 2] = path, slot end
      end
    end
    if #landed > 0 then
      if #fills > 0 and redis.call("EXISTS", bundle) == 1 then redis.call("HSET", slots, unpack(fills)) end
      redis.call("HDEL", holders, unpack(landed))
      redis.call("XADD", inbox, "*", unpack(notice))
    end
    at = at + 3 * (count + 1)
  end
end

