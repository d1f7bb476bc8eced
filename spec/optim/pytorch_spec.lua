-- Twenty steps of every optimiser and schedule against PyTorch's.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local torch = require("spec.support.torch")
local ty = require("tycho")
local optim = ty.optim

local optimisers = {
  { "SGD", lr = 0.1 },
  { "SGD", lr = 0.1, momentum = 0.9, dampening = 0.3, weight_decay = 0.1 },
  { "SGD", lr = 0.1, momentum = 0.8, nesterov = true, maximize = true },
  { "Adagrad" },
  { "Adagrad", lr = 0.1, lr_decay = 0.1, weight_decay = 0.1, initial_accumulator_value = 0.5 },
  { "RMSprop" },
  { "RMSprop", alpha = 0.9, momentum = 0.5, centered = true, weight_decay = 0.1 },
  { "Adam" },
  { "Adam", lr = 0.1, betas = { 0.8, 0.5 }, eps = 0.01, weight_decay = 0.1, amsgrad = true },
  { "AdamW", lr = 0.1 },
  { "AdamW", lr = 0.1, weight_decay = 0.5, maximize = true },
  { "RAdam", lr = 0.1, weight_decay = 0.1 },
  { "RAdam", betas = { 0.8, 0.9 }, weight_decay = 0.5, decoupled_weight_decay = true },
  { "NAdam", weight_decay = 0.1 },
  { "NAdam", lr = 0.05, momentum_decay = 0.5, weight_decay = 0.5, decoupled_weight_decay = true },
  { "Adadelta" },
  { "Adadelta", rho = 0.5, eps = 1e-3, weight_decay = 0.1, maximize = true },
  { "Adafactor" },
  {
    "Adafactor",
    lr = 0.01,
    beta2_decay = -0.5,
    eps = { 0.1, 2 },
    d = 1.1,
    weight_decay = 0.1,
    maximize = true,
  },
}

-- The second tensor has a gradient only on every third step, and the third has a group of its own.
local descent = [[
torch.set_default_dtype(ps[0].dtype)  # NAdam keeps a product in it
opt = getattr(torch.optim, name)([{"params": ps[:2]}, {"params": ps[2:], "lr": 0.03}], **dict(options))
for step in range(1, 21):
    opt.zero_grad()
    sum((p * step).sin().sum() / step for i, p in enumerate(ps) if i != 1 or step % 3 == 0).backward()
    if step == 10:
        opt.param_groups[0]["lr"] *= 0.5
    opt.step()
torch.set_default_dtype(torch.float32)
ps]]

local function descend(opt, ps)
  for step = 1, 20 do
    opt:zero_grad()
    local loss = 0
    for i, p in ipairs(ps) do
      loss = (i ~= 2 or step % 3 == 0) and loss + (p * step):sin():sum() / step or loss
    end
    loss:backward()
    if step == 10 then
      opt.param_groups[1].lr = opt.param_groups[1].lr * 0.5
    end
    opt:step()
  end
end

local function options_of(case)
  local options = {}
  for key, value in pairs(case) do
    options[key] = type(key) == "string" and value or nil
  end
  return options
end

devices.each("optimisers", function(device)
  for _, case in ipairs(optimisers) do
    local function follow(dtype, tolerance)
      ty.manual_seed(2)
      local ps, options = {}, options_of(case)
      for i, shape in ipairs({ { 5, 3 }, { 1 }, { 2, 37 } }) do
        ps[i] = ty.parameter(ty.randn(shape, { dtype = dtype, device = device }):transpose(1, -1))
      end
      local wanted = torch.eval(descent, { name = case[1], options = options, ps = ps })
      descend(
        optim[case[1]]({ { params = { ps[1], ps[2] } }, { params = { ps[3] }, lr = 0.03 } }, options),
        ps
      )
      for i, p in ipairs(ps) do
        expect.close(wanted[i], p, tolerance, dtype .. " parameter " .. i)
      end
    end
    torch.it(case[1] .. " follows PyTorch", function()
      follow("float64", 1e-9)
      follow("float32", 1e-3)
    end)
  end

  for _, norm_type in ipairs({ 2, 1.5, math.huge }) do
    torch.it(("clipping by the %s-norm follows PyTorch"):format(norm_type), function()
      local ps, grads = {}, {}
      for i, size in ipairs({ 3, 2 ^ 18 + 1, 40 }) do
        ps[i] = ty.parameter(ty.zeros({ size }, { dtype = "float64", device = device }))
        grads[i] = ty.randn_like(ps[i]:detach())
        ps[i].grad = grads[i]:clone()
      end
      local code =
        "for p, g in zip(ps, grads): p.grad = g\nnn.utils.clip_grad_norm_(ps, 2, float(kind)), ps[2].grad"
      local norm, clipped = torch.eval(code, { ps = ps, grads = grads, kind = tostring(norm_type) })
      ps[4] = ty.parameter(ty.ones({ 2 }, { device = device })) -- without a gradient
      expect.close(norm, ty.nn.utils.clip_grad_norm_(ps, 2, norm_type), 1e-10)
      expect.close(clipped, ps[3].grad, 1e-10)
    end)
  end
end)

local schedules = {
  { "StepLR", step_size = 3, gamma = 0.5 },
  { "MultiStepLR", milestones = { 2, 7, 7 } },
  { "ExponentialLR", gamma = 0.9 },
  { "LinearLR", start_factor = 0.1, total_iters = 6 },
  { "LinearLR", start_factor = 1, end_factor = 0, total_iters = 12 },
  { "ConstantLR" },
  { "PolynomialLR", total_iters = 15, power = 0.9 },
  {
    "CyclicLR",
    base_lr = 0.01,
    max_lr = { 1, 2 },
    step_size_up = 3,
    step_size_down = 4,
    mode = "triangular2",
  },
  { "CyclicLR", base_lr = { 0.01, 0.1 }, max_lr = 1, step_size_up = 4, mode = "exp_range", gamma = 0.9 },
  { "CosineAnnealingLR", T_max = 7, eta_min = 0.01 },
  { "CosineAnnealingWarmRestarts", T_0 = 3, T_mult = 2 },
  { "CosineAnnealingWarmRestarts", T_0 = 6, eta_min = 0.01 },
  { "OneCycleLR", max_lr = { 1, 2 }, total_steps = 21 },
  {
    "OneCycleLR",
    max_lr = 1,
    epochs = 5,
    steps_per_epoch = 5,
    three_phase = true,
    anneal_strategy = "linear",
  },
  { "ReduceLROnPlateau", patience = 1, factor = 0.5, cooldown = 2, min_lr = 0.02 },
  { "ReduceLROnPlateau", mode = "max", patience = 2, threshold = 0.1, threshold_mode = "abs" },
}

local trace = [[
S = torch.optim.lr_scheduler
opt = torch.optim.Adam([{"params": [torch.zeros(1)]}, {"params": [torch.zeros(1)], "lr": 0.3}], lr=0.1)
schedule, seen = eval(python), []
for step in range(1, 21):
    seen.append([float(x) for group in opt.param_groups for x in (group["lr"], group["betas"][0])])
    opt.step()
    schedule.step(*([math.sin(step)] if isinstance(schedule, S.ReduceLROnPlateau) else []))
seen]]

-- Halfway, the optimiser and the schedule are replaced by new ones that load their state.
local function follows(python, options, make)
  local function build()
    local groups = { { params = { ty.zeros(1) } }, { params = { ty.zeros(1) }, lr = 0.3 } }
    local opt = optim.Adam(groups, { lr = 0.1 })
    return opt, make(opt)
  end
  local seen, opt, schedule = {}, build()
  for step = 1, 20 do
    if step == 9 then
      local opt_state, schedule_state = opt:state_dict(), schedule:state_dict()
      opt, schedule = build()
      schedule:load_state_dict(schedule_state)
      opt:load_state_dict(opt_state)
    end
    local first, second = unpack(opt.param_groups)
    seen[step] = { first.lr, first.betas[1], second.lr, second.betas[1] }
    schedule:step(unpack({ schedule.patience and math.sin(step) }))
  end
  expect.close(torch.eval(trace, { python = python, options = options }), seen, 1e-12)
end

describe("schedules", function()
  local S = optim.lr_scheduler

  for _, case in ipairs(schedules) do
    torch.it(case[1] .. " follows PyTorch", function()
      follows(("S.%s(opt, **dict(options))"):format(case[1]), options_of(case), function(opt)
        return S[case[1]](opt, options_of(case))
      end)
    end)
  end

  for _, case in ipairs(schedules) do
    if case[1] ~= "ReduceLROnPlateau" then
      it(case[1] .. " goes on from last_epoch as if it had never stopped", function()
        local options, opt = options_of(case), optim.Adam({ { params = {} }, { params = {}, lr = 0.3 } })
        local schedule, resumed = S[case[1]](opt, options), optim.Adam({ { params = {} }, { params = {} } })
        schedule:step()
        resumed:load_state_dict(opt:state_dict())
        options.last_epoch = 0
        local later = S[case[1]](resumed, options)
        for _ = 1, 10 do
          expect.close(schedule:get_last_lr(), later:get_last_lr(), 1e-12)
          schedule:step()
          later:step()
        end
      end)
    end
  end

  torch.it("LambdaLR follows PyTorch", function()
    follows("S.LambdaLR(opt, lambda step: 1 / (1 + step))", {}, function(opt)
      return S.LambdaLR(opt, function(step)
        return 1 / (1 + step)
      end)
    end)
  end)

  torch.it("MultiplicativeLR, and CyclicLR with a scale of its own, follow PyTorch", function()
    local function factor(step)
      return 1 - 1 / (2 + step)
    end
    follows("S.MultiplicativeLR(opt, lambda step: 1 - 1 / (2 + step))", {}, function(opt)
      return S.MultiplicativeLR(opt, factor)
    end)
    follows("S.CyclicLR(opt, 0.1, 1, 2, scale_fn=lambda step: 1 - 1 / (2 + step))", {}, function(opt)
      return S.CyclicLR(opt, 0.1, 1, 2, { scale_fn = factor })
    end)
  end)

  torch.it("a chain of schedules follows PyTorch", function()
    follows("S.ChainedScheduler([S.ConstantLR(opt, 0.1, 12), S.ExponentialLR(opt, 0.9)])", {}, function(opt)
      return S.ChainedScheduler({ S.ConstantLR(opt, 0.1, 12), S.ExponentialLR(opt, 0.9) })
    end)
  end)

  torch.it("a warm-up and then a cosine follow PyTorch", function()
    follows(
      "S.SequentialLR(opt, [S.LinearLR(opt, 0.1, 1, 5), S.CosineAnnealingLR(opt, 15)], [5])",
      {},
      function(opt)
        return S.SequentialLR(opt, { S.LinearLR(opt, 0.1, 1, 5), S.CosineAnnealingLR(opt, 15) }, { 5 })
      end
    )
  end)
end)
