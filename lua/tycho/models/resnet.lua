---Residual networks of 18 to 152 layers (He et al., 2015), with the parameter names of timm and torchvision.
---
---    local model, about = ty.models.resnet.from_pretrained("timm/resnet18.a1_in1k")
---    local scores = model(about.preprocess(ty.image.load("cat.jpg", { channels = 3 })):unsqueeze(1))
---    print(about.classes[scores:argmax():item()])
local check = require("tycho.check")
local pretrained = require("tycho.models.pretrained")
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
---@field fc any The classifier. Replace it to learn other classes.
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
  for _, name in ipairs({ "num_classes", "in_chans", "width_per_group" }) do
    check.positive_integer("resnet.new: " .. name, args[name])
  end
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
---@param ... any depth, { num_classes, in_chans, width_per_group }
---@return tycho.models.ResNet
function resnet.new(...)
  return ResNet(...)
end

-- timm's settings for a model whose configuration leaves them out.
local usual = {
  input_size = { 3, 224, 224 },
  crop_pct = 0.875,
  crop_mode = "center",
  interpolation = "bilinear",
  mean = { 0.485, 0.456, 0.406 },
  std = { 0.229, 0.224, 0.225 },
}

local function read_config(name, revision)
  local config, where = assert(ty.hub.read_json(name, "config.json", { revision = revision })), name .. ": "
  local architecture = tostring(config.architecture)
  local depth = tonumber(architecture:match("^resnet(%d+)$") or architecture:match("^wide_resnet(%d+)_2$"))
  local wanted = "timm's resnet18, 34, 50, 101 or 152, or wide_resnet50_2 or 101_2"
  check.that(designs[depth], where .. "architecture in config.json", wanted, config.architecture)
  local input = type(config.pretrained_cfg) == "table" and config.pretrained_cfg or {}
  for key, value in pairs(usual) do
    input[key] = input[key] or value
    check.type(where .. key .. " in config.json", input[key], type(value))
  end
  local size = input.input_size
  check.that(#size == 3 and size[2] == size[3], where .. "input_size", "{ channels, side, side }", size)
  check.positive_integer(where .. "the side in input_size", size[2])
  check.range(where .. "crop_pct", input.crop_pct, 0.01, 2)
  check.one_of(where .. "crop_mode", input.crop_mode, { "center" })
  check.one_of(where .. "interpolation", input.interpolation, { "bilinear", "bicubic", "nearest" })
  config.pretrained_cfg, config.num_classes = input, config.num_classes or 1000
  return config, depth
end

local function preprocessing(input)
  local T, side = ty.image.transforms, input.input_size[2]
  local shorter, filter = math.floor(side / input.crop_pct), input.interpolation
  -- Across and then down, with bytes between, as Pillow does for timm. One pass moves some scores by 0.3.
  local function resize(image)
    check.tensor("preprocess: the image", image)
    local height, width = image:size(-2), image:size(-1)
    local least = math.min(height, width)
    local rows, columns = math.floor(height * shorter / least), math.floor(width * shorter / least)
    return T.Resize({ rows, columns }, filter)(T.Resize({ height, columns }, filter)(image))
  end
  return T.Compose({ resize, T.CenterCrop(side), T.Normalize(input.mean, input.std) })
end

local function class_names(config)
  local names = type(config.label_names) == "table" and config.label_names
    or config.num_classes == 1000 and require("tycho.models.imagenet_classes")()
    or {}
  local classes = {}
  for i = 1, config.num_classes do
    classes[i] = tostring(names[i] or names[tostring(i - 1)] or "class " .. i)
  end
  return classes
end

---@class tycho.models.AboutResNet
---@field preprocess tycho.image.Transform From an image, as `ty.image.load` gives it, to the model's input.
---@field classes string[] The name of each output.
---@field config table What config.json holds.

local read_name = check.signature("resnet.from_pretrained", "name * revision?")

---Loads one of timm's models from the hub or from a folder, on the CPU and in evaluation mode.
---@param ... any name, { revision }
---@return tycho.models.ResNet
---@return tycho.models.AboutResNet
function resnet.from_pretrained(...)
  local args = read_name(...)
  local config, depth = read_config(args.name, args.revision)
  local model = ResNet(depth, {
    num_classes = config.num_classes,
    in_chans = config.pretrained_cfg.input_size[1],
    width_per_group = config.architecture:find("^wide") and 128 or 64,
  })
  pretrained.load(model, pretrained.read(args.name, args.revision))
  local preprocess = preprocessing(config.pretrained_cfg)
  return model, { preprocess = preprocess, classes = class_names(config), config = config }
end

return resnet
