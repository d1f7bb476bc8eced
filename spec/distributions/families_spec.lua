-- Each family against PyTorch's formulas, and its draws against its own.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")

local D = ty.distributions

-- Source that is both Lua and Python, but for {name = value}. It may use the tensors a and b of shape [2, 3], which
-- are any numbers and positive ones, c of shape [3], positive, and m of shape [2, 3, 3], positive definite.
local families = {
  "Normal(a, c)",
  "LogNormal(a, c / 5)",
  "HalfNormal(b)",
  "Uniform(a - b, a + c)",
  "Exponential(b)",
  "Laplace(a, c)",
  "Gumbel(a, c)",
  "Weibull(b, c + 1)",
  "Pareto(b, c + 6)",
  "Cauchy(a, c)",
  "HalfCauchy(b)",
  "Gamma(b, c)",
  "Gamma(b * 50, 2.0)",
  "Chi2(b)",
  "InverseGamma(b + 6, c)",
  "StudentT(b + 6, a, c)",
  "Beta(b, c)",
  "Dirichlet(b)",
  "Bernoulli({logits = a})",
  "Bernoulli(b / 4)",
  "Binomial(7, {logits = a})",
  "Binomial(90, b / 4)",
  "Geometric(b / 4)",
  "Geometric({logits = a})",
  "NegativeBinomial(c * 3, b / 4)",
  "Poisson(b * b * 4)",
  "RelaxedBernoulli(c[1 - first] + 1, {logits = a})",
  "Categorical({logits = a})",
  "Categorical(b)",
  "OneHotCategorical(b)",
  "OneHotCategoricalStraightThrough({logits = a})",
  "Multinomial(40, b)",
  "RelaxedOneHotCategorical(c[1 - first] + 1, {logits = a})",
  "MultivariateNormal(a, m)",
  "MultivariateNormal(a, {precision_matrix = m[1 - first]})",
  "MultivariateNormal(c, {scale_tril = tril(m)})",
  "LowRankMultivariateNormal(a, m, c)",
  "Independent(Normal(a, c), 1)",
  "Independent(Beta(b, c), 2)",
  "MixtureSameFamily(Categorical(b), Normal(a, c))",
  "MixtureSameFamily(Categorical(c), MultivariateNormal(m, m[1 - first]))",
  "TransformedDistribution(Normal(a, c / 2), TanhTransform())",
  "TransformedDistribution(Normal(a, c), list(SigmoidTransform(), AffineTransform(1.0, -2.0)))",
  "TransformedDistribution(Laplace(c, 1.0), list(AffineTransform(a, b, 1), SoftplusTransform(), ExpTransform().inv))",
  "TransformedDistribution(Gamma(b + 1, 1.0), PowerTransform(c))",
}

local across_families = {
  { "Beta(b, c)", "Uniform(-b, 1.0)" },
  { "Gamma(b, c)", "Normal(a, c)" },
  { "Normal(a, b)", "Exponential(c)" },
  { "Pareto(b, c + 2)", "Exponential(c)" },
  { "Uniform(a - b, a + c)", "Normal(0.5, c)" },
  { "Normal(a, b)", "Laplace(c, 2.0)" },
  { "Exponential(c)", "Gamma(b, c)" },
  { "Chi2(b)", "Gamma(c, 2.0)" },
  { "LowRankMultivariateNormal(a, m, c)", "MultivariateNormal(c, m)" },
}

local function make(source, x)
  local names = { a = x[1], b = x[2], c = x[3], first = 0, tril = ty.tril }
  names.m = x[4]:matmul(x[4]:adjoint()) + ty.eye(3, { device = x[4].device })
  function names.list(...)
    return { ... }
  end
  return assert(load("return " .. source, source, "t", setmetatable(names, { __index = D })))()
end

local reference = [[
  import re
  def make(source, x):
      names = dict(zip("abc", x), m=x[3] @ x[3].mT + torch.eye(3), first=1,
                   tril=torch.tril, list=lambda *parts: list(parts))
      return eval(re.sub("[{}]", "", source), {**vars(torch.distributions), **names})
  p, q, wanted = make(first, x), make(second, y), {}
  value = value - 1 if first.startswith("Categorical") else value
  for name, compute in dict(log_prob=lambda: p.log_prob(value), cdf=lambda: p.cdf(value), icdf=lambda: p.icdf(share),
          entropy=p.entropy, mean=lambda: p.mean, mode=lambda: p.mode, variance=lambda: p.variance,
          kl=lambda: torch.distributions.kl_divergence(p, q)).items():
      try:
          result = compute()
      except NotImplementedError:
          continue
      try:
          slopes = torch.autograd.grad(result[result.isfinite()].sum(), x, retain_graph=True, materialize_grads=True)
      except (RuntimeError, NotImplementedError):
          slopes = []
      wanted[name] = [result + (name == "mode" and first.startswith("Categorical")), *slopes]
  wanted
]]

devices.each("distributions", function(device)
  local function tensors(seed, dtype)
    ty.manual_seed(seed)
    local x = { ty.rand(2, 3) * 4 - 2, ty.rand(2, 3) * 3 + 0.3, ty.rand(3) * 2 + 0.5, ty.randn(2, 3, 3) / 2 }
    for i, tensor in ipairs(x) do
      x[i] = tensor:to(device, dtype or "float64"):requires_grad_()
    end
    return x
  end

  local function slopes(y, x)
    local found = y.requires_grad and ty.grad(y, x, { allow_unused = true, retain_graph = true }) or {}
    for i, tensor in ipairs(x) do
      found[i] = found[i] or ty.zeros_like(tensor)
    end
    return found
  end

  local function compare(first, second)
    local x, y = tensors(1), tensors(2)
    local p, q = make(first, x), make(second, y)
    local value = p:sample({ 2 })
    local given =
      { value = value, share = ty.rand_like(value:double()), first = first, second = second, x = x, y = y }
    local all = torch.eval(reference, given)
    assert.truthy(all.log_prob and (all.kl or first == second))
    for name, wanted in pairs(all) do
      local got = name == "kl" and D.kl_divergence(p, q) or p[name]
      if type(got) == "function" then
        got = got(p, name == "icdf" and given.share or name ~= "entropy" and value or nil)
      end
      expect.close(wanted[1], got, 1e-6, name)
      local own = slopes(got:masked_select(got:isfinite()):sum(), x)
      for i = 2, name == "mode" and 0 or #wanted do
        if wanted[i]:isfinite():all():item() then
          expect.close(wanted[i], own[i - 1], 1e-6, name .. "'s gradient " .. i - 1)
        end
      end
    end
  end

  -- The mean of each column is 0, to within five standard errors.
  local function centred(terms, what)
    local errors = terms:mean(1):abs() - 5 * terms:std(1) / math.sqrt(#terms)
    assert(errors:max():item() < 1e-9, what)
  end

  for _, source in ipairs(families) do
    describe(source, function()
      torch.it("has PyTorch's formulas and gradients", function()
        compare(source, source)
      end)

      it("draws from its own density, with unbiased gradients", function()
        local x = tensors(3)
        local p, scores, gaps = make(source, x), {}, {}
        local function slope(y)
          local all = slopes(y, x)
          return ty.cat({ all[1]:flatten(), all[2]:flatten(), all[3], all[4]:flatten() })
        end
        local has_mean = pcall(function()
          assert(p.mean:isfinite():all():item())
        end)
        for turn = 1, 16 do
          local draws = p:sample({ 200 })
          scores[turn] = slope(p:log_prob(draws):mean())
          if has_mean then
            draws = p.has_rsample and p:rsample({ 200 }) or draws
            local gap = draws:mean(1) - p.mean
            local spread = (draws - p.mean):square():mean(1) - p.variance
            gaps[turn] = ty.cat({
              gap:flatten(),
              spread:flatten(),
              p.has_rsample and slope((gap * ty.linspace(1, 2, gap:size(-1), { device = device })):sum())
                or nil,
            })
          end
        end
        -- A score has a mean of 0 under the true distribution, unless the parameters move the support.
        if not source:find("^Uniform") and not source:find("^Pareto") then
          centred(ty.stack(scores), "the score")
        end
        if has_mean then
          centred(ty.stack(gaps):detach(), "the moments and the mean's gradient")
        end
      end)

      it("expands, and gives the same in a compiled step", function()
        local function step(x)
          local p = make(source, x)
          p = p:expand({ 4, unpack(p.batch_shape) })
          local draws = p.has_rsample and p:rsample({ 5 }) or p:sample({ 5 })
          local logs = p:log_prob(draws)
          assert.same({ "float32", { 5, unpack(p.batch_shape) } }, { logs.dtype, logs.shape })
          assert.equal(logs:dim() + #p.event_shape, draws:dim())
          return { draws, logs, unpack(slopes(logs:mean(), x)) }
        end
        expect.same_compiled(step, function(turn)
          return tensors(3 + turn, "float32")
        end, function(wanted, got, what)
          expect.close(wanted, got, 2e-3, what)
        end)
      end)
    end)
  end

  for _, pair in ipairs(across_families) do
    torch.it(("has PyTorch's divergence of %s from %s"):format(pair[2], pair[1]), function()
      compare(unpack(pair))
    end)
  end
end)
