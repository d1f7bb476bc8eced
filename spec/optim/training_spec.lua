local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, optim = ty.nn, ty.optim

describe("an optimiser", function()
  it("explains mistakes at the caller's line", function()
    local p = ty.parameter(ty.ones(2))
    local two_groups = optim.SGD({ { params = { p } }, { params = { ty.parameter(ty.ones(1)) } } })
    local function assign(target, key, value)
      target[key] = value
    end
    local mistakes = {
      ['did you mean "momentum"'] = { optim.SGD, { p }, { momentun = 0.9 } },
      ['did you mean "weight_decay"'] = { optim.SGD, { { params = { p }, weight_deccay = 0 } } },
      ['"fused" is not needed'] = { optim.Adam, { p }, { fused = true } },
      ['"foreach" is not needed'] = { optim.SGD, { { params = { p }, foreach = false } } },
      ["lr must be a finite number of 0 or more, got -1"] = { optim.Adam, { p }, -1 },
      ["betas must be two numbers"] = { optim.Adam, { p }, { betas = { 0.9, 1 } } },
      ["the list of parameters is empty"] = { optim.Adam, {}, { lr = 1 } },
      ["such as model:parameters()"] = { optim.Adam, nn.Linear(1, 1) },
      ["is not a float leaf"] = { optim.SGD, { p * 2 } },
      ["already in another group"] = { optim.SGD, { { params = { p } }, { params = { p } } } },
      ["nesterov needs a momentum"] = { optim.SGD, { p }, { nesterov = true } },
      ["set opt.param_groups[i].lr"] = { assign, two_groups, "lr", 1 },
      ['did you mean "lr"'] = { assign, optim.SGD({ p }), "rl", 1 },
      ["the state is of Adam, not of SGD"] = {
        two_groups.load_state_dict,
        two_groups,
        optim.Adam({ p }):state_dict(),
      },
      ["step_size must be a positive integer"] = { optim.lr_scheduler.StepLR, two_groups, 0 },
    }
    for text, call in pairs(mistakes) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, "training_spec.lua", text)
    end
  end)

  it("refuses a schedule's state that the schedule could not have had, and stays as it was", function()
    local opt = optim.SGD({ ty.parameter(ty.ones(1)) }, 0.5)
    local schedule = optim.lr_scheduler.CosineAnnealingWarmRestarts(opt, 3, 2)
    local before = schedule:state_dict()
    for _, damage in ipairs({
      { "base_lrs", true },
      { "base_lrs", { "x" } },
      { "eta_min", "0" },
      { "last_epoch", { 1 } },
      { "T_0", 0 },
    }) do
      local saved = schedule:state_dict()
      saved.last_lr[1], saved.fields[damage[1]] = 9, damage[2]
      expect.error(function()
        schedule:load_state_dict(saved)
      end, "nothing was loaded")
      assert.same(before, schedule:state_dict())
    end
  end)

  it("loads a plateau's state whether or not either side has seen a metric", function()
    local plateau = optim.lr_scheduler.ReduceLROnPlateau(optim.SGD({ ty.parameter(ty.ones(1)) }))
    local fresh = plateau:state_dict()
    plateau:step(2)
    local stepped = plateau:state_dict()
    for _, saved in ipairs({ fresh, stepped }) do
      plateau:load_state_dict(saved)
      assert.same(saved, plateau:state_dict())
    end
  end)

  it("loads the state of a schedule whose optimiser has gained a group", function()
    for name, options in pairs({
      ReduceLROnPlateau = {},
      OneCycleLR = { max_lr = 1, total_steps = 5 },
      LambdaLR = { lr_lambda = math.exp },
    }) do
      local opt = optim.Adam({ ty.parameter(ty.ones(1)) })
      local schedule = optim.lr_scheduler[name](opt, options)
      opt:add_param_group({ params = { ty.parameter(ty.ones(1)) } })
      local saved = schedule:state_dict()
      saved.last_lr[2] = 0.25
      schedule:load_state_dict(saved)
      assert.same(saved, schedule:state_dict())
    end
  end)

  it("reads the states of version 1", function()
    local p = ty.parameter(ty.zeros(1))
    local opt, scaler = optim.SGD({ p }), ty.amp.GradScaler()
    local schedule = optim.lr_scheduler.StepLR(opt, 5)
    opt:load_state_dict({
      version = 1,
      algorithm = "SGD",
      param_groups = { { params = { 1 }, lr = 2, momentum = 0.5 } },
      state = { { step = ty.tensor(3), momentum_buffer = ty.tensor({ 4 }) } },
    })
    local fields = { step_size = 4, gamma = 0.5, last_epoch = 3, base_lrs = { 2 } }
    schedule:load_state_dict({ version = 1, schedule = "StepLR", last_lr = { 2 }, fields = fields })
    scaler:load_state_dict({
      version = 1,
      scale = 8,
      clean_steps = 0,
      growth_factor = 2,
      backoff_factor = 0.5,
      growth_interval = 1,
    })
    scaler:scale(p:sum()):backward()
    scaler:step(opt)
    scaler:update()
    schedule:step()
    assert.same({ -2 * (0.5 * 4 + 1), 1, 16 }, { p:item(), opt.lr, scaler:get_scale() })
  end)
end)

devices.each("training", function(device)
  local function parameter(values, dtype)
    return ty.parameter(ty.tensor(values, { device = device, dtype = dtype }))
  end

  local function train(model, opt, steps)
    for _ = 1, steps do
      opt:zero_grad()
      model(ty.ones({ 1, 3 }, { device = model.weight.device, dtype = model.weight.dtype }))
        :sin()
        :sum()
        :backward()
      opt:step()
    end
  end

  it("takes a new learning rate, and a term that was off, at the next step", function()
    local p = parameter({ 8 })
    local opt = optim.SGD({ p }, { lr = 1 })
    p:sum():backward()
    opt:step()
    opt.lr = 0.5
    opt:step()
    opt.weight_decay = 2
    opt:step()
    expect.close({ 6.5 - 0.5 * (1 + 2 * 6.5) }, p)
    opt:zero_grad(false)
    expect.close({ 0 }, p.grad)
  end)

  it("goes on from a saved state as if never stopped", function()
    local straight = nn.Linear(3, 2):to(device)
    local stopped, path = straight:clone(), os.tmpname()
    train(straight, optim.AdamW(straight:parameters(), 0.1), 20)
    local opt = optim.AdamW(stopped:parameters(), 0.1)
    train(stopped, opt, 10)
    ty.save(path, opt:state_dict())
    opt = optim.AdamW(stopped:parameters())
    opt:load_state_dict(ty.load(path))
    os.remove(path)
    train(stopped, opt, 10)
    expect.close(straight.weight, stopped.weight, 0)
  end)

  it("takes its state along when the model moves and changes dtype", function()
    local staying = nn.Linear(3, 2)
    local moving = staying:clone()
    train(staying, optim.Adam(staying:parameters(), 0.1), 9)
    local opt = optim.Adam(moving:parameters(), 0.1)
    train(moving, opt, 3)
    train(moving:to(device, "float64"), opt, 3)
    local average = opt.state[moving.weight].exp_avg
    assert.same({ device, "float64" }, { average.device, average.dtype })
    train(moving:to("cpu", "float32"), opt, 3)
    expect.close(staying.weight, moving.weight)
  end)

  it("keeps float32 state, with the parameter's strides, for float16", function()
    local p = ty.parameter(ty.ones({ 2, 3 }, { device = device, dtype = "float16" }):t())
    local opt = optim.Adam({ p }, 0.125)
    for _ = 1, 2 do
      p.grad = ty.full_like(p:detach(), 1e-4) -- its square is no float16
      opt:step()
    end
    expect.close(ty.full({ 3, 2 }, 0.75), p, 1e-3)
    assert.same(p:stride(), opt.state[p].exp_avg_sq:stride())
  end)

  it("clips values, and leaves a small norm alone", function()
    local p = parameter({ 0, 0 })
    p.grad = ty.tensor({ 3, -4 }, { device = device })
    expect.close(5, nn.utils.clip_grad_norm_({ p }, 6))
    nn.utils.clip_grad_value_({ p }, 3.5)
    expect.close({ 3, -3.5 }, p.grad, 0)
    p.grad:fill_(math.huge)
    expect.error(function()
      nn.utils.clip_grad_norm_(p, 1, { error_if_nonfinite = true })
    end, "norm is inf")
  end)

  it("skips a step that overflowed, count and all, and adapts the scale", function()
    local p = parameter({ 1, 1 })
    local opt, scaler = optim.Adam({ p }, 0.25), ty.amp.GradScaler({ growth_interval = 2 })
    local seen = {}
    for i = 1, 4 do
      opt:zero_grad()
      scaler:scale(p:to("float16"):sum():float()):backward() -- 65536 is no float16
      scaler:step(opt)
      scaler:update()
      seen[i] = { p[1]:item(), opt.state[p].step:item(), scaler:get_scale() }
    end
    expect.close({ { 1, 0, 32768 }, { 0.75, 1, 32768 }, { 0.5, 2, 65536 }, { 0.5, 2, 32768 } }, seen)
  end)

  it("unscales once, for clipping", function()
    local p = parameter({ 1 })
    local opt, scaler = optim.SGD({ p }, 1), ty.amp.GradScaler()
    scaler:scale(p:sum() * 3):backward()
    scaler:unscale_(opt)
    expect.close(3, nn.utils.clip_grad_norm_({ p }, 2))
    scaler:step(opt)
    expect.close({ -1 }, p)
    expect.error(function()
      scaler:step(opt)
    end, "already stepped", "update()")
  end)

  it("averages weights, exponentially or equally, and copies buffers", function()
    local model = nn.BatchNorm1d(1):to(device)
    local moving = optim.swa_utils.AveragedModel(model, { decay = 0.75 })
    local equal = optim.swa_utils.AveragedModel(model, { use_buffers = true })
    for _, value in ipairs({ 16, 0, 8 }) do
      nn.init.constant_(model.weight, value)
      model.running_mean:fill_(value * 2)
      moving:update_parameters(model)
      equal:update_parameters(model)
    end
    assert.same({ 11, 16 }, { moving.module.weight:item(), moving.module.running_mean:item() })
    assert.same({ 8, 16 }, { equal.module.weight:item(), equal.module.running_mean:item() })
  end)

  it("copies quantised weights, and averages the rest", function()
    local model = ty.quantize(nn.Linear(32, 1), "q8_0"):to(device)
    local average = optim.swa_utils.AveragedModel(model)
    for _, value in ipairs({ 1, 2 }) do
      model:load_state_dict({ weight = ty.full({ 1, 32 }, 127 * value), bias = ty.full({ 1 }, value) })
      average:update_parameters(model)
    end
    assert.same({ 254, 1.5 }, { average.module.weight:float():mean():item(), average.module.bias:item() })
  end)
end)
