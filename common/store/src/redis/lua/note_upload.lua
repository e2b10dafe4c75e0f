-- Lists an upload. It is a script so that a full Redis refuses the upload itself, with the remedy, and not this.
-- KEYS: uploads
-- ARGV: run key, the upload
redis.call("HSET", KEYS[1], ARGV[1], ARGV[2])
