local expect = require("spec.support.expect")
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
