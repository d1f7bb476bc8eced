local check = require("tycho.check")
local F = require("tycho.nn.functional")
local Module = require("tycho.nn.module")
local spatial = require("tycho.nn.spatial")
local ty = require("tycho")

---What convolutions and transposed convolutions of any number of dimensions share.
---@class tycho.nn.Conv: tycho.nn.Module
---@field weight tycho.Tensor [out, in / groups, kernel...] or, transposed, [in, out / groups, kernel...].
---@field bias? tycho.Tensor
---@field in_channels integer
---@field out_channels integer
---@field kernel_size integer[]
---@field stride integer[]
---@field dilation integer[]
---@field padding integer[]|"same"|"valid"
---@field output_padding? integer[]
---@field padding_mode string
---@field groups integer
local Conv = Module:extend("Conv")

local defaults = { stride = 1, padding = 0, dilation = 1, groups = 1, bias = true, padding_mode = "zeros" }

---Channels-last in memory, as the kernels want it.
---@param first integer
---@param second integer
---@param kernel_size integer[]
---@param options table
---@return tycho.Tensor
local function empty_weight(first, second, kernel_size, options)
  local shape, order = { first, unpack(kernel_size) }, { 1, #kernel_size + 2 }
  shape[#shape + 1] = second
  for d = 1, #kernel_size do
    order[d + 2] = d + 1
  end
  return ty.empty(shape, options):permute(order):detach()
end

---@param layer tycho.nn.Conv
---@param owner string
---@param args table<string, any>
---@param dims integer
---@param transposed boolean
local function set_up(layer, owner, args, dims, transposed)
  for _, name in ipairs({ "in_channels", "out_channels", "groups" }) do
    check.positive_integer(owner .. name, args[name])
    layer[name] = args[name]
  end
  local inputs, outputs, groups = args.in_channels, args.out_channels, args.groups
  if inputs % groups ~= 0 or outputs % groups ~= 0 then
    check.fail(
      "%sgroups (%d) must divide in_channels (%d) and out_channels (%d)",
      owner,
      groups,
      inputs,
      outputs
    )
  end
  for _, name in ipairs({ "kernel_size", "stride", "dilation" }) do
    layer[name] = spatial.list(owner .. name, args[name], dims, 1)
  end
  if type(args.padding) == "string" and not transposed then
    check.one_of(owner .. "padding", args.padding, { "same", "valid" })
    local stride = spatial.format(layer.stride)
    if args.padding == "same" and stride ~= "1" then
      check.fail('%spadding "same" needs a stride of 1, got %s; give the padding as numbers', owner, stride)
    end
    layer.padding = args.padding
  else
    layer.padding = spatial.list(owner .. "padding", args.padding, dims, 0)
  end
  local modes = transposed and { "zeros" } or { "zeros", "reflect", "replicate", "circular" }
  check.one_of(owner .. "padding_mode", args.padding_mode, modes)
  check.type(owner .. "bias", args.bias, "boolean")
  layer.padding_mode = args.padding_mode

  local options = { device = args.device, dtype = args.dtype }
  local first, second = transposed and inputs or outputs, (transposed and outputs or inputs) / groups
  layer.weight = ty.parameter(empty_weight(first, second, layer.kernel_size, options))
  layer.bias = args.bias and ty.parameter(ty.empty({ outputs }, options)) or nil
  layer:reset_parameters()
end

function Conv:reset_parameters()
  local bound = math.sqrt(self.weight:size(1) / self.weight:numel())
  self.weight:detach():uniform_(-bound, bound)
  if self.bias then
    self.bias:detach():uniform_(-bound, bound)
  end
end

---@return string
function Conv:extra_repr()
  local settings = "kernel_size stride=1 padding=0 output_padding=0 dilation=1 groups=1 padding_mode=zeros"
  local channels = ("%d -> %d, "):format(self.in_channels, self.out_channels)
  return channels .. spatial.describe(self, settings) .. (self.bias and "" or ", no bias")
end

---The padding as `F.pad` takes it: before and after, last dimension first.
---@param layer tycho.nn.Conv
---@return integer[]
local function margins(layer)
  local list = {}
  for d = #layer.kernel_size, 1, -1 do
    local total = layer.padding == "same" and layer.dilation[d] * (layer.kernel_size[d] - 1)
      or 2 * layer.padding[d]
    list[#list + 1] = math.floor(total / 2)
    list[#list + 1] = math.ceil(total / 2)
  end
  return list
end

---The output padding that gives a transposed convolution's result the last sizes of `output_size`.
---@param layer tycho.nn.Conv
---@param x tycho.Tensor
---@param output_size integer[]
---@return integer[]
local function padding_to_reach(layer, x, output_size)
  local dims, extra = #layer.kernel_size, {}
  local fits = type(output_size) == "table" and (#output_size == dims or #output_size == x:dim())
  check.that(fits, "output_size", ("a list of %d or %d sizes"):format(dims, x:dim()), output_size)
  for d = 1, dims do
    local reach = layer.dilation[d] * (layer.kernel_size[d] - 1) + 1
    local least = (x:size(d - dims - 1) - 1) * layer.stride[d] - 2 * layer.padding[d] + reach
    local wanted = output_size[#output_size - dims + d]
    check.range("output_size", wanted, least, least + layer.stride[d] - 1)
    extra[d] = wanted - least
  end
  return extra
end

---@param dims integer
---@return tycho.nn.Conv
local function conv_class(dims)
  local name, conv = ("Conv%dd"):format(dims), F[("conv%dd"):format(dims)]
  local signature =
    "in_channels out_channels kernel_size stride? padding? dilation? groups? bias? padding_mode?"
  local read = check.signature("nn." .. name, signature .. " * device? dtype?", defaults)
  local class = Conv:extend(name)

  ---@param ... any in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode
  function class:init(...)
    set_up(self, "nn." .. name .. ": ", read(...), dims, false)
  end

  ---@param x tycho.Tensor Shape [batch, in_channels, ...]; the batch may be left out.
  ---@return tycho.Tensor
  function class:forward(x)
    local padding = self.padding ---@type any
    if self.padding_mode ~= "zeros" and padding ~= "valid" then
      x, padding = F.pad(x, margins(self), self.padding_mode), 0
    end
    return conv(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
  end

  return class
end

---@param dims integer
---@return tycho.nn.Conv
local function transposed_class(dims)
  local name, conv = ("ConvTranspose%dd"):format(dims), F[("conv_transpose%dd"):format(dims)]
  local signature =
    "in_channels out_channels kernel_size stride? padding? output_padding? groups? bias? dilation?"
  local read = check.signature("nn." .. name, signature .. " padding_mode? * device? dtype?", defaults)
  local read_call = check.signature("nn." .. name, "output_size?")
  local class = Conv:extend(name)

  ---@param ... any in_channels, out_channels, kernel_size, stride, padding, output_padding, groups, bias, dilation
  function class:init(...)
    local args = read(...)
    self.output_padding = spatial.list("nn." .. name .. ": output_padding", args.output_padding or 0, dims, 0)
    set_up(self, "nn." .. name .. ": ", args, dims, true)
  end

  ---@param x tycho.Tensor Shape [batch, in_channels, ...]; the batch may be left out.
  ---@param output_size? table Picks among the sizes that a stride above 1 allows.
  ---@return tycho.Tensor
  function class:forward(x, output_size)
    output_size = output_size and read_call(output_size).output_size
    local extra = output_size and padding_to_reach(self, x, output_size) or self.output_padding
    return conv(x, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)
  end

  return class
end

local layers = {}

---Slides learned filters over [batch, channels, length]. `padding` may be "same".
---
---    nn.Conv1d(3, 16, 3, { padding = 1 })(ty.randn(8, 3, 10))
layers.Conv1d = conv_class(1)

---Slides learned filters over [batch, channels, height, width]. `padding` may be "same".
---
---    nn.Conv2d(3, 16, 3, { padding = 1 })(ty.randn(8, 3, 10, 10))
layers.Conv2d = conv_class(2)

---Slides learned filters over [batch, channels, depth, height, width]. `padding` may be "same".
---
---    nn.Conv3d(3, 16, 3, { padding = 1 })(ty.randn(8, 3, 4, 4, 4))
layers.Conv3d = conv_class(3)

---Spreads each position of [batch, channels, length] over a learned window.
---
---    nn.ConvTranspose1d(3, 16, 2, { stride = 2 })(ty.randn(8, 3, 10))
layers.ConvTranspose1d = transposed_class(1)

---Spreads each position of [batch, channels, height, width] over a learned window.
---
---    nn.ConvTranspose2d(3, 16, 2, { stride = 2 })(ty.randn(8, 3, 10, 10))
layers.ConvTranspose2d = transposed_class(2)

---Spreads each position of [batch, channels, depth, height, width] over a learned window.
---
---    nn.ConvTranspose3d(3, 16, 2, { stride = 2 })(ty.randn(8, 3, 4, 4, 4))
layers.ConvTranspose3d = transposed_class(3)

return layers
