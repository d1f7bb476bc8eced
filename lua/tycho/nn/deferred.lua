---Builds modules whose weights have a shape but no memory yet, so that loading one draws no random numbers and makes
---no copy. It applies to each layer that has a `reset_parameters` method: that call is skipped.
local check = require("tycho.check")
local modes = require("tycho.support.modes")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

local deferred = {}

---The strides that each waiting parameter is to have.
---@type table<tycho.Tensor, integer[]>
local strides = setmetatable({}, { __mode = "k" })

local function skip() end

---A row-major parameter that, inside `build`, does not take its memory even for a moment.
---@param shape integer[]
---@param options? table
---@param value? number What `reset_parameters` would fill it with; without one it is left empty.
---@return tycho.Tensor
function deferred.parameter(shape, options, value)
  if not modes.current(deferred) then
    return ty.parameter(value and ty.full(shape, value, options) or ty.empty(shape, options))
  end
  local x, row_major = ty.parameter(ty.zeros({}, options):expand(shape)), { [#shape] = 1 }
  for d = #shape - 1, 1, -1 do
    row_major[d] = row_major[d + 1] * shape[d + 1]
  end
  strides[x] = row_major
  return x
end

---Runs a new module's `init`.
---@param module any
---@param ... any
function deferred.init(module, ...)
  if not (modes.current(deferred) and module.reset_parameters) then
    module:init(...)
    return
  end
  rawset(module, "reset_parameters", skip)
  module:init(...)
  rawset(module, "reset_parameters", nil)
  for _, member in ipairs(tree.members(module)) do
    local x = member.value
    if member.kind == "parameter" and not strides[x] then
      strides[x] = x:stride()
      x.data = x:new_zeros({}):expand(x.shape)
    end
  end
end

---Calls `make`, which returns a module. Its parameters must then go through `allocate` or `assign`.
---@generic T
---@param make fun(...: any): T
---@param ... any
---@return T
function deferred.build(make, ...)
  return modes.with("build", deferred, true, make, ...)
end

---@param x tycho.Tensor
---@return boolean
function deferred.is_waiting(x)
  return strides[x] ~= nil
end

---Gives a parameter or buffer new memory, with the layout that its layer chose and no values.
---@param x tycho.Tensor
---@param options { dtype: string, device: string }
function deferred.allocate(x, options)
  ty.scope(function() -- a sharded weight does not keep it
    x.data = ty.empty({ x:numel() }, options):as_strided(x.shape, strides[x] or x:stride())
  end)
  strides[x] = nil
end

---Gives a parameter or buffer the values of a tensor, and its memory too if that is laid out as wanted.
---@param x tycho.Tensor
---@param values tycho.Tensor
function deferred.assign(x, values)
  if table.concat(values:stride(), " ") == table.concat(strides[x] or x:stride(), " ") then
    x.requires_grad = x.requires_grad and check.is_inexact(values)
    x.data, strides[x] = values, nil
  else
    deferred.allocate(x, { dtype = values.dtype, device = values.device })
    x:detach():copy_(values)
  end
end

return deferred
