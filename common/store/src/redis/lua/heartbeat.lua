-- Starts or renews a worker's lease, and lists what it owns.
-- KEYS: leases, offers, owners, to_stop, inbox, leader, clock
-- ARGV: worker, the lease in ms, "1" if it is joining, its registration
-- Replies: {the leader's session or nil, tokens to run, tokens to stop} | nil if the lease has lapsed
local leases, offers, owners, to_stop, inbox, leader, clock = unpack(KEYS)
local worker, lease_ms, joining, registration = unpack(ARGV)

local now = now_ms(clock)
redis.call("HSET", clock, "longest_gap", math.ceil(lease_ms / 3))
if joining ~= "1" and not lease_is_live(leases, worker, now) then return nil end
redis.call("ZADD", leases, now + lease_ms, worker)
if redis.call("HGET", offers, worker) ~= registration then
  redis.call("HSET", offers, worker, registration)
  redis.call("XADD", inbox, "*", "workers", "")
end
local to_run, stopping, owned = {}, {}, redis.call("HGETALL", owners)
for i = 1, #owned, 2 do
  if owned[i + 1] == worker then
    table.insert(redis.call("SISMEMBER", to_stop, owned[i]) == 1 and stopping or to_run, owned[i])
  end
end
return {redis.call("GET", leader), to_run, stopping}
