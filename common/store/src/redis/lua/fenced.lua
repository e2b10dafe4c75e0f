-- Runs a leader's commands, if its session is current.
-- KEYS: leader
-- ARGV: session, then for each command: a key that must exist for it to run (or ""), its length, and its words
-- Replies: 1 | 0 if the session is over
if redis.call("GET", KEYS[1]) ~= ARGV[1] then return 0 end
local at = 2
while at <= #ARGV do
  local needed, last = ARGV[at], at + 1 + ARGV[at + 1]
  if needed == "" or redis.call("EXISTS", needed) == 1 then redis.call(unpack(ARGV, at + 2, last)) end
  at = last + 1
end
return 1
