---`nn.utils`: gradient clipping and spectral norm.
local check = require("tycho.check")
local F = require("tycho.nn.functional")
local Module = require("tycho.nn.module")
local operators = require("tycho.native").operators
local shards = require("tycho.support.shards")
local ty = require("tycho")

---@class tycho.nn.utils
local utils = {}

local function tensor_list(owner, parameters)
  local list = check.is_tensor(parameters) and { parameters } or parameters
  local fits = type(list) == "table" and not getmetatable(list) and check.is_tensor(list[1])
  check.that(fits, owner .. ": parameters", "a list of tensors, such as model:parameters()", parameters)
  check.list(owner .. ": parameters", list)
  local parts = {}
  for i, x in ipairs(shards.is_active and list or {}) do
    parts[i] = shards.part(x)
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

-- The weight divided by its largest singular value, whose vectors are refined in training.
local function spectrally_normalized(module, settings)
  local name = settings.name
  local weight, u, v = module[name .. "_orig"], module[name .. "_u"], module[name .. "_v"]
  local matrix = weight:movedim(settings.dim, 1):reshape(#u, #v)
  for _ = 1, module.training and settings.n_power_iterations or 0 do
    v:copy_(F.normalize(u:matmul(matrix:detach()), 2, 1, settings.eps))
    u:copy_(F.normalize(matrix:detach():matmul(v), 2, 1, settings.eps))
  end
  -- Copies, as a second call before backward overwrites the vectors.
  return weight / (u:clone() * matrix:matmul(v:clone())):sum()
end

local read_spectral = check.signature(
  "spectral_norm",
  "module name? n_power_iterations? eps? dim?",
  { name = "weight", n_power_iterations = 1, eps = 1e-12 }
)

---Makes a layer divide its weight by the weight's largest singular value before each call. The parameter is then
---`weight_orig`, beside the buffers `weight_u` and `weight_v`.
---
---    local critic = nn.utils.spectral_norm(nn.Linear(16, 1))
---@param ... any module, name, n_power_iterations, eps, dim
---@return tycho.nn.Module module
function utils.spectral_norm(...)
  local settings = read_spectral(...)
  local module, name = settings.module, settings.name
  check.that(Module.is_module(module), "spectral_norm: module", "a module", module)
  check.positive_integer("spectral_norm: n_power_iterations", settings.n_power_iterations)
  local weight = module[name]
  if not (check.is_tensor(weight) and ty.is_parameter(weight)) then
    check.fail(
      "spectral_norm: %s has no parameter %s, or it is normalised already",
      module:title(),
      check.describe(name)
    )
  end
  settings.module, settings.dim = nil, settings.dim or module.class_name:find("^ConvTranspose") and 2 or 1
  local rows, options = weight:size(settings.dim), { dtype = weight.dtype, device = weight.device }
  local latest = name .. "_latest"
  module[name .. "_orig"] = weight
  module:register_buffer(latest, weight:detach():clone(), false)
  module:register_buffer(name, module[latest], false)
  module[name] = module[latest]
  module[name .. "_u"] = ty.buffer(F.normalize(ty.randn({ rows }, options), 2, 1, settings.eps))
  module[name .. "_v"] =
    ty.buffer(F.normalize(ty.randn({ weight:numel() / rows }, options), 2, 1, settings.eps))
  module:register_forward_pre_hook(function(called)
    called[name] = spectrally_normalized(called, settings)
    called[latest]:copy_(called[name]:detach())
  end)
  -- Between calls the field holds the same tensor and no tape, so `ty.compile` sees no change.
  module:register_forward_hook(function(called)
    called[name] = called[latest]
  end)
  return module
end

return utils
