-- Creates a run and tells the leader. A repeat changes nothing.
-- KEYS: run, bundle, inputs, cache, runs, inbox, uploads, active
-- ARGV: id, run key, revision, spec, controls, listing, bundle, the number of rows uploaded before,
--   "1" if there is room, how many runs may be under way or "", the last rows
-- Replies: "ok" | "taken" | "full" | "busy" | "incomplete"
local run, bundle, inputs, cache, runs, inbox, uploads, active = unpack(KEYS)
local id, key, revision, spec, controls, listing, workflow, uploaded, has_room, backlog = unpack(ARGV, 1, 10)

local owner = redis.call("HGET", run, "key")
if owner then return owner == key and "ok" or "taken" end
if redis.call("LLEN", inputs) ~= tonumber(uploaded) then return "incomplete" end
if has_room ~= "1" then return "full" end
if backlog ~= "" and redis.call("SCARD", active) >= tonumber(backlog) then return "busy" end
if #ARGV > 10 then redis.call("RPUSH", inputs, unpack(ARGV, 11)) end
redis.call("PERSIST", inputs)
redis.call("PERSIST", cache)
redis.call("SET", bundle, workflow)
redis.call("HSET", run, "key", key, "revision", revision, "spec", spec, "controls", controls)
redis.call("HDEL", uploads, key)
redis.call("ZADD", runs, 0, listing)
redis.call("SADD", active, id)
redis.call("XADD", inbox, "*", "submitted", "", id, key)
return "ok"
