---`ty.quantize`.
local check = require("tycho.check")
local native = require("tycho.native")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

local quantization = {}

local DTYPES = { "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k" }

---For rows that a block of 256 does not divide: a format of short blocks that is at least as precise.
local FALLBACKS = { q4_k = "q5_0", q5_k = "q5_1", q6_k = "q8_0" }

---@param what string
---@param dtype any
---@nodoc
function quantization.check_dtype(what, dtype)
  check.one_of(what, dtype, DTYPES)
end

---The format for rows of `length`, if any has blocks that divide them.
---@param dtype string
---@param length integer
---@return string?
---@nodoc
function quantization.format_for(dtype, length)
  for _, format in ipairs({ dtype, FALLBACKS[dtype] }) do
    if length % native.block_formats[format].length == 0 then
      return format
    end
  end
end

---Rearranges whole rows of tensors that may be quantised, all in one format: `change` then gets their bytes.
---@param change fun(...: tycho.Tensor): tycho.Tensor
---@param ... tycho.Tensor
---@return tycho.Tensor
---@nodoc
function quantization.by_rows(change, ...)
  local all, dtype = { ... }, (...).dtype
  if not native.block_formats[dtype] then
    return change(...)
  end
  for i, x in ipairs(all) do
    all[i] = native.operators.blocks_of(x)
  end
  return native.operators.from_blocks(change(unpack(all)), dtype)
end

---The parameters that layers name as `quantizable`, without LoRA's adapters and what is trained beside them.
local function weights_of(module)
  local weights, is_passed_over, has_adapters = {}, {}, false
  for _, layer in ipairs(module:modules()) do
    has_adapters = has_adapters or layer.base_layer ~= nil and layer.delta ~= nil
    if layer.lora_A then
      is_passed_over[layer.lora_A], is_passed_over[layer.lora_B] = true, true
    end
  end
  for _, layer in ipairs(module:modules()) do
    for name in (not is_passed_over[layer] and layer.quantizable or ""):gmatch("%S+") do
      local weight = layer[name]
      if ty.is_parameter(weight) and not (has_adapters and weight.requires_grad) then
        weights[#weights + 1] = weight
      end
    end
  end
  return weights
end

---Converts the weights of a module's linear layers and experts, or of that one layer, in place, and freezes them. An
---embedding that is tied to one goes with it. Rows that 256 does not divide take q5_0, q5_1 or q8_0 in place of q4_k, q5_k or
---q6_k, and those that 32 does not divide stay as they are.
---
---    local layer = ty.quantize(nn.Linear(256, 4), "q4_k")
---    print(layer.weight.dtype, layer(ty.randn(256)))
---@generic T
---@param module T
---@param dtype string "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k" or "q6_k".
---@return T module
function quantization.quantize(module, dtype, ...)
  check.no_more("quantize", ...)
  if check.is_tensor(module) then
    check.fail('quantize: takes a module; convert a tensor with x:to("q4_k")')
  end
  tree.checked_module(module)
  quantization.check_dtype("quantize: dtype", dtype)
  local found = false
  for _, weight in ipairs(weights_of(module)) do
    local format = quantization.format_for(dtype, weight:size(-1))
    if format then
      ty.scope(function()
        local blocks = weight:detach():to(format)
        weight.grad, found = nil, true
        weight.requires_grad = false
        weight.data = blocks
      end)
    end
  end
  if not found then
    check.fail("quantize: the module has no nn.Linear whose inputs are a multiple of 32")
  end
  return module
end

return quantization
