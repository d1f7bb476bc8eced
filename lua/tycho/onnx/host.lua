---Small values that the host knows: a graph's constants, shapes, and arithmetic on them. They are CPU tensors
---made outside any recording, so they can be read under `ty.compile` and cost a GPU no waiting.
local recording = require("tycho.recording")
local ty = require("tycho")

local host = {}

---The most elements in such a value.
host.LIMIT = 128

local numbers_of = setmetatable({}, { __mode = "k" }) -- for known tensors, and their copies on devices
local copies_of = setmetatable({}, { __mode = "k" })
recording.self_guarded[numbers_of], recording.self_guarded[copies_of] = true, true

local function read(x)
  local numbers = x:detach():reshape(-1):totable()
  for i, value in ipairs(numbers) do
    numbers[i] = value == true and 1 or value == false and 0 or tonumber(value)
  end
  return numbers
end

---Declares a CPU tensor, which must never change, as known.
---@param x tycho.Tensor
---@return tycho.Tensor x
function host.mark(x)
  if not copies_of[x] then
    numbers_of[x], copies_of[x] = x:numel() > 0 and read(x) or {}, {}
  end
  return x
end

---Whether the value went through `host.mark`.
---@param value any
---@return boolean
function host.holds(value)
  return copies_of[value] ~= nil
end

---The elements of a known tensor, or of a copy of one; otherwise nil. The list is shared.
---@param x any
---@return number[]?
function host.known(x)
  return numbers_of[x]
end

---The elements of any tensor, flat. One that is not known is read from its device.
---@param x tycho.Tensor
---@return number[]
function host.numbers(x)
  return numbers_of[x] or x:numel() > 0 and read(x) or {}
end

---A known tensor of no dimensions as a Lua number, which kernels take directly; any other as it is.
---@param x tycho.Tensor
---@return tycho.Tensor|number
function host.operand(x)
  local numbers = numbers_of[x]
  local exact = numbers and x:dim() == 0 and x.dtype ~= "bool" and math.abs(numbers[1]) < 2 ^ 53
  return exact and numbers[1] or x
end

local largest = { float16 = 65504, bfloat16 = 3.3895313892515355e38 }

local function copy_to(x, device, dtype)
  if x.dtype ~= dtype and largest[dtype] then -- masks are built from float32's lowest value, times 0 or 1
    x = x:clamp(-largest[dtype], largest[dtype]):where(x:isfinite(), x)
  end
  local copy = x:to(device, dtype)
  numbers_of[copy] = numbers_of[x] or read(x)
  return copy
end

---A known tensor as an operator on `device` needs it.
---@param x tycho.Tensor
---@param device string
---@param float string What the graph's float32 has become.
---@return tycho.Tensor
function host.place(x, device, float)
  local dtype = x.dtype == "float32" and float or x.dtype
  if device == "cpu" and dtype == x.dtype then
    return x
  end
  local copies, key = copies_of[x], device .. dtype
  copies[key] = copies[key] or recording.outside(copy_to, x, device, dtype)
  return copies[key]
end

---Runs `fn` for real and at full precision, whatever the modes.
---@param fn function
---@param ... any
---@return any ...
function host.compute(fn, ...)
  return recording.outside(ty.autocast, false, fn, ...)
end

return host
