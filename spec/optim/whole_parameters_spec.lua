-- The optimisers that work on whole parameters, rather than on each element.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local saved_run = require("spec.optim.saved_run")
local torch = require("spec.support.torch")
local ty = require("tycho")
local optim = ty.optim

local function copies(tensors, dtype)
  local list = {}
  for i, x in ipairs(tensors) do
    list[i] = ty.parameter(x:detach():to(dtype or x.dtype):clone())
  end
  return list
end

local function expect_all(wanted, got, tolerance)
  for i, x in ipairs(wanted) do
    expect.close(x, got[i], tolerance, "parameter " .. i)
  end
end

local function closure_of(opt, loss_of)
  return function()
    opt:zero_grad()
    local loss = loss_of()
    loss:backward()
    return loss
  end
end

devices.each("optimisers of whole parameters", function(device)
  -- Among them are like shapes, which share a stack, one of them in another layout.
  local function weights(name, dtype)
    ty.manual_seed(3)
    local shapes, list = { { 8, 16 }, { 16, 8 }, { 8, 16 }, { 1, 5 }, { 8, 8 } }, {}
    for _, shape in ipairs(name == "Adafactor" and { { 2, 3, 4 }, { 5 }, { 5 }, {} } or {}) do
      shapes[#shapes + 1] = shape
    end
    for i, shape in ipairs(shapes) do
      list[i] = ty.randn(shape, { dtype = dtype, device = device })
    end
    list[#list + 1] = list[2].T * 2
    return copies(list)
  end

  local function waves(ps)
    local loss = 0
    for i, p in ipairs(ps) do
      loss = loss + (p:float() * (1 + i / 8)):sin():sum()
    end
    return loss
  end

  local function stepper(name, ps, options)
    local opt = optim[name](ps, options)
    local closure = closure_of(opt, function()
      return waves(ps)
    end)
    return function()
      opt:step(closure)
    end, opt
  end

  for _, case in ipairs({
    { "Muon", { lr = 0.02 }, 2e-3 },
    {
      "Muon",
      { lr = 0.02, nesterov = false, momentum = 0.5, ns_steps = 3, adjust_lr_fn = "match_rms_adamw" },
      2e-3,
    },
    { "Adafactor", { lr = 0.55, weight_decay = 0.1 }, 1e-5 },
  }) do
    local name, options, tolerance = unpack(case) -- Muon's is for bfloat16: its weights move by 0.05
    torch.it(name .. " follows PyTorch on several shapes", function()
      local ps = weights(name)
      local code = [[
        opt = getattr(torch.optim, name)(ps, **options)
        for _ in range(5):
            opt.zero_grad()
            sum((p * (1 + (i + 1) / 8)).sin().sum() for i, p in enumerate(ps)).backward()
            opt.step()
        ps]]
      local wanted, step =
        torch.eval(code, { name = name, ps = ps, options = options }), stepper(name, ps, options)
      for _ = 1, 5 do
        step()
      end
      expect_all(wanted, ps, tolerance)
    end)
  end

  it("Muon steps along the orthogonal factor of the gradient", function()
    local p = ty.parameter(ty.zeros({ 2, 3 }, { device = device }))
    p.grad = p:new_tensor({ { 0, 30, 0 }, { -2, 0, 0 } })
    optim.Muon({ p }, { lr = 1, ns_coefficients = { 1.5, -0.5, 0 }, ns_steps = 15 }):step()
    expect.close({ { 0, -1, 0 }, { 1, 0, 0 } }, p, 0.01)
  end)

  for name, tolerance in pairs({ Muon = 2e-3, Adafactor = 1e-5 }) do
    it(name .. " is the same compiled, also when its options change", function()
      local eager, compiled = weights(name), weights(name)
      local step, opt = stepper(name, eager, { lr = 0.02 })
      local other_step, other = stepper(name, compiled, { lr = 0.02 })
      other_step = ty.compile(other_step)
      for i = 1, 6 do
        for _, each in ipairs({ opt, other }) do
          each.lr = 0.02 / i
          if i == 4 and name == "Muon" then
            each.ns_coefficients[1] = 2
          elseif i == 4 then
            each.eps[1] = 0.9
          end
        end
        step()
        other_step()
      end
      expect_all(eager, compiled, tolerance)
    end)

    it(name .. " divides by a loss's scale, and skips a step that overflowed", function()
      local plain, scaled = copies(weights(name, "float16"), "float32"), weights(name, "float16")
      local step, opt = stepper(name, plain, { lr = 0.02 }), optim[name](scaled, { lr = 0.02 })
      local scaler = ty.amp.GradScaler({ init_scale = 2 ^ 17 })
      repeat
        opt:zero_grad()
        scaler:scale(waves(scaled)):backward()
        scaler:step(opt)
        scaler:update()
      until opt.state[scaled[1]].step:item() == 2
      assert.is_true(scaler:get_scale() <= 2 ^ 15)
      step()
      step()
      expect_all(plain, scaled, 4e-3)
    end)
  end

  it("Muon keeps updates that bfloat16 weights would round away", function()
    local ends = {}
    for i, dtype in ipairs({ "float32", "bfloat16" }) do
      local p = ty.parameter(ty.ones({ 2, 2 }, { dtype = dtype, device = device }))
      local opt = optim.Muon({ p }, { lr = 1e-3, ns_steps = 1 })
      p.grad = p:new_tensor({ { 1, 0 }, { 0, -1 } })
      for _ = 1, 40 do
        opt:step()
      end
      ends[i] = p:bfloat16():totable()
    end
    assert.is_true(ends[1][1][1] < 0.97)
    assert.same(ends[1], ends[2])
  end)

  local function valley(ps)
    local x = ps[1]:flatten()
    local head, tail = x[{ { 1, -2 } }], x[{ { 2, -1 } }]
    return (10 * (tail - head:square()):square() + (1 - head):square()):sum()
      + (ps[2] - 2):abs():square():sum()
  end

  local function valley_weights()
    local x = ty.linspace(-0.5, 0.6, 6, { dtype = "float64", device = device })
    return copies({ x:view(2, 3).T, ty.complex(x[1], x[2]), x }) -- the last gets no gradient
  end

  for _, options in ipairs({
    { lr = 0.3, max_iter = 6, history_size = 4 },
    { max_iter = 8, line_search_fn = "strong_wolfe" },
    { lr = 20, max_iter = 5, max_eval = 9, history_size = 3, line_search_fn = "strong_wolfe" },
    { lr = 0.01, max_iter = 5, line_search_fn = "strong_wolfe" },
  }) do
    torch.it("LBFGS follows PyTorch, call for call", function()
      local ps, losses = valley_weights(), {}
      local wanted, wanted_losses = torch.eval(
        [[
        opt, losses = torch.optim.LBFGS(ps, **options), []
        def closure():
            opt.zero_grad()
            x = ps[0].flatten()
            loss = (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() + (ps[1] - 2).abs() ** 2
            loss.backward()
            losses.append(loss.item())
            return loss
        for _ in range(3):
            opt.step(closure)
        ps, losses]],
        { ps = ps, options = options }
      )
      local opt = optim.LBFGS(ps, options)
      local closure = ty.compile(closure_of(opt, function()
        return valley(ps)
      end))
      for _ = 1, 3 do
        local first = #losses + 1
        ty.scope(function()
          local loss = opt:step(function()
            local value = closure()
            losses[#losses + 1] = value:item()
            return value
          end)
          assert.equal(losses[first], loss:item())
        end)
      end
      expect.close(wanted_losses, losses, 1e-8)
      expect_all(wanted, ps, 1e-8)
    end)
  end

  it("LBFGS backs away from NaN, and moves half-precision weights by small steps", function()
    local p = ty.parameter(ty.full({ 1 }, 0.5, { device = device }))
    local opt = optim.LBFGS({ p }, { lr = 5, line_search_fn = "strong_wolfe", maximize = true })
    opt:step(closure_of(opt, function()
      return (p:log() - 10 * p):sum()
    end))
    expect.close({ 0.1 }, p, 1e-3)
    p = ty.parameter(ty.ones({ 1 }, { dtype = "bfloat16", device = device }))
    opt = optim.LBFGS({ p }, { lr = 2 ^ -11, max_iter = 1 })
    for _ = 1, 16 do
      opt:step(closure_of(opt, function()
        return p:sum()
      end))
    end
    assert.equal(1 - 2 ^ -7, p:item())
  end)

  it("LBFGS goes back to the last good point if the closure fails at a trial step", function()
    local p = ty.parameter(ty.full({ 1, 1 }, 3, { device = device }))
    local opt = optim.LBFGS({ p }, { lr = 10, line_search_fn = "strong_wolfe" })
    local closure = closure_of(opt, function()
      return (p - 2 * ty.linalg.cholesky(p):log()):sum()
    end)
    expect.error(function()
      opt:step(closure)
    end, "not positive definite")
    assert.equal(3, p:item())
    opt.lr = 0.5
    opt:step(closure)
    expect.close({ { 1 } }, p, 1e-2)
  end)

  for name in pairs(saved_run.schedules) do
    it(name .. " and its schedule go on from their saved states", function()
      local saved = ty.load("spec/optim/saved/optimizers-2.safetensors")[name]
      local p = ty.parameter(saved.weight:to(device))
      local opt, schedule, steps = saved_run.start(name, p)
      opt:load_state_dict(saved.optimizer)
      schedule:load_state_dict(saved.schedule)
      steps()
      expect.close(saved.later, p, name == "Muon" and 5e-3 or 1e-5)
      expect.error(function()
        optim[name]({ ty.zeros(3, 3) }):load_state_dict(saved.optimizer)
      end, "nothing was loaded")
    end)
  end
end)

describe("optimisers of whole parameters", function()
  it("say what they cannot do", function()
    local p = ty.parameter(ty.ones(2, 2))
    local lbfgs = optim.LBFGS({ p })
    for message, call in pairs({
      ["parameter 2 must be a real matrix"] = { optim.Muon, { p, ty.ones(2) } },
      ["must be real"] = { optim.Adafactor, { p:detach():cfloat() } },
      ["ns_steps"] = { optim.Muon, { p }, { ns_steps = 1.5 } },
      ["beta2_decay must be 0 or less"] = { optim.Adafactor, { p }, { beta2_decay = 0.8 } },
      ["strong_wolfe"] = { optim.LBFGS, { p }, { line_search_fn = "wolfe" } },
      ["one group"] = { lbfgs.add_param_group, lbfgs, { params = { ty.ones(1) } } },
      ["needs a closure"] = { lbfgs.step, lbfgs },
      ["what the closure returns"] = { lbfgs.step, lbfgs, function() end },
      ["compile the closure"] = { ty.compile(function()
        lbfgs:step(function() end)
      end) },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, message)
    end
  end)
end)
