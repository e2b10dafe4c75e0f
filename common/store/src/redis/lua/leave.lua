-- Ends a worker's lease now, and tells the leader.
-- KEYS: leases, offers, inbox
-- ARGV: worker
local leases, offers, inbox = unpack(KEYS)

redis.call("ZREM", leases, ARGV[1])
redis.call("HDEL", offers, ARGV[1])
redis.call("XADD", inbox, "*", "workers", "")
