-- Lands what a worker still holds. Its lease is not checked: until a token is revoked, nobody else can run the item,
-- and the result has been paid for. A repeat changes nothing.
-- KEYS: holders, inbox
-- ARGV: worker, the landings
land(KEYS[1], KEYS[2], ARGV[1], 2)
