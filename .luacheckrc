std = "lua51"
max_line_length = 120
read_globals = {"redis", "KEYS", "ARGV", "now_ms", "lease_is_live", "has_room", "report"}
-- The prelude defines functions for the scripts that follow it.
files["**/prelude.lua"] = {ignore = {"211"}}
