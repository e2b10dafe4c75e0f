-- Reports in the place of a worker whose lease has run out, or that the messages never reached.
-- KEYS: leader, owners, started, inbox, leases, clock
-- ARGV: session, owner, "1" if the broker returned the messages, the reports
-- Replies: 1 | 0 if the session is over
local leader, owners, started, inbox, leases, clock = unpack(KEYS)
local session, owner, undelivered = unpack(ARGV, 1, 3)

if redis.call("GET", leader) ~= session then return 0 end
if undelivered == "1" or not lease_is_live(leases, owner, now_ms(clock)) then
  report(owners, started, inbox, owner, 4)
end
return 1
