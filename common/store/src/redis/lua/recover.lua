-- Reads what earlier leaders left, and notices whether Redis has restarted, failed over or been wiped since.
-- KEYS: leader, server, admissions, active, clock
-- ARGV: session, the lease in ms, "1" if the caller has seen this namespace in use, the server's run id
-- Replies: {cohorts of admissions, active run ids, ms to admit nothing} | nil if the session is over
local leader, server, admissions, active, clock = unpack(KEYS)
local session, lease_ms, was_in_use, process = unpack(ARGV)

if redis.call("GET", leader) ~= session then return nil end
local now = now_ms(clock)
local known = redis.call("HGET", server, "process")
if known ~= process then
  redis.call("HSET", server, "process", process)
  if known or was_in_use == "1" then redis.call("HSET", server, "quiet_until", now + lease_ms) end
end
local quiet_until = tonumber(redis.call("HGET", server, "quiet_until")) or 0
return {redis.call("HVALS", admissions), redis.call("SMEMBERS", active), math.max(0, quiet_until - now)}
