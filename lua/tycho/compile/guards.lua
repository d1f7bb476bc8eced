---The Lua values that a recording depends on, and the check on each call that they are as they were.
local check = require("tycho.check")

local getupvalue = debug.getupvalue

local KINDS = { "fields", "upvalues", "metatables", "entries", "tables" }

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
---@field entries tycho.compile.Places Whole tables, in the order of `next`.
---@field tables tycho.compile.Places The holders of `entries`. The key is the position of the last entry.
---@field names table<any, string> Of the holders.
---@field objects table<any, true> The tables and tensors among the keys and values.
local Guards = {}
Guards.__index = Guards

---Stands for the value of an entry that the function did not read.
Guards.UNREAD = {}
local UNREAD = Guards.UNREAD

---@return tycho.compile.Guards
function Guards.new()
  local self = setmetatable({ names = {}, objects = {} }, Guards)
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
  for _, object in ipairs({ key or false, value }) do
    if type(object) == "table" or type(object) == "userdata" then
      self.objects[object] = true
    end
  end
end

---Guards the set of a table's keys, and their values.
---@param t table
---@param keys any[] In the order of `next`.
---@param values any[]
function Guards:add_table(t, keys, values)
  for i = 1, #keys do
    self:add(self.entries, nil, keys[i], values[i])
  end
  self:add(self.tables, t, self.entries.count)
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

local function changed_entry(tables, entries)
  local holder, last, keys, values, at = tables.holder, tables.key, entries.key, entries.value, 0
  for i = 1, tables.count do
    for key, now in next, holder[i] do
      at = at + 1
      local was = values[at]
      if not rawequal(key, keys[at]) then
        return holder[i]
      elseif not (rawequal(was, UNREAD) or is_same(now, was)) then
        return holder[i], key, was, now
      end
    end
    if at ~= last[i] then
      return holder[i]
    end
  end
end

---@return boolean
function Guards:hold()
  return not (
    changed_place(self.upvalues, read_upvalue)
    or changed_entry(self.tables, self.entries)
    or changed_place(self.fields, rawget)
    or changed_place(self.metatables, getmetatable)
  )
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
  for _, kind in ipairs(KINDS) do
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
  if not holder then
    holder, key, was, now = changed_entry(self.tables, self.entries)
  end
  if holder then
    return key == nil and ("the table %s has other entries"):format(self.names[holder])
      or describe(Guards.path(self.names[holder], key), was, now)
  end
  holder = changed_place(self.metatables, getmetatable)
  return holder and ("%s has another metatable"):format(self.names[holder])
end

return Guards
