-- Reads the first of a list's elements, or of some fields of a hash, that fit in a number of bytes.
-- KEYS: the list or the hash
-- ARGV: the bytes, then "list" with the first position and a count, or "hash" and the fields
-- Replies: the values | the size of the first, if that alone is too large
local key, room, is_list = KEYS[1], tonumber(ARGV[1]), ARGV[2] == "list"
local count = is_list and tonumber(ARGV[4]) or #ARGV - 2

local function read(from, to)
  if is_list then return redis.call("LRANGE", key, ARGV[3] + from - 1, ARGV[3] + to - 1) end
  return redis.call("HMGET", key, unpack(ARGV, from + 2, to + 2))
end

local first_size = is_list and 0 or redis.call("HSTRLEN", key, ARGV[3])
if first_size > room then return first_size end
-- The steps grow only while the values are small, since the server copies all that a step reads.
local values, taken, step, largest = {}, 0, 1, 1
while taken < count do
  local some = read(taken + 1, math.min(count, taken + step))
  if #some == 0 then break end
  for _, value in ipairs(some) do
    local size = value and #value or 0
    if size > room then return taken == 0 and size or values end
    taken, room = taken + 1, room - size
    values[taken] = value
    if size > largest then largest = size end
  end
  step = math.max(1, math.min(4 * step, 64, math.floor(room / largest)))
end
return values
