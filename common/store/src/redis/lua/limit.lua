-- Sets or clears the live cap, and tells the leader.
-- KEYS: cap, inbox
-- ARGV: the cap, or nothing
if ARGV[1] then redis.call("SET", KEYS[1], ARGV[1]) else redis.call("DEL", KEYS[1]) end
redis.call("XADD", KEYS[2], "*", "workers", "")
