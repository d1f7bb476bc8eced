---The form of a function's arguments or results: its tables and plain values, with holes for the tensors.
local check = require("tycho.check")

local is_tensor = check.is_tensor

local outline = {}

---@class tycho.compile.Outline
---@field is_tensor? boolean
---@field keys? any[] Of a table that is taken apart.
---@field parts? tycho.compile.Outline[] One for each key.
---@field metatable? table
---@field value? any Anything else, which counts as itself.

local DEEPEST = 32
local MOST_TENSORS = 4096 -- as in the core; many more would not fit on Lua's stack
local HOLE = { is_tensor = true }

---Whether two values are the same to a program: NaN is NaN, and 0 is not -0.
---@param a any
---@param b any
---@return boolean
function outline.same(a, b)
  if rawequal(a, b) then
    return a ~= 0 or 1 / a == 1 / b
  end
  local kind = type(a)
  if kind ~= type(b) then
    return false
  elseif kind == "number" then
    return a ~= a and b ~= b
  end
  return (kind == "cdata" or is_tensor(a)) and a == b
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
    return HOLE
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
  return { keys = keys, parts = parts, metatable = getmetatable(value) }
end

---The number of entries in a table. Counting stops once it is past `limit`.
---@param t table
---@param limit integer
---@return integer
function outline.size_of(t, limit)
  local count = 0
  for _ in next, t do
    count = count + 1
    if count > limit then
      break
    end
  end
  return count
end

---Whether `value` has this outline. Its tensors are added to `tensors`.
---@param form tycho.compile.Outline
---@param value any
---@param tensors tycho.Tensor[]
---@return boolean
function outline.fits(form, value, tensors)
  if form.is_tensor then
    tensors[#tensors + 1] = value
    return is_tensor(value)
  elseif not form.keys then
    return same(form.value, value)
  elseif
    type(value) ~= "table"
    or getmetatable(value) ~= form.metatable
    or outline.size_of(value, #form.keys) ~= #form.keys
  then
    return false
  end
  for i, key in ipairs(form.keys) do
    if not outline.fits(form.parts[i], rawget(value, key), tensors) then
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
  for _, part in ipairs(form.parts or {}) do
    outline.each_whole(part, fn)
  end
end

return outline
