-- Starts a session, unless another candidate's is live. A candidate may replace its own.
-- KEYS: leader, clock
-- ARGV: candidate, session (the candidate, an epoch and the protocol), the lease in ms,
--   the channel and the topic that wake the workers
-- Replies: 1 | 0
local leader, clock = unpack(KEYS)
local candidate, session, lease_ms, channel, topic = unpack(ARGV)

local current = redis.call("GET", leader)
if current and string.sub(current, 1, #candidate) ~= candidate then
  -- A lease has more than its length left only if the server's clock has gone back.
  local length = redis.call("HGET", clock, "leader_lease")
  if length and redis.call("PTTL", leader) > tonumber(length) then redis.call("PEXPIRE", leader, length) end
  return 0
end
redis.call("SET", leader, session, "PX", lease_ms)
redis.call("HSET", clock, "leader_lease", lease_ms)
-- The workers then hand back at once whatever the last leader admitted and did not publish.
redis.call("PUBLISH", channel, topic)
return 1
