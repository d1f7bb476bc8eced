-- The matmuls, convolutions and sequence kernels that we wrote, against float64 on the CPU. tool/check-gpu-memory
-- looks for races here, so no case may reach cuBLASLt or cuDNN: compiled steps drop what they do not need.
local devices = require("spec.support.devices")
local operators = require("tycho.native").operators
local support = require("spec.sequence.support")
local ty = require("tycho")

local F = ty.nn.functional

local tolerances = { float32 = 2e-5, float16 = 2e-3, bfloat16 = 1.6e-2 }

local function gelu(x)
  return F.gelu(x, { approximate = "tanh" })
end

-- Images are channels-last, so that kernels read them where they lie and a stray access leaves their memory.
local function random(shape, dtype)
  if shape.image then
    return ty.randn(shape[1], shape[3], shape[4], shape[2]):to(dtype):permute(1, 4, 2, 3)
  end
  return ty.randn(shape):to(dtype)
end

local function image(...)
  return { image = true, ... }
end

devices.gpu("our own kernels", function(device)
  local function agrees(title, dtype, shapes, fn, wrap)
    it(title, function()
      ty.manual_seed(1)
      local precise, there = {}, {}
      for i, shape in ipairs(shapes) do
        local x = random(shape, dtype)
        precise[i], there[i] = x:to("float64"), x:to(device)
      end
      local got = { (wrap and wrap(fn) or fn)(unpack(there)) }
      for i, wanted in ipairs({ fn(unpack(precise)) }) do
        support.near(wanted, got[i], tolerances[dtype], "result " .. i)
      end
    end)
  end

  local function compiled(title, dtype, shapes, fn)
    -- A step of fewer than three tasks is not captured, and would get the eager kernels.
    agrees(title, dtype, shapes, function(first, ...)
      return ty.ones({ 2 }, { device = first.device }):cumsum(1):cumsum(1), fn(first, ...)
    end, ty.compile)
  end

  local function gradients(y, upstream, ...)
    return unpack(ty.grad(y, { ... }, upstream))
  end

  local function leaf(x)
    return x:detach():requires_grad_()
  end

  local function layer(x, weight, bias, upstream)
    x, weight, bias = leaf(x), leaf(weight), leaf(bias)
    local y = gelu(F.linear(x / 8, weight, bias))
    return y:detach(), gradients(y, upstream, x, weight, bias)
  end
  compiled("take a small layer", "bfloat16", { { 37, 45 }, { 67, 45 }, { 67 }, { 37, 67 } }, layer)
  compiled("split long sums among blocks", "float32", { { 40, 2100 }, { 36, 2100 }, { 36 } }, F.linear)

  local function convolution(x, weight, upstream)
    x, weight = leaf(x), leaf(weight)
    local y = F.conv2d(x, weight, { padding = 1 })
    return y:detach(), gradients(y, upstream, x, weight)
  end
  compiled(
    "convolve few channels",
    "bfloat16",
    { image(3, 32, 7, 9), image(64, 32, 3, 3), image(3, 64, 7, 9) },
    convolution
  )

  local function weight_gradient(x, weight, upstream)
    weight = leaf(weight)
    return gradients(F.conv2d(x, weight, { padding = 1 }), upstream, weight)
  end
  compiled(
    "keep a block's spare warps inside the output's gradient",
    "bfloat16",
    { image(2, 4, 8, 8), image(64, 4, 3, 3), image(2, 64, 8, 8) },
    weight_gradient
  )
  agrees(
    "take the gradient of a first layer",
    "float32",
    { image(5, 3, 13, 10), image(24, 3, 3, 3), image(5, 24, 13, 10) },
    function(x, weight, upstream)
      return F.conv2d(x, weight, { padding = 1 }), weight_gradient(x, weight, upstream)
    end
  )

  local function cache_of(keys)
    return { { 1, 2, 1, 64 }, { 1, 2, keys, 64 }, { 1, 2, keys, 64 } }
  end
  agrees("decode in one block", "float32", cache_of(70), F.scaled_dot_product_attention)
  agrees("decode in blocks that meet in memory", "float16", cache_of(2500), F.scaled_dot_product_attention)
  compiled("decode in a cluster", "bfloat16", cache_of(300), F.scaled_dot_product_attention)
  compiled(
    "attend over a short sequence",
    "bfloat16",
    { { 3, 2, 2, 51, 32 }, { 2, 2, 51, 32 } },
    function(x, upstream)
      x = leaf(x)
      local y = F.scaled_dot_product_attention(x[1], x[2], x[3], { is_causal = true })
      return y:detach(), gradients(y, upstream, x)
    end
  )

  compiled(
    "attend in tiles, under a bias, with heads that share keys",
    "bfloat16",
    { { 1, 2, 70, 24 }, { 2, 1, 1, 150, 24 }, { 70, 150 }, { 1, 2, 70, 24 } },
    function(q, cache, bias, upstream)
      q, cache = leaf(q), leaf(cache)
      local y = F.scaled_dot_product_attention(q, cache[1], cache[2], bias, { enable_gqa = true })
      return y:detach(), gradients(y, upstream, q, cache)
    end
  )

  for _, case in ipairs({ { "q4_k", 1, 4352 }, { "q8_0", 13, 2080 }, { "q6_k", 3, 512 } }) do
    local format, rows, width = unpack(case)
    it(("multiply %d rows by %s, and by experts in it"):format(rows, format), function()
      ty.manual_seed(1)
      local x, ends = random({ rows, width }, "bfloat16"), ty.tensor({ 0, rows - 1, rows }):long()
      local weight, stack = random({ 50, width }, format), random({ 3, 20, width }, format)
      local function both(input, w, experts, offs)
        return F.linear(input, w), F.grouped_linear(input, experts, { offs = offs })
      end
      local got = { both(x:to(device), weight:to(device), stack:to(device), ends:to(device)) }
      for i, wanted in ipairs({ both(x:double(), weight:double(), stack:double(), ends) }) do
        support.near(wanted, got[i], tolerances.bfloat16, "result " .. i)
      end
    end)
  end

  it("multiply bytes exactly", function()
    local function bytes(dtype, shape)
      return (ty.randint(0, 255, shape) - (dtype == "int8" and 128 or 0)):to(dtype)
    end
    local shapes = { { 1, 37, 600 }, { 70, 45, 131 }, { 5, 3, 64 } }
    shapes[4] = not os.getenv("TYCHO_EMULATED") and { 700, 1100, 208 } or nil
    for i, shape in ipairs(shapes) do
      local m, n, k = unpack(shape)
      local a_dtype, w_dtype = i % 2 == 0 and "uint8" or "int8", i > 2 and "uint8" or "int8"
      local a, w = bytes(a_dtype, { m, k }), bytes(w_dtype, { n, k })
      local a_zeros, w_zeros = bytes(a_dtype, { i % 2 == 0 and m or 1, 1 }), bytes(w_dtype, { n, 1 })
      local got = operators.integer_matmul(a:to(device), w:to(device), a_zeros:to(device), w_zeros:to(device))
      assert.is_true(F.linear(a:double() - a_zeros, w:double() - w_zeros):equal(got:to("cpu"):double()))
    end
  end)

  local function recurs(class, hidden)
    it(("run %s of %d units"):format(class, hidden), function()
      ty.manual_seed(1)
      local here, x = ty.nn[class](8, hidden), ty.randn(3, 18, 8)
      local function step(module, input)
        input = leaf(input)
        local y = module(input)
        return y:detach(), gradients(y, y:detach(), input)
      end
      local got = { ty.compile(step)(here:clone():to(device), x:to(device)) }
      for i, wanted in ipairs({ step(here:to("float64"), x:to("float64")) }) do
        support.near(wanted, got[i], tolerances.float32)
      end
    end)
  end
  recurs("GRU", 20)

  if os.getenv("TYCHO_EMULATED") then
    return -- too slow for the rest, and without a copy engine
  end
  recurs("LSTM", 600) -- some of its weights lie in shared memory

  compiled(
    "take a large layer, and its gradient",
    "bfloat16",
    { { 2130, 200 }, { 1608, 200 }, { 1608 }, { 2130, 200 }, { 200, 1608 } },
    function(x, up, bias, upstream, down)
      bias = leaf(bias)
      local before = F.linear(x / 8, up, bias)
      local y = gelu(before)
      return y:detach(), gradients(F.linear(y, down), upstream, before, bias)
    end
  )
  compiled(
    "measure a large pointwise convolution for its batch norm",
    "bfloat16",
    { image(9, 72, 53, 55), image(128, 72, 1, 1) },
    function(x, weight)
      return F.batch_norm(F.conv2d(x, weight), nil, nil, nil, nil, true)
    end
  )

  it("keep the digits of that norm's variance when the mean is a thousand times the spread", function()
    local x, weight = random(image(9, 72, 53, 55), "float16"), random(image(136, 72, 1, 1), "float16") / 8
    x[{ {}, 1 }], weight[{ {}, 1 }] = 1, 1000
    local mean, variance = ty.zeros({ 136 }, { device = device }), ty.zeros({ 136 }, { device = device })
    local step = ty.compile(function(input, w)
      local y = F.conv2d(input, w)
      return y, F.batch_norm(y, mean, variance, { training = true, momentum = 1 })
    end)
    local y = step(x:to(device), weight:to(device)):double()
    support.near(y:mean({ 1, 3, 4 }), mean, 1e-6)
    support.near(y:var({ 1, 3, 4 }), variance, 1e-5)
  end)
end)
