-- A compiled function takes batches of any length, in one arena, and records each length once.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn = ty.nn

devices.each("a compiled function with changing shapes", function(device)
  local function ramp(length, width)
    return ty.arange(0, length * width, { device = device }):float():sin():reshape(length, width)
  end

  it("trains as eagerly, though its Lua branches on a size, and records each length once", function()
    local function train(wrap)
      ty.manual_seed(1)
      local model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 1)):to(device)
      local opt, kept = ty.optim.SGD(model:parameters(), { lr = 0.05, momentum = 0.5 }), {}
      local step = wrap(function(x)
        opt:zero_grad()
        local y = model(#x % 3 == 0 and x:flip(1) * 2 or x)
        local loss = y:square():sum() / #x
        loss:backward()
        opt:step()
        return loss
      end)
      for call = 0, 39 do
        kept[#kept + 1] = step(ramp(2 + call * 7 % 20, 8)):reshape(1)
        kept[#kept + 1] = call % 3 == 0 and model[1].bias.grad or nil
      end
      return step, ty.cat({ model[1].weight:flatten(), ty.cat(kept) })
    end
    local _, wanted = train(function(fn)
      return fn
    end)
    local step, got = train(ty.compile)
    expect.close(wanted, got, 2e-3)
    assert.equal(20, step:recording_count())
  end)

  it("needs the memory of the longest length alone", function()
    local function memory_after(first)
      local step = ty.compile(function(x, length)
        return x:expand({ #length * 2 ^ 16 }):cumsum(1):cumsum(1):amax()
      end)
      collectgarbage()
      local before = ty.memory_stats(device).live
      for length = first, 16 do
        local count = length * 2 ^ 16
        local got = step(
          ty.ones({ 1 }, { dtype = "int64", device = device }),
          ty.zeros({ length }, { device = device })
        )
        assert.equal(count * (count + 1) / 2, got:item())
      end
      collectgarbage()
      return ty.memory_stats(device).live - before, step
    end
    local alone = memory_after(16)
    assert.is_true(memory_after(device == "cpu" and 1 or 13) <= 1.2 * alone)
  end)

  it("keeps a gradient's values when another length, or the function's end, takes its memory", function()
    local weight = ty.ones({ 300 }, { device = device }):requires_grad_()
    local step = ty.compile(function(x)
      weight.grad = nil
      local _ = (x:sum() * weight):sin():sum():backward()
    end)
    local gradients = {}
    for i, length in ipairs({ 1, 2, 1, 3, 2 }) do
      step(ty.ones({ length }, { device = device }))
      gradients[i] = { length, weight.grad }
    end
    step = nil -- luacheck: ignore
    collectgarbage()
    for _, pair in ipairs(gradients) do
      expect.close(ty.full({ 300 }, pair[1] * math.cos(pair[1])), pair[2], 1e-4)
    end
  end)

  it("adds up gradients over calls of several lengths", function()
    local weight = ty.ones({ 4 }, { device = device }):requires_grad_()
    local step = ty.compile(function(x)
      local _ = (x * weight):sum():backward()
    end)
    for _ = 1, 3 do
      weight.grad = nil
      for length = 1, 4 do
        step(ty.ones({ length, 4 }, { device = device }))
      end
      assert.same({ 10, 10, 10, 10 }, weight.grad:totable())
    end
  end)

  it("takes a full collection for a new length only if the call's tensors may have escaped", function()
    local kept = {}
    local step = ty.compile(function(x)
      local y = x * 2
      local function shifted()
        return y + 1
      end
      kept.last = #x == 9 and y or kept.last
      return shifted():sum()
    end)
    local collect = spy.on(_G, "collectgarbage")
    finally(function()
      collect:revert()
    end)
    local function collects(length)
      collect:clear()
      expect.close(3 * length, step(ty.ones({ length }, { device = device })))
      for _, call in ipairs(collect.calls) do
        if call.vals.n == 0 then
          return true
        end
      end
      return false
    end
    local count = 0
    for length = 10, 29 do
      count = count + (collects(length) and 1 or 0)
    end
    assert.is_true(count < 10, count)
    assert.is_true(collects(9))
    expect.close(ty.full({ 9 }, 2), kept.last)
  end)

  it("gives a shape that comes often kernels of its own", function()
    local step = ty.compile(function(x)
      return (x * 2):cumsum(1):sin():cumsum(1)
    end)
    step(ramp(3, 2))
    for _ = 1, 40 do
      expect.close((ramp(5, 2) * 2):cumsum(1):sin():cumsum(1), step(ramp(5, 2)), 1e-4)
    end
    assert.is_nil(step:explain():find("any size"))
  end)
end)

describe("a compiled function whose shapes never recur", function()
  it("lets go of the tensors that it captured for them", function()
    local table_of_call
    local step = ty.compile(function(x)
      return x + table_of_call[1]:fill_(1)
    end)
    collectgarbage()
    local before = ty.memory_stats("cpu").live
    for length = 1, 60 do
      table_of_call = ty.empty({ 2 ^ 20 })
      assert.equal(2 * length, step(ty.ones(length)):sum():item())
    end
    collectgarbage()
    assert.is_true(ty.memory_stats("cpu").live - before < 30 * 2 ^ 22)
  end)

  it("stops recording them, until one does", function()
    local step = ty.compile(ty.sum)
    for length = 1, 300 do
      assert.equal(length, step(ty.ones(length)):item())
    end
    assert.equal(256, step:recording_count())
    assert.equal(300, step(ty.ones(300)):item())
    assert.equal(257, step:recording_count())
  end)
end)

describe("a compiled function that meets one new length after another", function()
  local function total(step, length)
    return step(ty.ones(length)):item()
  end

  it("guards what only a later length reads", function()
    local settings = { short = { scale = 2 }, long = { scale = 3 } }
    local step = ty.compile(function(x)
      return x:sum() * (#x < 10 and settings.short or settings.long).scale
    end)
    for length = 2, 12 do
      assert.equal(length * (length < 10 and 2 or 3), total(step, length))
    end
    settings.long.scale = 5
    assert.same({ 50, 60, 65, 8 }, { total(step, 10), total(step, 12), total(step, 13), total(step, 4) })
  end)

  it("guards what was put, between two lengths, where nothing had read yet", function()
    local settings = { factor = 1, later = { scale = 3 } }
    local function scale_of_long()
      return settings.factor * settings.later.scale
    end
    local holder = { scale_of_long = scale_of_long }
    local step = ty.compile(function(x)
      return x:sum() * (#x < 10 and 1 or holder.scale_of_long()) * settings["fac" .. "tor"]
    end)
    assert.same({ 2, 3, 4 }, { total(step, 2), total(step, 3), total(step, 4) })
    settings.later = { scale = 7 }
    assert.same({ 70, 77 }, { total(step, 10), total(step, 11) })
    settings.later.scale = 2
    assert.same({ 20, 22 }, { total(step, 10), total(step, 11) })
  end)

  it("keeps nothing alive that it did not read", function()
    local settings, seen = { scale = 2, unread = {} }, setmetatable({}, { __mode = "k" })
    local step = ty.compile(function(x)
      return x:sum() * settings.scale
    end)
    assert.same({ 4, 6 }, { total(step, 2), total(step, 3) })
    seen[settings.unread], settings.unread = true, false
    collectgarbage()
    collectgarbage()
    assert.is_nil(next(seen))
  end)
end)
