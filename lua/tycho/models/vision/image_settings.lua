---Prepares images as a model's preprocessor_config.json says.
local check = require("tycho.check")
local json = require("tycho.models.pretrained.json")
local methods = require("tycho.support.methods")
local output = require("tycho.files.output")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local FILE = "preprocessor_config.json"

---@class tycho.models.ImageSettings
---@field preprocess fun(image: tycho.Tensor|tycho.Tensor[]): tycho.Tensor From what `ty.image.load` gives to the model's input.
---@field classes? string[] The model's labels.
---@field config table What the file holds, with the defaults filled in.
---@field private text string
local ImageSettings = methods.of("about")
ImageSettings.__index = ImageSettings

---A setting whose forms the code below tells apart.
local function free(default)
  return { default = default, verify = function() end }
end

local common = {
  do_resize = S.flag(true),
  do_rescale = S.flag(true),
  rescale_factor = S.positive(1 / 255),
  do_normalize = S.flag(true),
  do_pad = S.only(false),
}

local processors = {
  ViTImageProcessor = S.extend(common, {
    size = free(224),
    default_to_square = S.flag(true),
    resample = S.one_of(2, 3, 0),
    do_center_crop = S.flag(false),
    image_mean = free(0.5),
    image_std = free(0.5),
  }),
  BitImageProcessor = S.extend(common, {
    size = free(224),
    default_to_square = S.flag(false),
    resample = S.one_of(3, 2, 0),
    do_center_crop = S.flag(true),
    crop_size = free(224),
    image_mean = free({ 0.48145466, 0.4578275, 0.40821073 }),
    image_std = free({ 0.26862954, 0.26130258, 0.27577711 }),
  }),
}

---{ height, width }, or the shorter side.
local function read_size(name, size, is_square)
  if type(size) ~= "table" then
    size = is_square and { height = size, width = size } or { shortest_edge = size }
  end
  local sides =
    S.read({ longest_edge = S.only(), max_height = S.only(), max_width = S.only() }, size, name .. ".")
  sides = name == "size" and sides.shortest_edge
    or { sides.height or sides[1] or false, sides.width or sides[2] or false }
  for _, side in ipairs(type(sides) == "table" and sides or { sides }) do
    check.positive_integer("each side in " .. name, side)
    check.range("each side in " .. name, side, 1, 65536)
  end
  return sides
end

local function scaled(name, values, factor)
  local list = {}
  for i, value in ipairs(type(values) == "table" and values or { values }) do
    check.type("each of " .. name, value, "number")
    list[i] = value * factor
  end
  return list
end

---Grey is repeated, and what is transparent shows white.
local function as_rgb(x)
  local channels = x:size(-3)
  if channels % 2 == 0 then
    local full = x.dtype == "uint8" and 255 or 1
    local color, alpha = unpack((x:float() / full):split({ channels - 1, 1 }, -3))
    x = ((color * alpha + (1 - alpha)) * (full == 255 and 255.999 or 1)):to(x.dtype)
  end
  return channels < 3 and ty.cat({ x, x, x }, -3) or x
end

---transformers rounds the margins down, where torchvision rounds them to even.
local function crop_center(x, sides)
  local rows, columns = math.max(sides[1] - x:size(-2), 0), math.max(sides[2] - x:size(-1), 0)
  x = x:pad({ math.floor(columns / 2), math.ceil(columns / 2), math.floor(rows / 2), math.ceil(rows / 2) })
  x = x:narrow(-2, 1 + math.floor((x:size(-2) - sides[1]) / 2), sides[1])
  return x:narrow(-1, 1 + math.floor((x:size(-1) - sides[2]) / 2), sides[2])
end

local function make_preprocess(config, channels)
  local T, filters = ty.image.transforms, { [0] = "nearest", [2] = "bilinear", [3] = "bicubic" }
  local resize = config.do_resize
    and T.Resize(
      read_size("size", config.size, config.default_to_square),
      filters[config.resample],
      { fixed_point = true }
    )
  local crop = config.do_center_crop and read_size("crop_size", config.crop_size, true)
  local unit = 1 / (255 * (config.do_rescale and config.rescale_factor or 1)) -- Normalize starts from 0..1
  local normalize = T.Normalize(
    scaled("image_mean", config.do_normalize and config.image_mean or 0, unit),
    scaled("image_std", config.do_normalize and config.image_std or 1, unit)
  )

  local function prepare(x)
    local fits = check.is_tensor(x)
      and (x:dim() == 3 or x:dim() == 4)
      and (x.dtype == "uint8" or x:is_floating_point())
    fits = fits and (x:size(-3) == channels or channels == 3 and x:size(-3) >= 1 and x:size(-3) <= 4)
    check.that(fits, "preprocess: the image", ("[%d, height, width] of bytes or floats"):format(channels), x)
    x = channels == 3 and as_rgb(x) or x
    x = resize and resize(x) or x
    return (normalize(crop and crop_center(x, crop) or x))
  end

  return function(image, ...)
    if type(image) ~= "table" then
      return prepare(image), ...
    end
    check.that(image[1], "preprocess: the image", "a tensor or a list of them; call it with a dot", image)
    check.list("preprocess: the images", image)
    local batch = {}
    for i, x in ipairs(image) do
      batch[i] = prepare(x)
    end
    return ty.stack(batch), ...
  end
end

---@param source string
---@param revision? string
---@param model tycho.models.VisionEncoder
---@return tycho.models.ImageSettings?
---@nodoc
function ImageSettings.read(source, revision, model)
  local given, text, path = json.read(source, FILE, { revision = revision, optional = true })
  if not given then
    return nil
  end
  local self = setmetatable({ classes = model.labels, text = text }, ImageSettings)
  json.naming(path, function()
    local stated = S.read({}, given)
    local kind =
      tostring(stated.image_processor_type or stated.feature_extractor_type or model.processor_type)
    kind = kind:gsub("FeatureExtractor$", "ImageProcessor"):gsub("Fast$", ""):gsub("Pil$", "")
    check.one_of("the setting image_processor_type", kind, { "ViTImageProcessor", "BitImageProcessor" })
    self.config = S.read(processors[kind], given)
    self.preprocess = make_preprocess(self.config, model.config.num_channels)
  end)
  return self
end

---Writes preprocessor_config.json, as it was read, to a folder.
---
---    about:save_pretrained("my-model")
---@param path string
function ImageSettings:save_pretrained(path, ...)
  check.no_more("save_pretrained", ...)
  check.type("save_pretrained: path", path, "string")
  output.make_folder(path)
  output.write(path .. "/" .. FILE, { self.text })
end

return ImageSettings
