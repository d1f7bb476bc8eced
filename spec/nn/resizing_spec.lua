local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local F = ty.nn.functional

local nan, inf = 0 / 0, math.huge

devices.each("pooling", function(device)
  local function row(values)
    return ty.tensor({ values }, { device = device, requires_grad = true })
  end

  it("gives a NaN at any position of a window, and its position", function()
    for position = 1, 3 do
      local values = { 5, 7, 6 }
      values[position] = nan
      local largest, where = F.max_pool1d(row(values), 3, { return_indices = true })
      expect.close({ { nan } }, largest)
      assert.equal(position, where:item())
    end
  end)

  it("gives a NaN of an image in any channel and place, with and without positions", function()
    for _, dtype in ipairs({ "float32", "bfloat16" }) do
      -- Channel c of these 2 by 2 images has its NaN at place c, and the channels after the fourth repeat that.
      local spoilt = ty.eye(4):tile(10, 1):bool():reshape(1, 40, 2, 2)
      local x = ty.randn(1, 40, 2, 2):masked_fill(spoilt, nan):to(device, dtype)
      for _, images in ipairs({ x, x:contiguous({ memory_format = "channels_last" }) }) do
        local largest, where = F.max_pool2d(images, 2, { return_indices = true })
        assert.is_true(ty.cat({ largest, F.max_pool2d(images, 2) }):isnan():all():item())
        expect.close(ty.range(1, 4):tile(10), where:flatten(), 0)
      end
    end
  end)

  it("never chooses the padding, even among infinities", function()
    local x = row({ -inf, -inf, -inf })
    local largest, where = F.max_pool1d(x, 2, 2, 1, { return_indices = true })
    assert.same({ { -inf, -inf } }, largest:totable())
    assert.same({ { 1, 2 } }, where:totable())
    largest:sum():backward()
    assert.same({ { 1, 1, 0 } }, x.grad:totable())
  end)

  it("has no window wholly in the padding in ceil mode", function()
    local x = row({ 1, 2, 3, 4, 5 })
    assert.same({ { 1, 3, 5 } }, F.max_pool1d(x, 2, 2, 1, { ceil_mode = true }):totable())
    assert.same({ { 0.5, 2.5, 4.5 } }, F.avg_pool1d(x, 2, 2, 1, true):totable())
  end)

  it("gives a tie's gradient to the first, once for each window that chose it", function()
    local x = row({ 1, 9, 9, 2 })
    F.max_pool1d(x, 3, 1):sum():backward()
    assert.same({ { 0, 2, 0, 0 } }, x.grad:totable())
  end)

  it("averages half precision without overflow", function()
    local x = ty.full({ 1, 6 }, 40000, { device = device, dtype = "float16" })
    assert.same({ { 40000, 40000 } }, F.avg_pool1d(x, 3):totable())
  end)
end)

devices.each("interpolation", function(device)
  it("copies integers exactly in nearest mode", function()
    local x = ty.tensor({ { { 2 ^ 53 - 1, 3 } } }, { dtype = "int64", device = device })
    assert.same({ { { 2 ^ 53 - 1, 2 ^ 53 - 1, 3, 3 } } }, F.interpolate(x, 4):totable())
  end)

  it("rounds and clamps bytes", function()
    local edge = ty.tensor({ { { { 0, 0, 255, 255 } } } }, { dtype = "uint8", device = device })
    local y = F.interpolate(edge, { 1, 8 }, { mode = "bicubic" })
    assert.equal("uint8", y.dtype)
    assert.same({ 0, 0, 0, 58, 197, 255, 255, 255 }, y:flatten():totable())
  end)

  it("returns a new tensor when the size stays", function()
    local x = ty.ones({ 1, 1, 2 }, { device = device })
    F.interpolate(x, 2):zero_()
    assert.equal(2, x:sum():item())
  end)

  local settings = {
    { mode = "nearest" },
    { mode = "nearest-exact" },
    { mode = "area" },
    { mode = "bilinear" },
    { mode = "bilinear", align_corners = true },
    { mode = "bilinear", antialias = true },
    { mode = "bilinear", antialias = true, align_corners = true },
    { mode = "bicubic" },
    { mode = "bicubic", align_corners = true },
    { mode = "bicubic", antialias = true },
  }
  local resizings = {
    { { 11, 3 }, "size", { 4, 17 } },
    { { 1, 23 }, "size", { 5, 2 } },
    { { 6, 7 }, "size", { 1, 6 } },
    { { 10, 9 }, "scale_factor", { 0.37, 2.3 } },
  }
  for _, setting in ipairs(settings) do
    local title = setting.mode
      .. (setting.align_corners and ", aligned" or "")
      .. (setting.antialias and ", antialiased" or "")
    torch.it("agrees with PyTorch up and down: " .. title, function()
      for _, resizing in ipairs(resizings) do
        local x = ty.randn(
          { 1, 2, unpack(resizing[1]) },
          { dtype = "float64", device = device, requires_grad = true }
        )
        local options =
          { mode = setting.mode, align_corners = setting.align_corners, antialias = setting.antialias }
        options[resizing[2]] = resizing[3]
        local wanted, gradient = torch.eval(
          "y = F.interpolate(x, **options); y, torch.autograd.grad((y * y).sum(), x)[0]",
          { x = x, options = options }
        )
        local y, what = F.interpolate(x, options), table.concat(resizing[1], "x")
        expect.close(wanted, y, 1e-10, what)
        expect.close(gradient, ty.grad((y * y):sum(), { x })[1], 1e-10, what .. " gradient")
      end
    end)
  end
end)

devices.each("grid_sample", function(device)
  local precise = { dtype = "float64", device = device, requires_grad = true }

  local function agrees(x, grid, options)
    local wanted = {
      torch.eval(
        "y = F.grid_sample(x, grid, **options); y, *torch.autograd.grad((y * y).sum(), (x, grid))",
        { x = x, grid = grid, options = options }
      ),
    }
    local y = F.grid_sample(x, grid, options)
    for i, got in ipairs({ y, unpack(ty.grad((y * y):sum(), { x, grid })) }) do
      expect.close(wanted[i], got, 1e-10, ("%s, result %d"):format(options.padding_mode, i))
    end
  end

  for _, mode in ipairs({ "bilinear", "nearest", "bicubic" }) do
    torch.it("agrees with PyTorch inside the image and far outside: " .. mode, function()
      for _, padding in ipairs({ "zeros", "border", "reflection" }) do
        for height, channels in pairs({ [1] = 3, [5] = 3, [6] = 17 }) do
          local x, grid = ty.randn({ 2, channels, height, 4 }, precise), ty.randn({ 2, 6, 7, 2 }, precise) * 2
          agrees(x, grid, { mode = mode, padding_mode = padding, align_corners = true })
          agrees(x, grid, { mode = mode, padding_mode = padding, align_corners = false })
        end
      end
    end)
  end

  torch.it("has PyTorch's gradients where a spatial transformer starts, exactly on the pixels", function()
    local grid = F.affine_grid(ty.eye(2, 3, precise):unsqueeze(1), { 1, 2, 4, 8 })
    agrees(ty.randn({ 1, 2, 4, 8 }, precise), grid, { padding_mode = "zeros", align_corners = false })
  end)

  it("gives 0 far outside, whatever the edge holds, and NaN at a place that is NaN", function()
    local x = ty.tensor({ { { inf, 2, 4, nan } } }, { device = device })
    local places = ty.tensor({ -inf, -1e30, 0, 7, inf, nan }, { device = device }):view(1, -1, 1)
    expect.close({ { { 0, 0, 3, 0, 0, nan } } }, F.grid_sample(x, places))
  end)
end)

describe("pooling and interpolation", function()
  local x = ty.ones(1, 2, 4, 4)
  for text, call in pairs({
    ["padding [2, 2] must be at most half of kernel_size [3, 3]"] = { F.max_pool2d, x, 3, 1, 2 },
    ["float32[1, 2, 4, 4] is too small for kernel_size [5, 5]"] = { F.avg_pool2d, x, 5 },
    ["too small for kernel_size [2, 2] with dilation [5, 5]"] = { F.max_pool2d, x, 2, 1, 1, 5 },
    ["divisor_override must not be 0"] = { F.avg_pool2d, x, 2, { divisor_override = 0 } },
    ["output_size must be from 1"] = { F.adaptive_avg_pool2d, x, 0 },
    ["only the batch may be empty"] = { F.max_pool2d, ty.ones(1, 2, 0, 4), 1 },
    ["give either size or scale_factor"] = { F.interpolate, x },
    ['for that shape use "bilinear"'] = { F.interpolate, x, 8, { mode = "linear" } },
    ['got "cubic"'] = { F.interpolate, x, 8, { mode = "cubic" } },
    ['align_corners has no meaning in mode "nearest"'] = { F.interpolate, x, 8, { align_corners = false } },
    ["sizes must be from 1 to 2^30, got 0"] = { F.interpolate, x, { scale_factor = 0.1 } },
    ["grid must be [1, then 2 sizes, then 2], got float32[1, 2, 4, 4]"] = { F.grid_sample, x, x },
    ["theta must be [1, 2, 3] for that size"] = { F.affine_grid, ty.eye(2, 3), x.shape },
    ["channels of input float32[1, 2, 4, 4] must be divisible by 4"] = { F.pixel_shuffle, x, 2 },
  }) do
    it("say: " .. text, function()
      expect.error(function()
        call[1](unpack(call, 2))
      end, text)
    end)
  end
end)
