local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local public_data = require("spec.support.public_data")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local data, image, T = ty.data, ty.image, ty.image.transforms

local function sample(name, options)
  return image.load(public_data.path(name), options)
end

local function distance(a, b)
  assert.same(a.shape, b.shape)
  return (a:float() - b:float()):abs()
end

local function gradient(height, width)
  local down, across = ty.linspace(0, 1, height):reshape(-1, 1), ty.linspace(0, 1, width)
  return (ty.stack({ down * across, down * (1 - across), (down + across) / 2 }) * 255):to("uint8")
end

describe("ty.image", function()
  local folder = shell.folder()

  public_data.it("gives the listed pixels of PngSuite", function()
    for _, name in ipairs(public_data.list("png/pixels", "^(.*)%.json$")) do
      local wanted = require("cjson").decode(shell.read(public_data.path("png/pixels/" .. name .. ".json")))
      local got = sample("png/" .. name .. ".png", { channels = 4, dtype = "float32" })
      got = (got:permute(2, 3, 1):reshape(-1) * (name:find("16$") and 65535 or 255)):round()
      assert.equal(0, distance(ty.tensor(wanted), got):amax():item(), name)
    end
  end)

  public_data.it("reads all of PngSuite, and interlaced files as their twins", function()
    for _, name in ipairs(public_data.list("png", ".*%.png$")) do
      local side, got = tonumber(name:match("^s(%d%d)")) or 32, sample("png/" .. name, 4)
      assert.same({ 4, side, side }, got.shape)
      assert.equal(0, distance(sample("png/" .. name:gsub("^([bs]..)i", "%1n"), 4), got):amax():item(), name)
    end
  end)

  public_data.it(
    "decodes grey, progressive and CMYK JPEGs as RGB and as grey, in bytes and floats",
    function()
      for _, name in ipairs(public_data.list("jpeg", "^(.*)%.png$")) do
        local wanted, path = sample("jpeg/" .. name .. ".png", 3):float(), "jpeg/" .. name .. ".jpg"
        local grey = (wanted * ty.tensor({ 0.299, 0.587, 0.114 }):reshape(3, 1, 1)):sum(1, { keepdim = true })
        for channels, pixels in pairs({ [3] = wanted, [1] = grey }) do
          assert.is_true(distance(pixels, sample(path, channels)):amax():item() <= 3, name)
          local floats = sample(path, { channels = channels, dtype = "float32" })
          assert.is_true(distance(pixels, floats * 255):amax():item() <= 3.001, name)
        end
      end
      local photoshop = sample("jpeg/pil_sample_cmyk.jpg") -- red and black, as Pillow reads them
      assert.same({ 255, 13, 25 }, photoshop[{ {}, 1, 1 }]:totable())
      assert.same({ 1, 4, 5 }, photoshop[{ {}, -1, -1 }]:totable())
      assert.same({ 1, 128, 128 }, sample("jpeg/hopper_gray.jpg").shape)
    end
  )

  public_data.it("turns a photo upright", function()
    for orientation = 2, 8 do
      local turned = sample(("jpeg/hopper_orientation_%d.jpg"):format(orientation))
      assert.is_true(distance(sample("jpeg/hopper.jpg"), turned):mean():item() < 6, tostring(orientation))
    end
  end)

  it("takes the orientation as a number of two bytes or of four", function()
    local jpeg = image.encode(gradient(8, 16), "jpeg")
    for kind, value in pairs({ ["\3"] = "\0\6\0\0", ["\4"] = "\0\0\0\6" }) do
      local exif = "Exif\0\0MM\0*\0\0\0\8\0\1\1\18\0" .. kind .. "\0\0\0\1" .. value .. "\0\0\0\0"
      local bytes = "\255\216\255\225\0" .. string.char(#exif + 2) .. exif .. jpeg:sub(3)
      assert.same({ 3, 16, 8 }, image.decode(bytes).shape)
    end
  end)

  it("saves PNG exactly and JPEG nearly, and reads either whatever its name", function()
    for channels = 1, 4 do
      local pixels = ty.randint(0, 255, { channels, 5, 7 }):to("uint8")
      image.save(folder .. "/a.png", pixels)
      os.rename(folder .. "/a.png", folder .. "/a.JPEG")
      assert.same(pixels:totable(), image.load(folder .. "/a.JPEG"):totable())
    end
    image.save(folder .. "/b.jpg", gradient(40, 48) / 255, { quality = 98 })
    assert.is_true(distance(gradient(40, 48), image.load(folder .. "/b.jpg")):mean():item() < 2)
  end)

  torch.it("reads WebP as Pillow does: lossy, lossless, with alpha, animated and turned", function()
    for options, channels in pairs({
      ["quality=80"] = 3,
      ["quality=70"] = 4,
      ["lossless=True"] = 4,
      ["save_all=True, append_images=[photo.rotate(90)]"] = 3,
      ["save_all=True, append_images=[photo.rotate(180)]"] = 4,
      ["exif=exif"] = 3,
    }) do
      local path, x =
        folder .. "/pillow.webp", ty.cat({ gradient(21, 30), gradient(21, 30) }):narrow(1, 1, channels)
      local wanted = torch.eval(
        ([[
from PIL import Image, ImageOps
import numpy
photo, exif = Image.fromarray(x.permute(1, 2, 0).numpy()), Image.Exif()
exif[0x112] = 6
photo.save(path, %s)
torch.tensor(numpy.array(ImageOps.exif_transpose(Image.open(path)))).permute(2, 0, 1)]]):format(
          options
        ),
        { x = x, path = path }
      )
      assert.equal(0, distance(wanted, image.load(path)):amax():item(), options)
      assert.equal(0, distance(wanted:narrow(1, 1, 3), image.load(path, 3)):amax():item(), options)
    end
  end)

  it("saves WebP nearly, or exactly at a quality of 100", function()
    for channels = 1, 4 do
      local pixels = ty.randint(1, 255, { channels, 5, 7 }):to("uint8")
      image.save(folder .. "/a.webp", pixels, { quality = 100 })
      assert.same(pixels:totable(), image.load(folder .. "/a.webp", channels):totable())
    end
    assert.is_true(
      distance(gradient(40, 48), image.decode(image.encode(gradient(40, 48), "webp"))):mean():item() < 3
    )
    expect.error(function()
      image.encode(ty.zeros(1, 1, 16384), "webp")
    end, "at most 16383")
    expect.error(function()
      image.decode((image.encode(gradient(8, 8), "webp"):gsub("\157\1%*", "abc")))
    end, "damaged WebP")
  end)

  it("drops or adds alpha, and repeats grey", function()
    local function converted(pixel, channels)
      local bytes = image.encode(ty.tensor(pixel, { dtype = "uint8" }):reshape(-1, 1, 1))
      return image.decode(bytes, channels):reshape(-1):totable()
    end
    assert.same({ 10, 20, 30 }, converted({ 10, 20, 30, 40 }, 3))
    assert.same({ 10, 10, 10 }, converted({ 10, 40 }, 3))
    assert.same({ 10, 10, 10, 255 }, converted({ 10 }, 4))
    assert.same({ 76 }, converted({ 255, 0, 0, 9 }, 1))
  end)

  it("names the cause for a file that is cut, empty, foreign or too large", function()
    local function refuses(content, cause)
      local path = shell.write(folder .. "/bad.jpg", content)
      expect.error(function()
        image.load(path)
      end, path, cause)
    end
    for _, format in ipairs({ "png", "jpeg", "webp" }) do
      local whole = image.encode(gradient(24, 24), format)
      for length = 1, #whole - 3, 5 do
        refuses(whole:sub(1, length), "truncated")
      end
    end
    refuses("", "empty")
    refuses("GIF89a", "not a JPEG, PNG or WebP")
    refuses((image.encode(gradient(24, 24), "jpeg"):gsub("\8%z\24%z\24", "\8\200\0\200\0")), "too large")
  end)

  it("names the file whose pixels do not fit in memory", function()
    local claim = image.encode(gradient(24, 24), "jpeg"):gsub("\8%z\24%z\24", "\8\48\0\48\0")
    local path = shell.write(folder .. "/wide.jpg", claim)
    ty.set_memory_limit("cpu", ty.memory_stats("cpu").live + 2 ^ 26)
    finally(function()
      ty.set_memory_limit("cpu")
    end)
    expect.error(function()
      image.load(path)
    end, path, "out of memory")
  end)

  it("lays a batch out as a grid", function()
    local sheet =
      image.grid(ty.tensor({ 1, 2, 3 }):reshape(3, 1, 1, 1), { nrow = 2, padding = 1, pad_value = 9 })
    local gap = { 9, 9, 9, 9, 9 }
    assert.same({ { gap, { 9, 1, 9, 2, 9 }, gap, { 9, 3, 9, 9, 9 }, gap } }, sheet:totable())
  end)
end)

describe("data.ImageFolder", function()
  local root = shell.folder()
  setup(function()
    shell.run(
      ("cd %s; mkdir -p dog cat/young .cache; ln -s .. cat/young/up; echo hi > dog/notes.txt"):format(root)
    )
    for i, name in ipairs({ "cat/a.jpg", "cat/young/b.PNG", "dog/c.jpeg", "dog/d.jpg", "dog/e.jpg" }) do
      image.save(root .. "/" .. name, gradient(50 + 13 * i, 120 - 9 * i):narrow(1, 1, i == 4 and 1 or 3))
    end
  end)

  it("labels images by their folders", function()
    local set = data.ImageFolder(root)
    local x, label = set:get(4)
    assert.same({ { "cat", "dog" }, 5, { 3, 102, 84 }, 2 }, { set.classes, set:size(), x.shape, label })
    expect.error(function()
      data.ImageFolder(root .. "/dog")
    end, "no images")
    shell.write(root .. "/dog/f.TIFF", "")
    expect.error(function()
      data.ImageFolder(root)
    end, "dog/f.TIFF", "skip_unsupported")
    assert.equal(5, #data.ImageFolder(root, { skip_unsupported = true }))
    os.remove(root .. "/dog/f.TIFF")
  end)

  devices.each("in a loader", function(device)
    it("gives the same batches from threads in C, threads in Lua and no threads", function()
      local native =
        T.Compose({ T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.Normalize(0.5, { 1, 2, 3 }) })
      local function batches(transform, workers)
        local options = { batch_size = 2, shuffle = true, seed = 1, workers = workers, device = device }
        local loader, list = data.Loader(data.ImageFolder(root, transform), options), {}
        for _ = 1, 4 do
          for x, y in loader:iter() do
            assert.same({ device, device }, { x.device, y.device })
            list[#list + 1] = { x:totable(), y:totable() }
          end
        end
        return list
      end
      local wanted = batches(native, 0)
      assert.same(wanted, batches(native, 3))
      assert.same(wanted, batches(T.Compose({ ty.clone, native }), 2)) -- which decodes whole images
    end)
  end)

  it("names the file that a worker cannot use", function()
    expect.error(
      data.Loader(data.ImageFolder(root), { batch_size = 2, workers = 1 }):iter(),
      "b.PNG",
      "resize or crop"
    )
    shell.write(root .. "/cat/0.jpg", "\255\216\255")
    for workers = 0, 1 do
      expect.error(
        data.Loader(data.ImageFolder(root), { workers = workers }):iter(),
        "cat/0.jpg",
        "truncated"
      )
    end
  end)
end)
