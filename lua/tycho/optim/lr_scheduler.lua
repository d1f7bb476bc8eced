---Learning-rate schedules. Most work from the last step's rate, so several can drive one optimiser.
local check = require("tycho.check")
local Schedule = require("tycho.optim.schedule")
local methods = require("tycho.support.methods")

---@class tycho.optim.lr_scheduler
local lr_scheduler = {}

local define = Schedule.define

local function require_count(self, key)
  check.positive_integer(("%s: %s"):format(self.name, key), self[key])
end

local function require_range(self, key, low, high)
  check.range(("%s: %s"):format(self.name, key), self[key], low, high)
end

local function require_milestones(self)
  check.list(self.name .. ": milestones", self.milestones)
  for _, milestone in ipairs(self.milestones) do
    check.natural(self.name .. ": a milestone", milestone)
  end
end

-- Makes the field a list with a value for each group, from that or from one value for all.
local function spread_over_groups(self, key, kind)
  if self.restored then -- it is a list already, and the optimiser may have gained groups since
    return
  end
  local given, list, count = self[key], {}, #self.optimizer.param_groups
  local name = ("%s: %s"):format(self.name, key)
  if type(given) == "table" then
    check.list(name, given)
  end
  check.that(
    type(given) ~= "table" or #given == count,
    name,
    ("one value, or a list of %d"):format(count),
    given
  )
  for i = 1, count do
    list[i] = type(given) == "table" and given[i] or given
    check.type(name, list[i], kind)
  end
  self[key] = list
end

-- From `first` at 0 to `last` at 1, along half a cosine wave.
local function cosine(first, last, progress)
  return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
end

---Multiplies the rate by `gamma` every `step_size` steps.
---
---    local schedule = optim.lr_scheduler.StepLR(opt, 30, { gamma = 0.1 })
lr_scheduler.StepLR = define("StepLR", "step_size gamma?", { gamma = 0.1 }, {
  prepare = function(self)
    require_count(self, "step_size")
    require_range(self, "gamma", 0)
  end,
  rate = function(self, lr)
    return self.last_epoch > 0 and self.last_epoch % self.step_size == 0 and lr * self.gamma or lr
  end,
})

---Multiplies the rate by `gamma` at each step in the list `milestones`.
---
---    local schedule = optim.lr_scheduler.MultiStepLR(opt, { 30, 80 })
lr_scheduler.MultiStepLR = define("MultiStepLR", "milestones gamma?", { gamma = 0.1 }, {
  prepare = function(self)
    require_milestones(self)
    require_range(self, "gamma", 0)
  end,
  rate = function(self, lr)
    for _, milestone in ipairs(self.milestones) do
      lr = milestone == self.last_epoch and lr * self.gamma or lr
    end
    return lr
  end,
})

---Multiplies the rate by `gamma` at every step.
---
---    local schedule = optim.lr_scheduler.ExponentialLR(opt, 0.95)
lr_scheduler.ExponentialLR = define("ExponentialLR", "gamma", {}, {
  compounds = true,
  prepare = function(self)
    require_range(self, "gamma", 0)
  end,
  rate = function(self, lr)
    return self.last_epoch > 0 and lr * self.gamma or lr
  end,
})

---A warm-up: a factor on the rate goes from `start_factor` to `end_factor` over `total_iters` steps.
---
---    local schedule = optim.lr_scheduler.LinearLR(opt, { start_factor = 0.01, total_iters = 100 })
lr_scheduler.LinearLR = define(
  "LinearLR",
  "start_factor? end_factor? total_iters?",
  { start_factor = 1 / 3, end_factor = 1, total_iters = 5 },
  {
    compounds = true,
    prepare = function(self)
      require_range(self, "start_factor", 0, 1)
      check.that(self.start_factor > 0, "LinearLR: start_factor", "above 0", self.start_factor)
      require_range(self, "end_factor", 0, 1)
      check.natural("LinearLR: total_iters", self.total_iters)
    end,
    rate = function(self, lr)
      local step, rise = self.last_epoch, self.end_factor - self.start_factor
      if step == 0 or step > self.total_iters then
        return step == 0 and lr * self.start_factor or lr
      end
      return lr * (1 + rise / (self.total_iters * self.start_factor + (step - 1) * rise))
    end,
  }
)

---Holds the rate at `factor` times its value for the first `total_iters` steps.
---
---    local schedule = optim.lr_scheduler.ConstantLR(opt, 0.1, 5)
lr_scheduler.ConstantLR = define("ConstantLR", "factor? total_iters?", { factor = 1 / 3, total_iters = 5 }, {
  prepare = function(self)
    require_range(self, "factor", 0, 1)
    check.that(self.factor > 0, "ConstantLR: factor", "above 0", self.factor)
    require_count(self, "total_iters")
  end,
  rate = function(self, lr)
    return self.last_epoch == 0 and lr * self.factor
      or self.last_epoch == self.total_iters and lr / self.factor
      or lr
  end,
})

---Sets the rate to its first value times `lr_lambda(steps taken)`, which starts from 0.
---
---    local schedule = optim.lr_scheduler.LambdaLR(opt, function(step) return 1 / math.sqrt(step + 1) end)
lr_scheduler.LambdaLR = define("LambdaLR", "lr_lambda", {}, {
  prepare = function(self)
    spread_over_groups(self, "lr_lambda", "function")
  end,
  rate = function(self, _, base, group)
    local factor = self.lr_lambda[group](self.last_epoch)
    check.range("LambdaLR: the result of lr_lambda", factor, 0)
    return base * factor
  end,
})

---Multiplies the rate by `lr_lambda(steps taken)` at every step.
---
---    local schedule = optim.lr_scheduler.MultiplicativeLR(opt, function(step) return 0.95 end)
lr_scheduler.MultiplicativeLR = define("MultiplicativeLR", "lr_lambda", {}, {
  compounds = true,
  prepare = function(self)
    spread_over_groups(self, "lr_lambda", "function")
  end,
  rate = function(self, lr, _, group)
    local factor = self.last_epoch == 0 and 1 or self.lr_lambda[group](self.last_epoch)
    check.range("MultiplicativeLR: the result of lr_lambda", factor, 0)
    return lr * factor
  end,
})

---Lowers the rate to 0 over `total_iters` steps, as the share of them that is left, to the `power`.
---
---    local schedule = optim.lr_scheduler.PolynomialLR(opt, 1000, 0.9)
lr_scheduler.PolynomialLR = define("PolynomialLR", "total_iters? power?", { total_iters = 5, power = 1 }, {
  compounds = true,
  prepare = function(self)
    require_count(self, "total_iters")
    require_range(self, "power", 0)
  end,
  rate = function(self, lr)
    local left = self.total_iters - self.last_epoch
    return (self.last_epoch == 0 or left < 0) and lr or lr * (left / (left + 1)) ^ self.power
  end,
})

---Lowers the rate to `eta_min` along half a cosine wave of `T_max` steps.
---
---    local schedule = optim.lr_scheduler.CosineAnnealingLR(opt, 1000)
lr_scheduler.CosineAnnealingLR = define("CosineAnnealingLR", "T_max eta_min?", { eta_min = 0 }, {
  prepare = function(self)
    require_count(self, "T_max")
    require_range(self, "eta_min", 0)
    self.first_epoch = self.last_epoch + 1
  end,
  rate = function(self, lr, base)
    local step, period, floor = self.last_epoch, self.T_max, self.eta_min
    if step == 0 then
      return lr
    elseif step == self.first_epoch then
      return cosine(base, floor, step / period)
    elseif (step - 1 - period) % (2 * period) == 0 then
      return lr + (base - floor) * cosine(0, 1, 1 / period)
    end
    return floor + (lr - floor) * cosine(1, 0, step / period) / cosine(1, 0, (step - 1) / period)
  end,
})

---Cosine annealing that starts again after `T_0` steps, each time lasting `T_mult` times longer.
---
---    local schedule = optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, 10, 2)
lr_scheduler.CosineAnnealingWarmRestarts = define(
  "CosineAnnealingWarmRestarts",
  "T_0 T_mult? eta_min?",
  { T_mult = 1, eta_min = 0 },
  {
    prepare = function(self)
      require_count(self, "T_0")
      require_count(self, "T_mult")
      require_range(self, "eta_min", 0)
    end,
    rate = function(self, _, base)
      local step, period = self.last_epoch, self.T_0
      while self.T_mult > 1 and step >= period do
        step, period = step - period, period * self.T_mult
      end
      return cosine(base, self.eta_min, step % period / period)
    end,
  }
)

local function prepare_momentum(self)
  spread_over_groups(self, "base_momentum", "number")
  spread_over_groups(self, "max_momentum", "number")
  for _, group in ipairs(self.optimizer.param_groups) do
    if self.cycle_momentum and not (group.betas or group.momentum) then
      check.fail("%s: the optimiser has no momentum to cycle; pass cycle_momentum = false", self.name)
    end
  end
end

local function set_momentum(self, i, momentum)
  local group = self.optimizer.param_groups[i]
  if self.cycle_momentum and group.betas then
    group.betas = { momentum, group.betas[2] }
  elseif self.cycle_momentum then
    group.momentum = momentum
  end
end

local Cyclic = methods.of("schedule")

function Cyclic:prepare()
  spread_over_groups(self, "base_lr", "number")
  spread_over_groups(self, "max_lr", "number")
  self.step_size_down = self.step_size_down or self.step_size_up
  require_range(self, "step_size_up", 0)
  require_range(self, "step_size_down", 0)
  check.that(self.step_size_up > 0, "CyclicLR: step_size_up", "above 0", self.step_size_up)
  if self.scale_fn then
    check.type("CyclicLR: scale_fn", self.scale_fn, "function")
    check.one_of("CyclicLR: scale_mode", self.scale_mode, { "cycle", "iterations" })
  else
    check.one_of("CyclicLR: mode", self.mode, { "triangular", "triangular2", "exp_range" })
  end
  prepare_momentum(self)
end

function Cyclic:begin()
  for i, group in ipairs(self.optimizer.param_groups) do
    group.initial_lr = group.initial_lr or self.base_lr[i]
  end
  Schedule.begin(self)
end

function Cyclic:rate(_, _, i)
  local step, up, down = self.last_epoch, self.step_size_up, self.step_size_down
  local cycle, within = math.floor(step / (up + down)) + 1, step % (up + down)
  local peak = self.mode == "triangular2" and 0.5 ^ (cycle - 1)
    or self.mode == "exp_range" and self.gamma ^ step
    or 1
  if self.scale_fn then
    peak = self.scale_fn(self.scale_mode == "cycle" and cycle or step)
    check.range("CyclicLR: the result of scale_fn", peak, 0)
  end
  local height = peak * (within <= up and within / up or (up + down - within) / down)
  set_momentum(self, i, self.max_momentum[i] - (self.max_momentum[i] - self.base_momentum[i]) * height)
  return self.base_lr[i] + (self.max_lr[i] - self.base_lr[i]) * height
end

---Takes the rate from `base_lr` to `max_lr` and back, again and again, with the momentum doing the opposite. The
---`mode` "triangular2" halves each peak, and "exp_range" shrinks them by `gamma` a step.
---
---    local schedule = optim.lr_scheduler.CyclicLR(opt, 0.01, 0.1, { step_size_up = 500 })
lr_scheduler.CyclicLR = define(
  "CyclicLR",
  "base_lr max_lr step_size_up? step_size_down? mode? gamma? scale_fn? scale_mode? cycle_momentum? "
    .. "base_momentum? max_momentum?",
  {
    step_size_up = 2000,
    mode = "triangular",
    gamma = 1,
    scale_mode = "cycle",
    cycle_momentum = true,
    base_momentum = 0.8,
    max_momentum = 0.9,
  },
  Cyclic
)

local OneCycle = methods.of("schedule")

function OneCycle:prepare()
  if not self.total_steps and self.epochs and self.steps_per_epoch then
    require_count(self, "epochs")
    require_count(self, "steps_per_epoch")
    self.total_steps = self.epochs * self.steps_per_epoch
  end
  require_count(self, "total_steps")
  require_range(self, "pct_start", 0, 1)
  check.one_of("OneCycleLR: anneal_strategy", self.anneal_strategy, { "cos", "linear" })
  spread_over_groups(self, "max_lr", "number")
  prepare_momentum(self)
end

function OneCycle:begin()
  for i, group in ipairs(self.optimizer.param_groups) do
    group.initial_lr = self.max_lr[i] / self.div_factor
  end
  Schedule.begin(self)
end

-- The value now of something that goes from `outer` to `peak`, back if there are three phases, then to `final`.
function OneCycle:along(outer, peak, final)
  local rise = self.pct_start * self.total_steps - 1
  local ends = self.three_phase and { rise, 2 * rise, self.total_steps - 1 } or { rise, self.total_steps - 1 }
  local values = self.three_phase and { outer, peak, outer, final } or { outer, peak, final }
  local phase = 1
  while phase < #ends and self.last_epoch > ends[phase] do
    phase = phase + 1
  end
  local start, from, to = ends[phase - 1] or 0, values[phase], values[phase + 1]
  local progress = ends[phase] > start and (self.last_epoch - start) / (ends[phase] - start) or 1
  return self.anneal_strategy == "cos" and cosine(from, to, progress) or from + (to - from) * progress
end

function OneCycle:rate(_, base, i)
  if self.last_epoch > self.total_steps then
    check.fail("OneCycleLR: stepped %d times, but total_steps is %d", self.last_epoch, self.total_steps)
  end
  set_momentum(self, i, self:along(self.max_momentum[i], self.base_momentum[i], self.max_momentum[i]))
  -- After the last step a straight line has run past its end, perhaps below 0.
  return math.max(self:along(base, self.max_lr[i], base / self.final_div_factor), 0)
end

---Raises the rate to `max_lr` and lowers it again over `total_steps`, with the momentum doing the opposite.
---
---    local schedule = optim.lr_scheduler.OneCycleLR(opt, 0.1, { epochs = 3, steps_per_epoch = loader:size() })
lr_scheduler.OneCycleLR = define(
  "OneCycleLR",
  "max_lr total_steps? epochs? steps_per_epoch? pct_start? anneal_strategy? cycle_momentum? base_momentum? "
    .. "max_momentum? div_factor? final_div_factor? three_phase?",
  {
    pct_start = 0.3,
    anneal_strategy = "cos",
    cycle_momentum = true,
    base_momentum = 0.85,
    max_momentum = 0.95,
    div_factor = 25,
    final_div_factor = 1e4,
    three_phase = false,
  },
  OneCycle
)

local Plateau = methods.of("schedule")
Plateau.unset = "best"

function Plateau:prepare()
  check.one_of("ReduceLROnPlateau: mode", self.mode, { "min", "max" })
  check.one_of("ReduceLROnPlateau: threshold_mode", self.threshold_mode, { "rel", "abs" })
  check.that(
    self.factor >= 0 and self.factor < 1,
    "ReduceLROnPlateau: factor",
    "0 or more and below 1",
    self.factor
  )
  spread_over_groups(self, "min_lr", "number")
  self.best, self.num_bad_epochs, self.cooldown_counter = false, 0, 0
end

function Plateau:begin()
  self.last_epoch = 0
end

function Plateau:observe(metric)
  metric = check.is_tensor(metric) and metric:item() or metric
  check.that(type(metric) == "number", self.name .. ": the argument of step", "the number to watch", metric)
  return metric
end

function Plateau:improves(metric)
  local sign = self.mode == "min" and 1 or -1
  if not self.best then
    return sign * metric < math.huge
  end
  local margin = self.threshold_mode == "rel" and self.best * self.threshold or self.threshold
  return sign * metric < sign * self.best - margin
end

function Plateau:advance(metric)
  self.last_epoch, self.num_bad_epochs = self.last_epoch + 1, self.num_bad_epochs + 1
  if self:improves(metric) then
    self.best, self.num_bad_epochs = metric, 0
  end
  if self.cooldown_counter > 0 then
    self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
  end
  if self.num_bad_epochs > self.patience then
    for i, group in ipairs(self.optimizer.param_groups) do
      local lowered = math.max(group.lr * self.factor, self.min_lr[i] or self.min_lr[1])
      group.lr = group.lr - lowered > self.eps and lowered or group.lr
    end
    self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
  end
end

---Multiplies the rate by `factor` when the number given to `step` has not improved for over `patience` steps.
---
---    local schedule = optim.lr_scheduler.ReduceLROnPlateau(opt, { patience = 3 })
lr_scheduler.ReduceLROnPlateau =
  define("ReduceLROnPlateau", "mode? factor? patience? threshold? threshold_mode? cooldown? min_lr? eps?", {
    mode = "min",
    factor = 0.1,
    patience = 10,
    threshold = 1e-4,
    threshold_mode = "rel",
    cooldown = 0,
    min_lr = 0,
    eps = 1e-8,
  }, Plateau)

local function require_parts(self)
  for i, part in ipairs(self.schedulers) do
    local fits = type(part) == "table" and part.optimizer == self.optimizer and part.base_lrs
    check.that(
      fits,
      self.name .. ": schedule " .. i,
      "one of the same optimiser, and no ReduceLROnPlateau",
      part
    )
  end
end

local Sequence = methods.of("schedule")

function Sequence:prepare()
  require_milestones(self)
  check.list("SequentialLR: schedulers", self.schedulers)
  local fits = #self.schedulers == #self.milestones + 1
  check.that(fits, "SequentialLR: schedulers", "a list one longer than milestones", self.schedulers)
  require_parts(self)
end

function Sequence:advance()
  self.last_epoch = self.last_epoch + 1
  local current, start = 1, 0
  while current <= #self.milestones and self.milestones[current] <= self.last_epoch do
    current, start = current + 1, self.milestones[current]
  end
  if self.last_epoch == start then
    self.schedulers[current]:restart()
  else
    self.schedulers[current]:advance()
  end
end

---Runs `schedulers` one after another, changing at the steps in `milestones`.
---
---    local S = optim.lr_scheduler
---    local warm_up = S.LinearLR(opt, { start_factor = 0.01, total_iters = 100 })
---    local schedule = S.SequentialLR(opt, { warm_up, S.CosineAnnealingLR(opt, 900) }, { 100 })
lr_scheduler.SequentialLR = define("SequentialLR", "schedulers milestones", {}, Sequence)

local Chain = methods.of("schedule")

function Chain:prepare()
  check.list("ChainedScheduler: schedulers", self.schedulers)
  check.that(self.schedulers[1], "ChainedScheduler: schedulers", "a list of one or more", self.schedulers)
  require_parts(self)
end

-- Its parts took their first step when they were made.
function Chain:begin()
  self.last_epoch, self.base_lrs = 0, self.schedulers[1].base_lrs
end

function Chain:advance()
  self.last_epoch = self.last_epoch + 1
  for _, part in ipairs(self.schedulers) do
    part.last_epoch = self.last_epoch == 0 and -1 or part.last_epoch -- after a restart
    part:advance()
  end
end

---Steps all of `schedulers` at each step, in order, so that their factors multiply.
---
---    local S = optim.lr_scheduler
---    local schedule = S.ChainedScheduler({ S.ConstantLR(opt, 0.1, 10), S.ExponentialLR(opt, 0.99) })
lr_scheduler.ChainedScheduler = define("ChainedScheduler", "schedulers optimizer?", {}, Chain)

return lr_scheduler
