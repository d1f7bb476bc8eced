---The optimisers' arithmetic, as formulas of the core (core/autograd/formula.h). Terms that a group's options
---switch off are left out of its formula, so they cost nothing.
local check = require("tycho.check")
local Optimizer = require("tycho.optim.optimizer")

---What one step does, given a group's options.
---@class tycho.optim.Rule
---@field state string[] The tensors kept for each parameter.
---@field start? number Their first value; 0 if absent.
---@field numbers table<string, number> They reach the formulas through device memory.
---@field tick? string Sets `rate` and `correction` for each parameter from its `step`, in float64.
---@field body string Changes `p` and the state, from `grad`, the numbers, `rate` and `correction`.

local function when(condition, text)
  return condition and text or ""
end

-- Sets `g`, the direction to descend against.
local function gradient(options, decoupled)
  local decays = options.weight_decay ~= 0
  return (options.maximize and "g = -grad; " or "g = grad; ")
    .. when(decays and decoupled, "p = p * retention; ")
    .. when(decays and not decoupled, "g = g + weight_decay * p; ")
end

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

local function adam(decoupled)
  return function(options)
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
      },
      tick = "rate = lr / (1 - pow(beta1, step)); correction = 1 / sqrt(1 - pow(beta2, step))",
      body = gradient(options, decoupled)
        .. "exp_avg = exp_avg + intake1 * (g - exp_avg); "
        .. "exp_avg_sq = beta2 * exp_avg_sq + intake2 * g * g; spread = exp_avg_sq; "
        .. when(options.amsgrad, "max_exp_avg_sq = max(max_exp_avg_sq, spread); spread = max_exp_avg_sq; ")
        .. "p = p - rate * (exp_avg / (sqrt(spread) * correction + eps))",
    }
  end
end

local function define_adam(name, weight_decay, decoupled)
  return Optimizer.define({
    name = name,
    signature = "lr? betas? eps? weight_decay? amsgrad?",
    defaults = { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = weight_decay, amsgrad = false },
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

return algorithms
