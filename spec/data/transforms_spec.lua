local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local T = ty.image.transforms

local function furthest(a, b)
  assert.same(a.shape, b.shape)
  return (a:to("cpu"):float() - b:to("cpu"):float()):abs():amax():item()
end

describe("Resize with fixed_point", function()
  torch.it("gives the very bytes of torchvision's v2", function()
    local x = ty.randint(0, 255, { 2, 3, 37, 150 }):to("uint8")
    for _, size in ipairs({ { 5, 7 }, { 90, 150 }, { 1, 333 } }) do
      for code, filter in pairs({ [2] = "bilinear", [3] = "bicubic" }) do
        local wanted = torch.eval(
          "from torchvision.transforms.v2.functional import resize; resize(x, size, code)",
          { x = x, size = size, code = code }
        )
        assert.equal(0, furthest(wanted, T.Resize(size, filter, { fixed_point = true })(x)))
      end
    end
  end)
end)

devices.each("transforms", function(device)
  ty.manual_seed(1)
  local bytes = ty.randint(0, 255, { 2, 3, 13, 17 }):to("uint8")

  -- Image i of the batch has its row in channel 1 and its column in channel 2.
  local function coordinates(count, height, width)
    local rows, columns = ty.arange(0, height):reshape(-1, 1), ty.arange(0, width)
    return ty.stack({ rows + 0 * columns, columns + 0 * rows })
      :float()
      :expand(count, 2, height, width)
      :to(device)
  end

  for _, case in ipairs({
    { T.Resize({ 5, 30 }), "V.resize(x, [5, 30])" },
    { T.Resize(6), "V.resize(x, [6])" },
    { T.Resize({ 20, 7 }, "bicubic"), "V.resize(x, [20, 7], 3)" },
    { T.Resize({ 5, 30 }, "nearest"), "V.resize(x, [5, 30], V.InterpolationMode.NEAREST_EXACT)" },
    { T.CenterCrop({ 6, 20 }), "V.center_crop(x, [6, 20])" },
    {
      T.RandomResizedCrop(8, { scale = { 9, 9 }, ratio = { 1, 1 } }),
      "V.resized_crop(x, 0, 2, 13, 13, [8, 8])",
    },
    { T.RandomHorizontalFlip(1), "V.hflip(x)" },
    { T.RandomVerticalFlip(1), "V.vflip(x)" },
    { T.Pad({ 1, 2, 3, 4 }), "V.pad(x, [1, 2, 3, 4])" },
    { T.Pad({ 1, 2 }, { padding_mode = "reflect" }), "V.pad(x, [1, 2], 0, 'reflect')" },
    { T.ColorJitter({ brightness = { 1.3, 1.3 } }), "V.adjust_brightness(x, 1.3)" },
    { T.ColorJitter({ contrast = { 0.6, 0.6 } }), "V.adjust_contrast(x, 0.6)", 1e-4 }, -- its red weighs 0.2989
    { T.ColorJitter({ saturation = { 1.5, 1.5 } }), "V.adjust_saturation(x, 1.5)", 1e-4 },
    { T.ColorJitter({ hue = { -0.2, -0.2 } }), "V.adjust_hue(x, -0.2)" },
  }) do
    torch.it("agree with torchvision's " .. case[2], function()
      local wanted =
        torch.eval("import torchvision.transforms.functional as V\n" .. case[2], { x = bytes / 255 })
      local x = bytes:to(device)
      assert.is_true(furthest(wanted, case[1](x / 255)) < (case[3] or 1e-5))
      assert.is_true(furthest(wanted[2], case[1](x[2] / 255)) < (case[3] or 1e-5))
      for _, rounded in ipairs({ case[1](x)[2], case[1](x[2]) }) do
        assert.same({ "uint8", device }, { rounded.dtype, rounded.device })
        assert.is_true(furthest((wanted[2] * 255):clamp(0, 255), rounded) < 0.53)
      end
    end)
  end

  it("normalise bytes as floats in 0..1, and hand labels back", function()
    local mean, std = { 0.1, 0.2, 0.3 }, { 1, 2, 4 }
    local wanted = (bytes / 255 - ty.tensor(mean):reshape(3, 1, 1)) / ty.tensor(std):reshape(3, 1, 1)
    local interleaved = bytes:permute(1, 3, 4, 2):contiguous():permute(1, 4, 2, 3)
    for _, x in ipairs({ bytes, interleaved, T.ToTensor()(bytes) }) do
      local got, label = T.Normalize(mean, std)(x:to(device), 7)
      assert.is_true(furthest(wanted, got) < 1e-6)
      assert.equal(7, label)
    end
  end)

  it("crop each image of a batch at its own place, all places equally often", function()
    local crops = T.RandomCrop({ 2, 3 })(coordinates(3000, 4, 4))
    local corners = crops[{ {}, {}, { 1, 1 }, { 1, 1 } }]
    assert.equal(0, furthest(coordinates(3000, 2, 3), crops - corners))
    local places = (corners[{ {}, 1 }] * 2 + corners[{ {}, 2 }]):reshape(-1)
    for place = 0, 5 do
      assert.near(500, places:eq(place):sum():item(), 105) -- five deviations
    end
  end)

  it("flip about half of a batch", function()
    assert.near(500, T.RandomHorizontalFlip()(coordinates(1000, 1, 2))[{ {}, 2, 1, 1 }]:sum():item(), 80)
  end)

  it("take resized crops of the areas and shapes asked for", function()
    local crops =
      T.RandomResizedCrop(64, { scale = { 0.2, 0.4 }, ratio = { 1, 2 } })(coordinates(200, 40, 40))
    local sides = crops:amax({ 3, 4 }) - crops:amin({ 3, 4 }) + 1
    local areas, ratios = sides:prod(2) / 1600, sides[{ {}, 2 }] / sides[{ {}, 1 }]
    expect.close({ 0.2, 0.4, 0.3 }, ty.stack({ areas:amin(), areas:amax(), areas:mean() }), 0.015)
    expect.close({ 1, 2 }, ty.stack({ ratios:amin(), ratios:amax() }), 0.05)
  end)

  it("draw the same on each device, for bytes and floats", function()
    local augment = T.Compose({
      T.RandomResizedCrop(9),
      T.RandomCrop(8, { padding = 1 }),
      T.RandomHorizontalFlip(),
      T.ColorJitter(0.2),
      T.Cutout(3),
    })
    local function run(x)
      ty.manual_seed(4)
      return augment(x)
    end
    assert.is_true(furthest(run(bytes), run(bytes:to(device) / 255) * 255) < 1.2)
    assert.is_true(furthest(run(bytes[1]), run(bytes[1]:to(device) / 255) * 255) < 1.2)
  end)

  it("draw anew in each call of a compiled step, as they do outside one", function()
    local crop =
      T.Compose({ T.RandomResizedCrop(9), T.RandomCrop(8, 1), T.ColorJitter(0.2), T.Normalize(0.5, 2) })
    local mix, x, labels = T.MixUp({ num_classes = 2 }), bytes:to(device) / 255, ty.range(1, 2):to(device)
    local function augment(images)
      return (mix(crop(images), labels))
    end
    local compiled = ty.compile(augment)
    for seed = 1, 3 do
      ty.manual_seed(seed)
      local wanted = augment(x)
      ty.manual_seed(seed)
      assert.is_true(furthest(wanted, compiled(x)) < 1e-5)
    end
  end)

  it("cut out one patch, clipped at the edges", function()
    local holes = T.Cutout({ 3, 5 })(ty.ones({ 300, 1, 9, 9 }, { device = device })):eq(0):sum({ 2, 3, 4 })
    assert.same({ 2 * 3, 3 * 5 }, { holes:amin():item(), holes:amax():item() })
  end)

  it("mix images and labels by one share from Beta(alpha, alpha)", function()
    local x, labels = ty.tensor({ { 1 }, { 0 } }, { device = device }), ty.tensor({ 1, 3 }):long():to(device)
    local mix, squares = T.MixUp({ alpha = 0.4, num_classes = 3 }), 0
    for _ = 1, 400 do
      local mixed, targets = mix(x, labels)
      local share = mixed[1]:item()
      expect.close({ { share, 0, 1 - share }, { 1 - share, 0, share } }, targets)
      squares = squares + (share - 0.5) ^ 2
    end
    assert.near(1 / (4 * (2 * 0.4 + 1)), squares / 400, 0.02)
  end)

  it("refuse what they cannot take, by name", function()
    for _, case in ipairs({
      { T.RandomCrop(20), bytes, "RandomCrop: cannot crop 20 x 20" },
      { T.Resize(4), bytes[1][1], "Resize: takes an image" },
      { T.Normalize({ 0, 0 }, 1), bytes, "2 means" },
      { T.Normalize(127, 60), bytes, "divide" },
    }) do
      expect.error(function()
        case[1](case[2]:to(device))
      end, "transforms_spec.lua", case[3])
    end
  end)
end)
