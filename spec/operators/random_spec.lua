local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local COUNT = 40000

-- Frequencies lie within five standard errors of their probabilities.
local function assert_frequencies(probabilities, draws)
  local counts = draws:reshape(-1):bincount({ minlength = #probabilities }):totable()
  assert.equal(#probabilities, #counts)
  for i, p in ipairs(probabilities) do
    assert.near(p, counts[i] / draws:numel(), 5 * math.sqrt(p * (1 - p) / draws:numel()))
  end
end

devices.each("random draws", function(device)
  local on = { device = device }
  local function repeated(weights)
    return ty.tensor(weights, on):expand(COUNT, #weights)
  end

  before_each(function()
    ty.manual_seed(11)
  end)

  it("are uniform in [0, 1) in every float dtype", function()
    for _, dtype in ipairs({ "float32", "float64", "float16", "bfloat16" }) do
      local x = ty.rand({ COUNT }, { dtype = dtype, device = device }):double()
      assert.is_true(x:min():item() >= 0)
      assert_frequencies({ 0.25, 0.25, 0.25, 0.25 }, (x * 4):long() + 1)
    end
  end)

  it("follow the normal distribution, with no tie between neighbours", function()
    local x = ty.empty({ COUNT }, on):normal_(3, 2)
    local bands = x:bucketize(ty.tensor({ -1, 1, 3, 5, 7 }, on))
    assert_frequencies({ 0.02275, 0.13591, 0.34134, 0.34134, 0.13591, 0.02275 }, bands)
    local z = (x - 3) / 2
    assert.near(0, (z * z:roll(1)):mean():item(), 5 / math.sqrt(COUNT))
  end)

  it("are the same in pieces as all at once, so that no call repeats part of another", function()
    for _, fill in ipairs({ "uniform_", "normal_", "bernoulli_", "exponential_" }) do
      local whole, pieces = ty.empty({ 30 }, on), ty.empty({ 30 }, on)
      ty.manual_seed(1)
      whole[fill](whole)
      ty.manual_seed(1)
      for _, piece in ipairs(pieces:split({ 1, 10, 19 })) do
        piece[fill](piece)
      end
      expect.close(whole, pieces, 1e-6, fill)
    end
  end)

  it("follow the exponential and Bernoulli distributions", function()
    assert_frequencies(
      { 1 - math.exp(-2), math.exp(-2) },
      ty.empty({ COUNT }, on):exponential_(2):gt(1):long() + 1
    )
    local coins = repeated({ 0, 0.3, 1 }):bernoulli():long() + 1
    for column, p in ipairs({ 0, 0.3, 1 }) do
      assert_frequencies({ 1 - p, p }, coins[{ {}, column }])
    end
  end)

  it("include both ends in randint", function()
    assert_frequencies({ 1 / 3, 1 / 3, 1 / 3 }, ty.randint(-1, 1, { COUNT }, on) + 2)
    expect.close({ 5, 5 }, ty.randint(5, 5, { 2 }, on))
  end)

  it("permute every position once, without favour", function()
    local order = ty.randperm(COUNT, on)
    assert.is_true(order:sort():equal(ty.range(1, COUNT, on)))
    assert_frequencies({ 0.5, 0.5 }, order[{ { 1, COUNT / 4 } }]:gt(COUNT / 2):long() + 1)
  end)

  it("follow the weights, and never take a zero one", function()
    local weights, shares = { 0, 1, 0, 3, 4, 0 }, { 0, 1 / 8, 0, 3 / 8, 1 / 2, 0 }
    assert_frequencies(shares, ty.tensor(weights, on):multinomial(COUNT, true))
    assert_frequencies(shares, repeated(weights):multinomial(1))
    local second = { 0, 3 / 40 + 1 / 8, 0, 3 / 56 + 3 / 8, 1 / 14 + 3 / 10, 0 }
    assert_frequencies(second, repeated(weights):multinomial(2)[{ {}, 2 }])
    assert_frequencies({ 0.25, 0.75 }, ty.tensor({ 1e38, 3e38 }, on):multinomial(COUNT, true))
  end)

  it("refuse weights that cannot be drawn from, saying which fault it is", function()
    for _, bad in ipairs({
      { { 1, 0 / 0 }, 1, false, "NaN" },
      { { 1, 0 / 0 }, 5, true, "NaN" },
      { { 1, -1 }, 1, false, "negative" },
      { { 1, math.huge }, 2, true, "infinity" },
      { { 0, 0 }, 1, false, "all zero" },
      { { 0, 0 }, 3, true, "all zero" },
      { { 1, 10, 3, 0 }, 4, false, "4 draws without replacement" },
      { { 1, 10 }, 3, false, "3 draws from 2 categories" },
    }) do
      expect.error(function()
        ty.tensor(bad[1], on):multinomial(bad[2], bad[3]):totable()
      end, bad[4])
    end
  end)

  it("refuse parameters out of range", function()
    local x = ty.zeros({ 2 }, on)
    for words, call in pairs({
      ["ascending order"] = { x.uniform_, x, 2, 1 },
      ["std must be 0 or more"] = { x.normal_, x, 0, -1 },
      ["p must be from 0 to 1"] = { x.bernoulli_, x, 1.5 },
      ["probability is outside"] = { x.bernoulli, x + 2 },
      ["low <= high"] = { ty.randint, 3, 2, { 1 } },
      ["uint8 cannot hold 256"] = { ty.randint, 0, 256, { 1 }, { dtype = "uint8" } },
      ["int64"] = { ty.rand, { 1 }, { dtype = "int64" } },
    }) do
      expect.error(function()
        call[1](unpack(call, 2)):totable()
      end, words)
    end
  end)

  it("repeat with the seed on any device and layout, and differ from call to call", function()
    local first, second = ty.randn({ 3, 4 }, on), ty.randn({ 3, 4 }, on)
    assert.is_false(first:eq(second):any():item())
    ty.manual_seed(11)
    expect.close(first, ty.randn(3, 4))
    expect.close(second, ty.empty({ 4, 3 }, on):t():normal_())
  end)

  it("come from a given generator, whose state can be saved, and leave the default one alone", function()
    local generator = ty.Generator():manual_seed(5)
    local options = { device = device, generator = generator }
    ty.rand({ 3 }, options)
    local state = generator:get_state()
    local drawn = ty.rand({ 4 }, options)
    generator:set_state(state)
    expect.close(drawn, ty.rand({ 4 }, options), 0)
    local usual = ty.rand({ 4 }, on)
    ty.manual_seed(11)
    expect.close(usual, ty.rand({ 4 }, on), 0)
  end)

  it("go on from a generator's state of version 1", function()
    local saved, fresh =
      ty.Generator():set_state("tycho-random-1:000000000000002a:0000000000000005"), ty.Generator(42)
    expect.close(
      ty.rand({ 8 }, { generator = fresh })[{ { 6, 8 } }],
      ty.rand({ 3 }, { generator = saved, device = device }),
      0
    )
    expect.error(function()
      saved:set_state("tycho-random-2:000000000000002a:0000000000000005")
    end, "not a generator's state")
  end)

  it("cut the gradient where they overwrite a value", function()
    local x = ty.ones({ 3 }, { device = device, requires_grad = true })
    local y = x * 2
    y[{ { 1, 2 } }]:uniform_()
    y:sum():backward()
    expect.close({ 0, 0, 2 }, x.grad)
  end)
end)
