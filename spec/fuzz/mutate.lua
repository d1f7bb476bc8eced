-- Seeded changes to the bytes of a file, of the kinds that find parsers' faults.
local mutate = {}

-- A function that gives integers from 1 to its argument, apart from Lua's and Tycho's generators.
function mutate.random(seed)
  local state = seed * 7919 % 2147483646 + 1
  return function(count)
    state = state * 48271 % 2147483647
    return math.floor(state / 2147483647 * count) + 1
  end
end

local words = { "\0", "\1", "\127", "\128", "\255", "\255\255", "\0\0\0\0", "\255\255\255\127", "\0\0\0\128" }
for _, top in ipairs({ "\0", "\127", "\128", "\255" }) do -- 64-bit extremes, and NaNs with payloads
  words[#words + 1], words[#words + 2] = ("\255"):rep(7) .. top, ("\0"):rep(7) .. top
end

local function split(text)
  local list = {}
  for word in text:gmatch("%S+") do
    list[#list + 1] = word
  end
  return list
end

local numerals = split("0 1 2 -1 9 255 65536 2147483648 4294967296 9007199254740993 1e300 1e999 0.5 nan -0")
local values =
  split('null true [] {} "" [[]] [-1] {"a":1} "\\u0000" \n \r , ; " ( ) [ ] \239\187\191 \255\254')
values[#values + 1], values[#values + 2] = "\n", "\r"

local function pick(list, random)
  return list[random(#list)]
end

local function replaced(bytes, at, length, text)
  return bytes:sub(1, at - 1) .. text .. bytes:sub(at + length)
end

local function piece(bytes, random)
  local at = random(#bytes)
  return bytes:sub(at, at + random(2 ^ random(6)) - 1)
end

local function overwritten(bytes, at, text)
  return replaced(bytes, at, #text, text):sub(1, #bytes)
end

local function next_match_replaced(pattern, list)
  return function(bytes, at, random)
    local first, last = bytes:find(pattern, at)
    local text = pick(list, random)
    if first and random(2) == 1 then -- at the old length, so that stated sizes still hold
      text = text .. (" "):rep(last - first + 1 - #text)
    end
    return first and replaced(bytes, first, last - first + 1, text) or bytes
  end
end

-- stylua: ignore
local changes = {
  function(bytes, at, random) return overwritten(bytes, at, string.char(random(256) - 1)) end,
  function(bytes, at, random) return overwritten(bytes, at, string.char(random(10) - 1)) end,
  function(bytes, at, random) return overwritten(bytes, at, string.char((bytes:byte(at) + random(7) - 4) % 256)) end,
  function(bytes, at, random) return overwritten(bytes, at, pick(words, random)) end,
  function(bytes, at, random, other) return overwritten(bytes, at, piece(other, random)) end,
  function(bytes, at, random, other) return replaced(bytes, at, 0, piece(other, random)) end,
  function(bytes, at, random) return replaced(bytes, at, random(2 ^ random(5)), "") end,
  function(bytes, at, random) return random(4) == 1 and bytes:sub(1, at) or bytes end,
  function(bytes, at, random) return replaced(bytes, at, 0, bytes:sub(at, at + random(8) - 1):rep(4 ^ random(6))) end,
  next_match_replaced("%-?%d[%d.]*", numerals),
  next_match_replaced('"[^"]*"', values),
  next_match_replaced("%b[]", values),
  next_match_replaced("%d+", values),
}

-- A few changes to `bytes`, some with pieces of `other`.
function mutate.bytes(bytes, other, random)
  for _ = 1, random(random(5)) do
    bytes = #bytes > 0 and pick(changes, random)(bytes, random(#bytes), random, other) or other
  end
  return bytes
end

local function gather_fields(tree, fields)
  local keys = {}
  for key in pairs(tree) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  for _, key in ipairs(keys) do
    fields[#fields + 1] = { holder = tree, key = key, value = tree[key] }
    if type(tree[key]) == "table" then
      gather_fields(tree[key], fields)
    end
  end
  return fields
end

local numbers = { 0, 1, 2, 3, 4, 7, 9, 11, 13, -1, -2, -9, 100, 2 ^ 62, -2 ^ 63 }

-- Changes a decoded message in place: a field goes, or takes an odd number or the value of one of its kind.
-- `names` gives, by field, further strings to choose from.
function mutate.tree(tree, random, names)
  local fields = gather_fields(tree, {})
  local field, donor = pick(fields, random), pick(fields, random)
  local holder, key, kind = field.holder, field.key, type(field.value)
  if random(6) == 1 and type(key) == "number" then
    table.remove(holder, key)
  elseif random(12) == 1 and type(key) == "string" then
    holder[key] = nil
  elseif kind == "number" then
    holder[key] = pick(numbers, random)
  elseif kind == "string" then
    holder[key] = names[key] and pick(names[key], random) or type(donor.value) == kind and donor.value or ""
  elseif kind == "table" and field.value[1] then
    table.insert(field.value, pick(field.value, random))
  end
end

return mutate
