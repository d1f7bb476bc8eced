---Reading, writing and arranging images. An image is [channels, height, width]: uint8, or floats in 0..1.
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")
local ty = require("tycho")

---@class tycho.image
local image = { transforms = require("tycho.image.transforms") }

---@class tycho.image.ReadOptions
---@field channels? integer 1 grey, 2 grey and alpha, 3 RGB, 4 RGBA. Default: as in the file.
---@field dtype? "uint8"|"float32" Floats are in 0..1, and keep all 16 bits of a PNG that has them.

local function decoder(owner, source)
  local read = check.signature(owner, source .. " channels? * dtype?", { dtype = "uint8" })
  return function(...)
    local args = read(...)
    if args.channels then
      check.positive_integer(owner .. ": channels", args.channels)
      check.range(owner .. ": channels", args.channels, 1, 4)
    end
    check.one_of(owner .. ": dtype", args.dtype, { "uint8", "float32" })
    return native.decode_image(args.path or owner, args.channels or 0, args.dtype, args.bytes)
  end
end

---Reads a JPEG, PNG or WebP file, whatever its name, and turns it upright as its EXIF data says.
---
---    local pixels = ty.image.load("photo.png", 3)
---@type fun(path: string, options?: tycho.image.ReadOptions): tycho.Tensor
image.load = decoder("ty.image.load", "path")

---As `load`, from the content of a file.
---
---    ty.image.decode(ty.image.encode(ty.rand(3, 8, 8)))
---@type fun(bytes: string|tycho.Tensor, options?: tycho.image.ReadOptions): tycho.Tensor
image.decode = decoder("ty.image.decode", "bytes")

local function to_pixels(owner, x)
  check.tensor(owner .. ": the image", x)
  local planes = x:dim() == 2 and x:unsqueeze(1) or x
  local fits = planes:dim() == 3 and planes:size(1) <= 4 and planes:numel() > 0
  check.that(fits, owner .. ": the image", "[H, W] or [C, H, W] with 1 to 4 channels (see ty.image.grid)", x)
  check.that(
    x.dtype == "uint8" or x.dtype == "bool" or x.dtype:find("float"),
    owner .. ": the image",
    "uint8 or floats",
    x
  )
  if x.dtype ~= "uint8" then
    planes = (planes:detach():to("float32"):clamp(0, 1) * 255):round():to("uint8")
  end
  return planes:to("cpu"):permute(2, 3, 1):contiguous()
end

local read_encoding =
  check.signature("ty.image.encode", "x format? * quality?", { format = "png", quality = 90 })

---The content of a PNG, JPEG or WebP file of the image. Floats are clamped to 0..1.
---
---    local bytes = ty.image.encode(ty.rand(3, 8, 8), "jpeg", { quality = 80 })
---@overload fun(x: tycho.Tensor, format?: "png"|"jpeg"|"webp", options?: { quality?: integer }): string
function image.encode(...)
  local args = read_encoding(...)
  check.one_of("ty.image.encode: format", args.format, { "png", "jpeg", "webp" })
  check.range("ty.image.encode: quality", args.quality, 1, 100)
  local pixels = to_pixels("ty.image.encode", args.x)
  if args.format == "webp" and pixels:size(3) < 3 then -- the format has no grey
    local grey = pixels:narrow(3, 1, 1)
    pixels = ty.cat({ grey, grey, pixels }, 3):contiguous()
  end
  local bytes = native.encode_image(pixels, args.format, args.quality)
  return ffi.string(bytes:data_ptr(), #bytes)
end

---Saves an image, atomically, in the format that the path's ending names.
---
---    ty.image.save("noise.png", ty.rand(3, 8, 8))
---@param path string Ends in ".png", ".jpg", ".jpeg" or ".webp".
---@param x tycho.Tensor
---@param options? { quality?: integer } For JPEG and WebP, from 1 to 100, at which WebP is lossless. Default 90.
function image.save(path, x, options)
  check.type("ty.image.save: the path", path, "string")
  local format = ({ png = "png", jpg = "jpeg", jpeg = "jpeg", webp = "webp" })[path:lower():match("%.(%w+)$")]
  check.that(format, "ty.image.save: the path", "a name that ends in .png, .jpg, .jpeg or .webp", path)
  require("tycho.files.output").write(path, { image.encode(x, format, options) })
end

local read_grid = check.signature(
  "ty.image.grid",
  "images nrow? padding? * normalize? pad_value?",
  { nrow = 8, padding = 2, normalize = false, pad_value = 0 }
)

---One image of a batch or list of images, `nrow` in each row. `normalize` stretches their values to 0..1.
---
---    ty.image.grid(ty.rand(6, 3, 8, 8), 3)
---@overload fun(images: tycho.Tensor|tycho.Tensor[], options?: { nrow?: integer, padding?: integer, normalize?: boolean, pad_value?: number }): tycho.Tensor
function image.grid(...)
  local args = read_grid(...)
  local batch, gap = type(args.images) == "table" and ty.stack(args.images) or args.images, args.padding
  local is_batch = check.is_tensor(batch) and batch:dim() == 4 and batch:numel() > 0
  check.that(is_batch, "ty.image.grid: images", "a batch [N, C, H, W] or a list of images", batch)
  check.positive_integer("ty.image.grid: nrow", args.nrow)
  check.natural("ty.image.grid: padding", gap)
  batch = batch:detach()
  if args.normalize then
    batch = batch:to("float32") - batch:amin()
    batch = batch / batch:amax():clamp(1e-5)
  end
  local count, channels, height, width = unpack(batch.shape)
  local columns = math.min(args.nrow, count)
  local shape = { channels, math.ceil(count / columns) * (height + gap) + gap, columns * (width + gap) + gap }
  local sheet = ty.full(shape, args.pad_value, { dtype = batch.dtype, device = batch.device })
  for i = 0, count - 1 do
    local top, left = math.floor(i / columns) * (height + gap) + gap, i % columns * (width + gap) + gap
    sheet:narrow(2, top + 1, height):narrow(3, left + 1, width):copy_(batch[i + 1])
  end
  return sheet
end

return image
