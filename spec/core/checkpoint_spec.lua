local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional
local checkpoint, plain = ty.utils.checkpoint, ty.enable_grad

devices.each("ty.utils.checkpoint", function(device)
  local randn = devices.randn(device)

  local function block()
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 4), nn.Tanh()):to(device)
  end

  -- Each takes the way to call and an input. It gives a result, and then what else must come out the same.
  local programs = {}

  programs["draws from a generator of its own, and from Lua's"] = function(call, x)
    local generator = ty.Generator(1)
    math.randomseed(1)
    local y = call(function()
      return (x * ty.rand(x.shape, { generator = generator, device = device }) * math.random()):sin()
    end)
    return y, ty.rand({ 1 }, { generator = generator }), ty.rand(1)
  end

  programs["uses autocast inside and around it"] = function(call, x)
    local first, second = block(), block()
    return ty.autocast("bfloat16", call, function()
      return ty.autocast(false, second, first(x):float())
    end)
  end

  programs["meets changed modes and upvalues before backward"] = function(call, x)
    local model, scale = block(), 2
    local y = call(function()
      return model(x * scale)
    end)
    model:eval()
    model[3].p, scale = 0.9, 3
    return y
  end

  programs["moves running statistics, twice before backward"] = function(call, x)
    local model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, { momentum = false }), nn.Tanh())
      :to(device)
    return call(model, call(model, x)), unpack(model:buffers())
  end

  programs["reads the buffers that it updates"] = function(call, x)
    local model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Tanh()):to(device)
    return call(model, call(model, x)), unpack(model:buffers())
  end

  programs["has side effects in Lua, and a result that leaves by one"] = function(call, x)
    local model, calls, aside = block(), 0, nil
    model[2]:register_forward_hook(function(_, _, y)
      calls, aside = calls + 1, y:square():mean()
    end)
    local y = call(model, x) + aside
    y:sum():backward({ retain_graph = true })
    return y, ty.tensor(calls)
  end

  programs["nests, and takes a gradient inside"] = function(call, x)
    local model = block()
    return call(function()
      local y = call(model, call(model, x):sin())
      return y * ty.grad(y:sum(), x, { create_graph = true })[1]
    end)
  end

  programs["writes in place, in parts, and through a pointer"] = function(call, x)
    local cache = randn(4, 4)
    return call(function()
      local joined, constants = ty.cat({ x:exp(), ty.empty_like(x):bernoulli_(0.5) }), randn(4):cpu()
      cache[2] = joined[1]:detach()
      constants:data_ptr()[0] = 5
      local listed = ty.tensor({ 1, 2, 3, 4 }, { device = device })
      listed[2] = 7
      return (joined:mul_(2):relu_():matmul(cache + 0) * constants:to(device) * listed):sin()
    end),
      cache
  end

  programs["holds a custom operator and a compiled function, and yields"] = function(call, x)
    local cube = ty.custom_op({
      forward = function(ctx, value)
        ctx:save_for_backward(value * value)
        return value ^ 3
      end,
      backward = function(ctx, grad)
        return 3 * grad * ctx.saved_tensors[1]
      end,
    })
    local resume = coroutine.wrap(call)
    resume(function()
      local y = cube(x:sin()) * ty.compile(ty.exp)(x:detach())
      coroutine.yield()
      return y:tanh()
    end)
    local between = x:cos():exp()
    return resume() + between
  end

  programs["runs convolution, attention and a recurrent layer"] = function(call, x)
    local conv, lstm = nn.Conv1d(1, 8, 3, { padding = 1 }):to(device), nn.LSTM(8, 4):to(device)
    return call(function()
      local h = F.max_pool1d(conv(x:unsqueeze(2)), 2):transpose(2, 3):unsqueeze(2)
      return (lstm(F.scaled_dot_product_attention(h, h, h):squeeze(2)))
    end)
  end

  for name, program in pairs(programs) do
    it("gives the plain results for a function that " .. name, function()
      local function run(call)
        ty.manual_seed(1)
        local x = randn(6, 4):requires_grad_()
        local results = { program(call, x) }
        results[1]:float():square():sum():backward()
        table.insert(results, x.grad)
        return results
      end
      local wanted, got = run(plain), run(checkpoint)
      assert.is_true(wanted[#wanted]:abs():sum():item() > 0)
      for i, x in ipairs(wanted) do
        expect.close(x, got[i], 1e-6, "result " .. i)
      end
    end)
  end

  it("gives the plain steps inside a compiled function", function()
    local function train(call, wrap)
      ty.manual_seed(1)
      local model = nn.Sequential(block(), nn.BatchNorm1d(4), block()):to(device)
      local opt, x = ty.optim.SGD(model:parameters(), 0.1), randn(6, 4)
      local step = wrap(function()
        opt:zero_grad()
        call(model, x):square():sum():backward()
        opt:step()
      end)
      for _ = 1, 3 do
        step()
      end
      return model:state_dict()
    end
    local got = train(checkpoint, ty.compile)
    for name, x in pairs(train(plain, assert)) do
      expect.close(x, got[name], 1e-4, name)
    end
  end)

  it("refuses weights that were changed before backward, and values that the function overwrote", function()
    local model, x = block(), randn(2, 4):requires_grad_()
    local loss = checkpoint(model, x):sum()
    nn.init.ones_(model[1].bias)
    expect.error(function()
      loss:backward()
    end, "checkpointed", "the second time")
    loss = checkpoint(function()
      return x:exp():add_(1)
    end):sum()
    expect.error(function()
      loss:backward()
    end, "exp", "changed in place")
  end)

  local function live()
    jit.flush() -- a trace holds the closures that it was specialised on
    collectgarbage()
    collectgarbage()
    return ty.memory_stats(device).live
  end

  it("holds none of its intermediate tensors, before backward or after", function()
    local model = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Dropout(), nn.Linear(512, 8)):to(device)
    local x, one = randn(512, 8), 512 * 512 * 4
    local before = live()
    local loss = checkpoint(model, x):square():sum()
    assert.is_true(live() - before < one / 4)
    loss:backward()
    assert.is_true(live() - before < one / 4)
    loss = plain(model, x):square():sum()
    assert.is_true(live() - before > one * 1.5 and loss.requires_grad)
  end)

  it("lets go of everything when its result is dropped, or its function fails or is abandoned", function()
    local before = live()
    for _, ending in ipairs({ type, error, coroutine.yield }) do
      local model = block()
      coroutine.resume(coroutine.create(function()
        model.last = checkpoint(function()
          local y = model(randn(512, 4))
          ending("")
          return y
        end)
      end))
    end
    assert.equal(before, live())
  end)
end)
