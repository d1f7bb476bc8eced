-- Training loops give the same losses and weights compiled as eagerly, whatever happens between the steps.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, optim, F = ty.nn, ty.optim, ty.nn.functional

local function as_it_is(fn)
  return fn
end

devices.each("compiled training", function(device)
  local function new_run(compile)
    ty.manual_seed(1)
    local model =
      nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25), nn.Linear(8, 3))
    local run = { model = model:to(device), compile = compile, seen = {} }
    run.opt = optim.SGD(model:parameters(), { lr = 0.1, momentum = 0.9 })
    local opt = run.opt
    function run.batch(size)
      return ty.randn({ size or 6, 4 }, { device = device }),
        ty.randint(1, 3, { size or 6 }, { device = device })
    end
    function run.backward(x, y)
      local loss = F.cross_entropy(model(x), y)
      loss:backward()
      return loss
    end
    local backward = run.backward
    run.step = compile(function(x, y)
      opt:zero_grad()
      local loss = backward(x, y)
      opt:step()
      return loss
    end)
    function run.see(value)
      run.seen[#run.seen + 1] = value
    end
    function run.steps(count, step)
      for _ = 1, count do
        run.see((step or run.step)(run.batch()))
      end
    end
    return run
  end

  -- What `script` sees is compared at its end, so later calls must have left it alone.
  local function agrees(script)
    local eager = new_run(as_it_is)
    script(eager, eager.model, eager.opt)
    local compiled = new_run(ty.compile)
    script(compiled, compiled.model, compiled.opt)
    assert.equal(#eager.seen, #compiled.seen)
    for i, wanted in ipairs(eager.seen) do
      expect.close(wanted, compiled.seen[i], 1e-4, "value " .. i)
    end
    local state = compiled.model:state_dict()
    for name, wanted in pairs(eager.model:state_dict()) do
      expect.close(wanted, state[name], 1e-4, name)
    end
    return compiled.step:recording_count()
  end

  it("makes one update a call, with fresh random numbers and moving statistics", function()
    assert.equal(
      1,
      agrees(function(run)
        run.steps(5)
        run.see(ty.rand(3))
      end)
    )
  end)

  it("records a short last batch once", function()
    assert.equal(
      2,
      agrees(function(run)
        for _ = 1, 3 do
          run.steps(2)
          run.see(run.step(run.batch(3)))
        end
      end)
    )
  end)

  it("follows the learning rate and loaded weights without recording again", function()
    assert.equal(
      1,
      agrees(function(run, model, opt)
        local saved, schedule = model:clone():state_dict(), optim.lr_scheduler.ExponentialLR(opt, 0.5)
        run.steps(2)
        opt.lr = 0.3
        run.steps(1)
        schedule:step()
        run.steps(1)
        model:load_state_dict(saved)
        run.steps(2)
      end)
    )
  end)

  it("follows eval, freezing, a loaded optimiser and a move of the model", function()
    agrees(function(run, model, opt)
      run.steps(2)
      model:eval()
      run.steps(2)
      model:train()
      model[1].weight.requires_grad = false
      run.steps(2)
      model[1].weight.requires_grad = true
      opt:load_state_dict(opt:state_dict())
      run.steps(2)
      model:double():float()
      run.steps(2)
    end)
  end)

  it("mixes with eager steps", function()
    assert.equal(
      1,
      agrees(function(run, _, opt)
        for _ = 1, 2 do
          run.steps(2)
          run.steps(1, run.backward)
          opt:step()
        end
      end)
    )
  end)

  it("leaves gradients that can be read, and kept", function()
    assert.equal(
      1,
      agrees(function(run, model)
        for i = 1, 6 do
          run.steps(1)
          run.see(i % 3 == 0 and model[1].weight.grad or i % 3 == 1 and model[5].weight.grad[2] or 0)
          collectgarbage()
        end
      end)
    )
  end)

  it("accumulates gradients over calls, and hands them to another compiled function", function()
    agrees(function(run, model, opt)
      local backward = run.compile(run.backward)
      local update = run.compile(function()
        local norm = nn.utils.clip_grad_norm_(model:parameters(), 0.5)
        opt:step()
        opt:zero_grad()
        return norm
      end)
      for _ = 1, 4 do
        run.steps(3, backward)
        run.see(model[1].bias.grad:clone())
        run.see(update())
        assert.is_nil(model[1].bias.grad)
      end
      if run.compile == ty.compile then
        assert.same({ 2, 1 }, { backward:recording_count(), update:recording_count() })
      end
    end)
  end)

  it("steps a schedule and a loss scaler inside the function", function()
    agrees(function(run, model)
      local opt = optim.AdamW({ model[5].weight, model[5].bias }, { lr = 0.05 })
      local schedule = optim.lr_scheduler.StepLR(opt, 2, 0.5)
      local scaler =
        ty.amp.GradScaler({ init_scale = 2 ^ 127, growth_interval = 2, backoff_factor = 2 ^ -60 })
      local step = run.compile(function(x, y)
        model:zero_grad()
        local loss = F.cross_entropy(model(x), y) * 1000
        scaler:scale(loss):backward()
        scaler:step(opt)
        scaler:update()
        schedule:step()
        return loss
      end)
      for _ = 1, 7 do
        run.steps(1, step)
        run.see({ opt.lr, math.log(scaler:get_scale()) })
      end
      assert.is_true(run.compile ~= ty.compile or step:recording_count() <= 2)
    end)
  end)

  it("takes checkpointed layers, custom operators, nested compiled functions and a generator", function()
    agrees(function(run, model, opt)
      local generator, inner = ty.Generator(5), run.compile(model)
      local reverse = ty.custom_op({
        forward = function(_, x)
          return x * 1
        end,
        backward = function(_, g)
          return -g
        end,
      })
      run.steps(
        4,
        run.compile(function(x, y)
          opt:zero_grad()
          local noisy = x + ty.rand(x.shape, { device = device, generator = generator })
          local loss = F.cross_entropy(ty.utils.checkpoint(F.dropout, reverse(inner(noisy)), 0.5), y)
          loss:backward()
          opt:step()
          return loss
        end)
      )
    end)
  end)

  it("gives arguments their gradients", function()
    agrees(function(run, model)
      local saliency = run.compile(function(x)
        model:zero_grad()
        model(x:requires_grad_()):amax():backward()
      end)
      for i = 1, 4 do
        local x = run.batch():requires_grad_(i > 2)
        saliency(x)
        saliency(x)
        run.see(x.grad)
      end
    end)
  end)

  it("has done what came before an error, and can go on", function()
    agrees(function(run, model, opt)
      local backward = run.backward
      local failing = run.compile(function(x, y)
        opt:zero_grad()
        backward(x, y)
        return x:matmul(x)
      end)
      expect.error(function()
        run.steps(1, failing)
      end, "inner sizes")
      run.see(model[1].weight.grad)
      opt:step()
      run.steps(2)
    end)
  end)

  it("reports a bad label, also on a replay", function()
    local run = new_run(ty.compile)
    run.steps(2)
    local x, y = run.batch()
    expect.error(function()
      run.step(x, y + 3):item()
    end, "class label")
    assert.is_true(run.step(x, y):item() < math.huge)
  end)

  it("holds no more memory after many steps", function()
    local run = new_run(ty.compile)
    local function live_after(count)
      for _ = 1, count do
        run.step(run.batch())
      end
      collectgarbage()
      return ty.memory_stats(device).live
    end
    assert.equal(live_after(3), live_after(50))
  end)
end)
