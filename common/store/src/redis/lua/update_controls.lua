-- Replaces a run's controls, if they are as the caller read them, and tells the leader.
-- KEYS: run, inbox
-- ARGV: id, run key, the revision that was read, the new revision, the new controls
-- Replies: 1 | 0
local run, inbox = unpack(KEYS)
local id, key, seen, revision, controls = unpack(ARGV)

local stored = redis.call("HMGET", run, "key", "revision")
if stored[1] ~= key or stored[2] ~= seen then return 0 end
redis.call("HSET", run, "revision", revision, "controls", controls)
redis.call("XADD", inbox, "*", "run", id)
return 1
