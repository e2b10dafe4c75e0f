-- Forgets the workers whose leases have run out, and lists the rest and who owns what.
-- KEYS: leases, offers, departed, owners, started, cap, clock, paused
-- Replies: {registrations, workers that have left, owners, tokens that have started, the live cap or nil, paused runs}
local leases, offers, departed, owners, started, cap, clock, paused = unpack(KEYS)

local now = now_ms(clock)
for _, worker in ipairs(redis.call("ZRANGE", leases, 0, now, "BYSCORE")) do
  redis.call("ZREM", leases, worker)
  redis.call("HDEL", offers, worker)
end
redis.call("ZREMRANGEBYSCORE", departed, 0, now)
local left = redis.call("ZRANGE", departed, 0, -1)
local registrations, owned = redis.call("HGETALL", offers), redis.call("HGETALL", owners)
local begun = redis.call("SMEMBERS", started)
return {registrations, left, owned, begun, redis.call("GET", cap), redis.call("SCARD", paused)}
