-- Drops what was uploaded for a run, unless that run has been submitted meanwhile. A repeat changes nothing.
-- KEYS: bundle, inputs, stock, uploads
-- ARGV: run key
local bundle, inputs, stock, uploads = unpack(KEYS)

if redis.call("EXISTS", bundle) == 0 then redis.call("UNLINK", inputs, stock) end
redis.call("HDEL", uploads, ARGV[1])
