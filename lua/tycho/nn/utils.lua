---`nn.utils`: gradient clipping, norms of weights, and padding.
local check = require("tycho.check")
local native = require("tycho.native")
local shards = require("tycho.support.shards")

local operators = native.operators

---@class tycho.nn.utils: tycho.nn.weight_norms
local utils = { rnn = require("tycho.nn.padded") }
for name, fn in pairs(require("tycho.nn.weight_norms")) do
  utils[name] = fn
end

local function tensor_list(owner, parameters)
  local list = check.is_tensor(parameters) and { parameters } or parameters
  local fits = type(list) == "table" and not getmetatable(list) and check.is_tensor(list[1])
  check.that(fits, owner .. ": parameters", "a list of tensors, such as model:parameters()", parameters)
  check.list(owner .. ": parameters", list)
  local parts = {}
  for _, x in ipairs(list) do
    if not (check.is_tensor(x) and native.block_formats[x.dtype]) then -- which has no gradient
      parts[#parts + 1] = shards.is_active and shards.part(x) or x
    end
  end
  return parts[1] and parts or list
end

local read_norm =
  check.signature("clip_grad_norm_", "parameters max_norm norm_type? error_if_nonfinite?", { norm_type = 2 })

---Scales the gradients together so that their norm is at most `max_norm`. Nothing is read on the host, unless
---`error_if_nonfinite` is set.
---
---    nn.utils.clip_grad_norm_(model:parameters(), 1)
---@param ... any parameters, max_norm, norm_type (2, or math.huge for the largest element), error_if_nonfinite
---@return tycho.Tensor norm The norm before clipping.
function utils.clip_grad_norm_(...)
  local args = read_norm(...)
  local parameters = tensor_list("clip_grad_norm_", args.parameters)
  check.range("clip_grad_norm_: max_norm", args.max_norm, 0)
  local norm = shards.gradient_norm(parameters, args.norm_type == "inf" and math.huge or args.norm_type)
  if args.error_if_nonfinite and norm:item() * 0 ~= 0 then
    check.fail("clip_grad_norm_: the gradients' norm is %s, so they cannot be clipped", tostring(norm:item()))
  end
  operators.scale_gradients(parameters, (args.max_norm / (norm + 1e-6)):clamp({ max = 1 }))
  return norm
end

local read_value = check.signature("clip_grad_value_", "parameters clip_value")

---Clamps each element of the gradients to the range from `-clip_value` to `clip_value`.
---
---    nn.utils.clip_grad_value_(model:parameters(), 0.5)
---@param ... any parameters, clip_value
function utils.clip_grad_value_(...)
  local args = read_value(...)
  check.range("clip_grad_value_: clip_value", args.clip_value, 0)
  operators.clamp_gradients(tensor_list("clip_grad_value_", args.parameters), args.clip_value)
end

return utils
