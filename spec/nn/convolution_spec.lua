local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

devices.each("convolution", function(device)
  local options = { device = device, dtype = "float64" }

  it("correlates without flipping the kernel", function()
    local x, weight = ty.tensor({ { 1, 2, 4, 8 } }, options), ty.tensor({ { { 1, 10 } } }, options)
    assert.same({ { 21, 42, 84 } }, F.conv1d(x, weight):totable())
    assert.same({ { 21, 42, 84, 8 } }, F.conv1d(x, weight, { padding = "same" }):totable())
    assert.same({ { 1, 12, 24, 48, 80 } }, F.conv_transpose1d(x, weight):totable())
  end)

  for dtype, tolerance in pairs({ float64 = 1e-12, float32 = 1e-3 }) do
    it(
      "gives transposed and narrowed operands the values and gradients of dense ones in " .. dtype,
      function()
        local on = { device = device, dtype = dtype }
        local function run(prepare)
          ty.manual_seed(3)
          local x, weight = ty.randn({ 2, 6, 7, 9 }, on), ty.randn({ 3, 3, 8, 5 }, on)
          x:requires_grad_()
          weight:requires_grad_()
          local y = F.conv2d(
            prepare(x:transpose(2, 4):narrow(2, 2, 6)),
            prepare(weight:permute(4, 3, 2, 1):narrow(2, 3, 6))
          )
          return { y, unpack(ty.grad((y * y):sum(), { x, weight })) }
        end
        local dense, strided = run(ty.contiguous), run(function(x)
          return x
        end)
        for i = 1, 3 do
          expect.close(dense[i], strided[i], tolerance)
        end
      end
    )
  end

  it("takes an empty batch, whose weight gradient is zero", function()
    local conv = nn.Conv2d(2, 3, 2, { device = device })
    local y = conv(ty.zeros({ 0, 2, 4, 4 }, { device = device }))
    assert.same({ 0, 3, 3, 3 }, y.shape)
    y:sum():backward()
    expect.close(ty.zeros(3, 2, 2, 2), conv.weight.grad, 0)
    assert.same({ 0, 0, 0 }, conv.bias.grad:totable())
  end)

  it("sums half precision in float32", function()
    local ones = ty.ones({ 1, 3000, 1 }, { device = device, dtype = "float16" })
    assert.equal(3000, F.conv1d(ones, ones):item())
  end)

  it("runs in the autocast dtype and gives float32 weights float32 gradients", function()
    local conv = nn.Conv2d(1, 2, 2, { device = device })
    local y = ty.autocast("bfloat16", function()
      return conv(ty.ones({ 1, 1, 3, 3 }, { device = device }))
    end)
    assert.equal("bfloat16", y.dtype)
    y:sum():backward()
    assert.equal("float32", conv.weight.grad.dtype)
    expect.close(ty.full({ 2, 1, 2, 2 }, 4), conv.weight.grad, 0)
  end)

  local layers = {
    { "Conv1d", { 4, 6, 3, 2, 1, 1, 2 }, { 2, 4, 9 } },
    { "Conv1d", { 2, 3, 4, 1, "same", 1, 1, true, "circular" }, { 2, 2, 6 } },
    { "Conv2d", { 3, 4, { 3, 2 }, 1, { 2, 1 }, 1, 1, false, "reflect" }, { 2, 3, 5, 5 } },
    { "Conv2d", { 2, 2, 3, 2, 1, 1, 1, true, "replicate" }, { 2, 5, 4 } },
    { "Conv3d", { 2, 3, 2 }, { 1, 2, 3, 4, 3 } },
    { "ConvTranspose1d", { 4, 6, 3, 2, 1, 1, 2 }, { 2, 4, 5 } },
    { "ConvTranspose2d", { 3, 2, { 3, 2 }, 2, 0, 0, 1, true, 2 }, { 2, 3, 3, 4 } },
    { "ConvTranspose3d", { 2, 3, 2, 2 }, { 1, 2, 2, 2, 3 } },
    { "MaxPool1d", { 3, 2, 1, 1, false, true }, { 2, 3, 8 } },
    { "MaxPool2d", { 2 }, { 2, 3, 5, 4 } },
    { "MaxPool3d", { 2, 1 }, { 1, 2, 3, 3, 3 } },
    { "AvgPool1d", { 3, 2, 1, true, false }, { 2, 3, 8 } },
    { "AvgPool2d", { 3, 2, 1, false, true, 5 }, { 2, 3, 5, 4 } },
    { "AvgPool3d", { 2 }, { 1, 2, 4, 2, 4 } },
    { "AdaptiveMaxPool1d", { 3 }, { 2, 2, 7 } },
    { "AdaptiveMaxPool2d", { { 2, 3 } }, { 2, 2, 5, 7 } },
    { "AdaptiveMaxPool3d", { 2 }, { 1, 2, 3, 4, 5 } },
    { "AdaptiveAvgPool1d", { 3 }, { 2, 2, 7 } },
    { "AdaptiveAvgPool2d", { 1 }, { 2, 2, 5, 7 } },
    { "AdaptiveAvgPool3d", { 2 }, { 1, 2, 3, 4, 5 } },
    { "Upsample", { { 5, 7 }, nil, "bicubic", true }, { 1, 2, 3, 4 } },
    { "PixelShuffle", { 2 }, { 1, 8, 2, 3 } },
    { "PixelUnshuffle", { 2 }, { 1, 2, 4, 6 } },
  }
  for i, case in ipairs(layers) do
    local name, args, shape = unpack(case)
    torch.it(("nn.%s agrees with PyTorch (%d)"):format(name, i), function()
      local layer = nn[name](unpack(args, 1, table.maxn(args))):to(device):to("float64")
      local x = ty.randn(shape, options):requires_grad_()
      local wanted = torch.eval(
        [[
layer = getattr(torch.nn, name)(*[tuple(a) if isinstance(a, list) else a for a in args]).double()
layer.load_state_dict(dict(state))
y = layer(x)
[y, *torch.autograd.grad((y * y).sum(), [x, *layer.parameters()])] ]],
        { name = name, args = args, state = layer:state_dict(), x = x }
      )
      local y = layer(x)
      local got = { y, unpack(ty.grad((y * y):sum(), { x, unpack(layer:parameters()) })) }
      assert.equal(#wanted, #got)
      for k = 1, #wanted do
        expect.close(wanted[k], got[k], 1e-10)
      end
    end)
  end
end)

describe("nn.Conv2d", function()
  it("draws weights within 1 / sqrt(fan in), and keeps them channels-last", function()
    local conv = nn.Conv2d(32, 64, { 2, 4 }, { groups = 4 })
    assert.same({ 64, 8, 2, 4 }, conv.weight.shape)
    assert.is_true(conv.weight:permute(1, 3, 4, 2):is_contiguous())
    local largest = conv.weight:abs():amax():item()
    assert.is_true(largest <= 1 / 8 and largest > 0.99 / 8)
  end)

  it("describes its settings", function()
    local conv = nn.Conv2d(3, 8, { 3, 5 }, { stride = 2, bias = false })
    assert.equal("3 -> 8, kernel_size 3x5, stride 2, no bias", conv:extra_repr())
  end)

  it("refuses settings that cannot work", function()
    for text, args in pairs({
      ["groups (2) must divide in_channels (3)"] = { 3, 4, 3, { groups = 2 } },
      ["kernel_size must be a number or a list of 2"] = { 3, 4, { 3, 3, 3 } },
      ["stride must be a positive integer, got 0"] = { 3, 4, 3, 0 },
      ['"same" needs a stride of 1'] = { 3, 4, 3, 2, "same" },
      ['padding_mode must be one of "zeros"'] = { 3, 4, 3, { padding_mode = "mirror" } },
    }) do
      expect.error(function()
        nn.Conv2d(unpack(args))
      end, "nn.Conv2d", text)
    end
  end)
end)

describe("nn.ConvTranspose2d", function()
  it("reaches a given output size", function()
    local up, x = nn.ConvTranspose2d(1, 1, 3, 2), ty.ones(1, 1, 4, 4)
    assert.same({ 1, 1, 10, 9 }, up(x, { 10, 9 }).shape)
    assert.same({ 1, 1, 9, 10 }, up(x, { output_size = { 1, 1, 9, 10 } }).shape)
    expect.error(function()
      up(x, { 11, 9 })
    end, "output_size must be a number from 9 to 10, got 11")
  end)
end)

describe("F.conv2d", function()
  local x, weight = ty.ones(2, 3, 8, 8), ty.ones(4, 3, 3, 3)
  for text, args in pairs({
    ["float32[2, 8, 8, 3] has 8 channels, expected 3 for weight float32[4, 3, 3, 3]; if its channels come last"] = {
      ty.ones(2, 8, 8, 3),
      weight,
    },
    ["add the channel dimension"] = { ty.ones(5, 8, 8), ty.ones(4, 1, 3, 3) },
    ["must be [batch, channels, height, width]"] = { ty.ones(8, 8), weight },
    ["too small for kernel [3, 3] with dilation [4, 4]"] = { x, weight, false, { dilation = 4 } },
    ["bias float32[3] must have one value for each of the 4"] = { x, weight, ty.ones(3) },
    ["stride must be from 1 to 2^30, got 0"] = { x, weight, false, { stride = 0 } },
    ["padding must be one number or a list of 2"] = { x, weight, false, { padding = { 1, 1, 1 } } },
    ['"same" or "valid", got "full"'] = { x, weight, false, { padding = "full" } },
    ["groups must divide"] = { x, weight, false, { groups = 3 } },
    ["float64"] = { x:to("float64"), weight },
    ["uint8"] = { x:to("uint8"), weight },
  }) do
    it("says: " .. text, function()
      expect.error(function()
        F.conv2d(args[1], args[2], args[3] or nil, args[4])
      end, "conv2d", text)
    end)
  end
end)
