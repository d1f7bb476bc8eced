local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local D = ty.distributions

devices.each("distributions", function(device)
  local function leaf(values)
    return ty.tensor(values, { device = device, requires_grad = true })
  end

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

  it("Categorical scores many draws without a row of gradients for each", function()
    local logits, bytes = ty.zeros({ 2, 500 }, { device = device, requires_grad = true }), 0
    local ones = ty.ones({ 20, 25, 1 }, { dtype = "int64", device = device })
    local total = D.Categorical({ logits = logits }):log_prob(ones):sum()
    for _, event in ipairs(ty.profile(total.backward, total).events) do
      bytes = bytes + event.allocated
    end
    expect.close({ { 499, -1 }, { 499, -1 } }, logits.grad:narrow(2, 1, 2))
    assert.is_true(bytes < 5e5) -- such rows would take 2e6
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

  -- Kolmogorov and Smirnov's distance at some points, which chance takes past 2.2 / sqrt(count) once in 10,000.
  local function follows(draws, points, shares)
    local found = draws:unsqueeze(2):le(points):double():mean(1)
    assert.is_true((found - shares):abs():max():item() < 2.2 / math.sqrt(#draws))
  end

  local COUNT, WIDE = os.getenv("TYCHO_EMULATED") and 2000 or 40000, { device = device, dtype = "float64" }

  it("draws counts exactly, on both sides of each change of method", function()
    for _, p in ipairs({
      D.Poisson(0.01, WIDE),
      D.Poisson(9.9, WIDE),
      D.Poisson(10, WIDE),
      D.Poisson(700, WIDE),
      D.Binomial(1, 0.5, WIDE),
      D.Binomial(19, 0.5, WIDE),
      D.Binomial(20, 0.5, WIDE),
      D.Binomial(900, 0.97, WIDE),
      D.Binomial(1e9, 2e-8, WIDE),
      D.NegativeBinomial(0.3, 0.9, WIDE),
    }) do
      local draws = p:sample({ COUNT })
      local counts = ty.range(0, draws:max():item(), WIDE)
      local first = draws:min():item() + 1
      follows(
        draws,
        counts:narrow(1, first, #counts - first + 1),
        p:log_prob(counts):exp():cumsum(1):narrow(1, first, #counts - first + 1)
      )
    end
    for _, p in ipairs({ D.Poisson(1e15, WIDE), D.Binomial(1e15, 0.3, WIDE) }) do
      local points = ty.linspace(-3, 3, 25, WIDE)
      follows((p:sample({ COUNT }) - p.mean) / p.stddev, points, ty.special.ndtr(points))
    end
    assert.same({ 0, 0, 5 }, ty.binomial(leaf({ 0, 5, 5 }), leaf({ 0.5, 0, 1 })):totable())
    expect.close({ 0, math.huge, 0 / 0 }, leaf({ 0, math.huge, 0 / 0 }):poisson())
    assert.same({ 0, 1e6, 0 }, D.Multinomial(1e6, leaf({ 0, 2, 0 })):sample():totable())
  end)

  it("draws from gamma distributions of any concentration, and moves each draw with its quantile", function()
    for _, concentration in ipairs({ 0.03, 0.9, 1, 7, 1e8 }) do
      local a = ty.full({ COUNT }, concentration, WIDE):requires_grad_()
      local draws, points = D.Gamma(a, 1):rsample(), ty.linspace(0.02, 0.98, 25, WIDE)
      local shares = a:igamma(draws)
      follows(shares:detach(), points, points)
      assert.is_true(ty.grad(shares:sum(), { a })[1]:abs():max():item() < 1e-7)
    end
  end)

  it("keeps tiny concentrations' draws apart, and their gradients finite", function()
    local a = leaf({ 1e-4, 3e-4 })
    local draws = D.Dirichlet(a):rsample({ COUNT })
    expect.close(0.75, draws:select(2, 2):gt(0.5):float():mean(), 0.025)
    assert.is_true(ty.grad(draws:select(2, 1):sum(), { a })[1]:isfinite():all():item())
    assert.is_true(D.Beta(a, a):log_prob(D.Beta(a, a):sample({ 100 })):isfinite():all():item())
  end)

  it("keeps float32's precision at large concentrations", function()
    -- By Stirling's series. The distributions are all but normal.
    local n, gamma = 1e6, D.Gamma(leaf(1e6), 1e6)
    local beta = D.Beta(leaf(n), n)
    expect.close(0.5 * math.log(n / (2 * math.pi)), gamma:log_prob(1), 1e-5)
    expect.close(0.5 * math.log(4 * n / math.pi), beta:log_prob(0.5), 1e-5)
    expect.close(0.5 - 0.5 * math.log(4 * n / math.pi), beta:entropy(), 1e-5)
    local divergence = D.kl_divergence(gamma, D.Gamma(2 * n, 2 * n))
    expect.close(0.5 - 0.5 * math.log(2), divergence, 1e-5)
    assert.equal("float32", divergence.dtype)
  end)

  it("stays finite where a probability is 0 or 1", function()
    for name, given in pairs({ logits = leaf({ -math.huge, math.huge }), probs = leaf({ 0, 1 }) }) do
      local p = D.Bernoulli({ [name] = given })
      assert.same({ 0, 1 }, p:sample():totable())
      local total = p:log_prob(p:sample()) + p:entropy() + D.kl_divergence(p, p)
      expect.close({ 0, 0 }, total)
      assert.is_true(ty.grad(total:sum(), { given })[1]:isfinite():all():item())
      expect.close({ math.huge, math.huge }, D.kl_divergence(D.Bernoulli(0.5), p))
    end
    expect.close(math.log(1e-20), D.Bernoulli(1e-20):log_prob(1))
  end)

  it("takes one made of numbers to the device and precision of what it meets", function()
    local x = ty.tensor({ 0.1, 0.4 }, WIDE)
    expect.close({ 0, -0.5 }, D.Normal(0.1, 0.3):log_prob(x) + math.log(0.3 * math.sqrt(2 * math.pi)), 1e-14)
    expect.close(
      { 0.005, 0.08 },
      D.kl_divergence(
        D.Independent(D.Normal(0, 1):expand({ 2, 1 }), 1),
        D.Independent(D.Normal(x:view(2, 1), 1), 1)
      )
    )
    assert.equal(device, D.Chi2(3):cdf(x).device)
    assert.equal(device, D.Beta(1, 2, { device = device }):sample().device)
  end)

  it("draws in half precision, from a generator of its own, and nothing when asked to", function()
    local x = leaf({ 1, 2 }):to("bfloat16")
    for _, p in ipairs({
      D.Gumbel(x, x),
      D.Beta(x, x),
      D.Poisson(x),
      D.OneHotCategorical(x),
      D.Independent(D.StudentT(x), 1),
    }) do
      local draws = p:sample({ 9 }, { generator = ty.Generator(3) })
      assert.equal("bfloat16", draws.dtype)
      assert.is_true(draws:equal(p:sample({ 9 }, { generator = ty.Generator(3) })))
      assert.same({ 0, 2 }, p:sample({ 0 }).shape)
    end
  end)

  it("keeps rare draws and large counts in half precision", function()
    local function half(values)
      return ty.tensor(values, { dtype = "float16", device = device })
    end
    local function happens(draws, chance)
      assert.near(#draws * chance, draws:sum():item(), 5 * math.sqrt(#draws * chance))
    end
    happens(D.Bernoulli({ logits = half(8.5) }):sample({ 400000 }):eq(0), 1 / (1 + math.exp(8.5)))
    local tail = 49999 * math.exp(-17.5)
    happens(
      D.Categorical({ logits = half({ 17.5 }):pad({ 0, 49999 }) }):sample({ 50000 }):ne(1),
      tail / (1 + tail)
    )
    expect.close(math.log(1e5), D.Categorical(half(1):expand(1e5)):entropy():item(), 1e-3)
    expect.close(4097 * math.log(0.5), D.Binomial(4097, half(0.5)):log_prob(4097):item(), 1e-5)
  end)

  it("computes in float32 for half precision, and under autocast", function()
    local function results(x)
      local factor, identity = x:unsqueeze(2) * 16, ty.eye(3, { dtype = x.dtype, device = device })
      local low_rank = D.LowRankMultivariateNormal(x, factor, x / 8)
      local full = D.MultivariateNormal(x, x:outer(x) + identity)
      assert.equal(x.dtype, low_rank:rsample().dtype)
      return ty.stack({
        low_rank:log_prob(x * 16),
        full:log_prob(x * 4),
        D.kl_divergence(low_rank, full),
        D.kl_divergence(D.Laplace(x, x), D.Laplace(x, x + 0.125)):sum() * 64,
      })
    end
    local x = ty.tensor({ 1, 2, 2 }, { device = device })
    local wanted = results(x:double())
    expect.close(wanted:float(), ty.autocast("bfloat16", results, x), 1e-3)
    expect.close(wanted:bfloat16(), results(x:bfloat16()), 1e-2)
  end)

  it("inverts a saturated transform from its cache", function()
    local squash = D.TanhTransform({ cache_size = 1 })
    local step = ty.compile(function(loc)
      local p = D.TransformedDistribution(D.Normal(loc, 1e-3), squash)
      return p:log_prob(p:rsample())
    end)
    for loc = 30, 32 do
      expect.close({ 2 * loc - math.log(4e-3 * math.sqrt(2 * math.pi)) - 0.5 }, step(leaf({ loc })), 0.1)
    end
  end)

  it("serves a compiled step from outside it, with new draws each call", function()
    local rate = leaf({ 50, 500 })
    local p = D.Poisson(rate)
    local step = ty.compile(function()
      return p:sample({ 8 }), p.mode
    end)
    assert.is_false(step():equal((step())))
    rate:detach():fill_(0)
    assert.same({ 0, 0 }, step():sum(1):totable())
  end)

  it("takes a user's own distribution, transform and divergence", function()
    local Logistic = D.Distribution:extend("Logistic")
    Logistic.has_rsample = true
    function Logistic:rsample(sample_shape)
      return ty.rand({ unpack(sample_shape) }, { device = device }):logit()
    end
    function Logistic.log_prob(_, x)
      return (x:sigmoid() * (-x):sigmoid()):log()
    end
    local Twice = D.Transform:extend("Twice")
    Twice.forward, Twice.inverse =
      function(_, x)
        return 2 * x
      end, function(_, y)
        return y / 2
      end
    function Twice.log_abs_det_jacobian(_, x)
      return ty.full_like(x, math.log(2))
    end
    local p = D.TransformedDistribution(Logistic(), { Twice(), Twice().inv, D.SigmoidTransform() })
    expect.close({ 0, 0, 0 }, p:log_prob(p:sample({ 3 })), 1e-3)
    expect.error(function()
      D.kl_divergence(Logistic(), Logistic())
    end, "no formula for this Logistic and Logistic")
    D.register_kl(Logistic, Logistic, function()
      return ty.tensor(0)
    end)
    expect.close(0, D.kl_divergence(Logistic:extend("Own")(), Logistic()))
  end)

  it("lists a small support", function()
    assert.same(
      { { 1, 1 }, { 2, 2 } },
      D.Categorical(leaf({ { 1, 2 }, { 3, 4 } })):enumerate_support():totable()
    )
    assert.same({ { 0 }, { 1 }, { 2 } }, D.Binomial(2, leaf({ 0.1, 0.2 })):enumerate_support(false):totable())
  end)

  it("refuses bad parameters and values, also in a compiled step, unless told not to look", function()
    local names = setmetatable({ T = leaf }, { __index = D })
    for source, message in pairs({
      ["Categorical()"] = "either probs or logits",
      ["Normal(0, -1)"] = "Normal: scale must be positive, got -1",
      ["Normal(0, T{ 1, -1 })"] = "Normal: scale must be positive",
      ["Normal(T{ 0, 0 }, T{ 1, 1, 1 })"] = "the shapes [2] and [3] do not broadcast",
      ["Categorical(T{ -1, -2 })"] = "probs must be 0 or more",
      ["Categorical(T{ 1, 2 }):log_prob(-1)"] = "counting starts at 1, and there are 2",
      ["Bernoulli(T{ 0.5 }):log_prob(0.5)"] = "value must be 0 or 1",
      ["Binomial(T{ 2.5 }, 0.5)"] = "total_count must be a whole number",
      ["Binomial(T{ 2 }, 0.5):log_prob(3)"] = "from 0 to total_count",
      ["Uniform(T{ 1 }, 0)"] = "high must be above low",
      ["Dirichlet(T{ 1, 1 }):log_prob(T{ 0.5, 0.6 })"] = "sum to 1",
      ["Dirichlet(T{ 1, 1 }):log_prob(T{ 1 })"] = "ends in [2]",
      ["MultivariateNormal(T{ 0, 0 }, T{ { 1, 2 }, { 2, 1 } })"] = "not positive definite",
      ["MultivariateNormal(T{ 0, 0 }, T{ { 1, 2 }, { 0, 1 } })"] = "must be symmetric",
      ["MultivariateNormal(T{ 0, 0 }, { scale_tril = T{ { 1, 2 }, { 0, 1 } } })"] = "lower triangular",
      ["TransformedDistribution(Normal(T{ 0 }, 1), ExpTransform()):log_prob(-1)"] = "must be positive",
      ["Poisson(1):rsample()"] = "Poisson has no rsample",
      ["Poisson(1):entropy()"] = "Poisson has no entropy",
      ["Normal(T{ 0, 0 }, 1):expand({ 3 })"] = "do not broadcast",
      ["T{ -1 }:poisson()"] = "a rate is negative",
    }) do
      local fn = assert(load("local _ = " .. source, source, "t", names))
      for _, run in ipairs({ fn, ty.compile(fn) }) do
        expect.error(function()
          run()
          ty.synchronize(device)
        end, message)
      end
    end
    expect.close({ math.log(0.5) }, D.Bernoulli(leaf({ 0.5 }), { validate_args = false }):log_prob(0.3))
    expect.close({ -math.huge }, D.Uniform(leaf({ 0 }), 1, { validate_args = false }):log_prob(2))
  end)

  it("come out of a compiled function whole, on replays too", function()
    local policy = ty.compile(function(logits)
      return D.Categorical({ logits = logits }), D.Normal(logits, 2)
    end)
    for call = 1, 3 do
      local logits = leaf({ 0, math.log(call) })
      local classes, normal = policy(logits)
      classes:log_prob(1):backward()
      expect.close({ call / (1 + call), -call / (1 + call) }, logits.grad)
      expect.close({ 0, math.log(call) }, normal.mean)
    end
  end)

  it("follow the parameters of the module that holds them, when it is cloned", function()
    local model = ty.nn.Module:extend("Flow")()
    model.shift = ty.parameter(ty.ones({ 2 }, { device = device }))
    model.prior = D.TransformedDistribution(D.Normal(model.shift, 1), D.AffineTransform(model.shift, 1))
    local copy = model:clone()
    model.shift:detach():fill_(5)
    copy.prior:rsample():sum():backward()
    expect.close({ 2, 2 }, copy.shift.grad)
    expect.close({ 0.5, 0.5 }, copy.prior:cdf(2))
    assert.is_nil(model.shift.grad)
  end)
end)
