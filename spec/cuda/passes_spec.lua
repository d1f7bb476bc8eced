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

  it("sums a layer norm's columns in half precision", function()
    ty.manual_seed(1)
    for count = 3, 4 do -- two sums, and three
      local function gradients(upstream, ...)
        local leaves = {}
        for i = 1, 4 do
          leaves[i] = select(i, ...):detach():requires_grad_()
        end
        local y = F.layer_norm(leaves[1] + leaves[4], { 1032 }, leaves[2], leaves[3])
        return unpack(ty.grad((y * upstream):sum(), { unpack(leaves, 1, count) }))
      end
      local precise, there = {}, {}
      for i, shape in ipairs({ { 2035, 1032 }, { 2035, 1032 }, { 1032 }, { 1032 }, { 1032 } }) do
        local x = ty.randn(shape, { dtype = "bfloat16" })
        precise[i], there[i] = x:float(), x:to(device)
      end
      local got = { ty.compile(gradients)(unpack(there)) }
      for i, wanted in ipairs({ gradients(unpack(precise)) }) do
        assert.is_true((got[i]:to("cpu") - wanted):norm():item() < 1e-2 * wanted:norm():item())
      end
    end
  end)

  it("adds up the columns of several norms in one kernel", function()
    local kernels = compile_and_check(function(x, mix, ...)
      for i = 1, 3 do
        local weight, bias = select(2 * i - 1, ...)
        x = F.layer_norm(x + x:reshape(-1, 8):matmul(mix):reshape(-1, 768), { 768 }, weight, bias)
      end
      return x
    end, { { 2801, 768 }, { 2801, 768 }, { 8, 8 }, { 768 }, { 768 }, { 768 }, { 768 }, { 768 }, { 768 } })
    assert.matches("column_sums  %(6 x %d+ reduced x 768", kernels)
  end)

  it("sums columns that lie side by side in one kernel", function()
    local x = ty.randn({ 300, 80 })
    local step = ty.compile(function(whole)
      whole = whole:sin():matmul(ty.eye(80, { device = device }))
      return whole:narrow(2, 25, 40):sum(1), whole:narrow(2, 1, 24):sum(1), whole:narrow(2, 65, 8):sum(1)
    end)
    local wide, first, last = step(x:to(device))
    local wanted = x:double():sin():sum(1):narrow(1, 1, 72)
    assert.is_true((ty.cat({ first, wide, last }):to("cpu") - wanted):abs():amax():item() < 1e-4)
    assert.matches("300 reduced x 72", step:explain())
  end)

  it("stores a sum of columns only after what read the old value", function()
    local function sums(x, kept)
      local first, left, right =
        x:narrow(2, 1, 8):sum(1), x:narrow(2, 41, 8):sum(1), x:narrow(2, 49, 8):sum(1)
      local from_old = kept:reshape(1, 8):matmul(ty.outer(left, right))
      return first, from_old, kept:copy_(x:narrow(2, 9, 8):sum(1))
    end
    local x, kept = ty.randn({ 300, 80 }), ty.randn(8)
    local got = { ty.compile(sums)(x:to(device), kept:to(device)) }
    for i, wanted in ipairs({ sums(x:double(), kept:double()) }) do
      assert.is_true((got[i]:to("cpu") - wanted):norm():item() < 1e-5 * wanted:norm():item(), "result " .. i)
    end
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

  it("takes convolutions whose windows do not overlap as matmuls", function()
    for _, case in ipairs({
      { F.conv2d, {}, { 2, 6, 3, 4 }, { 2, 5, 3, 4 }, { 6, 5, 1, 1 } },
      { F.conv2d, { stride = { 4, 3 } }, { 2, 6, 2, 3 }, { 2, 3, 8, 9 }, { 6, 3, 4, 3 } },
      { F.conv2d, { stride = { 2, 3 } }, { 2, 6, 4, 2 }, { 2, 5, 7, 7 }, { 6, 5, 1, 2 } },
      { F.conv1d, { stride = 2 }, { 3, 6, 4 }, { 3, 5, 9 }, { 6, 5, 2 } },
      { F.conv3d, { stride = { 1, 2, 2 } }, { 2, 6, 1, 2, 2 }, { 2, 5, 3, 4, 4 }, { 6, 5, 3, 2, 2 } },
      { F.conv_transpose2d, { stride = 2 }, { 2, 6, 6, 8 }, { 2, 5, 3, 4 }, { 5, 6, 2, 2 } },
    }) do
      local kernels = compile_and_check(function(x, weight, bias)
        return case[1](x, weight, bias, case[2]):sin()
      end, { case[3], case[4], case[5], { 6 } })
      assert.matches("conv[^\n]*%(float32%[1, ", kernels)
      assert.not_matches("conv_weight_grad[^\n]*%(float32%[[2-9]", kernels)
    end
  end)

  it("keeps the bias of a stem whose windows do not overlap", function()
    for window = 1, 2 do
      local function stem(x, weight, bias)
        return F.conv2d(x, weight, bias, { stride = window })
      end
      local precise, there = {}, {}
      for i, shape in ipairs({ { 2, 3, 8, 8 }, { 320, 3, window, window }, { 320 } }) do
        local x = ty.randn(shape, { dtype = "bfloat16" })
        precise[i], there[i] = x:float(), x:to(device)
      end
      local got, wanted = ty.compile(stem)(unpack(there)), stem(unpack(precise))
      assert.is_true((got:to("cpu") - wanted):norm():item() < 1e-2 * wanted:norm():item())
    end
  end)

  it("turns what lies across a norm's rows with copies of their own", function()
    local kernels = compile_and_check(function(x, weight)
      return F.layer_norm(x, { 512 }):transpose(2, 3):matmul(weight)
    end, { { 42, 512, 2 }, { 42, 50, 512 }, { 50, 2 } })
    assert.matches("transpose", kernels)
  end)

  it("tells matmuls of the same factors apart by their epilogues", function()
    local function results(x, weight, square)
      local same = x:view(40, 6, 8):transpose(2, 3):contiguous():transpose(2, 3):reshape(40, 48)
      local across = (square:t() + square):softmax(2) -- its copy makes the compiler look for repeated work again
      return x:matmul(weight):sin():cumsum(1), same:matmul(weight):tanh():cumsum(1), across
    end
    local x, weight, square = ty.randn(40, 48), ty.randn(48, 36), ty.randn(1024, 1024)
    local got = { ty.compile(results)(x:to(device), weight:to(device), square:to(device)) }
    for i, wanted in ipairs({ results(x, weight, square) }) do
      assert.is_true((got[i]:to("cpu") - wanted):norm():item() < 1e-4 * wanted:norm():item(), "result " .. i)
    end
  end)

  it("reads a bit for each result of a ReLU", function()
    local kernels = compile_and_check(function(x, skipped, bias, weight)
      return (x + skipped + bias):relu():matmul(weight):sin()
    end, { { 60001, 2 }, { 60001, 72 }, { 60001, 72 }, { 72 }, { 72, 2 } })
    assert.matches("relu_grad[^\n]*60001 reduced x 9 x 8", kernels)
  end)
end)

devices.gpu("compiled matmuls that share an input", function(device)
  -- Returns the kernels of a step through three projections, after comparing it with the eager one.
  local function check(widths, has_bias, use)
    ty.manual_seed(1)
    local x, layers, weights = ty.randn({ 2, 24, 32 }, { device = device }), {}, {}
    for i, width in ipairs(widths) do
      layers[i] = ty.nn.Linear(32, width, { bias = has_bias, device = device })
      weights[#weights + 1] = layers[i].weight
      weights[#weights + 1] = layers[i].bias or nil
    end
    local optimizer = ty.optim.SGD(weights, { lr = 0 })
    local function gradients(input)
      input = input:detach():requires_grad_()
      local y = ty.autocast("bfloat16", function()
        local h = F.layer_norm(input, { 32 })
        return use(layers[1](h), layers[2](h), layers[3](h))
      end)
      local all = { y:detach() }
      optimizer:zero_grad()
      y:float():sin():sum():backward()
      ty.nn.utils.clip_grad_norm_(weights, 100)
      optimizer:step()
      for i, leaf in ipairs({ input, unpack(weights) }) do
        all[i + 1] = leaf.grad
      end
      return unpack(all)
    end
    local step = ty.compile(gradients)
    local got = { step(x) }
    for i, wanted in ipairs({ gradients(x) }) do
      local worst = (got[i] - wanted):float():abs():amax():item()
      assert.is_true(worst < 2e-2 * math.max(wanted:float():abs():amax():item(), 0.1), "result " .. i)
    end
    return step:explain()
  end

  local function attend(...)
    local heads = {}
    for i, x in ipairs({ ... }) do
      heads[i] = x:view(2, 24, -1, 16):transpose(2, 3)
    end
    return F.scaled_dot_product_attention(heads[1], heads[2], heads[3], { enable_gqa = true })
  end

  it("are one, and so are their weights' gradients", function()
    local kernels = check({ 128, 64, 64 }, true, attend)
    assert.matches("bfloat16[1, 48, 32], bfloat16[1, 32, 256]", kernels, 1, true)
    assert.matches("bfloat16[1, 256, 48], bfloat16[1, 48, 32]", kernels, 1, true)
    assert.matches("and 2 more summed with it", kernels, 1, true)
  end)

  it("give the eager results to readers that go across rows, or look things up", function()
    local positions = ty.tensor({ 7, 1, 1500 }, { dtype = "int64", device = device })
    check({ 32, 32, 32 }, true, function(a, b, c)
      return a:view(-1, 48):softmax(-1):view(-1):narrow(1, 5, 3) + b:take(positions) + c:view(3, -1):amax(2)
    end)
    check({ 64, 64, 64 }, false, function(a, b, c)
      return a:softmax(-1) * b:flip(2):log_softmax(-1) + c:cumsum(2)
    end)
  end)
end)
