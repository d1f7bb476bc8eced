-- Corners in which an operator could give a plausible wrong answer.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local F = ty.nn.functional

devices.each("operators", function(device)
  local function tensor(values, dtype)
    return ty.tensor(values, { dtype = dtype, device = device })
  end

  it("give a value one gradient for a position that index_fill names twice", function()
    for _, name in ipairs({ "index_fill", "index_fill_" }) do
      local x, value = tensor({ { 1, 2, 3 }, { 4, 5, 6 } }):requires_grad_(), tensor(9):requires_grad_()
      local y = x[name](x + 0, 2, tensor({ 2, -2, 3 }, "int64"), value)
      y:backward(x:detach())
      assert.same({ { 1, 9, 9 }, { 4, 9, 9 } }, y:totable())
      assert.same({ 2 + 3 + 5 + 6, { { 1, 0, 0 }, { 4, 0, 0 } } }, { value.grad:item(), x.grad:totable() })
    end
  end)

  it("wrap circular padding round what cropping leaves", function()
    local x = tensor({ { { 1, 2, 3, 4 } } })
    assert.same({ { { 2, 3, 4, 2 } } }, F.pad(x, { -1, 1 }, "circular"):totable())
    assert.same({ { { 1, 2, 1, 2 } } }, F.pad(x, { 2, -2 }, "circular"):totable())
  end)

  it("never draw the upper end of a uniform range", function()
    for dtype, eps in pairs({ bfloat16 = 2 ^ -7, float16 = 2 ^ -10, float32 = 2 ^ -23, float64 = 2 ^ -52 }) do
      for _, range in ipairs({ { 0, 1 }, { 1, 2 }, { -1, 0 }, { 0.1, 0.3 }, { 1, 1 + 4 * eps } }) do
        local low, high = unpack(range)
        local x = ty.empty({ 20000 }, { dtype = dtype, device = device }):uniform_(low, high)
        assert.is_true(x:ge(low):all():item() and x:lt(high):all():item() and x:max():item() < high)
        assert.near((high - low) / 2, (x:double() - low):mean():item(), 0.02 * (high - low) + eps / 2)
      end
    end
    assert.equal(3, ty.empty({}, { device = device }):uniform_(3, 3):item())
    expect.error(function()
      ty.empty({}, { dtype = "float16", device = device }):uniform_(0, 1e5)
    end, "the range of float16")
  end)

  it("keep an integer's dtype and digits through threshold, hardtanh and relu6", function()
    local x = tensor({ -3, 4, 16777217 }, "int64")
    for y, wanted in pairs({
      [F.threshold(x, 0, 7)] = { 7, 4, 16777217 },
      [F.hardtanh(x, -2, 2 ^ 40)] = { -2, 4, 16777217 },
      [F.relu6(x)] = { 0, 4, 6 },
    }) do
      assert.same({ "int64", wanted }, { y.dtype, y:totable() })
    end
  end)

  it("refuse a fraction for an integer result", function()
    local names =
      { ty = ty, F = F, x = tensor({ { 1 } }, "int64"), long = { dtype = "int64", device = device } }
    for _, source in ipairs({
      "ty.arange(0, 3.1, long)",
      "ty.range(0, 3, 0.5, long)",
      "ty.linspace(4.3, -3, 5, long)",
      "ty.logspace(0, 1.2, 2, long)",
      "x:addmm(x, x, { alpha = 0.6 })",
      "x[1]:addmv(x, x[1], { beta = 0.2 })",
      "F.hardtanh(x, -0.5, 0.5)",
      "F.threshold(x, 0, 0.5)",
    }) do
      expect.error(assert(load(source, "=case", "t", names)), "must be whole", "int64")
    end
  end)

  it("refuse the blank as a target of ctc_loss, but not as padding", function()
    local scores, targets = tensor({ { { 0, 0 } } }):log_softmax(3), tensor({ { 2, 1 } }, "int64")
    expect.close(math.log(2), F.ctc_loss(scores, targets, { 1 }, { 1 }))
    expect.error(function()
      F.ctc_loss(scores, targets, { 1 }, { 2 }):item()
    end, "a target is the blank")
  end)

  it("squeeze nothing for an empty list of dimensions", function()
    assert.same({ 1, 1 }, tensor({ { 1 } }):squeeze({}).shape)
  end)

  it("give ty.grad the gradient of all its outputs' sum", function()
    local x = tensor({ 1, 2 }):requires_grad_()
    assert.same({ 2 + 3, 4 + 3 }, ty.grad({ x * x, 3 * x }, x)[1]:totable())
  end)
end)
