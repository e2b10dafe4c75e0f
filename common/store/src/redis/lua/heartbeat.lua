-- Starts or renews a worker's lease, and lists what it holds.
-- KEYS: leases, offers, owners, to_stop, inbox
-- ARGV: worker, the lease in ms, "1" if it is joining, its offers
-- Replies: {tokens to go on with, tokens to stop} | nil if the lease has lapsed
local leases, offers, owners, to_stop, inbox = unpack(KEYS)
local worker, lease_ms, joining, offered = unpack(ARGV)

if joining ~= "1" and not lease_is_live(leases, worker) then return nil end
redis.call("ZADD", leases, now_ms() + lease_ms, worker)
if redis.call("HGET", offers, worker) ~= offered then
  redis.call("HSET", offers, worker, offered)
  redis.call("XADD", inbox, "*", "workers", "")
end
local running, stopping, owned = {}, {}, redis.call("HGETALL", owners)
for i = 1, #owned, 2 do
  if owned[i + 1] == worker then
    table.insert(redis.call("SISMEMBER", to_stop, owned[i]) == 1 and stopping or running, owned[i])
  end
end
return {running, stopping}
