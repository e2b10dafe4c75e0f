-- Adds results for a run to reuse. It is not yet submitted, so they expire. A repeat changes nothing.
-- KEYS: cache
-- ARGV: the expiry in ms, then keys and results
redis.call("HSET", KEYS[1], unpack(ARGV, 2))
redis.call("PEXPIRE", KEYS[1], ARGV[1])
