-- Replaces a run's controls, if they are as the caller read them, and tells the leader.
-- KEYS: run, inbox, active
-- ARGV: id, run key, the revision that was read, the new revision, the new controls, "1" if it is being resumed
-- Replies: 1 | 0
local run, inbox, active = unpack(KEYS)
local id, key, seen, revision, controls, is_resumed = unpack(ARGV)

local stored = redis.call("HMGET", run, "key", "revision")
if stored[1] ~= key or stored[2] ~= seen then return 0 end
redis.call("HSET", run, "revision", revision, "controls", controls)
if is_resumed == "1" then redis.call("SADD", active, id) end
redis.call("XADD", inbox, "*", "run", id)
return 1
