-- Reports what a worker still owns. Its lease is not checked: until a token is revoked, nobody else can run the item,
-- and the result has been paid for. A repeat only tells the leader again of what has started.
-- KEYS: owners, inbox
-- ARGV: worker, the tokens that have started with spaces between them, the reports
local owners, inbox = unpack(KEYS)
local worker, started = ARGV[1], ARGV[2]

if started ~= "" then redis.call("XADD", inbox, "*", "started", "", worker, started) end
report(owners, inbox, worker, 3)
