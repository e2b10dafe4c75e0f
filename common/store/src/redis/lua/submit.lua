-- Creates a run and tells the leader. A repeat changes nothing.
-- KEYS: run, bundle, inputs, cache, runs, inbox, uploads
-- ARGV: id, run key, revision, spec, controls, listing, bundle, the number of rows uploaded before,
--   "1" if there is room, the last rows
-- Replies: "ok" | "taken" | "full" | "incomplete"
local run, bundle, inputs, cache, runs, inbox, uploads = unpack(KEYS)
local id, key, revision, spec, controls, listing, workflow, uploaded, has_room = unpack(ARGV, 1, 9)

local owner = redis.call("HGET", run, "key")
if owner then return owner == key and "ok" or "taken" end
if redis.call("LLEN", inputs) ~= tonumber(uploaded) then return "incomplete" end
if has_room ~= "1" then return "full" end
if #ARGV > 9 then redis.call("RPUSH", inputs, unpack(ARGV, 10)) end
redis.call("PERSIST", inputs)
redis.call("PERSIST", cache)
redis.call("SET", bundle, workflow)
redis.call("HSET", run, "key", key, "revision", revision, "spec", spec, "controls", controls)
redis.call("HDEL", uploads, key)
redis.call("ZADD", runs, 0, listing)
redis.call("XADD", inbox, "*", "submitted", "", id, key)
return "ok"
