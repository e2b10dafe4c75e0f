-- Erases a run, if its controls are as the caller read them, and tells the leader and whoever waits.
-- KEYS: run, inbox, runs, active, ended, with_pointers, paused, then every key of the run's data
-- ARGV: id, run key, the revision that was read, its listing, the channel to notify, the run's topic
-- Replies: 1 | 0
local run, inbox, runs, active, ended, with_pointers, paused = unpack(KEYS, 1, 7)
local id, key, seen, listing, channel, topic = unpack(ARGV)

local stored = redis.call("HMGET", run, "key", "revision")
if stored[1] ~= key or stored[2] ~= seen then return 0 end
redis.call("UNLINK", run)
for i = 8, #KEYS do redis.call("UNLINK", KEYS[i]) end
redis.call("ZREM", runs, listing)
redis.call("SREM", active, id)
redis.call("SREM", paused, id)
redis.call("ZREM", ended, id)
redis.call("ZREM", with_pointers, key)
redis.call("XADD", inbox, "*", "run", id)
redis.call("PUBLISH", channel, topic)
return 1
