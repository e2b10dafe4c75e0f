-- Appends rows to an input that is not yet submitted, and so expires. A repeat changes nothing.
-- KEYS: inputs
-- ARGV: the position of the first row, the expiry in ms, the rows
-- Replies: "ok" | "incomplete"
local inputs, first, expiry_ms = KEYS[1], tonumber(ARGV[1]), ARGV[2]

local stored = redis.call("LLEN", inputs)
if stored < first then return "incomplete" end
if stored > first then return "ok" end
redis.call("RPUSH", inputs, unpack(ARGV, 3))
redis.call("PEXPIRE", inputs, expiry_ms)
return "ok"
