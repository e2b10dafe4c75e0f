-- Starts a session, unless another candidate's is live. A candidate may replace its own.
-- KEYS: leader
-- ARGV: candidate, session (the candidate, an epoch and the protocol), the lease in ms,
--   the channel and the topic that wake the workers
-- Replies: 1 | 0
local leader, candidate, session, lease_ms, channel, topic = KEYS[1], unpack(ARGV)

local current = redis.call("GET", leader)
if current and string.sub(current, 1, #candidate) ~= candidate then
  -- A lease has more than its length left only if the server's clock has gone back.
  if redis.call("PTTL", leader) > tonumber(lease_ms) then redis.call("PEXPIRE", leader, lease_ms) end
  return 0
end
redis.call("SET", leader, session, "PX", lease_ms)
-- The workers then hand back at once whatever the last leader admitted and did not publish.
redis.call("PUBLISH", channel, topic)
return 1
