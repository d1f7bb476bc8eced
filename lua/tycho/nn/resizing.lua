---Pooling and upsampling layers. Each keeps its settings as fields and hands them to one function.
local check = require("tycho.check")
local F = require("tycho.nn.functional")
local Module = require("tycho.nn.module")
local spatial = require("tycho.nn.spatial")

---@type table<string, tycho.nn.Module>
local layers = {}

local least_of = { kernel_size = 1, stride = 1, dilation = 1, output_size = 1, padding = 0 }
local is_switch = { ceil_mode = true, return_indices = true, count_include_pad = true, align_corners = true }

---@param owner string
---@param name string
---@param value any
---@param dims? integer
local function check_setting(owner, name, value, dims)
  if dims and least_of[name] then
    spatial.list(owner .. name, value, dims, least_of[name])
  elseif is_switch[name] then
    check.type(owner .. name, value, "boolean")
  elseif name == "upscale_factor" or name == "downscale_factor" then
    check.positive_integer(owner .. name, value)
  end
end

---@param name string
---@param signature string As for `check.signature`.
---@param forward fun(self: table, x: tycho.Tensor): tycho.Tensor, tycho.Tensor?
---@param dims? integer
local function define(name, signature, forward, dims)
  local read, class = check.signature("nn." .. name, signature), Module:extend(name)
  layers[name], class.forward = class, forward

  ---@param ... any
  function class:init(...)
    local args = read(...)
    for setting in signature:gmatch("[%w_]+") do
      if args[setting] ~= nil then
        check_setting("nn." .. name .. ": ", setting, args[setting], dims)
        self[setting] = args[setting]
      end
    end
  end

  ---@return string
  function class:extra_repr()
    return spatial.describe(self, (signature:gsub("%?", "")))
  end
end

for dims = 1, 3 do
  local max_pool, avg_pool = F["max_pool" .. dims .. "d"], F["avg_pool" .. dims .. "d"]
  local adaptive_max, adaptive_avg =
    F["adaptive_max_pool" .. dims .. "d"], F["adaptive_avg_pool" .. dims .. "d"]
  local windows, divisor = "kernel_size stride? padding? ", dims > 1 and " divisor_override?" or ""

  define("MaxPool" .. dims .. "d", windows .. "dilation? return_indices? ceil_mode?", function(self, x)
    return max_pool(
      x,
      self.kernel_size,
      self.stride,
      self.padding,
      self.dilation,
      self.ceil_mode,
      self.return_indices
    )
  end, dims)

  define("AvgPool" .. dims .. "d", windows .. "ceil_mode? count_include_pad?" .. divisor, function(self, x)
    local options = { count_include_pad = self.count_include_pad, divisor_override = self.divisor_override }
    return avg_pool(x, self.kernel_size, self.stride, self.padding, self.ceil_mode, options)
  end, dims)

  define("AdaptiveMaxPool" .. dims .. "d", "output_size return_indices?", function(self, x)
    return adaptive_max(x, self.output_size, self.return_indices)
  end, dims)

  define("AdaptiveAvgPool" .. dims .. "d", "output_size", function(self, x)
    return adaptive_avg(x, self.output_size)
  end, dims)
end

define("Upsample", "size? scale_factor? mode? align_corners? recompute_scale_factor?", function(self, x)
  return F.interpolate(
    x,
    self.size,
    self.scale_factor,
    self.mode,
    self.align_corners,
    self.recompute_scale_factor
  )
end)

define("PixelShuffle", "upscale_factor", function(self, x)
  return F.pixel_shuffle(x, self.upscale_factor)
end)

define("PixelUnshuffle", "downscale_factor", function(self, x)
  return F.pixel_unshuffle(x, self.downscale_factor)
end)

return layers
