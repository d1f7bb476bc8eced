---ResNets as timm saves them, with their preprocessing and the names of their classes.
local check = require("tycho.check")
local ResNet = require("tycho.models.resnet.model")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local Model = ResNet:extend("ResNet")

Model.settings = {
  num_classes = S.count(1000),
  global_pool = S.only("avg"),
  model_args = S.only(),
  pretrained_cfg = S.table(),
}

local input_settings = {
  input_size = S.list(S.count(), { 3, 224, 224 }),
  crop_pct = S.number(0.875),
  crop_mode = S.one_of("center"),
  interpolation = S.one_of("bilinear", "bicubic", "nearest"),
  mean = S.list(S.number(), { 0.485, 0.456, 0.406 }),
  std = S.list(S.positive(), { 0.229, 0.224, 0.225 }),
}

function Model:init(config)
  config = self:configure(config)
  local name = tostring(config.architecture)
  local depth = name:match("^resnet(%d+)$") or name:match("^wide_resnet(%d+)_2$")
  local wanted = "timm's resnet18, 34, 50, 101 or 152, or wide_resnet50_2 or 101_2"
  check.that(
    (" 18 34 50 101 152 "):find((" %s "):format(depth)),
    "architecture in config.json",
    wanted,
    config.architecture
  )
  config.pretrained_cfg = S.read(input_settings, config.pretrained_cfg or {})
  local size = config.pretrained_cfg.input_size
  check.that(#size == 3 and size[2] == size[3], "input_size", "{ channels, side, side }", size)
  check.range("crop_pct", config.pretrained_cfg.crop_pct, 0.01, 2)
  local width = name:find("^wide") and 128 or 64
  ResNet.init(
    self,
    tonumber(depth),
    { num_classes = config.num_classes, in_chans = size[1], width_per_group = width }
  )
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

---@return tycho.models.AboutResNet
function Model:load_processor()
  local config = self.config
  return { preprocess = preprocessing(config.pretrained_cfg), classes = class_names(config), config = config }
end

return { Model }
