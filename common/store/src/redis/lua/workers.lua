-- Forgets the workers whose leases have run out, and lists the rest and who holds what.
-- KEYS: leases, offers, owners, cap
-- Replies: {offers, owners, the live cap or nil}
local leases, offers, owners, cap = unpack(KEYS)

for _, worker in ipairs(redis.call("ZRANGE", leases, 0, now_ms(), "BYSCORE")) do
  redis.call("ZREM", leases, worker)
  redis.call("HDEL", offers, worker)
end
return {redis.call("HGETALL", offers), redis.call("HGETALL", owners), redis.call("GET", cap)}
