-- The kernels and choices of algorithm that only a compiled step gets.
local against_cpu = require("spec.support.against_cpu")
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local support = require("spec.sequence.support")
local ty = require("tycho")

local F = ty.nn.functional

local function gelu(x)
  return F.gelu(x, { approximate = "tanh" })
end

devices.gpu("a compiled step", function(device)
  local function agrees(title, precisions, shapes, fn)
    it(title, function()
      for _, precision in ipairs(precisions) do
        against_cpu(device, precision, shapes, fn, ty.compile)
      end
    end)
  end

  local function two_layers(x, up, bias, down)
    return F.linear(gelu(F.linear(x / 8, up, bias)), down)
  end
  agrees(
    "fuses small layers",
    { "float32", "tf32", "bfloat16" },
    { { 64, 96 }, { 128, 96 }, { 128 }, { 32, 128 } },
    two_layers
  )
  agrees(
    "fuses layers of odd sizes",
    { "float16" },
    { { 37, 45 }, { 67, 45 }, { 67 }, { 10, 67 } },
    two_layers
  )
  agrees(
    "splits long sums among blocks",
    { "float32", "tf32" },
    { { 40, 2100 }, { 36, 2100 }, { 36 } },
    F.linear
  )
  agrees("scales and adds a matrix", { "bfloat16" }, { { 9, 8 }, { 9, 16 }, { 16, 8 } }, function(c, a, b)
    return ty.addmm(c, a, b, { alpha = 0.5, beta = -2 })
  end)
  agrees("multiplies a few long rows", { "bfloat16" }, { { 3, 4104 }, { 9, 4104 }, { 9 } }, F.linear)

  agrees(
    "multiplies one row by pairs of long columns",
    { "bfloat16" },
    { { 1, 3080 }, { 2121, 3080 } },
    F.linear
  )

  it("keeps a small matmul's kernel when another step specialises its sizes", function()
    local function layer(x, weight)
      return F.linear(x, weight):cumsum(1):cumsum(2)
    end
    local varying, weight = ty.compile(layer), ty.randn({ 24, 208 }, { device = device })
    local x, before
    for _, rows in ipairs({ 35, 37, 39, 41 }) do
      x = ty.randn({ rows, 208 }, { device = device })
      before = varying(x, weight)
    end
    support.near(before, ty.compile(layer)(x, weight), 2e-5)
    -- Arguments that stay in place earn a new capture. The other kernel would need scratch in the middle of it.
    for _ = 1, 40 do
      support.near(before, varying(x, weight), 2e-5)
    end
  end)

  local function convolution(options)
    return function(x, weight)
      return F.conv2d(x, weight, options)
    end
  end
  agrees(
    "convolves few channels",
    { "tf32", "bfloat16" },
    { { 3, 32, 7, 9 }, { 64, 32, 3, 2 } },
    convolution({ padding = 1 })
  )
  agrees(
    "convolves with a stride",
    { "tf32" },
    { { 2, 16, 9, 12 }, { 72, 16, 3, 3 } },
    convolution({ stride = { 2, 1 } })
  )
  agrees(
    "packs a stem by space-to-depth",
    { "bfloat16" },
    { { 2, 3, 20, 26 }, { 40, 3, 7, 7 } },
    convolution({ padding = 3, stride = 2 })
  )

  if not os.getenv("TYCHO_EMULATED") then
    local wide = { { 1024, 512 }, { 1536, 512 }, { 1536 }, { 512, 1536 } }
    agrees("fuses large layers #slow", { "tf32", "bfloat16" }, wide, two_layers)
    local ragged = { { 2130, 72 }, { 1608, 72 }, { 1608 }, { 200, 1608 } }
    agrees("fuses large, ragged layers #slow", { "bfloat16", "float16" }, ragged, two_layers)
    -- Whole numbers, so that no precision puts an element on the other side of 0.
    agrees(
      "fuses a large ReLU #slow",
      { "float16" },
      { { 4096, 384 }, { 384, 2048 }, { 2048, 64 } },
      function(x, up, down)
        local function whole(t)
          return t + (t:round() - t):detach()
        end
        return whole(x):matmul(whole(up)):relu():matmul(down / 16)
      end
    )
    for _, outputs in ipairs({ 64, 328 }) do
      it(
        ("measures %d channels of a large pointwise convolution for their batch norm #slow"):format(outputs),
        function()
          local nn = ty.nn
          local model = nn.Sequential(nn.Conv2d(72, outputs, 1, { bias = false }), nn.BatchNorm2d(outputs))
            :to(device)
          local x, twin = ty.randn({ 21, 72, 53, 55 }, { device = device }) + 3, model:clone()
          local function step(net)
            return (ty.autocast("bfloat16", ty.no_grad, net, x))
          end
          support.near(step(twin), ty.compile(step)(model), 1e-2)
          support.near(twin[2].running_mean, model[2].running_mean, 1e-4)
          support.near(twin[2].running_var, model[2].running_var, 1e-4)
        end
      )
    end
    agrees("pads a large odd width #slow", { "bfloat16" }, { { 1030, 512 }, { 1027, 512 } }, F.linear)
    agrees(
      "times convolutions",
      { "tf32", "bfloat16" },
      { { 8, 64, 14, 14 }, { 64, 64, 3, 3 } },
      convolution({ padding = 1 })
    )
    agrees(
      "has a large stem #slow",
      { "bfloat16" },
      { { 11, 3, 224, 224 }, { 64, 3, 7, 7 } },
      convolution({ padding = 3, stride = 2 })
    )
    agrees("attends", { "bfloat16" }, { { 3, 2, 2, 200, 64 } }, function(x)
      return F.scaled_dot_product_attention(x[1], x[2], x[3], { is_causal = true })
    end)
    for _, hidden in ipairs({ 40, 1040 }) do -- our own kernel, and cuDNN's
      it(("runs an LSTM of %d units"):format(hidden), function()
        local lstm, x = ty.nn.LSTM(8, hidden):to(device), support.leaf({ 5, 3, 8 }, device)
        local function step()
          return ty.grad(lstm(x):square():sum(), { x })[1]
        end
        support.near(step(), ty.compile(step)(), 2e-5)
      end)
    end
  end

  it("keeps NaN through a fused ReLU", function()
    local x = ty.ones({ 8, 40 }, { device = device, dtype = "bfloat16" })
    x[{ 2, 3 }] = 0 / 0
    local y = ty.compile(function()
      return (x + 1):matmul(x:narrow(1, 3, 6):t()):relu() * 2
    end)()
    assert.same({ 0, 6, 0, 0, 0, 0, 0, 0 }, y:isnan():sum(2):totable())
  end)
end)

devices.gpu("a compiled decoding step", function(device)
  -- One layer, with a cache of its own. Four query heads share two key heads.
  local function decoder(dtype, norm, batch, length)
    ty.manual_seed(3)
    local function random(...)
      return ty.randn(...):to(dtype):to(device)
    end
    local gain, shift, weight = random(72), random(72), random(8 * 24, 72) / 8
    local keys, values = random(batch, 2, length, 24), random(batch, 2, length, 24)
    local slots = ty.range(1, length, { device = device })
    local function step(x, position)
      x = norm == "layer" and F.layer_norm(x, { 72 }, gain, shift) or F.rms_norm(x, { 72 }, gain)
      local q, k, v = unpack(F.linear(x, weight):reshape(batch, 8, 1, 24):split({ 4, 2, 2 }, 2))
      k, v = keys:index_copy_(3, position, k), values:index_copy_(3, position, v)
      return F.scaled_dot_product_attention(q, k, v, slots:ne(2), { enable_gqa = true })
    end
    return step, keys, values, random(batch, 72) + 1
  end

  local function at(position)
    return ty.tensor({ position }, { dtype = "int64", device = device })
  end

  for _, case in ipairs({
    { "bfloat16", "layer", 1, 50 },
    { "float32", "rms", 2, 700 },
    { "float16", "layer", 1, 300 },
    { "bfloat16", "rms", 1, 3000 },
  }) do
    it(
      ("joins the norm and the cache's writes to their readers: %s"):format(table.concat(case, " ")),
      function()
        local tolerance = case[1] == "float32" and 2e-5 or 2e-2
        local eager, keys, values, x = decoder(unpack(case))
        local step, got_keys, got_values = decoder(unpack(case))
        step = ty.compile(step)
        for i, position in ipairs({ 1, 37, -1 }) do
          support.near(eager(x + i, at(position)), step(x + i, at(position)), tolerance)
        end
        support.near(keys, got_keys, tolerance)
        support.near(values, got_values, tolerance)
        assert.matches("has 3 kernels", step:explain())
      end
    )
  end

  it("names a position outside the cache, and writes nothing", function()
    local step, keys, _, x = decoder("bfloat16", "layer", 1, 50)
    local before = keys:clone()
    expect.error(function()
      ty.compile(step)(x, at(51)):totable()
    end, "51", "1..50")
    assert.is_true(before:equal(keys))
  end)
end)

devices.gpu("an optimiser's update", function(device)
  it("stores every slot in which one element changes", function()
    local weight = ty.parameter(ty.zeros({ 4096 }, { device = device }))
    local optimizer, gradient = ty.optim.SGD({ weight }, { lr = 0.5, momentum = 0.5 }), ty.zeros(4096)
    for i, position in ipairs({ 1, 6, 11, 4096 }) do
      gradient[position] = i
    end
    for _ = 1, 2 do
      weight.grad = gradient:to(device)
      optimizer:step()
    end
    assert.same((gradient * -1.25 + 0):totable(), weight:totable())
  end)
end)
