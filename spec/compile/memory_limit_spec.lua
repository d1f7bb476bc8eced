-- A compiled step that does not fit recomputes its activations, and gives the same results.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local random_program = require("spec.support.random_program")
local ty = require("tycho")
local nn = ty.nn

devices.each("a compiled step under a memory limit", function(device)
  after_each(function()
    ty.set_memory_limit(device, nil)
  end)

  local function live()
    collectgarbage()
    collectgarbage()
    return ty.memory_stats(device).live
  end

  -- Returns the losses, weights and statistics after three steps; the memory that the step holds; and its plan.
  local function train(make, room)
    ty.set_memory_limit(device, nil)
    ty.manual_seed(1)
    local model, x = make()
    model, x = model:to(device), x:to(device)
    local opt, seen = ty.optim.SGD(model:parameters(), { lr = 0.01 }), {}
    local step = ty.compile(function()
      opt:zero_grad()
      local loss = model(x):sin():mean()
      loss:backward()
      opt:step()
      return loss:detach()
    end)
    local before = live()
    ty.set_memory_limit(device, room and math.floor(before + room))
    for i = 1, 3 do
      seen[i] = step():cpu():reshape(1)
    end
    local held = live() - before
    for _, list in ipairs({ model:parameters(), model:buffers() }) do
      for _, tensor in ipairs(list) do
        seen[#seen + 1] = tensor:detach():cpu():float():flatten()
      end
    end
    return ty.cat(seen), held, step:explain()
  end

  local batch = device == "cpu" and 32 or 2048 -- a GPU's libraries want scratch that cannot shrink
  local models = {
    ["a transformer with dropout"] = function()
      local layer = nn.TransformerEncoderLayer(32, 2, { dim_feedforward = 128, batch_first = true })
      return nn.TransformerEncoder(layer, 10), ty.randn(batch, 64, 32)
    end,
    ["convolutions with batch norm"] = function()
      local model = nn.Sequential()
      for _ = 1, 24 do
        model:append(nn.Conv2d(16, 16, 3, { padding = 1 })):append(nn.BatchNorm2d(16)):append(nn.SiLU())
      end
      return model, ty.randn(batch, 16, 16, 16)
    end,
    ["layers whose two joins one loop writes"] = function()
      local Joins = nn.Module:extend("Joins")
      function Joins:init()
        self.waves, self.steps = nn.Linear(64, 32), nn.Linear(64, 32)
      end
      function Joins:forward(x)
        return x
          + self.waves(ty.cat({ x:sin(), x:cos() }, 2))
          + self.steps(ty.cat({ x:tanh(), x:sigmoid() }, 2))
      end
      local model = nn.Sequential()
      for _ = 1, 12 do
        model:append(Joins())
      end
      return model, ty.randn(64 * batch, 32)
    end,
  }
  for name, make in pairs(models) do
    it("trains " .. name .. " in a half and a third of the memory", function()
      local wanted, needed, plan = train(make)
      assert.is_nil(plan:find("recomputes"))
      for _, share in ipairs({ 1 / 2, 1 / 3 }) do
        local got, held, smaller_plan = train(make, share * needed)
        expect.close(wanted, got, device == "cpu" and 1e-6 or 1e-3)
        assert.is_true(held <= share * needed)
        assert.truthy(smaller_plan:find("recomputes activations", 1, true))
      end
    end)
  end

  it("adds up the gradients of several calls in little more than the memory of one", function()
    local model = nn.Sequential()
    for _ = 1, 6 do
      model:append(nn.Linear(16, 16)):append(nn.Tanh())
    end
    model:to(device)
    local x = ty.randn({ 512 * batch, 16 }, { device = device })
    local function backward(gain)
      (model(x) * gain):sin():mean():backward()
    end
    local function gradients_of(step)
      local seen = {}
      for round = 1, 3 do
        model:zero_grad()
        for call = 1, 3 do
          step(ty.tensor(round + call, { device = device }))
        end
        seen[round] = model[1].weight.grad:cpu():clone()
      end
      model:zero_grad()
      return ty.stack(seen)
    end
    local wanted, step = gradients_of(backward), ty.compile(backward)
    local before = live()
    step(ty.tensor(1, { device = device }))
    ty.set_memory_limit(device, math.floor(before + 1.2 * (live() - before)))
    expect.close(wanted, gradients_of(step), 1e-4)
    assert.equal(2, step:recording_count())
    assert.is_nil(step:explain():find("recomputes"))
  end)

  it("says that memory is short when even that does not help", function()
    expect.error(function()
      train(models["a transformer with dropout"], 2 ^ 19)
    end, "out of memory")
  end)
end)

describe("random programs under a memory limit", function()
  it("agree with eager ones, or say that memory is short", function()
    finally(function()
      ty.set_memory_limit("cpu", nil)
    end)
    local recomputed = 0
    for seed = 1, 16 do
      local program = random_program.new(seed, "large")
      local function results(wrap, room)
        ty.manual_seed(seed)
        local instance = program:instance("cpu")
        local run, a, b, c = wrap(instance.run), program:arguments("cpu")
        collectgarbage()
        ty.set_memory_limit("cpu", room and ty.memory_stats("cpu").live + room)
        local ok, x, y = pcall(run, a, b, c)
        ty.set_memory_limit("cpu", nil)
        return ok and instance.observe(x, y, a, b) or x, run
      end
      local wanted = results(function(fn)
        return fn
      end)
      local mib = select(2, results(ty.compile)):explain():match("planned memory ([%d.]+) MiB")
      for _, share in ipairs(mib and { 1.1, 0.9, 0.7 } or {}) do
        local got, step = results(ty.compile, math.floor((share * mib + 0.25) * 2 ^ 20))
        if type(got) == "string" then
          assert.truthy(got:find("out of memory"), got)
        else
          recomputed = recomputed + (step:explain():find("recomputes") and 1 or 0)
          for i, x in ipairs(wanted) do
            assert.is_true(ty.allclose(got[i], x, { rtol = 1e-3, atol = 1e-3 }), program.source)
          end
        end
      end
    end
    assert.is_true(recomputed >= 5, recomputed)
  end)
end)
