-- Lists the commands that the user's ACL forbids. A script that met one would stop with half of its writes made.
-- KEYS: any key of the namespace
-- ARGV: commands, each with spaces between its words
local denied = {}
for _, command in ipairs(redis.acl_check_cmd and ARGV or {}) do
  local words = {}
  for word in string.gmatch(command, "%S+") do table.insert(words, word) end
  if not redis.acl_check_cmd(unpack(words)) then table.insert(denied, command) end
end
return denied
