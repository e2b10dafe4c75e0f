-- Ends a worker's lease now, and tells the leader that it was not lost.
-- KEYS: leases, offers, departed, inbox, clock
-- ARGV: worker, how long to remember it in ms
local leases, offers, departed, inbox, clock = unpack(KEYS)
local worker, kept_ms = unpack(ARGV)

redis.call("ZREM", leases, worker)
redis.call("HDEL", offers, worker)
redis.call("ZADD", departed, now_ms(clock) + kept_ms, worker)
redis.call("XADD", inbox, "*", "workers", "")
