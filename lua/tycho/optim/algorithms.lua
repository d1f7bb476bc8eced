---The optimisers that update each element on its own.
local check = require("tycho.check")
local Optimizer = require("tycho.optim.optimizer")
local rules = require("tycho.optim.rules")

local gradient, when = rules.gradient, rules.when

local function sgd(options)
  local has_momentum = options.momentum ~= 0
  return {
    state = { has_momentum and "momentum_buffer" or nil },
    numbers = {
      lr = options.lr,
      momentum = options.momentum,
      intake = 1 - options.dampening,
      weight_decay = options.weight_decay,
    },
    tick = "correction = where(step == 1, 1, intake)",
    body = gradient(options) .. when(
      has_momentum,
      "momentum_buffer = momentum * momentum_buffer + correction * g; "
    ) .. when(
      has_momentum,
      options.nesterov and "g = g + momentum * momentum_buffer; " or "g = momentum_buffer; "
    ) .. "p = p - lr * g",
  }
end

local function adagrad(options)
  return {
    state = { "sum" },
    start = options.initial_accumulator_value,
    numbers = {
      lr = options.lr,
      lr_decay = options.lr_decay,
      eps = options.eps,
      weight_decay = options.weight_decay,
    },
    tick = "rate = lr / (1 + (step - 1) * lr_decay)",
    body = gradient(options) .. "sum = sum + g * g; p = p - rate * (g / (sqrt(sum) + eps))",
  }
end

local function rmsprop(options)
  local state = { "square_avg", options.centered and "grad_avg" or nil }
  state[#state + 1] = options.momentum ~= 0 and "momentum_buffer" or nil
  return {
    state = state,
    numbers = {
      lr = options.lr,
      alpha = options.alpha,
      intake = 1 - options.alpha,
      eps = options.eps,
      momentum = options.momentum,
      weight_decay = options.weight_decay,
    },
    body = gradient(options)
      .. "square_avg = alpha * square_avg + intake * g * g; spread = square_avg; "
      .. when(
        options.centered,
        "grad_avg = grad_avg + intake * (g - grad_avg); spread = spread - square(grad_avg); "
      )
      .. "g = g / (sqrt(spread) + eps); "
      .. when(
        options.momentum ~= 0,
        "momentum_buffer = momentum * momentum_buffer + g; g = momentum_buffer; "
      )
      .. "p = p - lr * g",
  }
end

local function adadelta(options)
  return {
    state = { "square_avg", "acc_delta" },
    numbers = {
      lr = options.lr,
      rho = options.rho,
      intake = 1 - options.rho,
      eps = options.eps,
      weight_decay = options.weight_decay,
    },
    body = gradient(options)
      .. "square_avg = rho * square_avg + intake * g * g; "
      .. "delta = sqrt(acc_delta + eps) / sqrt(square_avg + eps) * g; "
      .. "acc_delta = rho * acc_delta + intake * delta * delta; p = p - lr * delta",
  }
end

-- What Adam and its kin share: the two moving averages, after which `descent` changes p.
local function with_moments(options, decoupled, tick, descent)
  local beta1, beta2 = options.betas[1], options.betas[2]
  return {
    state = { "exp_avg", "exp_avg_sq", options.amsgrad and "max_exp_avg_sq" or nil },
    numbers = {
      lr = options.lr,
      beta1 = beta1,
      beta2 = beta2,
      intake1 = 1 - beta1,
      intake2 = 1 - beta2,
      eps = options.eps,
      weight_decay = options.weight_decay,
      retention = 1 - options.lr * options.weight_decay,
      momentum_decay = options.momentum_decay,
    },
    tick = tick,
    body = gradient(options, decoupled)
      .. "exp_avg = exp_avg + intake1 * (g - exp_avg); "
      .. "exp_avg_sq = beta2 * exp_avg_sq + intake2 * g * g; spread = exp_avg_sq; "
      .. when(options.amsgrad, "max_exp_avg_sq = max(max_exp_avg_sq, spread); spread = max_exp_avg_sq; ")
      .. descent,
  }
end

-- Rounding to the nearest bfloat16 would lose an average's slow changes. An offset that sweeps evenly over one spacing,
-- from step to step, makes it right in the mean, and is the same on every rank and in a resumed run.
local DITHER = "; dither = fmod(step * 0.6180339887498949, 1) - 0.5"
local DITHERED =
  "; near = bfloat16($); $ = where(abs($) < 1e38, $ + dither * (bfloat16(near * 1.005859375) - near), $)"

local function adam(decoupled)
  return function(options)
    local is_narrow = options.bfloat16_state
    local rule = with_moments(
      options,
      decoupled,
      "rate = lr / (1 - pow(beta1, step)); correction = 1 / sqrt(1 - pow(beta2, step))"
        .. when(is_narrow, DITHER),
      "p = p - rate * (exp_avg / (sqrt(spread) * correction + eps))"
        .. when(is_narrow, DITHERED:gsub("%$", "exp_avg") .. DITHERED:gsub("%$", "exp_avg_sq"))
    )
    rule.state_dtype = is_narrow and "bfloat16" or nil
    return rule
  end
end

-- The correction is 0 while too few steps have been taken to trust the variance.
local function radam(options)
  return with_moments(
    options,
    options.decoupled_weight_decay,
    "rate = lr / (1 - pow(beta1, step)); seen = 1 - pow(beta2, step); limit = 2 / intake2 - 1; "
      .. "length = limit - 2 * step * pow(beta2, step) / seen; correction = where(length > 5, "
      .. "sqrt(seen * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)), 0)",
    "p = p - rate * exp_avg * where(correction == 0, 1, correction / (sqrt(spread) + eps))"
  )
end

local function nadam(options)
  return with_moments(
    options,
    options.decoupled_weight_decay,
    "mu = beta1 * (1 - pow(0.96, step * momentum_decay) / 2); "
      .. "next_mu = beta1 * (1 - pow(0.96, (step + 1) * momentum_decay) / 2); "
      .. "mu_product = mu_product * where(active, mu, 1); rate = lr * (1 - mu) / (1 - mu_product); "
      .. "next_rate = lr * next_mu / (1 - mu_product * next_mu); correction = 1 / sqrt(1 - pow(beta2, step))",
    "p = p - (rate * g + next_rate * exp_avg) / (sqrt(spread) * correction + eps)"
  )
end

local function define_adam(name, weight_decay, decoupled)
  return Optimizer.define({
    name = name,
    signature = "lr? betas? eps? weight_decay? amsgrad? bfloat16_state?",
    hands = { "step", "rate", "correction", "dither" },
    defaults = {
      lr = 1e-3,
      betas = { 0.9, 0.999 },
      eps = 1e-8,
      weight_decay = weight_decay,
      amsgrad = false,
      bfloat16_state = false,
    },
    rule = adam(decoupled),
  })
end

local algorithms = {}

---Stochastic gradient descent.
---
---    local opt = optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.9 })
algorithms.SGD = Optimizer.define({
  name = "SGD",
  signature = "lr? momentum? dampening? weight_decay? nesterov?",
  defaults = { lr = 1e-3, momentum = 0, dampening = 0, weight_decay = 0, nesterov = false },
  rule = sgd,
  check = function(options)
    if options.nesterov and (options.momentum == 0 or options.dampening ~= 0) then
      check.fail("optim.SGD: nesterov needs a momentum above 0 and no dampening")
    end
  end,
})

---Divides by the root of all squared gradients so far.
---
---    local opt = optim.Adagrad(model:parameters(), { lr = 0.01 })
algorithms.Adagrad = Optimizer.define({
  name = "Adagrad",
  signature = "lr? lr_decay? weight_decay? initial_accumulator_value? eps?",
  defaults = { lr = 1e-2, lr_decay = 0, weight_decay = 0, initial_accumulator_value = 0, eps = 1e-10 },
  rule = adagrad,
})

---Divides by the root of a moving average of squared gradients.
---
---    local opt = optim.RMSprop(model:parameters(), { lr = 0.01 })
algorithms.RMSprop = Optimizer.define({
  name = "RMSprop",
  signature = "lr? alpha? eps? weight_decay? momentum? centered?",
  defaults = { lr = 1e-2, alpha = 0.99, eps = 1e-8, weight_decay = 0, momentum = 0, centered = false },
  rule = rmsprop,
})

---Adam, with weight decay added to the gradient.
---
---    local opt = optim.Adam(model:parameters(), { lr = 0.01 })
algorithms.Adam = define_adam("Adam", 0, false)

---Adam, with weight decay (0.01 unless given) applied to the weights directly.
---
---    local opt = optim.AdamW(model:parameters(), { lr = 1e-3 })
algorithms.AdamW = define_adam("AdamW", 1e-2, true)

---Adam without its large first steps: it uses the variance only as far as that can be trusted.
---
---    local opt = optim.RAdam(model:parameters(), { lr = 1e-3 })
algorithms.RAdam = Optimizer.define({
  name = "RAdam",
  signature = "lr? betas? eps? weight_decay? decoupled_weight_decay?",
  defaults = {
    lr = 1e-3,
    betas = { 0.9, 0.999 },
    eps = 1e-8,
    weight_decay = 0,
    decoupled_weight_decay = false,
  },
  rule = radam,
})

---Adam with Nesterov's momentum.
---
---    local opt = optim.NAdam(model:parameters(), { lr = 2e-3 })
algorithms.NAdam = Optimizer.define({
  name = "NAdam",
  signature = "lr? betas? eps? weight_decay? momentum_decay? decoupled_weight_decay?",
  defaults = {
    lr = 2e-3,
    betas = { 0.9, 0.999 },
    eps = 1e-8,
    weight_decay = 0,
    momentum_decay = 4e-3,
    decoupled_weight_decay = false,
  },
  hands = { "step", "rate", "correction", "next_rate", "mu_product" },
  counters = { step = 0, mu_product = 1 },
  rule = nadam,
})

---Scales the gradient by the size of the last steps over that of the last gradients.
---
---    local opt = optim.Adadelta(model:parameters())
algorithms.Adadelta = Optimizer.define({
  name = "Adadelta",
  signature = "lr? rho? eps? weight_decay?",
  defaults = { lr = 1, rho = 0.9, eps = 1e-6, weight_decay = 0 },
  checks = {
    rho = function(name, value)
      check.range(name, value, 0, 1)
    end,
  },
  rule = adadelta,
})

return algorithms
