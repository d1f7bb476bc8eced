local check = require("tycho.check")
local Pretrained = require("tycho.models.pretrained")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

local Conv = nn.Conv2d:extend("Conv2d")

function Conv:reset_parameters()
  nn.init.kaiming_normal_(self.weight, { mode = "fan_out", nonlinearity = "relu" })
end

local function conv(inputs, outputs, size, stride)
  return Conv(inputs, outputs, size, { stride = stride, padding = (size - 1) / 2, bias = false })
end

local function shortcut(inputs, outputs, stride)
  if stride > 1 or inputs ~= outputs then
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
  end
end

local BasicBlock = nn.Module:extend("BasicBlock")
BasicBlock.expansion = 1

function BasicBlock:init(inputs, width, outputs, stride)
  self.conv1 = conv(inputs, width, 3, stride)
  self.bn1 = nn.BatchNorm2d(width)
  self.conv2 = conv(width, outputs, 3, 1)
  self.bn2 = nn.BatchNorm2d(outputs)
  self.downsample = shortcut(inputs, outputs, stride)
end

function BasicBlock:forward(x)
  local y = self.bn1(self.conv1(x)):relu()
  y = self.bn2(self.conv2(y))
  return (y + (self.downsample and self.downsample(x) or x)):relu()
end

local Bottleneck = nn.Module:extend("Bottleneck")
Bottleneck.expansion = 4

function Bottleneck:init(inputs, width, outputs, stride)
  self.conv1 = conv(inputs, width, 1, 1)
  self.bn1 = nn.BatchNorm2d(width)
  self.conv2 = conv(width, width, 3, stride)
  self.bn2 = nn.BatchNorm2d(width)
  self.conv3 = conv(width, outputs, 1, 1)
  self.bn3 = nn.BatchNorm2d(outputs)
  self.downsample = shortcut(inputs, outputs, stride)
end

function Bottleneck:forward(x)
  local y = self.bn1(self.conv1(x)):relu()
  y = self.bn2(self.conv2(y)):relu()
  y = self.bn3(self.conv3(y))
  return (y + (self.downsample and self.downsample(x) or x)):relu()
end

local designs = {
  [18] = { block = BasicBlock, 2, 2, 2, 2 },
  [34] = { block = BasicBlock, 3, 4, 6, 3 },
  [50] = { block = Bottleneck, 3, 4, 6, 3 },
  [101] = { block = Bottleneck, 3, 4, 23, 3 },
  [152] = { block = Bottleneck, 3, 8, 36, 3 },
}

---@class tycho.models.ResNet: tycho.models.Pretrained
---@field fc any The classifier. Replace it to learn other classes.
local ResNet = Pretrained:extend("ResNet")

local read = check.signature(
  "resnet.new",
  "depth * num_classes? in_chans? width_per_group?",
  { num_classes = 1000, in_chans = 3, width_per_group = 64 }
)

---@param ... any depth, options
function ResNet:init(...)
  local args = read(...)
  local design, inputs = designs[args.depth], 64
  check.that(design, "resnet.new: depth", "18, 34, 50, 101 or 152", args.depth)
  for _, name in ipairs({ "num_classes", "in_chans", "width_per_group" }) do
    check.positive_integer("resnet.new: " .. name, args[name])
  end
  local name = ({ [64] = "resnet%d", [128] = "wide_resnet%d_2" })[args.width_per_group] or "another"
  self.architecture = name:format(args.depth)
  self.conv1 = conv(args.in_chans, inputs, 7, 2)
  self.bn1 = nn.BatchNorm2d(inputs)
  for stage, count in ipairs(design) do
    local blocks, growth = nn.Sequential(), 2 ^ (stage - 1)
    local width, outputs = args.width_per_group * growth, 64 * growth * design.block.expansion
    for i = 1, count do
      blocks:append(design.block(inputs, width, outputs, stage > 1 and i == 1 and 2 or 1))
      inputs = outputs
    end
    self["layer" .. stage] = blocks
  end
  self.fc = nn.Linear(inputs, args.num_classes)
end

---What the classifier sees: one vector for each image.
---@param images tycho.Tensor Shape [batch, channels, height, width].
---@return tycho.Tensor
function ResNet:features(images)
  local x = F.max_pool2d(self.bn1(self.conv1(images)):relu(), 3, { stride = 2, padding = 1 })
  for stage = 1, 4 do
    x = self["layer" .. stage](x)
  end
  return x:mean({ 3, 4 })
end

---@param images tycho.Tensor Shape [batch, channels, height, width].
---@return tycho.Tensor logits Shape [batch, num_classes].
function ResNet:forward(images)
  return self.fc(self:features(images))
end

---@nodoc
function ResNet:initialize(layer) -- luacheck: no self
  layer:reset_parameters()
end

---@nodoc
function ResNet:saved_config()
  local config =
    S.read({}, self.config or { pretrained_cfg = { input_size = { self.conv1.in_channels, 224, 224 } } })
  config.architecture = self.architecture
  if config.num_classes ~= self.fc.out_features then -- the classifier was replaced
    config.num_classes, config.label_names = self.fc.out_features, nil
  end
  return config
end

return ResNet
