-- Reports what a worker still owns. Its lease is not checked: until a token is revoked, nobody else can run the item,
-- and the result has been paid for. A repeat changes nothing.
-- KEYS: owners, inbox
-- ARGV: worker, the reports
report(KEYS[1], KEYS[2], ARGV[1], 2)
