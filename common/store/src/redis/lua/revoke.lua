-- Lands for a worker whose lease has run out or, for the empty holder, takes back unclaimed tokens.
-- KEYS: leader, holders, inbox, leases
-- ARGV: term, holder, the landings
-- Replies: 1 | 0 if the term is over
local leader, holders, inbox, leases = unpack(KEYS)
local term, holder = ARGV[1], ARGV[2]

if redis.call("GET", leader) ~= term then return 0 end
if not lease_is_live(leases, holder) then land(holders, inbox, holder, 3) end
return 1
