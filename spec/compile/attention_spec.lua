-- Attention that a compiled function writes out goes to the fused kernels, and gives what it gives eagerly.
local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

devices.each("compiled attention that is written out", function(device)
  local function random(...)
    return ty.randn({ ... }, { device = device })
  end

  local function assert_close(wanted, got, tolerance)
    assert.equal(#wanted, #got)
    for i = 1, #wanted do
      assert.same(wanted[i].shape, got[i].shape)
      local apart, size = (wanted[i] - got[i]):float():norm():item(), wanted[i]:float():norm():item()
      assert.is_true(
        apart <= (tolerance or 1e-5) * size,
        ("result %d is off by %g of %g"):format(i, apart, size)
      )
    end
  end

  -- Two batches of three heads, as slices of wider rows: 9 queries and 12 keys.
  local function inputs()
    ty.manual_seed(1)
    return random(2, 9, 24):requires_grad_(),
      random(2, 12, 24):requires_grad_(),
      random(2, 12, 24):requires_grad_()
  end

  local function heads(x)
    return x:view(2, -1, 3, 8):transpose(2, 3)
  end

  local function scores_of(q, k)
    return heads(q):matmul(heads(k):transpose(-2, -1))
  end

  -- Compares the result and the gradients, and returns the kernels.
  local function check(attend, tolerance)
    local function step(q, k, v)
      local y, extra = attend(q, k, v)
      local leaves = { q, k, v, extra }
      return y:detach(), unpack(ty.grad(y:float():sin():sum(), leaves, { allow_unused = true }))
    end
    local compiled = ty.compile(step)
    for _ = 1, 2 do
      assert_close({ step(inputs()) }, { compiled(inputs()) }, tolerance)
    end
    return compiled:explain()
  end

  local function with_weights(weigh)
    return function(q, k, v)
      return weigh(scores_of(q, k)):matmul(heads(v)):transpose(2, 3):contiguous():view(2, 9, 24)
    end
  end

  local future, padding, bias, is_blind
  before_each(function()
    future = ty.ones({ 9, 12 }, { device = device }):triu(2):bool()
    padding = ty.arange(0, 12):to(device):ge(ty.tensor({ 12, 7 }):to(device):view(2, 1, 1, 1))
    is_blind = ty.arange(0, 9):to(device):eq(4):view(9, 1)
    bias = random(3, 9, 12)
  end)

  for name, weigh in pairs({
    ["no mask"] = function(s)
      return (s / 3):softmax(-1)
    end,
    ["two filled masks"] = function(s)
      return (0.3 * s):masked_fill(future, -math.huge):masked_fill(padding, -math.huge):softmax(4)
    end,
    ["steps in place"] = function(s)
      return F.softmax(s:masked_fill_(future, -1e9):mul_(0.3), -1)
    end,
    ["a finite filler that hides whole rows"] = function(s)
      return s:masked_fill(future:logical_or(is_blind), -1e9):softmax(-1)
    end,
    ["a choice"] = function(s)
      return ty.where(future:logical_not(), s, -math.huge):softmax(-1)
    end,
    ["a tensor for a filler"] = function(s)
      local lowest = ty.full({}, -3e38, { device = device, dtype = "float64" }):to(s.dtype)
      return ty.where(future:logical_or(is_blind):logical_not(), s, lowest):softmax(-1)
    end,
    ["a filler from ty.tensor"] = function(s)
      return s:masked_fill(future, ty.tensor(-1e4, { device = device })):softmax(-1)
    end,
    ["a filler of the scores' shape"] = function(s)
      return ty.where(future, ty.full_like(s, -1e9), s):softmax(-1)
    end,
    ["a bias that sinks all the other keys below the filler"] = function(s)
      local first_keys = ty.where(future[3], 0, -math.huge)
      return (s:masked_fill(future, -1e9) + first_keys):softmax(-1)
    end,
    ["a bias, scaled with the scores"] = function(s)
      return ((bias + s):masked_fill(padding, -math.huge) / 2):softmax(-1)
    end,
    ["a scale for each head"] = function(s)
      return (s / (bias:narrow(2, 1, 1):narrow(3, 1, 1):abs() + 1)):softmax(-1)
    end,
    ["masks at other shapes"] = function(s)
      local biased = s:view(6, 9, 12) + bias:narrow(1, 1, 1)
      return (biased:view(2, 1, 3, 9, 12) + padding:float():unsqueeze(2) * -100):view(2, 3, 9, 12):softmax(-1)
    end,
  }) do
    it("is fused with " .. name, function()
      local kernels = check(with_weights(weigh))
      assert.matches("attention_grad", kernels)
      assert.not_matches("softmax", kernels)
    end)
  end

  it("gives the eager results where a bias hides the other keys no better than the filler", function()
    check(
      with_weights(function(s)
        return (s:masked_fill(future, -1e4) + padding:logical_not():float() * -1e4):softmax(-1)
      end),
      5e-3 -- float32 has steps of 1e-3 there
    )
  end)

  it("is fused with a bias before and after a finite filler", function()
    assert.not_matches(
      "softmax",
      check(with_weights(function(s)
        return ((s + bias):masked_fill(future:logical_or(is_blind), -1e9)):softmax(-1)
      end))
    )
    assert.not_matches(
      "softmax",
      check(with_weights(function(s)
        return (s:masked_fill(future, -1e9) + bias):softmax(-1)
      end))
    )
  end)

  it("drops the weights that it drops eagerly", function()
    local kernels = check(with_weights(function(s)
      return F.dropout(
        F.dropout(s * ty.rand({ 1 }, { device = device }), 0):masked_fill(future, -math.huge):softmax(-1),
        0.3
      )
    end))
    assert.equal(device == "cpu", kernels:find("softmax") ~= nil)
  end)

  it("gives a learned bias its gradient", function()
    bias:requires_grad_()
    local kernels = check(function(q, k, v)
      local scores = (scores_of(q, k) + bias):view(1, 2, 3, 9, 12) + padding:float() * -100
      return scores:flatten(1, 2):softmax(-1):matmul(heads(v)), bias
    end)
    assert.equal(device == "cpu", kernels:find("softmax") ~= nil)
  end)

  it("is fused with a bias for each head and a mask for each window", function()
    local mask, of_samples = random(2, 1, 9, 12), random(3, 1, 1, 1, 12)
    for _, last in ipairs({ mask, of_samples }) do
      assert.not_matches(
        "softmax",
        check(function(q, k, v)
          local function windows(x)
            return ty.cat({ x, x * 0.5, x:sin() }):view(6, -1, 3, 8):transpose(2, 3)
          end
          local scores = (windows(q):matmul(windows(k):transpose(3, 4)) + bias):view(3, 2, 3, 9, 12)
          return (scores + mask + last):flatten(1, 2):softmax(-1):matmul(windows(v))
        end)
      )
    end
  end)

  it("is fused from einsum, and from products that are the other way round", function()
    assert.not_matches(
      "softmax",
      check(function(q, k, v)
        local weights = ty.einsum("bqhd,bkhd->bhqk", q:view(2, 9, 3, 8), k:view(2, 12, 3, 8)):softmax(-1)
        return ty.einsum("bhqk,bkhd->bqhd", weights, v:view(2, 12, 3, 8))
      end)
    )
    assert.not_matches(
      "softmax",
      check(function(q, k, v)
        return v:transpose(2, 3):bmm(q:bmm(k:transpose(2, 3)):softmax(3):transpose(2, 3)):view(2, -1):mul_(2)
      end)
    )
  end)

  it("is fused with queries, keys or values that are broadcast", function()
    local function shared(x, dim)
      return dim == 0 and heads(x) or heads(x):narrow(dim, 1, 1)
    end
    for _, dims in ipairs({ { 0, 2, 2 }, { 0, 1, 1 }, { 0, 2, 0 }, { 0, 1, 2 }, { 1, 0, 0 } }) do
      local kernels = check(function(q, k, v)
        local scores = shared(q, dims[1]):matmul(shared(k, dims[2]).mT)
        return scores:masked_fill(padding, -math.huge):softmax(-1):matmul(shared(v, dims[3]))
      end)
      assert.not_matches("softmax", kernels)
    end
  end)

  it("is fused from baddbmm", function()
    for _, beta in ipairs({ 0, 1, -0.5 }) do
      local added = beta == 0 and bias * math.huge or bias
      local kernels = check(function(q, k, v)
        local scores = added:baddbmm(heads(q)[1], heads(k)[1].mT, { beta = beta, alpha = 0.3 })
        return scores:masked_fill(future, -math.huge):softmax(-1):bmm(heads(v)[2])
      end)
      assert.not_matches("softmax", kernels)
    end
  end)

  it("keeps the digits of a large bias under autocast", function()
    local attend = with_weights(function(s)
      return (s / 3 + (bias + 1000)):softmax(-1)
    end)
    check(function(q, k, v)
      return ty.autocast("bfloat16", attend, q, k, v)
    end, 3e-2)
  end)

  for name, weigh in pairs({
    ["a softmax over the queries"] = function(s)
      return s:softmax(3)
    end,
    ["a mild filler"] = function(s)
      return s:masked_fill(future, -2):softmax(-1)
    end,
    ["a filler that has been overwritten"] = function(s)
      return ty.where(future, s:new_full({}, -1e9):add_(1e9), s):softmax(-1)
    end,
    ["a negative scale"] = function(s)
      return (s:masked_fill(future, -1e9) * -1e-9):softmax(-1)
    end,
    ["scores that are overwritten through a view"] = function(s)
      s:select(4, 2):zero_()
      return s:softmax(-1)
    end,
    ["a mask that changes afterwards"] = function(s)
      local own = bias:clone()
      s = s + own
      own:zero_()
      return s:softmax(-1)
    end,
    ["scores that are partly detached"] = function(s)
      return (s:detach() * 2):softmax(-1) + s * 0.01
    end,
    ["scaled weights"] = function(s)
      return s:softmax(-1) * 2
    end,
  }) do
    it("stays as written with " .. name, function()
      assert.not_matches("attention", check(with_weights(weigh)))
    end)
  end

  it("passes no gradient through detached weights", function()
    check(function(q, k, v)
      return scores_of(q, k):softmax(-1):detach():matmul(heads(v)) + heads(q) * k:sum()
    end)
  end)

  it("gives the gradient of the weights to one who asks for it", function()
    check(function(q, k, v)
      local weights = scores_of(q, k):softmax(-1)
      return weights:matmul(heads(v)), weights
    end)
  end)

  it("adds the gradient of another use of the weights", function()
    assert.matches(
      "attention_grad",
      check(function(q, k, v)
        local weights = scores_of(q, k):softmax(-1)
        return weights:matmul(heads(v)) + weights:amax(-1, true)
      end)
    )
  end)

  it("is fused in nn.MultiheadAttention when its weights go unused", function()
    local layer = ty.nn.MultiheadAttention(24, 3, { batch_first = true }):to(device)
    assert.not_matches(
      "softmax",
      check(function(q, k, v)
        return (layer(q, k, v, { attn_mask = future }))
      end)
    )
  end)

  it("is fused when the backward pass comes from outside", function()
    local attend = with_weights(function(s)
      return s:softmax(-1)
    end)
    local function gradients(fn)
      local leaves = { inputs() }
      return ty.grad(fn(unpack(leaves)):sin():sum(), leaves)
    end
    local compiled = ty.compile(attend)
    for _ = 1, 2 do
      assert_close(gradients(attend), gradients(compiled))
    end
    assert.not_matches("softmax", compiled:explain())
  end)
end)
