-- Drops what was uploaded for a run, unless that run has been submitted meanwhile. A repeat changes nothing.
-- KEYS: bundle, inputs, cache, uploads
-- ARGV: run key
local bundle, inputs, cache, uploads = unpack(KEYS)

if redis.call("EXISTS", bundle) == 0 then redis.call("UNLINK", inputs, cache) end
redis.call("HDEL", uploads, ARGV[1])
