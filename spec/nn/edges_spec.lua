-- Norms, losses and dropout at their edges, with answers from the maths.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

devices.each("edges of layers", function(device)
  local function tensor(values, dtype)
    return ty.tensor(values, { device = device, dtype = dtype })
  end

  local function randn(shape, dtype)
    return ty.randn(shape, { device = device, dtype = dtype })
  end

  before_each(function()
    ty.manual_seed(5)
  end)

  it("refuses batch norm of one value a channel, and keeps its statistics", function()
    local norm = nn.BatchNorm1d(2):to(device)
    expect.error(function()
      norm(tensor({ { 1, 2 } }))
    end, "BatchNorm1d 2", "more than one value", "float32[1, 2]", "drop_last")
    expect.close({ 1, 1 }, norm.running_var)
    assert.equal(0, norm.num_batches_tracked:item())
  end)

  it("keeps batch norm's variance beside a large mean", function()
    local x = tensor({ { -1 }, { 1 }, { -1 }, { 1 } }):tile({ 500, 1 }) + 1e6
    local norm = nn.BatchNorm1d(1, { momentum = 1, eps = 0 }):to(device)
    expect.close(x - 1e6, norm(x))
    expect.close({ 2000 / 1999 }, norm.running_var)
  end)

  it("gives half precision the statistics of float32, over many elements", function()
    local x = (randn({ 16, 12, 12, 8 }) * 3 + 20):to("bfloat16"):permute(1, 4, 2, 3)
    local upstream, results = randn({ 16, 8, 12, 12 }):to("bfloat16"), {}
    for _, dtype in ipairs({ "bfloat16", "float32" }) do
      local norm, input = nn.BatchNorm2d(8):to(device), x:to(dtype):detach():requires_grad_()
      local y = norm(input)
      assert.equal(dtype, y.dtype);
      (y * upstream):sum():backward()
      results[dtype] = { y = y, dx = input.grad, dw = norm.weight.grad, var = norm.running_var }
    end
    for key, tolerance in pairs({ y = 4e-3, dx = 4e-3, dw = 1e-4, var = 1e-5 }) do
      expect.close(results.float32[key], results.bfloat16[key], tolerance, key)
    end
  end)

  it("gives float32 norms and losses under autocast", function()
    ty.autocast("bfloat16", function()
      local x = randn({ 2, 4 }, "bfloat16")
      assert.equal("float32", nn.LayerNorm(4):to(device)(x).dtype)
      assert.equal("float32", x:softmax(2).dtype)
      assert.equal("float32", F.cross_entropy(x, tensor({ 1, 4 }, "int64")).dtype)
      assert.equal("float32", F.mse_loss(x, x).dtype)
    end)
  end)

  for _, name in ipairs({ "cross_entropy", "nll_loss", "accuracy", "confusion_matrix" }) do
    it(name .. " names a label outside the classes, and the device stays usable", function()
      for _, label in ipairs({ 0, 4 }) do
        expect.error(function()
          F[name](randn({ 2, 3 }), tensor({ 1, label }, "int64")):totable()
        end, "label " .. label, "1..3")
      end
      expect.close(math.log(2), F.cross_entropy(tensor({ { 1, 1 } }), tensor({ 2 }, "int64")))
    end)
  end

  it("explains labels of the wrong kind or shape", function()
    expect.error(function()
      F.cross_entropy(randn({ 2, 3 }), tensor({ 1, 2 }))
    end, ":long()")
    expect.error(function()
      F.cross_entropy(randn({ 2, 5, 3 }), ty.ones({ 2, 5 }, { dtype = "int64", device = device }))
    end, "needs labels of shape [2, 3]", "flatten")
    expect.error(function()
      F.mse_loss(randn({ 4, 1 }), randn({ 4 }))
    end, "float32[4, 1]", "float32[4]", "differ in shape")
    expect.error(function()
      F.binary_cross_entropy(tensor({ 1.5 }), tensor({ 1 })):item()
    end, "outside 0..1")
  end)

  it("keeps cross-entropy exact for huge and masked logits", function()
    local x = tensor({ { 3e4, 3e4, -math.huge } }):requires_grad_()
    local loss = F.cross_entropy(x, tensor({ 2 }, "uint8"))
    loss:backward()
    expect.close(math.log(2), loss, 1e-6)
    expect.close({ { 0.5, -0.5, 0 } }, x.grad, 1e-6)
  end)

  it("gives NaN, but no gradient, when every label is ignored", function()
    local x = randn({ 2, 3 }):requires_grad_()
    local loss = F.cross_entropy(x, tensor({ 3, 3 }, "int64"), { ignore_index = 3 })
    loss:backward()
    expect.close(0 / 0, loss)
    expect.close(ty.zeros(2, 3), x.grad)
  end)

  it("takes cross-entropy over a wide row of half-precision logits", function()
    local x, labels = randn({ 3, 50257 }, "bfloat16"):requires_grad_(), tensor({ 1, 50257, 777 }, "int64")
    local exact = x:detach():to("float64"):requires_grad_()
    local wanted = (exact:exp():sum(2):log() - exact:gather(2, labels:unsqueeze(2)):squeeze(2)):mean()
    local loss = ty.autocast("bfloat16", F.cross_entropy, x, labels)
    loss:backward()
    wanted:backward()
    expect.close(wanted, loss, 1e-6)
    assert.is_true((x.grad / exact.grad - 1):abs():amax():item() < 2 ^ -8 + 1e-5)
  end)

  it("counts neither ties nor NaN in its own favour for accuracy", function()
    local scores = tensor({ { 1, 1, 1 }, { 1, 1, 1 }, { 0 / 0, 0, 0 }, { 3, 1, 2 } })
    local labels = tensor({ 1, 3, 1, 3 }, "int64")
    expect.close(0.25, F.accuracy(scores, labels))
    expect.close(0.5, F.accuracy(scores, labels, 2))
  end)

  it("has a zero gradient for the length of a zero vector", function()
    local x = tensor({ { 0, 0 } }):requires_grad_()
    F.normalize(x, { eps = 0.5 }):sum():backward()
    expect.close({ { 2, 2 } }, x.grad)
  end)

  it("drops the same elements forward and backward, and others on the next call", function()
    local x = ty.ones({ 100, 100 }, { device = device, requires_grad = true })
    local y = F.dropout(x, 0.2)
    y:sum():backward()
    expect.close(y, x.grad, 0)
    assert.near(0.2, y:eq(0):float():mean():item(), 0.016) -- four standard deviations
    expect.close(1.25, y:amax())
    assert.is_false(y:equal(F.dropout(x, 0.2)))
  end)

  it("draws dropout by position, whatever the layout", function()
    local x = randn({ 6, 7 })
    ty.manual_seed(1)
    local first = F.dropout(x:t())
    ty.manual_seed(1)
    expect.close(first, F.dropout(x:t():contiguous()), 0)
  end)

  it("drops whole channels", function()
    local y = nn.Dropout2d()(ty.ones({ 8, 8, 3, 3 }, { device = device }))
    expect.close(y:amin({ 3, 4 }), y:amax({ 3, 4 }), 0)
    expect.close({ 0, 2 }, ty.stack({ y:amin(), y:amax() }), 0)
  end)
end)
