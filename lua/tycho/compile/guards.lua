---The Lua values that a recording depends on, and the check on each call that they are as they were.
local check = require("tycho.check")
local core = require("tycho.native").recordings

local getupvalue = debug.getupvalue

local is_object = { table = true, userdata = true }
local KINDS = { "fields", "upvalues", "metatables", "unread", "sizes" }
local BYTES_PER_PLACE = 400 -- of a table, that a snapshot compares in the time of one lookup that misses the cache
local HOLDS_BEFORE_SNAPSHOT = 3

---Place `i` held `value[i]` under `key[i]` of `holder[i]`.
---@class tycho.compile.Places
---@field count integer
---@field holder any[]
---@field key any[]
---@field value any[]

---@class tycho.compile.Guards
---@field fields tycho.compile.Places
---@field upvalues tycho.compile.Places Key 0 is the function's environment.
---@field metatables tycho.compile.Places
---@field unread tycho.compile.Places Keys that must still be there, whatever their values.
---@field sizes tycho.compile.Places The number of entries of each holder.
---@field names table<any, string> Of the holders.
---@field objects table<any, true> The tables and tensors among the keys and values.
---@field private holds integer How often all places were looked up, and were as before.
---@field private restless table<any, true> Holders that change in other places than the guarded ones.
---@field private steady? { tables: table[], snapshot: userdata, others: tycho.compile.Guards }
local Guards = {}
Guards.__index = Guards

---@return tycho.compile.Guards
function Guards.new()
  local self = setmetatable({ names = {}, objects = {}, holds = 0, restless = {} }, Guards)
  for _, kind in ipairs(KINDS) do
    self[kind] = { count = 0, holder = {}, key = {}, value = {} }
  end
  return self
end

---@param places tycho.compile.Places
---@param holder any
---@param key any
---@param value any
function Guards:add(places, holder, key, value)
  local i = places.count + 1
  places.count, places.holder[i], places.key[i], places.value[i] = i, holder, key, value
  if is_object[type(key)] then
    self.objects[key] = true
  end
  if is_object[type(value)] then
    self.objects[value] = true
  end
end

---@return tycho.compile.Guards
function Guards:copy()
  local copy = Guards.new()
  copy.names = self.names
  for _, kind in ipairs(KINDS) do
    local places = self[kind]
    for i = 1, places.count do
      copy:add(copy[kind], places.holder[i], places.key[i], places.value[i])
    end
  end
  return copy
end

-- NaN is NaN here, and 0 is not -0.
local function is_same(now, was)
  if rawequal(now, was) then
    return not rawequal(was, 0) or 1 / now == 1 / was
  end
  return type(now) == "number" and type(was) == "number" and now ~= now and was ~= was
end

Guards.is_same = is_same

local function read_upvalue(fn, number)
  if number == 0 then
    return getfenv(fn)
  end
  local _, value = getupvalue(fn, number)
  return value
end

-- These return the holder and key of the first change, and the values before and after.

local function changed_place(places, read)
  local holder, key, value = places.holder, places.key, places.value
  for i = 1, places.count do
    local now = read(holder[i], key[i])
    if not is_same(now, value[i]) then
      return holder[i], key[i], value[i], now
    end
  end
end

local function lost_key(places)
  local holder, key = places.holder, places.key
  for i = 1, places.count do
    if rawequal(rawget(holder[i], key[i]), nil) then
      return holder[i]
    end
  end
end

local function changed_size(places)
  local holder, value = places.holder, places.value
  for i = 1, places.count do
    local size = 0
    for _ in next, holder[i] do
      size = size + 1
    end
    if size ~= value[i] then
      return holder[i]
    end
  end
end

-- LuaJIT before April 2022, as in Debian 12, now and then compiles `next` into code that crashes.
jit.off(changed_size)

local function places_hold(self)
  return not (
    changed_place(self.upvalues, read_upvalue)
    or changed_place(self.fields, rawget)
    or lost_key(self.unread)
    or changed_size(self.sizes)
    or changed_place(self.metatables, getmetatable)
  )
end

---Divides the holders into tables that a snapshot vouches for, and others whose places are still looked up.
---@private
function Guards:take_snapshot()
  local counts, tables, others = {}, {}, Guards.new()
  for _, kind in ipairs(KINDS) do
    for _, holder in ipairs(self[kind].holder) do
      counts[holder] = (counts[holder] or 0) + 1
    end
  end
  local is_steady, is_noted = {}, {}
  for _, kind in ipairs(KINDS) do
    local places = self[kind]
    for i, holder in ipairs(places.holder) do
      if is_steady[holder] == nil then
        local bytes = core.table_bytes(holder) or math.huge
        is_steady[holder] = not self.restless[holder] and bytes <= BYTES_PER_PLACE * counts[holder]
        tables[#tables + 1] = is_steady[holder] and holder or nil
      end
      if not is_steady[holder] then
        others:add(others[kind], holder, places.key[i], places.value[i])
      elseif kind == "metatables" then
        local metatable = debug.getmetatable(holder)
        if metatable and not is_noted[metatable] then -- it can still change what getmetatable gives
          is_noted[metatable] = true
          others:add(others.fields, metatable, "__metatable", rawget(metatable, "__metatable"))
        end
      end
    end
  end
  local snapshot = core.take_snapshot(tables)
  self.steady = snapshot and { tables = tables, snapshot = snapshot, others = others }
end

---@return boolean
function Guards:hold()
  local steady = self.steady
  local changed = steady and core.next_changed(steady.snapshot, 0)
  if steady and not changed then
    return places_hold(steady.others)
  end
  if not places_hold(self) then
    return false
  end
  while steady and changed do
    self.restless[steady.tables[changed]] = true
    changed = core.next_changed(steady.snapshot, changed)
  end
  self.holds = self.holds + 1
  if self.holds >= HOLDS_BEFORE_SNAPSHOT then
    self:take_snapshot()
    self.steady = places_hold(self) and self.steady or nil -- finalizers may have run meanwhile
  end
  return true
end

local function are_same(a, b)
  for i = 1, a.count do
    if
      not (
        rawequal(a.holder[i], b.holder[i])
        and rawequal(a.key[i], b.key[i])
        and is_same(a.value[i], b.value[i])
      )
    then
      return false
    end
  end
  return a.count == b.count
end

---@param other tycho.compile.Guards
---@return boolean
function Guards:equals(other)
  for _, kind in ipairs(self == other and {} or KINDS) do
    if not are_same(self[kind], other[kind]) then
      return false
    end
  end
  return true
end

---The name of an entry of the table `name`, as in "model.layers[2]". Globals have the table name "".
---@param name string
---@param key any
---@return string
function Guards.path(name, key)
  if type(key) == "string" then
    return name == "" and key or name .. "." .. key
  end
  return ("%s[%s]"):format(name, type(key) == "number" and key or "...")
end

local function describe(name, was, now)
  if type(was) == type(now) and (check.is_tensor(now) or type(now) == "table" or type(now) == "function") then
    return ("%s is another %s"):format(name, check.is_tensor(now) and "tensor" or type(now))
  end
  return ("%s changed from %s to %s"):format(name, check.describe(was), check.describe(now))
end

---The first thing that has changed, in words.
---@return string?
function Guards:change()
  local holder, key, was, now = changed_place(self.upvalues, read_upvalue)
  if holder then
    return describe(key == 0 and "a function's environment" or getupvalue(holder, key), was, now)
  end
  holder, key, was, now = changed_place(self.fields, rawget)
  if holder then
    return describe(Guards.path(self.names[holder], key), was, now)
  end
  holder = lost_key(self.unread) or changed_size(self.sizes)
  if holder then
    return ("the table %s has other entries"):format(self.names[holder])
  end
  holder = changed_place(self.metatables, getmetatable)
  return holder and ("%s has another metatable"):format(self.names[holder])
end

return Guards
