---Normalisation layers.
local check = require("tycho.check")
local compensation = require("tycho.support.compensation")
local deferred = require("tycho.nn.deferred")
local F = require("tycho.nn.functional")
local job = require("tycho.support.job")
local Module = require("tycho.nn.module")
local recording = require("tycho.recording")
local stateless = require("tycho.nn.stateless")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

---@class tycho.nn.Norm: tycho.nn.Module
---@field weight? tycho.Tensor Starts at 1.
---@field bias? tycho.Tensor Starts at 0.
---@field eps? number
local Norm = Module:extend("Norm")

local function set_up(self, args, shape, has_weight, has_bias)
  local owner, options = "nn." .. self.class_name, { device = args.device, dtype = args.dtype }
  check.range(owner .. ": eps", args.eps or 0, 0)
  check.type(owner .. ": the switch for a weight", has_weight, "boolean")
  self.eps = args.eps
  self.weight = has_weight and deferred.parameter(shape, options, 1) or nil
  self.bias = has_weight and has_bias and deferred.parameter(shape, options, 0) or nil
end

function Norm:reset_parameters()
  if self.weight then
    self.weight:detach():fill_(1)
  end
  if self.bias then
    self.bias:detach():zero_()
  end
end

-- ---- Over the last dimensions ----

local function set_up_trailing(self, args, has_bias)
  local given = args.normalized_shape
  given = type(given) == "table" and given or { given }
  check.list(("nn.%s: normalized_shape"):format(self.class_name), given)
  self.normalized_shape = { unpack(given) }
  for d = 1, math.max(#self.normalized_shape, 1) do
    check.positive_integer(
      ("nn.%s: a size in normalized_shape"):format(self.class_name),
      self.normalized_shape[d]
    )
  end
  set_up(self, args, self.normalized_shape, args.elementwise_affine, has_bias)
end

local function trailing_sizes(self)
  return table.concat(self.normalized_shape, " x ")
end

---Gives the last dimensions mean 0 and variance 1, then applies a learned scale and shift.
---
---    local y = nn.LayerNorm(16)(ty.randn(2, 5, 16))
---@class tycho.nn.LayerNorm: tycho.nn.Norm
---@field normalized_shape integer[]
local LayerNorm = Norm:extend("LayerNorm")
LayerNorm.extra_repr = trailing_sizes

local read_layer = check.signature(
  "nn.LayerNorm",
  "normalized_shape eps? elementwise_affine? bias? * device? dtype?",
  { eps = 1e-5, elementwise_affine = true, bias = true }
)

---@param ... any normalized_shape, eps, elementwise_affine, bias
function LayerNorm:init(...)
  local args = read_layer(...)
  set_up_trailing(self, args, args.bias)
end

---@param x tycho.Tensor
---@return tycho.Tensor
function LayerNorm:forward(x)
  return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)
end

---Divides the last dimensions by their root mean square, then applies a learned scale.
---
---    nn.RMSNorm(4)(ty.randn(2, 4))
---@class tycho.nn.RMSNorm: tycho.nn.Norm
---@field normalized_shape integer[]
local RMSNorm = Norm:extend("RMSNorm")
RMSNorm.extra_repr = trailing_sizes

local read_rms = check.signature(
  "nn.RMSNorm",
  "normalized_shape eps? elementwise_affine? * device? dtype?",
  { elementwise_affine = true }
)

---@param ... any normalized_shape, eps, elementwise_affine
function RMSNorm:init(...)
  set_up_trailing(self, read_rms(...), false)
end

---@param x tycho.Tensor
---@return tycho.Tensor
function RMSNorm:forward(x)
  return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)
end

-- ---- Over channels ----

---Standardises each group of channels in each sample, then scales and shifts each channel.
---
---    nn.GroupNorm(2, 4)(ty.randn(8, 4, 5))
---@class tycho.nn.GroupNorm: tycho.nn.Norm
---@field num_groups integer
---@field num_channels integer
local GroupNorm = Norm:extend("GroupNorm")

local read_group = check.signature(
  "nn.GroupNorm",
  "num_groups num_channels eps? affine? * device? dtype?",
  { eps = 1e-5, affine = true }
)

---@param ... any num_groups, num_channels, eps, affine
function GroupNorm:init(...)
  local args = read_group(...)
  check.positive_integer("nn.GroupNorm: num_groups", args.num_groups)
  check.positive_integer("nn.GroupNorm: num_channels", args.num_channels)
  if args.num_channels % args.num_groups ~= 0 then
    check.fail("nn.GroupNorm: %d channels cannot form %d equal groups", args.num_channels, args.num_groups)
  end
  self.num_groups, self.num_channels = args.num_groups, args.num_channels
  set_up(self, args, { args.num_channels }, args.affine, true)
end

---@param x tycho.Tensor Shape [batch, num_channels, ...].
---@return tycho.Tensor
function GroupNorm:forward(x)
  return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
end

---@return string
function GroupNorm:extra_repr()
  return ("%d in %d groups"):format(self.num_channels, self.num_groups)
end

---A norm that can keep running statistics for each channel, to use in evaluation.
---@class tycho.nn.RunningNorm: tycho.nn.Norm
---@field num_features integer
---@field momentum number|false With false, batch norm averages all batches equally.
---@field running_mean? tycho.Tensor
---@field running_var? tycho.Tensor
---@field num_batches_tracked? tycho.Tensor
---@field input_layout string
---@field _is_synchronized? boolean
local RunningNorm = Norm:extend("RunningNorm")

-- Half precision would round their small steps away.
RunningNorm._float32_buffers = { running_mean = true, running_var = true }

local function set_up_running(self, args)
  local owner = "nn." .. self.class_name
  check.positive_integer(owner .. ": num_features", args.num_features)
  check.range(owner .. ": momentum", args.momentum or 0, 0, 1)
  check.type(owner .. ": track_running_stats", args.track_running_stats, "boolean")
  self.num_features, self.momentum = args.num_features, args.momentum
  set_up(self, args, { args.num_features }, args.affine, true)
  if args.track_running_stats then
    local options =
      { device = args.device, dtype = compensation.is_half(args.dtype) and "float32" or args.dtype }
    self.running_mean = ty.buffer(ty.zeros({ args.num_features }, options))
    self.running_var = ty.buffer(ty.ones({ args.num_features }, options))
    self.num_batches_tracked = ty.buffer(ty.zeros({}, { device = args.device, dtype = "int64" }))
  end
end

function RunningNorm:reset_running_stats()
  if self.running_mean then
    self.running_mean:zero_()
    self.running_var:fill_(1)
    self.num_batches_tracked:zero_()
  end
end

function RunningNorm:reset_parameters()
  self:reset_running_stats()
  Norm.reset_parameters(self)
end

---@return string
function RunningNorm:extra_repr()
  return tostring(self.num_features)
end

-- Statistics can also become half precision by assignment, or when a model is loaded into that dtype.
local function widen_statistics(self)
  for name in pairs(self._float32_buffers) do
    self[name].data = self[name]:detach():float()
  end
end

local function running_mean_of(self)
  local mean = self.running_mean
  if mean and self.training and compensation.is_half(mean.dtype) then
    recording.outside(widen_statistics, self)
  end
  return mean
end

local function checked_rank(self, x, lowest, highest)
  check.tensor("the input", x)
  local rank = x:dim()
  if rank < lowest or rank > highest then
    check.fail("input must be %s, got %s", self.input_layout, check.describe(x))
  end
  return rank
end

local function running_norm(name, input_layout, by_default)
  local class = RunningNorm:extend(name)
  class.input_layout = input_layout
  local read = check.signature(
    "nn." .. name,
    "num_features eps? momentum? affine? track_running_stats? * device? dtype?",
    { eps = 1e-5, momentum = 0.1, affine = by_default, track_running_stats = by_default }
  )
  function class:init(...)
    set_up_running(self, read(...))
  end
  return class
end

local function batch_norm(name, input_layout, lowest, highest)
  local class = running_norm(name, input_layout, true)
  function class:forward(x)
    checked_rank(self, x, lowest, highest)
    local mean, counter = running_mean_of(self), self.training and self.num_batches_tracked
    local momentum = self.momentum or counter and 1 / (counter + 1):to("float64") or 0
    local var, weight, bias, eps = self.running_var, self.weight, self.bias, self.eps
    local y = self._is_synchronized
        and self.training
        and job.size() > 1
        and require("tycho.nn.sync_batch_norm")(x, mean, var, weight, bias, momentum, eps)
      or F.batch_norm(x, mean, var, weight, bias, self.training or not mean, momentum, eps)
    if counter then
      counter:add_(1)
    end
    return y
  end
  return class
end

local function instance_norm(name, input_layout, rank)
  local class = running_norm(name, input_layout, false)
  function class:forward(x)
    if checked_rank(self, x, rank - 1, rank) < rank then
      return class.forward(self, x:unsqueeze(1)):squeeze(1)
    end
    local mean, momentum = running_mean_of(self), self.momentum or 0
    return F.instance_norm(
      x,
      mean,
      self.running_var,
      self.weight,
      self.bias,
      self.training or not mean,
      momentum,
      self.eps
    )
  end
  return class
end

local layers = { LayerNorm = LayerNorm, RMSNorm = RMSNorm, GroupNorm = GroupNorm }

---Batch norm of vectors or sequences; see `BatchNorm2d`.
---
---    nn.BatchNorm1d(4)(ty.randn(2, 4))
layers.BatchNorm1d = batch_norm("BatchNorm1d", "[batch, channels] or [batch, channels, length]", 2, 3)

---Standardises each channel over the batch in training, and by running statistics in evaluation.
---
---    local y = nn.BatchNorm2d(3)(ty.randn(8, 3, 4, 4))
layers.BatchNorm2d = batch_norm("BatchNorm2d", "[batch, channels, height, width]", 4, 4)

---Batch norm of volumes; see `BatchNorm2d`.
---
---    nn.BatchNorm3d(3)(ty.randn(8, 3, 2, 4, 4))
layers.BatchNorm3d = batch_norm("BatchNorm3d", "[batch, channels, depth, height, width]", 5, 5)

---Batch norm of any number of dimensions that, in training, takes its statistics over the batches of all ranks of
---`ty.dist`. Their sizes may differ.
---
---    nn.SyncBatchNorm(3)(ty.randn(8, 3, 4, 4))
layers.SyncBatchNorm = batch_norm("SyncBatchNorm", "[batch, channels, ...]", 2, math.huge)
layers.SyncBatchNorm._is_synchronized = true

---Makes each batch norm of a module a `SyncBatchNorm`, in place.
---
---    nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
---@param module any
---@return any module
function layers.SyncBatchNorm.convert_sync_batchnorm(module, ...)
  tree.checked_module(module, "convert_sync_batchnorm: module")
  check.no_more("convert_sync_batchnorm", ...)
  for _, layer in ipairs(module:modules()) do
    for _, class in ipairs({ layers.BatchNorm1d, layers.BatchNorm2d, layers.BatchNorm3d }) do
      if getmetatable(layer) == class then
        setmetatable(layer, layers.SyncBatchNorm)
      elseif layer:is_a(class) then -- a subclass keeps its own methods
        layer._is_synchronized = true
      end
    end
  end
  return module
end

---Instance norm of sequences; see `InstanceNorm2d`.
---
---    nn.InstanceNorm1d(3)(ty.randn(8, 3, 4))
layers.InstanceNorm1d = instance_norm("InstanceNorm1d", "[batch, channels, length]", 3)

---Standardises each channel of each image.
---
---    nn.InstanceNorm2d(3)(ty.randn(8, 3, 4, 4))
layers.InstanceNorm2d = instance_norm("InstanceNorm2d", "[batch, channels, height, width]", 4)

---Instance norm of volumes; see `InstanceNorm2d`.
---
---    nn.InstanceNorm3d(3)(ty.randn(8, 3, 2, 4, 4))
layers.InstanceNorm3d = instance_norm("InstanceNorm3d", "[batch, channels, depth, height, width]", 5)

---Damps each element by the energy of `size` neighbouring channels.
---
---    nn.LocalResponseNorm(3)(ty.randn(8, 6, 4, 4))
layers.LocalResponseNorm = stateless.layer(
  "LocalResponseNorm",
  "size alpha? beta? k?",
  { alpha = 1e-4, beta = 0.75, k = 1 },
  function(self, x)
    return F.local_response_norm(x, self.size, self.alpha, self.beta, self.k)
  end,
  function(args, owner)
    check.positive_integer(owner .. ": size", args.size)
  end
)

return layers
