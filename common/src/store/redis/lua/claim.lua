-- Gives a worker with a live lease each token that is admitted and not another's. A repeat gets the same answer.
-- KEYS: holders, leases, inbox
-- ARGV: worker, "1" to tell the leader, the tokens
-- Replies: 1 or 0 for each token | nil if the lease has lapsed
local holders, leases, inbox = unpack(KEYS)
local worker, announce = ARGV[1], ARGV[2]

if not lease_is_live(leases, worker) then return nil end
local granted, claims = {}, {}
for i, holder in ipairs(redis.call("HMGET", holders, unpack(ARGV, 3))) do
  granted[i] = (holder == "" or holder == worker) and 1 or 0
  if holder == "" then claims[#claims + 1], claims[#claims + 2] = ARGV[i + 2], worker end
end
if #claims > 0 then
  redis.call("HSET", holders, unpack(claims))
  if announce == "1" then redis.call("XADD", inbox, "*", "claimed", "", unpack(claims)) end
end
return granted
