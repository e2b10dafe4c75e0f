-- Reports what a worker still owns. Its lease is not checked: until a token is revoked, nobody else can run the item,
-- and the result has been paid for. A repeat only tells the leader again of what has started.
-- KEYS: owners, started, inbox
-- ARGV: worker, the tokens that have started with spaces between them, the reports
local owners, started, inbox = unpack(KEYS)
local worker, tokens = ARGV[1], ARGV[2]

for token in string.gmatch(tokens, "%S+") do
  if redis.call("HGET", owners, token) == worker then redis.call("SADD", started, token) end
end
if tokens ~= "" then redis.call("XADD", inbox, "*", "started", "", worker, tokens) end
report(owners, started, inbox, worker, 3)
