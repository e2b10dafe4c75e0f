-- Forgets the workers whose leases have run out, and lists the rest and who owns what.
-- KEYS: leases, offers, departed, owners, cap
-- Replies: {registrations, workers that have left, owners, the live cap or nil}
local leases, offers, departed, owners, cap = unpack(KEYS)

for _, worker in ipairs(redis.call("ZRANGE", leases, 0, now_ms(), "BYSCORE")) do
  redis.call("ZREM", leases, worker)
  redis.call("HDEL", offers, worker)
end
redis.call("ZREMRANGEBYSCORE", departed, 0, now_ms())
local left = redis.call("ZRANGE", departed, 0, -1)
return {redis.call("HGETALL", offers), left, redis.call("HGETALL", owners), redis.call("GET", cap)}
