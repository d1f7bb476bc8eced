---The form of a function's arguments or results: its tables and plain values, with holes for the tensors.
local Guards = require("tycho.compile.guards")
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")

local is_tensor, shape_hash = check.is_tensor, native.recordings.shape_hash

local outline = {}

---@class tycho.compile.Outline
---@field is_tensor? boolean
---@field keys? any[] Of a table that is taken apart.
---@field parts? tycho.compile.Outline[] One for each key.
---@field metatable? table
---@field identity? any The tensor or table that it must be, because the function has other ways to that one.
---@field value? any Anything else, which counts as itself.

local DEEPEST = 32
local SHAPES_DEPTH = 3 -- of the tables in which `shapes` looks for tensors
local MOST_TENSORS = 4096 -- as in the core; many more would not fit on Lua's stack

---Whether two values are the same to a program.
---@param a any
---@param b any
---@return boolean
function outline.same(a, b)
  if type(a) == "cdata" and type(b) == "cdata" and a == b then
    return not ffi.istype("complex", a) or tostring(a) == tostring(b) -- the sign of a zero part tells
  end
  return Guards.is_same(a, b)
end

local same = outline.same

---@param value any
---@param is_whole fun(t: table): boolean Whether a table counts as itself.
---@param tensors tycho.Tensor[] Gets the tensors, in order.
---@param depth? integer
---@return tycho.compile.Outline
function outline.of(value, is_whole, tensors, depth)
  depth = depth or 0
  if is_tensor(value) then
    if #tensors == MOST_TENSORS then
      check.fail("ty.compile: a function takes, and returns, at most %d tensors", MOST_TENSORS)
    end
    tensors[#tensors + 1] = value
    return { is_tensor = true }
  elseif type(value) ~= "table" or is_whole(value) then
    return { value = value }
  elseif depth == DEEPEST then
    check.fail("ty.compile: an argument or result holds itself, or tables more than %d deep", DEEPEST)
  end
  local keys, parts = {}, {}
  for key, item in next, value do
    keys[#keys + 1] = key
    parts[#keys] = outline.of(item, is_whole, tensors, depth + 1)
  end
  return { keys = keys, parts = parts, metatable = debug.getmetatable(value) }
end

local function sum_of_shapes(t, depth)
  local sum = 0
  for _, item in next, t do
    sum = sum + outline.shapes(item, depth)
  end
  return sum
end

---A number that is the same for values whose tensors have the same shapes.
---@param value any
---@param depth? integer
---@return number
function outline.shapes(value, depth)
  if is_tensor(value) then
    return shape_hash(value)
  end
  local is_searched = type(value) == "table" and not getmetatable(value) and (depth or 0) < SHAPES_DEPTH
  return is_searched and sum_of_shapes(value, (depth or 0) + 1) or 0
end

local function has_size(t, size)
  for _ in next, t do
    size = size - 1
    if size < 0 then
      break
    end
  end
  return size == 0
end

---Fixes the identity of each tensor and table of `value` that is among `objects`.
---@param form tycho.compile.Outline
---@param value any
---@param objects table<any, true>
function outline.pin(form, value, objects)
  form.identity = (form.is_tensor or form.keys) and objects[value] and value or nil
  for i, key in ipairs(form.keys or {}) do
    outline.pin(form.parts[i], rawget(value, key), objects)
  end
end

---Whether `value` has this outline, and holds no table twice.
---@param form tycho.compile.Outline
---@param value any
---@param objects table<any, true> What it may be only where the outline says so.
---@param found? table Gets the tensors as a list, and the tables as keys. Not needed for a tensor or plain value.
---@return boolean
function outline.fits(form, value, objects, found)
  if not (form.is_tensor or form.keys) then
    return same(form.value, value)
  elseif not rawequal(form.identity, objects[value] and value) then
    return false
  elseif form.is_tensor then
    if found then
      found[#found + 1] = value
    end
    return is_tensor(value)
  elseif
    type(value) ~= "table"
    or not found
    or found[value]
    or not rawequal(debug.getmetatable(value), form.metatable)
    or not has_size(value, #form.keys)
  then
    return false
  end
  found[value] = true
  for i, key in ipairs(form.keys) do
    if not outline.fits(form.parts[i], rawget(value, key), objects, found) then
      return false
    end
  end
  return true
end

---Makes the value anew, with `tensors` from position `used + 1` on in the holes.
---@param form tycho.compile.Outline
---@param tensors tycho.Tensor[]
---@param used integer
---@return any value
---@return integer used
function outline.fill(form, tensors, used)
  if form.is_tensor then
    return tensors[used + 1], used + 1
  elseif not form.keys then
    return form.value, used
  end
  local value = {}
  for i, key in ipairs(form.keys) do
    value[key], used = outline.fill(form.parts[i], tensors, used)
  end
  return setmetatable(value, form.metatable), used
end

---Calls `fn` on each value that counts as itself.
---@param form tycho.compile.Outline
---@param fn fun(value: any)
function outline.each_whole(form, fn)
  fn(form.value)
  for i, key in ipairs(form.keys or {}) do
    fn(key)
    outline.each_whole(form.parts[i], fn)
  end
end

-- These use `next`: see guards.lua.
for _, fn in ipairs({ outline.of, sum_of_shapes, has_size }) do
  jit.off(fn)
end

return outline
