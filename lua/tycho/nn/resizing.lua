---Layers that pool, upsample or cut images into windows. Each keeps its settings as fields and hands them to one function.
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
  elseif name == "upscale_factor" or name == "downscale_factor" or name == "groups" then
    check.positive_integer(owner .. name, value)
  end
end

---@param name string
---@param signature string As for `check.signature`.
---@param defaults table<string, any>
---@param forward fun(self: table, x: tycho.Tensor, ...: any): tycho.Tensor, tycho.Tensor?
---@param dims? integer
---@return tycho.nn.Module
local function define(name, signature, defaults, forward, dims)
  local read, class = check.signature("nn." .. name, signature, defaults), Module:extend(name)
  local shown = signature:gsub("([%w_]+)%?", function(setting)
    return setting .. "=" .. tostring(defaults[setting])
  end)
  class.forward = forward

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
    return spatial.describe(self, shown)
  end

  return class
end

local function max_pool(dims)
  local pool, signature =
    F["max_pool" .. dims .. "d"], "kernel_size stride? padding? dilation? return_indices? ceil_mode?"
  local defaults = { padding = 0, dilation = 1, return_indices = false, ceil_mode = false }
  return define("MaxPool" .. dims .. "d", signature, defaults, function(self, x)
    return pool(
      x,
      self.kernel_size,
      self.stride,
      self.padding,
      self.dilation,
      self.ceil_mode,
      self.return_indices
    )
  end, dims)
end

local function avg_pool(dims)
  local pool, signature =
    F["avg_pool" .. dims .. "d"], "kernel_size stride? padding? ceil_mode? count_include_pad?"
  local defaults = { padding = 0, ceil_mode = false, count_include_pad = true }
  signature = signature .. (dims > 1 and " divisor_override?" or "")
  return define("AvgPool" .. dims .. "d", signature, defaults, function(self, x)
    return pool(
      x,
      self.kernel_size,
      self.stride,
      self.padding,
      self.ceil_mode,
      self.count_include_pad,
      self.divisor_override
    )
  end, dims)
end

local function adaptive_max_pool(dims)
  local pool, defaults = F["adaptive_max_pool" .. dims .. "d"], { return_indices = false }
  return define("AdaptiveMaxPool" .. dims .. "d", "output_size return_indices?", defaults, function(self, x)
    return pool(x, self.output_size, self.return_indices)
  end, dims)
end

local function adaptive_avg_pool(dims)
  local pool = F["adaptive_avg_pool" .. dims .. "d"]
  return define("AdaptiveAvgPool" .. dims .. "d", "output_size", {}, function(self, x)
    return pool(x, self.output_size)
  end, dims)
end

---The largest value of each window of [batch, channels, length].
---
---    nn.MaxPool1d(2)(ty.randn(8, 3, 10))
layers.MaxPool1d = max_pool(1)

---The largest value of each window of [batch, channels, height, width].
---
---    nn.MaxPool2d(2)(ty.randn(8, 3, 10, 10))
layers.MaxPool2d = max_pool(2)

---The largest value of each window of [batch, channels, depth, height, width].
---
---    nn.MaxPool3d(2)(ty.randn(8, 3, 4, 4, 4))
layers.MaxPool3d = max_pool(3)

---The mean of each window of [batch, channels, length].
---
---    nn.AvgPool1d(2)(ty.randn(8, 3, 10))
layers.AvgPool1d = avg_pool(1)

---The mean of each window of [batch, channels, height, width].
---
---    nn.AvgPool2d(2)(ty.randn(8, 3, 10, 10))
layers.AvgPool2d = avg_pool(2)

---The mean of each window of [batch, channels, depth, height, width].
---
---    nn.AvgPool3d(2)(ty.randn(8, 3, 4, 4, 4))
layers.AvgPool3d = avg_pool(3)

---Max pooling of [batch, channels, length] to a given size.
---
---    nn.AdaptiveMaxPool1d(2)(ty.randn(8, 3, 10))
layers.AdaptiveMaxPool1d = adaptive_max_pool(1)

---Max pooling of [batch, channels, height, width] to a given size.
---
---    nn.AdaptiveMaxPool2d(2)(ty.randn(8, 3, 10, 10))
layers.AdaptiveMaxPool2d = adaptive_max_pool(2)

---Max pooling of [batch, channels, depth, height, width] to a given size.
---
---    nn.AdaptiveMaxPool3d(2)(ty.randn(8, 3, 4, 4, 4))
layers.AdaptiveMaxPool3d = adaptive_max_pool(3)

---Average pooling of [batch, channels, length] to a given size.
---
---    nn.AdaptiveAvgPool1d(1)(ty.randn(8, 3, 10))
layers.AdaptiveAvgPool1d = adaptive_avg_pool(1)

---Average pooling of [batch, channels, height, width] to a given size.
---
---    nn.AdaptiveAvgPool2d(1)(ty.randn(8, 3, 10, 10))
layers.AdaptiveAvgPool2d = adaptive_avg_pool(2)

---Average pooling of [batch, channels, depth, height, width] to a given size.
---
---    nn.AdaptiveAvgPool3d(1)(ty.randn(8, 3, 4, 4, 4))
layers.AdaptiveAvgPool3d = adaptive_avg_pool(3)

---Resizes sequences, images or volumes, as `F.interpolate` does.
---
---    nn.Upsample({ scale_factor = 2, mode = "bilinear" })(ty.rand(1, 3, 4, 4))
layers.Upsample = define(
  "Upsample",
  "size? scale_factor? mode? align_corners? recompute_scale_factor?",
  { mode = "nearest" },
  function(self, x)
    return F.interpolate(
      x,
      self.size,
      self.scale_factor,
      self.mode,
      self.align_corners,
      self.recompute_scale_factor
    )
  end
)

---Trades channels for resolution.
---
---    nn.PixelShuffle(2)(ty.rand(1, 12, 4, 4))
layers.PixelShuffle = define("PixelShuffle", "upscale_factor", {}, function(self, x)
  return F.pixel_shuffle(x, self.upscale_factor)
end)

---Trades resolution for channels.
---
---    nn.PixelUnshuffle(2)(ty.rand(1, 3, 4, 4))
layers.PixelUnshuffle = define("PixelUnshuffle", "downscale_factor", {}, function(self, x)
  return F.pixel_unshuffle(x, self.downscale_factor)
end)

local function max_unpool(dims)
  local unpool, read_call =
    F["max_unpool" .. dims .. "d"], check.signature("forward", "input indices output_size?")
  return define(
    "MaxUnpool" .. dims .. "d",
    "kernel_size stride? padding?",
    { padding = 0 },
    function(self, ...)
      local args = read_call(...)
      return unpool(args.input, args.indices, self.kernel_size, self.stride, self.padding, args.output_size)
    end,
    dims
  )
end

---Puts what `MaxPool1d` gave back at its positions, among zeros.
---
---    nn.MaxUnpool1d(2)(nn.MaxPool1d(2, { return_indices = true })(ty.randn(1, 3, 4)))
layers.MaxUnpool1d = max_unpool(1)

---Puts what `MaxPool2d` gave back at its positions, among zeros.
---
---    nn.MaxUnpool2d(2)(nn.MaxPool2d(2, { return_indices = true })(ty.randn(1, 3, 4, 4)))
layers.MaxUnpool2d = max_unpool(2)

---Puts what `MaxPool3d` gave back at its positions, among zeros.
---
---    nn.MaxUnpool3d(2)(nn.MaxPool3d(2, { return_indices = true })(ty.randn(1, 3, 4, 4, 4)))
layers.MaxUnpool3d = max_unpool(3)

local patches, patch_defaults =
  "kernel_size dilation? padding? stride?", { dilation = 1, padding = 0, stride = 1 }

---The windows of images as columns, as `F.unfold` gives them.
---
---    nn.Unfold(4, { stride = 4 })(ty.randn(1, 3, 8, 8))
layers.Unfold = define("Unfold", patches, patch_defaults, function(self, x)
  return F.unfold(x, self.kernel_size, self.dilation, self.padding, self.stride)
end, 2)

---Adds such columns up into images.
---
---    nn.Fold(8, 4, { stride = 4 })(ty.randn(1, 48, 4))
layers.Fold = define("Fold", "output_size " .. patches, patch_defaults, function(self, x)
  return F.fold(x, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
end, 2)

---Deals the channels out so that neighbours come from different groups.
---
---    nn.ChannelShuffle(2)(ty.rand(1, 6, 4, 4))
layers.ChannelShuffle = define("ChannelShuffle", "groups", {}, function(self, x)
  return F.channel_shuffle(x, self.groups)
end)

return layers
