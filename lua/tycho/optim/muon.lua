---Muon. Matrices of one shape are stacked, so each product of the iteration is one batched matmul for them all.
local check = require("tycho.check")
local Optimizer = require("tycho.optim.optimizer")
local rules = require("tycho.optim.rules")
local ty = require("tycho")

---Takes the singular values of [count, rows, columns] to about 1, by Newton and Schulz's iteration.
local function orthogonalise(x, coefficients, steps, eps)
  local a, b, c = unpack(coefficients)
  local is_tall = x:size(2) > x:size(3)
  x:div_(x:norm(2, { 2, 3 }, true):maximum(eps:to(x.dtype)))
  for _ = 1, steps do
    local gram = is_tall and x.mT:bmm(x) or x:bmm(x.mT)
    local factor = gram:baddbmm(gram, gram, { beta = b, alpha = c })
    local next_x = is_tall and x:baddbmm(x, factor, { beta = a }) or x:baddbmm(factor, x, { beta = a })
    gram:free()
    factor:free()
    x:free()
    x = next_x
  end
  return x
end

local gains = {
  original = function(rows, columns)
    return math.sqrt(math.max(1, rows / columns))
  end,
  match_rms_adamw = function(rows, columns)
    return 0.2 * math.sqrt(math.max(rows, columns))
  end,
}

local function rule(options)
  local accumulate = {
    title = "muon_momentum",
    writes = { "momentum_buffer", "direction" },
    body = rules.direction(options)
      .. "momentum_buffer = momentum_buffer + intake * (g - momentum_buffer); direction = "
      .. (options.nesterov and "g + momentum * (momentum_buffer - g)" or "momentum_buffer"),
  }
  local body = rules.when(options.weight_decay ~= 0, "p = p * retention; ") .. "p = p - lr * gain * direction"
  local coefficients = table.concat(options.ns_coefficients, " ")
  return {
    state = {},
    staged_state = function()
      return { "momentum_buffer" }
    end,
    numbers = {
      lr = options.lr,
      momentum = options.momentum,
      intake = 1 - options.momentum,
      eps = options.eps,
      retention = 1 - options.lr * options.weight_decay,
    },
    stage = function(params, run, numbers)
      local rows, columns = unpack(params[1].shape)
      local device = params[1].device
      local stack = ty.empty({ #params, rows, columns }, { dtype = "bfloat16", device = device })
      run(accumulate, { direction = stack })
      local gain = gains[options.adjust_lr_fn](rows, math.max(columns, 1))
      return {
        direction = orthogonalise(stack, options.ns_coefficients, options.ns_steps, numbers.eps),
        gain = ty.full({ #params }, gain, { dtype = "float64", device = device }),
      }
    end,
    reads = { "direction", "gain" },
    body = body,
    terms = table.concat(
      { accumulate.body, body, coefficients, options.ns_steps, options.adjust_lr_fn },
      "|"
    ),
  }
end

---Momentum, made orthogonal in bfloat16. It is for the matrices of hidden layers: give embeddings, the last layer,
---biases and norms to another optimiser, such as `AdamW`.
---
---    local opt = optim.Muon({ ty.parameter(ty.randn(64, 32)) }, { lr = 0.02 })
local Muon = Optimizer.define({
  name = "Muon",
  signature = "lr? weight_decay? momentum? nesterov? ns_coefficients? eps? ns_steps? adjust_lr_fn?",
  defaults = {
    lr = 1e-3,
    weight_decay = 0.1,
    momentum = 0.95,
    nesterov = true,
    ns_coefficients = { 3.4445, -4.775, 2.0315 },
    eps = 1e-7,
    ns_steps = 5,
    adjust_lr_fn = "original",
  },
  checks = {
    ns_coefficients = function(name, value)
      check.list(name, value)
      check.that(#value == 3, name, "three numbers", value)
      for _, coefficient in ipairs(value) do
        check.that(
          type(coefficient) == "number" and math.abs(coefficient) < math.huge,
          name,
          "three numbers",
          coefficient
        )
      end
    end,
    ns_steps = function(name, value)
      check.natural(name, value)
      check.range(name, value, 0, 99)
    end,
    adjust_lr_fn = function(name, value)
      check.one_of(name, value, { "original", "match_rms_adamw" })
    end,
  },
  check_parameter = function(name, p)
    local fits = p:dim() == 2 and not p:is_complex()
    check.that(fits, name, "a real matrix (give the others to AdamW)", p)
  end,
  rule = rule,
})

return Muon
