local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

local weight = ty.ones({ 2, 2 }, { requires_grad = true })

-- What the operators do here, which is more telling than what the modes say.
local function observed()
  local y = weight:matmul(weight)
  assert.same({ y.requires_grad, y.dtype }, { ty.is_grad_enabled(), ty.autocast_dtype() or "float32" })
  return (y.requires_grad and "recorded " or "plain ") .. y.dtype
end

local wrappers = {
  no_grad = ty.no_grad,
  scope = ty.scope,
  autocast = function(...)
    return ty.autocast("bfloat16", ...)
  end,
}

describe("modes", function()
  it("nest, and end with the call", function()
    ty.no_grad(function()
      assert.equal("plain float32", observed())
      assert.equal("recorded float32", ty.enable_grad(observed))
      ty.autocast("float16", function()
        assert.equal("plain bfloat16", ty.autocast("bfloat16", observed))
        assert.equal("plain float32", ty.autocast(false, observed))
        assert.equal("plain float16", observed())
      end)
    end)
    assert.equal("recorded float32", observed())
  end)

  for name, within in pairs(wrappers) do
    it(name .. " passes on arguments and results, nils included", function()
      local function pack(...)
        return { n = select("#", ...), ... }
      end
      assert.same({ n = 4, nil, 2, nil, nil }, pack(within(select, 1, nil, 2, nil, nil)))
      assert.same({ 1, 2 }, within(ty.nn.Flatten(), ty.ones(1, 2, 1)).shape)
    end)

    it(name .. " ends on an error, which it passes on unchanged", function()
      local thrown = {}
      assert.same({ false, "as it was" }, { pcall(within, error, "as it was", 0) })
      assert.equal(thrown, select(2, pcall(within, error, thrown)))
      assert.equal("recorded float32", observed())
      expect.error(function()
        within(weight)
      end, "modes_spec.lua:", name .. ": fn must be a function")
    end)
  end

  it("belong to the coroutine, which may yield inside them", function()
    local function report()
      while true do
        coroutine.yield(observed())
      end
    end
    local quiet, low = coroutine.wrap(ty.no_grad), coroutine.wrap(wrappers.autocast)
    assert.equal("plain float32", quiet(report))
    assert.equal("recorded float32", observed())
    assert.equal("recorded bfloat16", low(report))
    ty.autocast("float16", function()
      assert.equal("plain float32", quiet())
      assert.equal("recorded float32", coroutine.wrap(observed)())
      assert.equal("recorded float16", observed())
    end)
    assert.equal("recorded bfloat16", low())
  end)

  it("do not outlast a coroutine that is dropped inside them", function()
    for _ = 1, 100 do
      coroutine.wrap(ty.no_grad)(coroutine.yield)
      collectgarbage("step")
      assert.equal("recorded float32", coroutine.wrap(observed)())
    end
  end)

  it("leave alone what others make while a scope is suspended", function()
    local inside
    local resume = coroutine.wrap(ty.scope)
    resume(function()
      inside = ty.ones(1)
      coroutine.yield()
    end)
    local outside = inside + 1
    resume()
    assert.same({ "a freed tensor", 2 }, { tostring(inside), outside:item() })
  end)

  it("hand an inner scope's results to the outer one, unless they are kept", function()
    local handed, kept
    ty.scope(function()
      handed, kept = ty.scope(function()
        return ty.ones(1), ty.keep(ty.ones(1))
      end)
      assert.equal(1, handed:item())
    end)
    assert.same({ "a freed tensor", 1 }, { tostring(handed), kept:item() })
  end)

  it("let backward cross a scope that has ended, and ignore the mode it is called in", function()
    local x = ty.tensor({ { 1 + 2 ^ -12 } }, { requires_grad = true })
    local loss = ty.scope(function()
      return (x + 0):matmul(x):sum()
    end)
    ty.autocast("bfloat16", ty.no_grad, loss.backward, loss)
    assert.equal(2 + 2 ^ -11, x.grad:item())
  end)
end)

describe("the anomaly mode", function()
  local function is_on()
    return not pcall(ty.div, ty.zeros(1), 0)
  end

  local function report()
    while coroutine.yield(is_on()) do
    end
  end

  it("belongs to its coroutine", function()
    local a, b = coroutine.wrap(ty.detect_anomaly), coroutine.wrap(ty.detect_anomaly)
    assert.same({ true, false, true }, { a(report), is_on(), b(report) })
    a(false)
    assert.same({ true, false }, { b(true), is_on() })
    b(false)
    assert.is_false(is_on())
  end)

  it("can be set for one coroutine, for the rest of a call, or for all", function()
    local resume = coroutine.wrap(function()
      ty.no_grad(ty.set_detect_anomaly, true)
      coroutine.yield(is_on(), ty.is_grad_enabled())
      return ty.detect_anomaly(function()
        ty.set_detect_anomaly(false)
        return is_on()
      end),
        is_on()
    end)
    assert.same({ true, true }, { resume() })
    assert.is_false(is_on())
    assert.same({ false, true }, { resume() })
    ty.set_detect_anomaly(true)
    local everywhere = { is_on(), coroutine.wrap(is_on)() }
    ty.set_detect_anomaly(false)
    assert.same({ true, true }, everywhere)
  end)
end)

describe("a profile", function()
  it("holds the kernels of its coroutine alone", function()
    local x = ty.ones(2)
    local function around_yield(fn)
      fn(x)
      coroutine.yield()
      fn(x)
    end
    local a, b = coroutine.wrap(ty.profile), coroutine.wrap(ty.profile)
    a(around_yield, ty.exp)
    b(around_yield, ty.sin)
    coroutine.wrap(ty.profile)(coroutine.yield) -- dropped
    for name, profile in pairs({ cos = ty.profile(ty.cos, x), exp = a(), sin = b() }) do
      local rows = profile:rows()
      assert.same({ 1, name, name == "cos" and 1 or 2 }, { #rows, rows[1].name, rows[1].calls })
    end
  end)
end)

describe("deferred interrupts", function()
  local function printed(source)
    local preamble = 'local ffi, ty = require("ffi"), require("tycho"); ffi.cdef("int raise(int)"); '
      .. 'io.stdout:setvbuf("no"); local resume = coroutine.wrap(ty.defer_interrupts); '
      .. "resume(function() coroutine.yield(); return ty.interrupted() end); "
    return (shell.run("{ luajit -e " .. shell.quote(preamble .. source) .. "; true; } 2>/dev/null"))
  end

  it("are told to the coroutine that asked, when it goes on", function()
    assert.equal("false\ttrue\n", printed("ffi.C.raise(15); print(ty.interrupted(), resume())"))
  end)

  it("end with a coroutine that is dropped, which does not swallow one", function()
    local drop = "resume = nil; collectgarbage(); collectgarbage(); "
    assert.equal("alive\n", printed(drop .. 'print("alive"); ffi.C.raise(15); print("still")'))
    assert.equal("alive\n", printed('ffi.C.raise(15); print("alive"); ' .. drop .. 'print("still")'))
  end)
end)
