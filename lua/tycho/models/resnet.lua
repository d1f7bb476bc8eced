---Residual networks of 18 to 152 layers (He et al., 2015), with the parameter names of timm and torchvision.
---
---    local model, about = ty.models.resnet.from_pretrained("timm/resnet18.a1_in1k")
---    local scores = model(about.preprocess(ty.image.load("cat.jpg", { channels = 3 })):unsqueeze(1))
---    print(about.classes[scores:argmax():item()])
local check = require("tycho.check")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

local function conv(inputs, outputs, size, stride)
  local layer = nn.Conv2d(inputs, outputs, size, { stride = stride, padding = (size - 1) / 2, bias = false })
  nn.init.kaiming_normal_(layer.weight, { mode = "fan_out", nonlinearity = "relu" })
  return layer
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

---@class tycho.models.ResNet: tycho.nn.Module
---@field fc tycho.nn.Linear The classifier. Replace it to learn other classes.
local ResNet = nn.Module:extend("ResNet")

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

---@class tycho.models.resnet
local resnet = {}

---An untrained network: `resnet.new(50, { num_classes = 10, in_chans = 3 })`.
---@type fun(depth: integer, options?: table): tycho.models.ResNet
resnet.new = ResNet

return resnet
