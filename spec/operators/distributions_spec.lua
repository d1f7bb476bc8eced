local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local D = ty.distributions

devices.each("distributions", function(device)
  local function leaf(values)
    return ty.tensor(values, { device = device, requires_grad = true })
  end

  -- Compares log_prob, entropy and the divergence from q, and the gradients of their sum.
  local function compare(p, q, value, inputs, python)
    local got = { p:log_prob(value), p:entropy(), D.kl_divergence(p, q) }
    local grads = ty.grad(got[1]:sum() + got[2]:sum() + got[3]:sum(), inputs)
    local wanted, wanted_grads = torch.eval("from torch.distributions import *\n" .. python .. [[

results = [p.log_prob(value), p.entropy(), kl_divergence(p, q)]
results, torch.autograd.grad(sum(y.sum() for y in results), inputs)]], { value = value, inputs = inputs })
    for i = 1, 3 do
      expect.close(wanted[i], got[i])
    end
    for i = 1, #inputs do
      expect.close(wanted_grads[i], grads[i])
    end
  end

  torch.it("Categorical agrees with PyTorch's", function()
    local logits, weights = leaf({ { 1, -2, 0.5 }, { 30, 31, 29 } }), leaf({ { 1, 2, 5 }, { 3, 3, 1 } })
    local classes = ty.tensor({ { 1, 3 }, { 2, 2 }, { 3, 1 } }, { dtype = "int64", device = device })
    local python = "p, q, value = Categorical(logits=inputs[0]), Categorical(inputs[1]), value - 1"
    compare(D.Categorical({ logits = logits }), D.Categorical(weights), classes, { logits, weights }, python)
  end)

  torch.it("Normal agrees with PyTorch's", function()
    local loc, scale, value = leaf({ { 0 }, { -3 } }), leaf({ 0.5, 1, 4 }), leaf({ 1, -2, 0.25 })
    local python = "p, q = Normal(*inputs), Normal(1.0, inputs[1] * 2)"
    compare(D.Normal(loc, scale), D.Normal(1, scale * 2), value, { loc, scale }, python)
  end)

  it("Categorical keeps an impossible class out of draws, entropy and gradients", function()
    for name, given in pairs({ logits = leaf({ 0, -math.huge, 0 }), probs = leaf({ 2, 0, 2 }) }) do
      local p = D.Categorical({ [name] = given })
      local draws = p:sample({ 50, 2 })
      assert.same({ 50, 2 }, draws.shape)
      assert.same({ 1, 3 }, draws:unique():totable())
      expect.close(math.log(2), p:entropy());
      (p:entropy() + p:log_prob(draws):mean()):backward()
      assert.is_true(given.grad:isfinite():all():item())
    end
  end)

  it("Categorical draws each row of a batch from its own weights", function()
    local p = D.Categorical(leaf({ { 0, 1 }, { 1, 0 }, { 0, 1 } }))
    assert.same({ 2, 1, 2 }, p:sample():totable())
    assert.same({ { 2, 1, 2 }, { 2, 1, 2 } }, p:sample({ 2 }):totable())
  end)

  it("Normal passes gradients through rsample but not sample", function()
    local loc, scale = leaf({ 1, 2 }), leaf(3)
    local p = D.Normal(loc, scale)
    assert.is_false(p:sample().requires_grad)
    local z = p:rsample({ 5 })
    z:sum():backward()
    expect.close({ 5, 5 }, loc.grad)
    expect.close(((z - loc) / 3):sum(), scale.grad)
    expect.close({ 0.8413447, 0.5 }, p:cdf(leaf({ 4, 2 })))
  end)

  it("refuse bad parameters", function()
    expect.error(D.Categorical, "either probs or logits")
    expect.error(function()
      D.Normal(0, -1)
    end, "scale must be positive")
    expect.error(function()
      D.Categorical(leaf({ -1, -2 })):sample():item()
    end, "negative")
  end)
end)
