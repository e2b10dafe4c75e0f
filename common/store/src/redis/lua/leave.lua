-- Ends a worker's lease now, and tells the leader that it was not lost.
-- KEYS: leases, offers, departed, inbox
-- ARGV: worker, how long to remember it in ms
local leases, offers, departed, inbox = unpack(KEYS)
local worker, kept_ms = unpack(ARGV)

redis.call("ZREM", leases, worker)
redis.call("HDEL", offers, worker)
redis.call("ZADD", departed, now_ms() + kept_ms, worker)
redis.call("XADD", inbox, "*", "workers", "")
