---Layers whose weight is computed from other parameters before each call.
local check = require("tycho.check")
local F = require("tycho.nn.functional")
local hooks = require("tycho.nn.hooks")
local recording = require("tycho.recording")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

---@class tycho.nn.weight_norms
local norms = {}

---The settings of the weight that each hook looks after. A module's clone has the same hooks.
---@type table<function, table>
local settings_of = setmetatable({}, { __mode = "k" })

local function plain_parameter(owner, module, name)
  module = tree.checked_module(module, owner .. ": module")
  local weight = module[name]
  if not (check.is_tensor(weight) and ty.is_parameter(weight)) then
    check.fail(
      "%s: %s has no parameter %s, or it is normalised already",
      owner,
      module:title(),
      check.describe(name)
    )
  end
  return weight
end

local function in_evaluation(module, settings)
  return ty.no_grad(settings.compute, setmetatable({ training = false }, { __index = module }), settings)
end

-- Replaces the parameter `settings.name` by what `settings.compute` gives.
local function derive(module, settings)
  local name, latest = settings.name, settings.name .. "_latest"
  module:register_buffer(latest, module[name]:detach():clone(), false)
  module:register_buffer(name, module[latest], false)
  module[name] = module[latest]
  local function before(called)
    if recording.is_export() then -- the file gets the weight as a constant
      return recording.outside(function()
        called[latest]:copy_(in_evaluation(called, settings))
      end)
    end
    called[name] = settings.compute(called, settings)
    called[latest]:copy_(called[name]:detach())
  end
  -- Between calls the field holds the same tensor and no tape, so `ty.compile` sees no change.
  local function after(called)
    called[name] = called[latest]
  end
  module:register_forward_pre_hook(before)
  module:register_forward_hook(after)
  settings_of[before], settings_of[after] = settings, settings
end

local read_removal = check.signature("removing a norm", "module name?", { name = "weight" })

-- Makes the weight a parameter again, with the value that it has in evaluation.
local function settle(owner, compute, suffixes, ...)
  local args, found = read_removal(...), nil
  local module, name = args.module, args.name
  module = tree.checked_module(module, owner .. ": module")
  hooks.remove(module, function(hook)
    local settings = settings_of[hook]
    local matches = settings and settings.name == name and settings.compute == compute
    found = matches and settings or found
    return matches
  end)
  if not found then
    check.fail("%s: %s of %s has no such norm", owner, check.describe(name), module:title())
  end
  local weight = in_evaluation(module, found)
  local is_trained = module[name .. suffixes:match("%S+")].requires_grad
  for suffix in (suffixes .. " _latest"):gmatch("%S+") do
    module[name .. suffix] = nil
  end
  module:register_buffer(name, weight) -- which lets the name into state_dict again
  module[name] = ty.parameter(weight, is_trained)
  return module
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
function norms.spectral_norm(...)
  local settings = read_spectral(...)
  local module, name = settings.module, settings.name
  local weight = plain_parameter("spectral_norm", module, name)
  check.positive_integer("spectral_norm: n_power_iterations", settings.n_power_iterations)
  settings.dim = settings.dim or module.class_name:find("^ConvTranspose") and 2 or 1
  settings.module, settings.compute = nil, spectrally_normalized
  local rows, options = weight:size(settings.dim), { dtype = weight.dtype, device = weight.device }
  module[name .. "_orig"] = weight
  derive(module, settings)
  module[name .. "_u"] = ty.buffer(F.normalize(ty.randn({ rows }, options), 2, 1, settings.eps))
  module[name .. "_v"] =
    ty.buffer(F.normalize(ty.randn({ weight:numel() / rows }, options), 2, 1, settings.eps))
  return module
end

---Undoes `spectral_norm`: the normalised weight becomes the parameter.
---
---    nn.utils.remove_spectral_norm(nn.utils.spectral_norm(nn.Linear(16, 1)))
---@param ... any module, name
---@return tycho.nn.Module module
function norms.remove_spectral_norm(...)
  return settle("remove_spectral_norm", spectrally_normalized, "_orig _u _v", ...)
end

-- The length of each slice along `dim`, or of the whole for `false`, in float32 or float64.
local function lengths(weight, dim)
  local wide, others = weight.dtype == "float64" and weight or weight:float(), {}
  for d = 1, dim and weight:dim() or 0 do
    others[#others + 1] = d ~= dim and d - weight:dim() - 1 ~= dim and d or nil
  end
  return not dim and wide:norm() or others[1] and wide:norm(2, others, true) or wide:abs()
end

local function scaled_direction(module, settings)
  local v = module[settings.name .. "_v"]
  return (v * (module[settings.name .. "_g"] / lengths(v, settings.dim))):to(v.dtype)
end

local read_weight = check.signature("weight_norm", "module name? dim?", { name = "weight", dim = 1 })

---Makes a layer learn the length of each slice of its weight along `dim` apart from its direction, as the parameters
---`weight_g` and `weight_v`. With `dim` false, the whole weight has one length.
---
---    local layer = nn.utils.weight_norm(nn.Conv1d(16, 32, 3))
---@param ... any module, name, dim
---@return tycho.nn.Module module
function norms.weight_norm(...)
  local settings = read_weight(...)
  local module, name, dim = settings.module, settings.name, settings.dim
  local weight = plain_parameter("weight_norm", module, name)
  local fits = dim == false
    or type(dim) == "number" and dim % 1 == 0 and dim ~= 0 and math.abs(dim) <= weight:dim()
  check.that(fits, "weight_norm: dim", "a dimension of the weight, or false", dim)
  settings.module, settings.compute = nil, scaled_direction
  module[name .. "_g"] = ty.parameter(lengths(weight:detach(), dim):to(weight.dtype), weight.requires_grad)
  module[name .. "_v"] = weight
  derive(module, settings)
  return module
end

---Undoes `weight_norm`, which saves its work in inference.
---
---    nn.utils.remove_weight_norm(nn.utils.weight_norm(nn.Conv1d(16, 32, 3)))
---@param ... any module, name
---@return tycho.nn.Module module
function norms.remove_weight_norm(...)
  return settle("remove_weight_norm", scaled_direction, "_v _g", ...)
end

return norms
