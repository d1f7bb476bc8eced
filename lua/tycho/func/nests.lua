---A nest is a tensor, or a plain table of nests. The transforms take and give them wherever a tensor would do.
local check = require("tycho.check")

local nests = {}

local MOST_DEPTH = 100

local function map(fn, value, other, depth)
  if not check.is_plain_table(value) then
    return fn(value, other)
  elseif depth > MOST_DEPTH then
    check.fail("ty.func: a table holds itself, or is nested more than %d deep", MOST_DEPTH)
  end
  local mapped, goes_down = {}, check.is_plain_table(other)
  for key, item in pairs(value) do
    local beside = other
    if goes_down then
      beside = other[key]
    end
    mapped[key] = map(fn, item, beside, depth + 1)
  end
  return mapped
end
jit.off(map) -- Debian 12's LuaJIT can miscompile `next`

---A nest like `value`, with `fn` of each item and of what `other` has at the same place, or above it.
---@param fn fun(item: any, beside: any): any
---@param value any
---@param other? any
---@return any
function nests.map(fn, value, other)
  return map(fn, value, other, 0)
end

---A nest's tensors, and a function that makes a nest like it from a list of others.
---@param value any
---@param what string Named in the error for an item that is no tensor.
---@return tycho.Tensor[]
---@return fun(list: any[]): any
function nests.flatten(value, what)
  local list = {}
  local places = nests.map(function(x)
    check.that(check.is_tensor(x), what, "a tensor or a table of tensors", x)
    list[#list + 1] = x
    return #list
  end, value)
  return list,
    function(others)
      return nests.map(function(place)
        return others[place]
      end, places)
    end
end

---The tensors of `value`, in the order of a list that `flatten` gave, whose shapes they must have.
---@param list tycho.Tensor[]
---@param rebuild fun(list: any[]): any
---@param value any
---@param what string
---@return tycho.Tensor[]
function nests.match(list, rebuild, value, what)
  local matched, places = {}, {}
  for i = 1, #list do
    places[i] = i
  end
  nests.map(function(i, x)
    if not (check.is_tensor(x) and table.concat(x.shape, " ") == table.concat(list[i].shape, " ")) then
      check.fail("%s: got %s to go with %s", what, check.describe(x), check.describe(list[i]))
    end
    matched[i] = x
  end, rebuild(places), value)
  local count = #nests.flatten(value, what)
  if count ~= #list then
    check.fail("%s: got %d to go with %d tensors", what, count, #list)
  end
  return matched
end

return nests
