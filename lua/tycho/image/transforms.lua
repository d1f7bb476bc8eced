---Transforms, with torchvision's names. Each is called on an image [C, H, W] or a batch [N, C, H, W] on either
---device, and hands further arguments, such as a label, back unchanged. Each image gets its own random choices.
---
---    local T = ty.image.transforms
---    local augment = T.Compose({ T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.Normalize(0.45, 0.225) })
local check = require("tycho.check")
local native = require("tycho.native")
local ty = require("tycho")

local transforms = {}

---@class tycho.image.Transform
---@field recipe? string The steps, if all of them run in C.
---@field parts? function[] Otherwise, what to call in turn.
---@overload fun(x: tycho.Tensor, ...: any): tycho.Tensor, ...
local Transform = {}

---@param self tycho.image.Transform
function Transform.__call(self, x, ...)
  if self.recipe then
    check.tensor("a transform's image", x)
    return native.transform_images(x, self.recipe), ...
  end
  for _, part in ipairs(self.parts) do
    x = part(x)
  end
  return x, ...
end

local function step(name, ...)
  return setmetatable({ recipe = native.image_recipe(name, ...) }, Transform)
end

local MAX_SIDE = 65536
local filters = { bilinear = 0, bicubic = 1, nearest = 2 }

local function read_size(name, size)
  local sides = type(size) == "table" and size or { size, size }
  check.list(name .. ": size", sides)
  check.that(#sides == 2, name .. ": size", "a number or { height, width }", size)
  for _, side in ipairs(sides) do
    check.positive_integer(name .. ": size", side)
    check.range(name .. ": size", side, 1, MAX_SIDE)
  end
  return sides[1], sides[2]
end

local function read_interval(name, interval, low, high)
  check.that(type(interval) == "table" and #interval == 2, name, "{ least, most }", interval)
  check.list(name, interval)
  check.range(name, interval[1], low, high)
  check.range(name, interval[2], interval[1], high)
  return interval[1], interval[2]
end

---The steps of a transform that runs wholly in C, or nil.
---@param transform any
---@return string?
---@nodoc
function transforms.recipe_of(transform)
  return getmetatable(transform) == Transform and transform.recipe or nil
end

---Applies transforms, or any functions from an image to an image, in turn.
---
---    local T = ty.image.transforms
---    T.Compose({ T.Resize(6), T.CenterCrop(4) })(ty.rand(3, 8, 8))
---@param list (tycho.image.Transform|fun(x: tycho.Tensor): tycho.Tensor)[]
---@return tycho.image.Transform
function transforms.Compose(list, ...)
  local is_list = type(list) == "table" and not getmetatable(list) and select("#", ...) == 0
  check.that(is_list, "Compose: the argument", "one list of transforms", list)
  check.list("Compose: the argument", list)
  local parts, recipe = {}, "" ---@type table, string?
  for i = 1, table.maxn(list) do
    check.callable("Compose: item " .. i, list[i])
    local own = transforms.recipe_of(list[i])
    parts[i], recipe = list[i], recipe and own and recipe .. own
  end
  return setmetatable(recipe and { recipe = recipe } or { parts = parts }, Transform)
end

local read_resize = check.signature(
  "Resize",
  "size interpolation? * fixed_point?",
  { interpolation = "bilinear", fixed_point = false }
)

---Resizes with antialiasing: to { height, width }, or so that the shorter side is `size`. With `fixed_point`, bytes
---are rounded as transformers and torchvision's v2 round them: across and then down, with weights of 16 bits.
---
---    ty.image.transforms.Resize({ 4, 6 })(ty.rand(3, 8, 8))
---@overload fun(size: integer|integer[], interpolation?: "bilinear"|"bicubic"|"nearest"|table, options?: { fixed_point?: boolean }): tycho.image.Transform
function transforms.Resize(...)
  local args = read_resize(...)
  local height, width = read_size("Resize", args.size)
  check.one_of("Resize: interpolation", args.interpolation, { "bilinear", "bicubic", "nearest" })
  check.type("Resize: fixed_point", args.fixed_point, "boolean")
  width = type(args.size) == "table" and width or 0
  return step("Resize", height, width, filters[args.interpolation], args.fixed_point and 1 or 0)
end

local read_resized_crop = check.signature(
  "RandomResizedCrop",
  "size scale? ratio? interpolation?",
  { scale = { 0.08, 1 }, ratio = { 3 / 4, 4 / 3 }, interpolation = "bilinear" }
)

---Resizes a random part, whose share of the area is within `scale` and whose shape is within `ratio`.
---
---    ty.image.transforms.RandomResizedCrop(4)(ty.rand(3, 8, 8))
---@overload fun(size: integer|integer[], options?: { scale?: number[], ratio?: number[], interpolation?: "bilinear"|"bicubic" }): tycho.image.Transform
function transforms.RandomResizedCrop(...)
  local name, args = "RandomResizedCrop", read_resized_crop(...)
  local height, width = read_size(name, args.size)
  check.one_of(name .. ": interpolation", args.interpolation, { "bilinear", "bicubic" })
  local least, most = read_interval(name .. ": scale", args.scale, 0, MAX_SIDE)
  local narrowest, widest = read_interval(name .. ": ratio", args.ratio, 1 / MAX_SIDE, MAX_SIDE)
  return step(name, height, width, filters[args.interpolation], least, most, narrowest, widest)
end

local read_center_crop = check.signature("CenterCrop", "size")

---Takes the middle, after padding an image that is too small with zeros.
---
---    ty.image.transforms.CenterCrop(4)(ty.rand(3, 8, 8))
---@overload fun(size: integer|integer[]): tycho.image.Transform
function transforms.CenterCrop(...)
  return step("CenterCrop", read_size("CenterCrop", read_center_crop(...).size))
end

local padding_defaults = { fill = 0, padding_mode = "constant" }
local read_pad = check.signature("Pad", "padding fill? padding_mode?", padding_defaults)

---Pads by one width, by { sides, top and bottom }, or by { left, top, right, bottom }.
---
---    ty.image.transforms.Pad(2)(ty.rand(3, 8, 8))
---@overload fun(padding: integer|integer[], options?: { fill?: number, padding_mode?: "constant"|"reflect"|"edge" }): tycho.image.Transform
function transforms.Pad(...)
  local args = read_pad(...)
  local widths = type(args.padding) == "table" and args.padding or { args.padding }
  check.that(#widths == 1 or #widths == 2 or #widths == 4, "Pad: padding", "1, 2 or 4 widths", args.padding)
  for _, width in ipairs(widths) do
    check.natural("Pad: padding", width)
    check.range("Pad: padding", width, 0, MAX_SIDE)
  end
  check.type("Pad: fill", args.fill, "number")
  check.one_of("Pad: padding_mode", args.padding_mode, { "constant", "reflect", "edge" })
  local left, top = widths[1], widths[2] or widths[1]
  local mode = ({ constant = 0, reflect = 1, edge = 2 })[args.padding_mode]
  return step("Pad", left, widths[3] or left, top, widths[4] or top, mode, args.fill)
end

local read_random_crop =
  check.signature("RandomCrop", "size padding? * fill? padding_mode?", padding_defaults)

---Takes a part at a random place, after padding as `Pad` does.
---
---    ty.image.transforms.RandomCrop(8, 2)(ty.rand(3, 8, 8))
---@overload fun(size: integer|integer[], options?: { padding?: integer|integer[], fill?: number, padding_mode?: string }): tycho.image.Transform
function transforms.RandomCrop(...)
  local args = read_random_crop(...)
  local crop = step("RandomCrop", read_size("RandomCrop", args.size))
  local options = { fill = args.fill, padding_mode = args.padding_mode }
  return args.padding and transforms.Compose({ transforms.Pad(args.padding, options), crop }) or crop
end

local function flipper(name, dim)
  local read = check.signature(name, "p?", { p = 0.5 })
  return function(...)
    local probability = read(...).p
    check.range(name .. ": p", probability, 0, 1)
    return step("RandomFlip", probability, dim - 1)
  end
end

---Swaps left and right with probability `p`, by default 0.5.
---
---    ty.image.transforms.RandomHorizontalFlip()(ty.rand(3, 8, 8))
---@type fun(p?: number|table): tycho.image.Transform
transforms.RandomHorizontalFlip = flipper("RandomHorizontalFlip", 4)

---Swaps top and bottom with probability `p`, by default 0.5.
---
---    ty.image.transforms.RandomVerticalFlip()(ty.rand(3, 8, 8))
---@type fun(p?: number|table): tycho.image.Transform
transforms.RandomVerticalFlip = flipper("RandomVerticalFlip", 3)

local read_nothing = check.signature("ToTensor", "")

---Turns bytes into float32 in 0..1, and leaves floats as they are.
---
---    ty.image.transforms.ToTensor()(ty.randint(0, 255, { 3, 8, 8 }):byte())
---@overload fun(): tycho.image.Transform
function transforms.ToTensor(...)
  read_nothing(...)
  return step("ToTensor")
end

local read_normalize = check.signature("Normalize", "mean std")

---(x - mean) / std, with one number or one for each channel. Bytes become floats in 0..1 first.
---
---    ty.image.transforms.Normalize({ 0.5, 0.5, 0.5 }, { 0.2, 0.2, 0.2 })(ty.rand(3, 8, 8))
---@overload fun(mean: number|number[], std: number|number[]): tycho.image.Transform
function transforms.Normalize(...)
  local args, numbers = read_normalize(...), {}
  local mean = type(args.mean) == "table" and args.mean or { args.mean }
  local std = type(args.std) == "table" and args.std or { args.std }
  check.list("Normalize: mean", mean)
  check.list("Normalize: std", std)
  local count = math.max(#mean, #std)
  if count > 16 or (#mean ~= count and #mean ~= 1) or (#std ~= count and #std ~= 1) then
    check.fail(
      "Normalize: got %d means and %d deviations; give one, or one for each of up to 16 channels",
      #mean,
      #std
    )
  end
  for c = 1, count do
    numbers[c], numbers[count + c] = mean[c] or mean[1], std[c] or std[1]
    check.type("Normalize: mean", numbers[c], "number")
    check.that(
      type(numbers[count + c]) == "number" and numbers[count + c] > 0,
      "Normalize: std",
      "above 0",
      numbers[count + c]
    )
  end
  return step("Normalize", unpack(numbers, 1, 2 * count))
end

local read_jitter = check.signature("ColorJitter", "brightness? contrast? saturation? hue?")

---Changes brightness, contrast, saturation and hue, in that order, by random amounts. Each is { least, most },
---or how far the factor may be from 1 or the hue, in turns, from 0.
---
---    ty.image.transforms.ColorJitter(0.4, 0.4)(ty.rand(3, 8, 8))
---@overload fun(brightness?: number|table, contrast?: number|table, saturation?: number|table, hue?: number|table): tycho.image.Transform
function transforms.ColorJitter(...)
  local args, numbers = read_jitter(...), {}
  for i, name in ipairs({ "brightness", "contrast", "saturation", "hue" }) do
    local interval, is_hue = args[name] or 0, name == "hue"
    if type(interval) ~= "table" then
      check.range("ColorJitter: " .. name, interval, 0, is_hue and 0.5 or nil)
      interval = is_hue and { -interval, interval } or { math.max(1 - interval, 0), 1 + interval }
    end
    numbers[2 * i - 1], numbers[2 * i] =
      read_interval("ColorJitter: " .. name, interval, is_hue and -0.5 or 0, is_hue and 0.5 or nil)
  end
  return step("ColorJitter", unpack(numbers))
end

local read_cutout = check.signature("Cutout", "size p? * fill?", { p = 1, fill = 0 })

---With probability `p`, fills a patch whose middle is anywhere in the image.
---
---    ty.image.transforms.Cutout(4)(ty.rand(3, 8, 8))
---@overload fun(size: integer|integer[], options?: { p?: number, fill?: number }): tycho.image.Transform
function transforms.Cutout(...)
  local args = read_cutout(...)
  local height, width = read_size("Cutout", args.size)
  check.range("Cutout: p", args.p, 0, 1)
  check.type("Cutout: fill", args.fill, "number")
  return step("Cutout", height, width, args.p, args.fill)
end

---A draw from Beta(alpha, alpha) that stays on the device: Devroye's closed form, through Student's t.
local function symmetric_beta(alpha, device)
  local u = ty.rand({ 2 }, { device = device })
  local t = ((1 - u[1]) ^ (-1 / alpha) - 1):sqrt() * (u[2] * (2 * math.pi)):cos()
  return (t:atan():sin() + 1) / 2
end

local read_mixup = check.signature("MixUp", "* alpha? num_classes?", { alpha = 1 })

---Blends each image of a float batch with the one before it, by a share drawn from Beta(alpha, alpha), and their
---labels likewise. Labels are [N], which needs `num_classes`, or class probabilities [N, classes].
---
---    x, targets = T.MixUp({ alpha = 0.2, num_classes = 10 })(x, labels)
---@overload fun(options?: { alpha?: number, num_classes?: integer }): fun(x: tycho.Tensor, labels: tycho.Tensor): tycho.Tensor, tycho.Tensor
function transforms.MixUp(...)
  local args = read_mixup(...)
  check.that(type(args.alpha) == "number" and args.alpha > 0, "MixUp: alpha", "above 0", args.alpha)
  return function(x, labels)
    local is_batch = check.is_tensor(x) and x:dim() > 1 and x.dtype:find("float")
    check.that(is_batch, "MixUp: the images", "a batch of floats", x)
    local fits = check.is_tensor(labels) and labels:dim() > 0 and #labels == #x
    check.that(fits, "MixUp: the labels", "a tensor with a row for each image", labels)
    if labels:dim() == 1 then
      check.positive_integer("MixUp: num_classes", args.num_classes)
      labels = ty.nn.functional.one_hot(labels, args.num_classes):to("float32")
    end
    local share = symmetric_beta(args.alpha, x.device)
    return x * share + x:roll(1, 1) * (1 - share), labels * share + labels:roll(1, 1) * (1 - share)
  end
end

return transforms
