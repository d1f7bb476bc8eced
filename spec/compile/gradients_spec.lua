-- Gradients pass through a compiled function, so a compiled model or block trains in an eager loop.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

local function as_it_is(fn)
  return fn
end

devices.each("gradients through a compiled function", function(device)
  local function tensor(values)
    return ty.tensor(values, { device = device })
  end

  local randn = devices.randn(device)

  -- `run` takes a wrapper for functions, and returns a tensor and what it wrapped.
  local function agrees(run, tolerance)
    ty.manual_seed(1)
    local wanted = run(as_it_is)
    ty.manual_seed(1)
    local got, compiled = run(ty.compile)
    expect.close(wanted, got, tolerance or 2e-3)
    return compiled
  end

  local function is_replayed(step, recordings)
    return step:recording_count() == recordings and not step:explain():find("again because")
  end

  local function weights_of(model)
    local list = {}
    for name, x in pairs(model:state_dict()) do
      list[#list + 1] = { name, x:float():flatten() }
    end
    table.sort(list, function(a, b)
      return a[1] < b[1]
    end)
    for i, pair in ipairs(list) do
      list[i] = pair[2]
    end
    return ty.cat(list)
  end

  it("train a model with dropout and batch norm from an eager loop", function()
    local forward = agrees(function(wrap)
      local model =
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
      model:append(nn.Dropout(0.3)):append(nn.Linear(16, 3)):to(device)
      local run, opt = wrap(model), ty.optim.SGD(model:parameters(), { lr = 0.1 })
      for _ = 1, 4 do
        opt:zero_grad()
        F.cross_entropy(run(randn(5, 2, 6, 6)), ty.randint(1, 3, { 5 }, { device = device })):backward()
        opt:step()
      end
      return weights_of(model), run
    end)
    assert.is_true(is_replayed(forward, 1), forward:explain())
  end)

  it("pass through a block that is called several times before backward, on several lengths", function()
    local block = agrees(function(wrap)
      local layer = nn.TransformerEncoderLayer(8, 2, { dim_feedforward = 16, batch_first = true })
      local model = nn.Sequential(nn.Linear(4, 8), layer):to(device)
      local run, opt = wrap(layer), ty.optim.SGD(model:parameters(), { lr = 0.1 })
      for round = 1, 4 do
        opt:zero_grad()
        local short, long = model[1](randn(2, 3, 4)), model[1](randn(2, 5, 4))
        for _ = 1, round do
          short, long = run(short), run(long)
        end
        local _ = (short:sin():mean() + long:cos():mean()):backward()
        opt:step()
      end
      return weights_of(model), run
    end)
    assert.is_true(is_replayed(block, 2), block:explain())
  end)

  it("leave nil what only an unused result depends on", function()
    local used, unused = tensor({ 2 }):requires_grad_(), tensor({ 0 }):requires_grad_()
    local both = ty.compile(function(x)
      return { x * used, (x * unused * used):log() }
    end)
    for call = 1, 2 do
      both(tensor({ 3 }))[1]:sum():backward()
      assert.equal(3 * call, used.grad:item())
      assert.is_nil(unused.grad)
    end
  end)

  it("serve ty.grad, a second pass with retain_graph, and hooks on weights", function()
    local weight, calls = tensor({ 2 }):requires_grad_(), 0
    weight:register_hook(function(grad)
      calls = calls + 1
      return grad * 10
    end)
    local square = ty.compile(function(x)
      return (x * weight):square()
    end)
    for _ = 1, 2 do
      local x = tensor({ 3 }):requires_grad_()
      local y = square(x * 1):sum()
      assert.equal(24, ty.grad(y, { x }, { retain_graph = true })[1]:item())
      assert.equal(360, ty.grad(y, { weight })[1]:item())
      expect.error(function()
        y:backward()
      end, "freed by an earlier backward pass")
    end
    assert.equal(2, calls)
  end)

  it("refuse values that changed after the call, and a second derivative", function()
    local weight = tensor({ 2 }):requires_grad_()
    local plain = ty.compile(function(x)
      return x * weight
    end)
    local checkpointed = ty.compile(function(x)
      return x * weight + ty.utils.checkpoint(ty.sin, weight * 2)
    end)
    for _, run in ipairs({ plain, plain, checkpointed }) do
      local x = tensor({ 3 })
      local y = run(x):sum()
      x:add_(1)
      expect.error(function()
        y:backward()
      end, "changed in place")
    end
    expect.error(function()
      ty.grad(plain(tensor({ 3 })):sum(), { weight }, { create_graph = true })
    end, "no second derivative")
  end)

  it("follow a derivative that the function takes of its argument", function()
    agrees(function(wrap)
      local model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)):to(device)
      local slope = wrap(function(x)
        x = x:requires_grad_()
        return ty.grad(model(x):sum(), { x }, { create_graph = true })[1]
      end)
      for _ = 1, 2 do
        slope(randn(6, 1)):square():mean():backward()
      end
      return model[1].weight.grad
    end)
  end)

  it("reach an argument that the function calls requires_grad_ on", function()
    local bodies = {
      function(x)
        return x * x
      end,
      function(x)
        return x
      end,
      function(x)
        x:register_hook(ty.neg)
        return x:sin()
      end,
    }
    for _, body in ipairs(bodies) do
      agrees(function(wrap)
        local run, grads, reused, frozen =
          wrap(function(x)
            return body(x:requires_grad_())
          end), {}, randn(3), randn(3):requires_grad_()
        frozen:exp()
        frozen:requires_grad_(false)
        for i, x in ipairs({ randn(3), randn(5):narrow(1, 2, 3), randn(3), reused, reused, frozen }) do
          (run(x) + x:cos()):sum():backward()
          grads[i] = x.grad:clone()
        end
        return ty.stack(grads)
      end)
    end
  end)

  it("pass through hooks and checkpoints inside it, and a checkpoint around it", function()
    local run = agrees(function(wrap)
      local layer, factor = nn.Linear(4, 4):to(device), 1
      local inner = wrap(layer)
      local outer = wrap(function(x)
        local y = ty.utils.checkpoint(layer, x):tanh()
        y:register_hook(function(grad)
          return grad * factor
        end)
        return y * 2
      end)
      for i = 1, 3 do
        local y = outer(ty.utils.checkpoint(inner, randn(3, 4)):sin())
        factor = i
        y:sum():backward()
      end
      return layer.weight.grad, outer
    end)
    assert.truthy(run:explain():find("history has a hook", 1, true), run:explain())
  end)

  it("cannot be seen in part, at a result that feeds another", function()
    local weight = tensor({ 1, 2 }):requires_grad_()
    local run = ty.compile(function(x)
      local features = x * weight
      return features:square(), features
    end)
    for _ = 1, 2 do
      local y, features = run(tensor({ 1, 1 }))
      for _, look in ipairs({
        features.retain_grad,
        function(x)
          x:register_hook(ty.neg)
        end,
        function(x)
          ty.grad(y + features, { x })
        end,
      }) do
        assert.error_matches(function()
          look(features)
        end, "as two functions")
      end
      weight.grad = nil
      y:register_hook(ty.neg)
      y:add(features):sum():backward()
      assert.same({ -1, -3 }, weight.grad:totable())
    end
  end)

  it("reach the hooks and retain_grad that it puts on an argument", function()
    agrees(function(wrap)
      local weight, seen = randn(3):requires_grad_(), {}
      local run = wrap(function(hooked, retained)
        hooked:register_hook(ty.neg)
        retained:retain_grad()
        return hooked * retained
      end)
      for i = 1, 3 do
        local a, b = weight * i, weight:sin()
        run(a, b):add(a:square() + b):sum():backward()
        seen[i] = b.grad
      end
      return ty.cat({ weight.grad, ty.cat(seen) })
    end)
  end)

  it("stay on the results and arguments that a backward pass inside it gave them to", function()
    agrees(function(wrap)
      local weight, seen = randn(3):requires_grad_(), {}
      local run = wrap(function(x)
        local leaf = x:detach():clone():requires_grad_()
        local inner = leaf * x
        inner:retain_grad()
        inner:square():sum():backward()
        return leaf, inner, x.grad
      end)
      for i = 1, 3 do
        local x = weight * i
        x:retain_grad()
        local leaf, inner, x_grad = run(x)
        seen[i] = ty.cat({ leaf.grad, inner.grad, x_grad, x.grad })
      end
      return ty.cat(seen)
    end)
  end)

  it("start afresh if it drops the old ones", function()
    local layer = nn.Linear(2, 1):to(device)
    local run = ty.compile(function(x)
      layer:zero_grad()
      return layer(x):sum()
    end)
    for i = 1, 3 do
      run(tensor({ i, 2 })):backward()
      assert.same({ { i, 2 } }, layer.weight.grad:totable())
    end
    assert.is_true(is_replayed(run, 1), run:explain())
  end)

  it("go on past an argument, from a backward pass inside it", function()
    local weight = tensor({ 1, 2 }):requires_grad_()
    local scale = ty.compile(function(x)
      return x:square() * 2
    end)
    local finish = ty.compile(function(x)
      x:sum():backward()
    end)
    for call = 1, 3 do
      finish(scale(weight * 1))
      assert.same({ 4 * call, 8 * call }, weight.grad:totable())
    end
  end)

  it("outlive the function, and keep no memory once they are taken", function()
    local weight = randn(100000):requires_grad_()
    local function loss()
      local run = ty.compile(function(x)
        return (x * weight):sin():sum()
      end)
      return run(tensor({ 1 })) + run(tensor({ 2 }))
    end
    collectgarbage()
    local before = ty.memory_stats(device).live
    local total = loss()
    collectgarbage()
    total:backward()
    expect.close(weight:cos() + 2 * (2 * weight):cos(), weight.grad, 1e-4)
    total, weight.grad = nil, nil -- luacheck: ignore
    for _ = 1, 3 do
      collectgarbage()
    end
    assert.is_true(ty.memory_stats(device).live - before < 100000)
  end)

  it("stand for their modules in a model that holds them", function()
    local model = nn.Sequential(ty.compile(nn.Linear(1, 1, false)), nn.Dropout(1), nn.Linear(1, 1, false))
    model[2], model.shortcut = ty.compile(model[2]), ty.compile(model[3])
    model[1], model.whole = ty.compile(model[1]), ty.compile(model)
    local function weights(first, last)
      return { ["0.weight"] = ty.tensor({ { first } }), ["2.weight"] = ty.tensor({ { last } }) }
    end
    model:to(device):eval():load_state_dict(weights(2, 3))
    local copy, x = model:clone(), ty.ones({ 1 }, { device = device })
    model(x):backward()
    ty.optim.SGD(model:parameters(), 1):step()
    assert.same(
      { -1, 1, 6, 3 },
      { model(x):item(), model.shortcut(x):item(), copy(x):item(), copy.shortcut(x):item() }
    )
    assert.same({ -1, 6 }, { model.whole(x):item(), copy.whole(x):item() })
    assert.equal(model[2], model[2]:train())
    assert.same({ 0, -1 }, { model(x):item(), model[1]:parameters()[1]:item() })
  end)

  it("have their modules' fields, and serve wherever a module does", function()
    local layer, x = nn.Linear(1, 1, false):to(device), ty.ones({ 1 }, { device = device })
    local model = ty.compile(nn.Sequential(layer))
    model.cache, model[1].weight = "its own", ty.parameter(x:view(1, 1) * 2)
    assert.same({ "its own", true, 2 }, { model.cache, model.training, model(x):item() })
    model[2] = nn.Hardtanh(0, 1.5)
    assert.equal(1.5, model(x):item())
    local average = ty.optim.swa_utils.AveragedModel(model)
    average:update_parameters(model)
    assert.equal(0.5, ty.func.functional_call(model, { ["0.weight"] = x:view(1, 1) / 2 }, x):item())
    nn.lora.add(model, { r = 1, lora_alpha = 1, target_modules = "all-linear" })
    nn.init.constant_(model[1].lora_A.weight, 1)
    nn.init.constant_(model[1].lora_B.weight, -1)
    assert.same({ 1, 1.5 }, { model(x):item(), average(x):item() })
  end)
end)
