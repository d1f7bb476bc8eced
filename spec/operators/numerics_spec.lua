-- Numerical traps, each checked as a kind across the operators that could fall into it.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local F = ty.nn.functional
local inf, nan = math.huge, 0 / 0

devices.each("numerics", function(device)
  local function tensor(values, dtype)
    return ty.tensor(values, { device = device, dtype = dtype })
  end
  local function full(shape, value, dtype)
    return ty.full(shape, value, { device = device, dtype = dtype })
  end
  local function gradient(fn, values)
    local x = tensor(values):requires_grad_()
    fn(x):sum():backward()
    return x.grad
  end

  it("lets NaN out from any position, ragged ends included", function()
    for _, length in ipairs({ 1, 7, 37, 1031 }) do
      -- Row i has its NaN at position i.
      local x = ty.randn({ length, length }, { device = device })
      x:diagonal():fill_(nan)
      local places = ty.range(1, length)
      for dim = 1, 2 do
        for _, name in ipairs({ "max", "min", "median" }) do
          local values, positions = x[name](x, dim)
          assert.is_true(values:isnan():all():item(), name)
          expect.close(places, positions, 0, name)
        end
        for _, name in ipairs({ "amax", "amin", "logsumexp", "prod", "var", "sum" }) do
          assert.is_true(x[name](x, dim):isnan():all():item(), name)
        end
        expect.close(places, x:argmin(dim), 0)
        expect.close(places, select(2, x:topk(1, dim)):squeeze(dim), 0)
      end
      for _, row in ipairs({ 1, math.ceil(length / 2), length }) do
        expect.close({ nan, nan, row }, { x[row]:max():item(), x[row]:min():item(), x[row]:argmax():item() })
      end
      for _, y in ipairs({ x:relu(), x:clamp(-1, 1), x:max(x * 0 + 1), ty.minimum(full({}, 0), x), x:abs() }) do
        assert.equal(length, y:isnan():sum():item())
      end
    end
    expect.close({ nan, nan }, tensor({ { nan, 1 }, { 1, nan } }):norm(inf, 2))
    expect.close({ -inf, 1, inf, nan }, (tensor({ nan, inf, -inf, 1 }):sort()))
  end)

  it("does not leak a masked NaN or infinity", function()
    local x = tensor({ { 1, nan }, { inf, 2 } })
    expect.close({ { 1, 0 }, { 0, 2 } }, x:tril():triu())
    expect.close({ { 1, 0 }, { 0, 2 } }, x:masked_fill(x:isfinite():logical_not(), 0))
    expect.close({ 2 }, ty.addmv(tensor({ nan }), tensor({ { 1 } }), tensor({ 2 }), { beta = 0 }))
  end)

  it("copies and updates overlapping memory as if from a copy", function()
    local x = tensor({ 1, 2, 3, 4, 5 })
    x[{ { 2, 5 } }] = x[{ { 1, 4 } }]
    expect.close({ 1, 1, 2, 3, 4 }, x)
    local a = tensor({ { 0, 1 }, { 2, 3 } })
    expect.close({ { 0, 3 }, { 3, 6 } }, a:add_(a:t()))
    local b = tensor({ { 2, 4 }, { 6, 8 } })
    expect.close({ { 1, 1 }, { 3, 2 } }, b:div_(b[1]))
    local c = tensor({ 1, 2, 3 })
    expect.close({ 4, 3, 5 }, c:index_add_(1, tensor({ 2, 3, 1 }, "int64"), c))
    expect.close({ 4, 7, 12 }, c:cumsum_(1))
  end)

  it("refuses to write to an expanded tensor", function()
    local x, index = full({ 1, 3 }, 1):expand(2, 3), tensor({ 1 }, "int64")
    for name, args in pairs({
      add_ = { 1 },
      exp_ = {},
      copy_ = { full({ 2, 3 }, 5) },
      uniform_ = {},
      tril_ = {},
      index_fill_ = { 1, index, 5 },
      index_put_ = { { index }, 5 },
      scatter_ = { 1, index:view(1, 1), 5 },
    }) do
      expect.error(function()
        x[name](x, unpack(args))
      end, name)
    end
    expect.close({ { 1, 1, 1 }, { 1, 1, 1 } }, x)
  end)

  it("gives empty reductions their identity or an error, and keeps a zero size in its place", function()
    local x = full({ 3, 0 }, 1)
    for name, value in pairs({ sum = 0, mean = nan, prod = 1, var = nan, logsumexp = -inf, any = 0, all = 1 }) do
      expect.close({ value, value, value }, x[name](x, 2), 0, name)
      assert.same({ 0 }, x[name](x, 1).shape)
    end
    for _, name in ipairs({ "max", "min", "amax", "amin", "argmax", "argmin", "median" }) do
      expect.error(function()
        x[name](x, 2)
      end, name, "[3, 0]")
      assert.same({ 0 }, x[name](x, 1).shape)
    end
    assert.same({ 2, 4 }, ty.cat({ full({ 0, 4 }, 1), full({ 2, 4 }, 1) }).shape)
    expect.close({ { 0, 0 }, { 0, 0 }, { 0, 0 } }, x:matmul(full({ 0, 2 }, 1)))
    expect.error(function()
      x:index_select(2, tensor({ 1 }, "int64"))
    end, "empty")
  end)

  it("fits unflatten's sizes to the dimension, even where another is empty", function()
    local none = ty.zeros({ 0, 6 }, { device = device })
    assert.same({ 0, 2, 3 }, none:unflatten(2, { 2, -1 }).shape)
    expect.error(function()
      none:unflatten(2, { 2, 5 })
    end, "[2, 5]")
    assert.same({ 0, 6 }, none:movedim({}, {}).shape)
  end)

  it("refuses windows with more elements than can be counted", function()
    expect.error(function()
      ty.ones({ 1 }, { device = device }):expand(2 ^ 40):unfold(1, 2 ^ 39, 1)
    end, "more elements")
  end)

  it("contracts narrow integers in einsum after summing one operand", function()
    local x = ty.tensor({ { 1, 2 }, { 3, 4 } }, { dtype = "int32", device = device })
    assert.same({ 22, 32 }, ty.einsum("ij,jk->k", x, x):totable())
  end)

  it("accumulates half precision in float32", function()
    for _, dtype in ipairs({ "float16", "bfloat16" }) do
      local ones, first = full({ 3072, 4 }, 1, dtype), full({ 3072 }, 1, "int64")
      local totals = { 3072, 3072, 3072, 3072 }
      expect.close(totals, ones:sum(1), 0)
      expect.close(totals, ones:cumsum(1)[-1], 0)
      expect.close(totals, ones:norm(1, 1), 0)
      expect.close(totals, ones:t():mv(ones[{ {}, 1 }]), 0)
      expect.close(3072, ones[{ {}, 1 }]:dot(ones[{ {}, 2 }]), 0)
      expect.close({ totals }, full({ 1, 4 }, 0, dtype):index_add_(1, first, ones), 0)
      local weight = full({ 1, 4 }, 0, dtype):requires_grad_();
      (F.embedding(first, weight):sum() + (weight * ones):sum() + weight:tile(3072, 1):sum()):backward()
      expect.close({ { 9216, 9216, 9216, 9216 } }, weight.grad, 0)
    end
    expect.close({ 3000, 3000, 3000, 3000 }, full({ 3000, 4 }, 1, "float16"):sum(1), 0)
    local large = full({ 3 }, 40000, "float16")
    expect.close(40000, large:mean(), 0)
    expect.close(0, large:var(), 0)
    expect.close(50000, tensor({ 30000, 40000 }, "float16"):norm(), 1e-3)
  end)

  it("stays accurate far from zero and over long sums", function()
    local x = tensor({ 1e7 + 1, 1e7 + 2, 1e7 + 3, 1e7 + 4 })
    expect.close(5 / 3, x:var())
    expect.close({ -1, -1 / 3, 1 / 3, 1 }, gradient(ty.var, x:totable()))
    expect.close(
      { 1000 + math.log(2), -1000 + math.log(2) },
      tensor({ { 1e3, 1e3 }, { -1e3, -1e3 } }):logsumexp(2)
    )
    expect.close({ inf, -inf }, tensor({ { inf, 1 }, { -inf, -inf } }):logsumexp(2))
    expect.close({ { 1 } }, ty.cdist(tensor({ { 1e6 } }), tensor({ { 1e6 + 1 } })))
    local many = full({ 1 }, 1):expand(2 ^ 24 + 2 ^ 20)
    expect.close(1, many:mean(), 1e-6)
    assert.equal(many:numel(), many:count_nonzero():item())
  end)

  it("saturates without NaN, in values and gradients", function()
    local extremes = { -1e30, -200, 200, 1e30 }
    for name, wanted in pairs({
      sigmoid = { 0, 0, 0, 0 },
      tanh = { 0, 0, 0, 0 },
      softplus = { 0, 0, 1, 1 },
      silu = { 0, 0, 1, 1 },
      gelu = { 0, 0, 1, 1 },
      elu = { 0, 0, 1, 1 },
    }) do
      local fn = F[name] or ty[name]
      assert.is_true(fn(tensor(extremes)):isfinite():all():item(), name)
      expect.close(wanted, gradient(fn, extremes), 1e-6, name)
    end
  end)

  it("saturates gates without NaN, in second derivatives too", function()
    local function gated(layer)
      return function(x)
        local y = layer:to(device)(x:view(2, 2))
        return type(y) == "table" and y[1] or y
      end
    end
    for _, fn in ipairs({
      gated(ty.nn.GLU()),
      gated(ty.nn.GELU("tanh")),
      gated(ty.nn.LSTMCell(2, 9)),
      gated(ty.nn.GRUCell(2, 9)),
    }) do
      local x = tensor({ 1, -1e4, -20, 1e4 }):requires_grad_()
      local first = ty.grad(fn(x):sum(), { x }, { create_graph = true })[1]
      assert.is_true(ty.cat({ first, ty.grad(first:sum(), { x })[1] }):isfinite():all():item())
    end
  end)

  it("keeps int64 exact beyond 2^53", function()
    local x = tensor({ 1, 3, 2 }, "int64") + tensor(2 ^ 53, "int64") * 4
    local base = x[1] - 1
    assert.equal(2, x:argmax():item())
    assert.equal(3, #x:unique())
    for wanted, got in pairs({
      [{ 1, 2, 3 }] = x:sort(),
      [{ 2, 3, 1 }] = x:flip(1),
      [{ 3 }] = x[tensor({ 2 }, "int64")],
      [{ 1, 3, 2, 2 }] = x:pad({ 0, 1 }, "replicate"),
      [{ 1, 3, 2 }] = x:diag():sum(1),
      [{ 3 }] = x:amax(1, true),
    }) do
      assert.same(wanted, (got - base):totable())
    end
    assert.is_false(x:equal(x + 1))
  end)

  it("refuses integer division by zero, and survives the smallest integer over -1", function()
    local x, zero = tensor({ 7 }, "int64"), tensor({ 0 }, "int64")
    for _, name in ipairs({ "remainder", "fmod", "floor_divide" }) do
      expect.error(function()
        x[name](x, zero):item()
      end, "by zero")
    end
    for dtype, smallest in pairs({ int64 = -2 ^ 63, int32 = -2 ^ 31, int8 = -128 }) do
      local least, minus_one = tensor({ smallest }, dtype), tensor({ -1 }, dtype)
      expect.close({ 0, 0 }, ty.cat({ least % minus_one, least:fmod(minus_one) }), 0)
      assert.is_true(least:floor_divide(minus_one):equal(least))
    end
  end)

  it("follows the divisor's sign in remainder and the dividend's in fmod", function()
    for _, dtype in ipairs({ "float32", "int32" }) do
      local a, b = tensor({ 7, -7, 7, -7 }, dtype), tensor({ 3, 3, -3, -3 }, dtype)
      expect.close({ 1, 2, -2, -1 }, a % b)
      expect.close({ 1, -1, 1, -1 }, a:fmod(b))
      expect.close({ 2, -3, -3, 2 }, a:floor_divide(b))
    end
  end)

  it("adds the gradients of repeated positions", function()
    local twice, upstream = tensor({ 1, 1 }, "int64"), tensor({ 0.2, 0.3 })
    for _, pick in ipairs({
      function(x)
        return x:gather(1, twice)
      end,
      function(x)
        return x[twice]
      end,
      function(x)
        return F.embedding(twice, x:unsqueeze(2)):squeeze(2)
      end,
      function(x)
        return x[{ { 1, 1 } }]:repeat_interleave(2)
      end,
    }) do
      expect.close(
        { 0.5, 0 },
        gradient(function(x)
          return pick(x) * upstream
        end, { 5, 6 })
      )
    end
  end)

  it("has zero gradients, not NaN, where a root meets zero", function()
    for _, p in ipairs({ 2, 1, 3, 0.5, inf }) do
      expect.close(
        { 0, 0 },
        gradient(function(x)
          return x:norm(p)
        end, { 0, 0 })
      )
    end
    expect.close({ 0, 0 }, gradient(ty.std, { 4, 4 }))
    expect.close(
      { { 0, 0 } },
      gradient(function(x)
        return ty.cdist(x, x)
      end, { { 1, 2 } })
    )
  end)
end)
