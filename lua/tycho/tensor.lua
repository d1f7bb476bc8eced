---A tensor's fields and Lua operators, and the functions that make and classify tensors.
local check = require("tycho.check")
local modes = require("tycho.support.modes")
local native = require("tycho.native")

require("tycho.support.complex_numbers")

local operators, metatable = native.operators, native.tensor_metatable
---@class tycho.Tensor
local methods = native.tensor_methods
local ty = {}

---@type table<string, fun(x: tycho.Tensor): any>
local readers = {
  shape = methods.size,
  ndim = methods.dim,
  dtype = native.dtype,
  device = native.device,
  grad = native.get_grad,
  requires_grad = native.requires_grad,
  is_leaf = native.is_leaf,
  data = operators.detach,
  T = operators.t,
  mT = function(x)
    return x:transpose(-2, -1)
  end,
  H = function(x)
    return x:t():conj()
  end,
  mH = operators.adjoint,
  real = operators.real,
  imag = operators.imag,
  is_cuda = function(x)
    return x.device ~= "cpu"
  end,
}

---@type table<string, fun(x: tycho.Tensor, value: any)>
local writers = {
  grad = native.set_grad,
  data = native.set_data,
  real = function(x, value)
    x.real[{}] = value
  end,
  imag = function(x, value)
    x.imag[{}] = value
  end,
  requires_grad = function(x, required)
    check.type("requires_grad", required, "boolean")
    native.set_requires_grad(x, required)
  end,
}

local function find_missing(x, key)
  if key:sub(1, 2) ~= "__" then
    native.refuse_as_self(x)
  end
  return require("tycho.support.torch7_names").find("tensor", key)
end

function metatable.__index(x, key)
  if type(key) ~= "string" then
    return native.index(x, key)
  end
  local reader = readers[key]
  if reader then
    return reader(x)
  end
  return methods[key] or (find_missing(x, key)) -- no tail call: `refuse_as_self` counts frames
end

function metatable.__newindex(x, key, value)
  local shards = package.loaded["tycho.support.shards"]
  if type(key) ~= "string" then
    native.assign_index(x, key, value)
  elseif writers[key] and type(shards) == "table" and shards.is_active then
    shards.set_field(x, key, value, writers[key])
  elseif writers[key] then
    writers[key](x, value)
  else
    check.fail("a tensor has no field %q to set; only grad, data, real, imag and requires_grad can be", key)
  end
end

metatable.__add, metatable.__sub = operators.add, operators.sub
metatable.__mul, metatable.__div = operators.mul, operators.div
metatable.__mod, metatable.__pow = operators.remainder, operators.pow

function metatable.__unm(x)
  return operators.neg(x)
end

function metatable.__lt()
  check.fail(
    "Lua's < and > give one boolean; compare tensors with x:lt(y) or x:gt(y), or numbers from x:item()"
  )
end
metatable.__le = metatable.__lt

function metatable.__tostring(x)
  return native.is_freed(x) and "a freed tensor" or require("tycho.format")(x)
end

function metatable.__concat(a, b)
  return tostring(a) .. tostring(b)
end

local Sizes = check.Sizes
Sizes.__concat = metatable.__concat

function Sizes.__tostring(sizes)
  local items = {}
  for i, size in ipairs(sizes) do
    items[i] = tostring(size)
  end
  return #items == 0 and "{}" or "{ " .. table.concat(items, ", ") .. " }"
end

function Sizes.__eq(a, b)
  return tostring(a) == tostring(b)
end

methods.tolist = methods.totable
ty.numel, ty.is_floating_point, ty.is_complex = methods.numel, methods.is_floating_point, methods.is_complex

---x where the condition holds, else `other`.
---
---    x:where(x:gt(0), 0)
---@param condition tycho.Tensor
---@param other tycho.Tensor|number
---@return tycho.Tensor
function methods:where(condition, other, ...)
  check.colon(check.is_tensor(self), "x:where(condition, other)")
  return operators.where(condition, self, other, ...)
end

local pointer_types = {
  bool = "bool *",
  float16 = "uint16_t *",
  bfloat16 = "uint16_t *",
  float32 = "float *",
  float64 = "double *",
  complex64 = "complex float *",
  complex128 = "complex double *",
}
local pointed_to = setmetatable({}, { __mode = "k" })

---A typed FFI pointer to the first element; half-precision elements are `uint16_t`. The memory lives as long
---as the tensor or this very pointer does, but not for the sake of pointers derived from it.
---
---    ty.ones(3):data_ptr()
---@return ffi.cdata*
function methods:data_ptr(...)
  check.colon(check.is_tensor(self), "x:data_ptr()")
  check.no_more("data_ptr", ...)
  local ffi = require("ffi")
  local pointer =
    ffi.cast(pointer_types[self.dtype] or self.dtype .. "_t *", ffi.cast("uintptr_t", native.expose(self)))
  pointed_to[pointer] = require("tycho.modes").keep(self:detach())
  return pointer
end

local read_tensor = check.signature("tensor", "data * dtype? device? requires_grad?")

---A new tensor holding a number, a boolean, nested lists of them, or a copy of a tensor. Numbers give float32,
---complex ones such as `2i` complex64, and booleans bool, unless `dtype` says otherwise.
---
---    ty.tensor({ { 1, 2 }, { 3, 4 } }, { dtype = "int64" })
---@param data number|boolean|table|tycho.Tensor|ffi.cdata*
---@param options? { dtype?: string, device?: string, requires_grad?: boolean }
---@return tycho.Tensor
function ty.tensor(data, options, ...)
  local args = read_tensor(data, options, ...)
  local x
  if check.is_tensor(args.data) then
    x = args.data:detach():to({ device = args.device, dtype = args.dtype, copy = true })
  else
    x = native.from_lists(args.data, args.dtype, args.device)
  end
  x.requires_grad = args.requires_grad or false
  return x
end

---`ty.tensor`, with this tensor's dtype and device unless the options name others.
---
---    ty.ones(3):double():new_tensor({ 1, 2 })
---@param data number|boolean|table|tycho.Tensor
---@param options? { dtype?: string, device?: string, requires_grad?: boolean }
---@return tycho.Tensor
function methods:new_tensor(data, options, ...)
  check.colon(check.is_tensor(self), "x:new_tensor(data)")
  local args = read_tensor(data, options, ...)
  args.dtype, args.device = args.dtype or self.dtype, args.device or self.device
  return ty.tensor(args)
end

---The shape that tensors of these shapes broadcast to.
---
---    ty.broadcast_shapes({ 3, 1 }, { 4 })
---@param ... integer[]|integer
---@return integer[]
function ty.broadcast_shapes(...)
  local point, views = operators.empty({}, { dtype = "bool" }), {}
  for i = 1, select("#", ...) do
    views[i] = point:expand((select(i, ...)))
  end
  return views[1] and operators.broadcast_tensors(views).shape or {}
end

---The bits of a float dtype's exponent and fraction.
local layouts = { float16 = { 5, 10 }, bfloat16 = { 8, 7 }, float32 = { 8, 23 }, float64 = { 11, 52 } }
layouts.complex64, layouts.complex128 = layouts.float32, layouts.float64

---The limits of a float dtype, or of a complex one's parts: `eps` is its spacing at 1, and `tiny` its smallest normal number above 0.
---
---    ty.finfo("float16").max
---@param dtype? string "float32" by default.
---@return { bits: integer, eps: number, min: number, max: number, tiny: number }
function ty.finfo(dtype, ...)
  check.no_more("finfo", ...)
  local layout = layouts[dtype or "float32"]
  check.that(layout, "finfo: dtype", "a float dtype", dtype)
  local eps, highest = 2 ^ -layout[2], 2 ^ (layout[1] - 1) - 1
  local max = (2 - eps) * 2 ^ highest
  return { bits = 1 + layout[1] + layout[2], eps = eps, min = -max, max = max, tiny = 2 ^ (1 - highest) }
end

---Whether the value is a tensor.
---
---    ty.is_tensor(ty.ones(2))
---@param value any
---@return boolean
function ty.is_tensor(value)
  return check.is_tensor(value)
end

local read_parameter = check.signature("parameter", "data requires_grad?", { requires_grad = true })

---A tensor over the same elements that a module registers as a parameter, and that requires a gradient unless it
---is quantised.
---
---    self.gain = ty.parameter(ty.ones(16))
---@param data tycho.Tensor
---@param requires_grad? boolean|{ requires_grad: boolean }
---@return tycho.Tensor
function ty.parameter(data, requires_grad, ...)
  check.tensor("parameter: data", data)
  local x = data:detach()
  x.requires_grad = read_parameter(data, requires_grad, ...).requires_grad
    and not native.block_formats[x.dtype]
  native.role(x, "parameter")
  local made = modes.current("new parameters") -- by the constructor of a module
  if made then
    made.count, made[x] = made.count + 1, true
  end
  return x
end

---A tensor over the same elements that a module registers as state that is not trained.
---
---    self.steps = ty.buffer(ty.zeros({}))
---@param data tycho.Tensor
---@return tycho.Tensor
function ty.buffer(data, ...)
  check.tensor("buffer: data", data)
  check.no_more("buffer", ...)
  local x = data:detach()
  native.role(x, "buffer")
  return x
end

---Whether the value came from `ty.parameter`.
---
---    ty.is_parameter(model.weight)
---@param value any
---@return boolean
function ty.is_parameter(value)
  return native.role(value) == "parameter"
end

---Whether the value came from `ty.buffer`.
---
---    ty.is_buffer(nn.BatchNorm1d(4).running_mean)
---@param value any
---@return boolean
function ty.is_buffer(value)
  return native.role(value) == "buffer"
end

return ty
