-- What ty.compile does to large loops on a GPU.
local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

devices.gpu("a compiled gradient", function(device)
  -- Compares the gradients of `fn` with those in float64 on the CPU. Returns the list of kernels.
  local function compile_and_check(fn, shapes)
    local function gradients(upstream, ...)
      local leaves = {}
      for i, leaf in ipairs({ ... }) do
        leaves[i] = leaf:detach():requires_grad_()
      end
      return unpack(ty.grad((fn(unpack(leaves)) * upstream):sum(), leaves))
    end
    local precise, there = {}, {}
    ty.manual_seed(1)
    for i, shape in ipairs(shapes) do
      local x = ty.randn(shape):mul(64):round():div(64) -- so that sums have the same sign at any precision
      precise[i], there[i] = x:to("float64"), x:to(device)
    end
    local step = ty.compile(gradients)
    local got = { step(unpack(there)) }
    for i, wanted in ipairs({ gradients(unpack(precise)) }) do
      local worst = (got[i]:to("cpu") - wanted):abs():amax():item() / wanted:abs():amax():item()
      assert.is_true(worst < 2e-5, ("gradient %d is off by %g"):format(i, worst))
    end
    return step:explain()
  end

  it("sums a layer norm's columns in the kernel of its rows", function()
    local kernels = compile_and_check(function(x, shift, weight, bias)
      return F.layer_norm(x + shift, { 768 }, weight, bias)
    end, { { 2801, 768 }, { 2801, 768 }, { 768 }, { 768 }, { 768 } })
    assert.matches("has 1 kernel from", kernels)
  end)

  it("sums a layer norm's columns over rows that vary in number", function()
    local function gradients(x, weight)
      x, weight = x:detach():requires_grad_(), weight:detach():requires_grad_()
      return unpack(ty.grad(F.layer_norm(x, { 24 }, weight):sin():sum(), { x, weight }))
    end
    local step, weight = ty.compile(gradients), ty.randn(24)
    for _, rows in ipairs({ 40, 257, 1000, 2048, 2049, 4500 }) do
      local x = ty.randn(rows, 24)
      local got = { step(x:to(device), weight:to(device)) }
      for i, wanted in ipairs({ gradients(x:double(), weight:double()) }) do
        assert.is_true((got[i]:to("cpu") - wanted):abs():amax():item() < 2e-5 * wanted:abs():amax():item())
      end
    end
  end)

  it("is the eager one for a residual block in half precision", function()
    ty.manual_seed(1)
    local function gradients(x, skipped, weight, projection)
      x, weight = x:detach():requires_grad_(), weight:detach():requires_grad_()
      local y = (F.batch_norm(x, nil, nil, weight, weight, true) + skipped):relu()
      return unpack(ty.grad((y:matmul(projection):float() / 16):sin():sum(), { x, weight }))
    end
    local function random(dtype, ...)
      return ty.randn({ ... }, { device = device, dtype = dtype })
    end
    local inputs = {
      random("bfloat16", 16400, 256),
      random("bfloat16", 16400, 256),
      random("float32", 256),
      random("bfloat16", 256, 8),
    }
    local got = { ty.compile(gradients)(unpack(inputs)) }
    for i, wanted in ipairs({ gradients(unpack(inputs)) }) do
      assert.is_true((got[i] - wanted):float():norm():item() < 1e-2 * wanted:float():norm():item())
    end
  end)

  it("pools inside the loops beside it, where the windows tile the image", function()
    for _, case in ipairs({
      { F.max_pool2d, { 2, 3 }, { 5, 8, 6, 9 }, { 5, 8, 3, 3 } },
      { F.avg_pool2d, 2, { 5, 3, 6, 8 }, { 5, 3, 3, 4 } },
      { F.max_pool3d, 2, { 2, 4, 2, 4, 6 }, { 2, 4, 1, 2, 3 } },
      { F.max_pool1d, 3, { 2, 5, 12 }, { 2, 5, 4 } },
    }) do
      local kernels = compile_and_check(function(x)
        return case[1](x:clamp(-0.51, 0.51), case[2]):sin() * case[1](x, case[2])
      end, { case[4], case[3] })
      assert.not_matches("pool[%w_]*  %(float", kernels)
    end
  end)

  it("reads a bit for each result of a ReLU", function()
    local kernels = compile_and_check(function(x, skipped, bias, weight)
      return (x + skipped + bias):relu():matmul(weight):sin()
    end, { { 60001, 2 }, { 60001, 72 }, { 60001, 72 }, { 72 }, { 72, 2 } })
    assert.matches("relu_grad[^\n]*60001 reduced x 9 x 8", kernels)
  end)
end)
