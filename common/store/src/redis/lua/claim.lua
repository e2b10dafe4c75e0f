-- Gives a worker with a live lease each token that is admitted and not another's. A repeat gets the same answer.
-- After a restart or failover, claims and reports may have been forgotten, so none is given until the quiet
-- period is over.
-- KEYS: owners, leases, inbox, server
-- ARGV: worker, "1" to tell the leader, the id of this Redis process, the tokens
-- Replies: 1 or 0 for each token | nil if the lease has lapsed, or while it is quiet
local owners, leases, inbox, server = unpack(KEYS)
local worker, announce, process = unpack(ARGV, 1, 3)

if not lease_is_live(leases, worker) then return nil end
local known, quiet_until = unpack(redis.call("HMGET", server, "process", "quiet_until"))
if (known and known ~= process) or (quiet_until and tonumber(quiet_until) > now_ms()) then return nil end
local granted, claims = {}, {}
for i, owner in ipairs(redis.call("HMGET", owners, unpack(ARGV, 4))) do
  granted[i] = (owner == "" or owner == worker) and 1 or 0
  if owner == "" then claims[#claims + 1], claims[#claims + 2] = ARGV[i + 3], worker end
end
if #claims > 0 then
  redis.call("HSET", owners, unpack(claims))
  if announce == "1" then redis.call("XADD", inbox, "*", "claimed", "", unpack(claims)) end
end
return granted
