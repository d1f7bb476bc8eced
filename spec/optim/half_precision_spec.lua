local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, optim = ty.nn, ty.optim

-- Each update is far below the spacing of either dtype at these weights.
local optimizers = {
  SGD = { lr = 1e-4, momentum = 0.5, weight_decay = 0.1 },
  Adagrad = { lr = 2e-3 },
  RMSprop = { lr = 1e-4, centered = true, momentum = 0.1 },
  Adam = { lr = 1e-4, amsgrad = true },
  AdamW = { lr = 1e-4, weight_decay = 1 },
  RAdam = { lr = 1e-3 },
  NAdam = { lr = 2e-4 },
  Adadelta = { lr = 0.03 },
  Adafactor = { lr = 2e-4 },
}
local START = { 1, -1.5, 0.75, 2, 0 }

devices.each("half precision", function(device)
  local function trainer(name, dtype)
    local p = ty.parameter(ty.tensor(START, { dtype = dtype, device = device }))
    local opt, signs = optim[name]({ p }, optimizers[name]), p:new_tensor({ 1, 1, -1, -0.5, 1 })
    return p,
      opt,
      function()
        opt:zero_grad();
        (p * signs):sum():backward()
        opt:step()
      end
  end

  local function run(step, count)
    for _ = 1, count do
      step()
    end
  end

  for _, dtype in ipairs({ "bfloat16", "float16" }) do
    for name in pairs(optimizers) do
      it(
        ("%s ends %s weights where it ends float32 ones, compiled or resumed too"):format(name, dtype),
        function()
          local exact, _, exact_step = trainer(name, "float32")
          run(exact_step, 200)
          assert.is_true((exact - exact:new_tensor(START)):abs():max():item() > 0.02)
          local p, _, step = trainer(name, dtype)
          run(step, 200)
          assert.same(exact:to(dtype):totable(), p:totable())

          local first, first_opt, first_step = trainer(name, dtype)
          run(first_step, 77)
          local second, second_opt, second_step = trainer(name, dtype)
          second:detach():copy_(first:detach())
          second_opt:load_state_dict(first_opt:state_dict())
          run(first_step, 123)
          run(second_step, 123)
          assert.same(
            first_opt.state[first].compensation:totable(),
            second_opt.state[second].compensation:totable()
          )

          local compiled, _, compiled_step = trainer(name, dtype)
          run(ty.compile(compiled_step), 200)
          assert.same({ p:totable(), p:totable() }, { second:totable(), compiled:totable() })
        end
      )
    end

    it(
      "keeps " .. dtype .. " weights that were pruned at zero, infinite ones infinite, and skipped ones still",
      function()
        local p, opt, step = trainer("Adagrad", dtype)
        run(step, 3)
        local before = opt.state[p].compensation:totable()
        opt:step_unless(ty.ones({}, { device = device }))
        assert.same(before, opt.state[p].compensation:totable())
        p:detach():copy_(p:new_tensor({ 0, 0, 0, 0, -math.huge }))
        opt:zero_grad(false)
        run(function()
          opt:step()
        end, 2)
        expect.close({ 0, 0, 0, 0, -math.huge }, p, 1e-30)
      end
    )

    it("moves an average of " .. dtype .. " weights, and resumes it", function()
      for _, decay in ipairs({ 0.999, false }) do
        local model = nn.Linear(1, 1, false)
        nn.init.ones_(model.weight)
        local function new_average()
          return optim.swa_utils.AveragedModel(model, { decay = decay or nil }):to(device, dtype)
        end
        local average, resumed = new_average(), new_average()
        model:to(device, dtype)
        local update = ty.compile(function()
          average:update_parameters(model)
        end)
        run(update, 1000)
        nn.init.constant_(model.weight, 2)
        run(update, 100)
        resumed:load_state_dict(average:state_dict())
        run(update, 200)
        run(function()
          resumed:update_parameters(model)
        end, 200)
        local wanted = ty.tensor(decay and 2 - decay ^ 300 or 1600 / 1300):to(dtype):item()
        assert.same({ wanted, wanted }, { average.module.weight:item(), resumed.module.weight:item() })
      end
    end)

    it("moves the running statistics of " .. dtype .. " norms", function()
      local options = { momentum = 0.001, track_running_stats = true, affine = true }
      local x = ty.tensor({ { { 2, 4 } }, { { 2, 4 } } }, { dtype = dtype, device = device })
      for norm, variance in pairs({
        [nn.BatchNorm1d(1, options)] = 4 / 3,
        [nn.InstanceNorm1d(1, options)] = 2,
      }) do
        norm:to(device, dtype)
        run(function()
          assert.equal(dtype, norm(x).dtype)
        end, 300)
        local left = 0.999 ^ 300
        expect.close({ 3 * (1 - left) }, norm.running_mean)
        expect.close({ left + variance * (1 - left) }, norm.running_var)
        assert.same({ dtype, dtype }, { norm.weight.dtype, norm:eval()(x).dtype })
      end
      assert.equal("float32", nn.BatchNorm2d(1, { dtype = dtype }).running_var.dtype)
    end)
  end

  it("widens running statistics that were assigned in half precision", function()
    for _, wrap in ipairs({ assert, ty.compile }) do
      local norm = nn.BatchNorm1d(1, { momentum = 0.001, affine = false }):to(device)
      norm.running_mean, norm.running_var = norm.running_var:bfloat16(), norm.running_var:bfloat16()
      local forward, x = wrap(norm), ty.full({ 2, 1 }, 2, { dtype = "bfloat16", device = device })
      run(function()
        forward(x)
      end, 10)
      expect.close({ 2 - 0.999 ^ 10 }, norm.running_mean)
    end
  end)

  it("learns from float16 gradients that only the loss scale keeps from vanishing", function()
    for _, wrap in ipairs({ assert, ty.compile }) do
      local p = ty.parameter(ty.ones({ 1 }, { dtype = "float16", device = device }))
      local opt, scaler = optim.SGD({ p }, 2 ^ 24), ty.amp.GradScaler()
      local function train(unscales, gradient)
        opt:zero_grad()
        scaler:scale(p:float():sum() * gradient):backward()
        if unscales then
          scaler:unscale_(opt)
        end
        scaler:step(opt)
        scaler:update()
      end
      local step = wrap(train)
      run(function()
        step(false, 2 ^ -28)
      end, 4)
      assert.equal(0.75, p:item())
      step(true, 2 ^ -24)
      step(false, 1e9)
      assert.equal(-0.25, p:item())
    end
  end)

  it("leaves float32 weights in the same group without compensation", function()
    local half, single =
      ty.parameter(ty.ones({ 1 }, { device = device }):bfloat16()), ty.parameter(ty.ones(1))
    local opt = optim.SGD({ half, single }, 2 ^ -12)
    half.grad, single.grad = ty.ones_like(half), ty.ones(1)
    run(function()
      opt:step()
    end, 256)
    assert.same({ 15 / 16, 15 / 16 }, { half:item(), single:item() })
    assert.is_nil(opt.state[single].compensation)
  end)

  it("loads an average's state that has no compensation, or one into float32", function()
    local model = nn.Linear(1, 1):to(device)
    local single = optim.swa_utils.AveragedModel(model)
    local half = optim.swa_utils.AveragedModel(model:bfloat16())
    local none = { missing_keys = {}, unexpected_keys = {} }
    assert.same(
      { none, none },
      { half:load_state_dict(single:state_dict()), single:load_state_dict(half:state_dict()) }
    )
  end)

  -- Each holds a bfloat16 weight of 1, and the state after one step of SGD with momentum 0.5 and a gradient of 1.
  -- The rate is 3 * 2^-11, so the next step takes 4.5 * 2^-11, and the spacing below 1 is 8 * 2^-11.
  for version, lost in ipairs({ 4.5, 7.5 }) do
    it("reads the optimiser's saved state of version " .. version, function()
      local saved = ty.load(("spec/optim/saved/optimizer-%d.safetensors"):format(version))
      local p = ty.parameter(saved.weight:to(device))
      local opt = optim.SGD({ p })
      opt:load_state_dict(saved.optimizer)
      p.grad = ty.ones_like(p)
      opt:step()
      assert.equal(version, saved.optimizer.version)
      expect.close(1 - lost * 2 ^ -11, p:item() * (1 + opt.state[p].compensation:item() * 2 ^ -23), 1e-7)
    end)
  end
end)

devices.each("Adam's bfloat16_state", function(device)
  it("follows averages that change by less than bfloat16's spacing, compiled or resumed too", function()
    local sizes = ty.linspace(0.5, 3, 64, { device = device })
    local function trainer(bfloat16_state)
      local p = ty.parameter(ty.zeros({ 64 }, { dtype = "bfloat16", device = device }))
      local opt = optim.AdamW({ p }, { bfloat16_state = bfloat16_state })
      local function step(scale)
        p.grad = (sizes * scale):to("bfloat16")
        opt:step()
      end
      return { p = p, opt = opt, step = step }
    end
    local function run(step, first, last)
      for i = first, last do
        step(sizes:new_tensor(i <= 100 and 1 or 0.01))
      end
    end
    local exact, narrow, resumed = trainer(false), trainer(true), trainer(true)
    run(exact.step, 1, 800)
    run(narrow.step, 1, 50)
    resumed.p:detach():copy_(narrow.p:detach())
    resumed.opt:load_state_dict(narrow.opt:state_dict())
    run(narrow.step, 51, 800)
    run(ty.compile(resumed.step), 51, 800)
    -- The squares decay to half, where plain rounding would leave them as they were.
    local wanted = exact.opt.state[exact.p].exp_avg_sq
    for _, other in ipairs({ narrow, resumed }) do
      local squares = other.opt.state[other.p].exp_avg_sq
      assert.equal("bfloat16", squares.dtype)
      assert.is_true((squares / wanted - 1):abs():max():item() < 0.05)
      assert.is_true((other.p:float() / exact.p - 1):abs():max():item() < 0.02)
    end
  end)
end)
