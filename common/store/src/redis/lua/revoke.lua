-- Reports for a worker whose lease has run out or, for the empty owner, takes back unclaimed tokens.
-- KEYS: leader, owners, inbox, leases
-- ARGV: session, owner, the reports
-- Replies: 1 | 0 if the session is over
local leader, owners, inbox, leases = unpack(KEYS)
local session, owner = ARGV[1], ARGV[2]

if redis.call("GET", leader) ~= session then return 0 end
if not lease_is_live(leases, owner) then report(owners, inbox, owner, 3) end
return 1
