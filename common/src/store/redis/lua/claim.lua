-- Gives a worker with a live lease each token that is admitted and not another's. A repeat gets the same answer.
-- After a restart or failover a token that looks unclaimed may be running, so none is given until the quiet is over.
-- KEYS: holders, leases, inbox, server
-- ARGV: worker, "1" to tell the leader, the id of this Redis process, the tokens
-- Replies: 1 or 0 for each token | nil if the lease has lapsed
local holders, leases, inbox, server = unpack(KEYS)
local worker, announce, process = unpack(ARGV, 1, 3)

if not lease_is_live(leases, worker) then return nil end
local known, quiet_until = unpack(redis.call("HMGET", server, "process", "quiet_until"))
local is_quiet = (known and known ~= process) or (quiet_until and tonumber(quiet_until) > now_ms())
local granted, claims = {}, {}
for i, holder in ipairs(redis.call("HMGET", holders, unpack(ARGV, 4))) do
  local is_free = holder == "" and not is_quiet
  granted[i] = (is_free or holder == worker) and 1 or 0
  if is_free then claims[#claims + 1], claims[#claims + 2] = ARGV[i + 3], worker end
end
if #claims > 0 then
  redis.call("HSET", holders, unpack(claims))
  if announce == "1" then redis.call("XADD", inbox, "*", "claimed", "", unpack(claims)) end
end
return granted
