-- Checks a whole training program: it learns, and a compiled step gives the eager one's losses.
local assert = require("luassert")
local busted = require("busted")
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

-- `build(device)` returns a step that draws its own batch and returns a loss. Over `steps` steps, the mean of the
-- last five losses must fall below `goal`.
return function(title, steps, goal, build)
  devices.each(title, function(device)
    local function losses(count, compiles)
      ty.manual_seed(1)
      local step, list = build(device), {}
      step = compiles and ty.compile(step) or step
      for i = 1, count do
        list[i] = step():item()
      end
      return ty.tensor(list)
    end

    busted.it("learns, and compiled gives the same losses", function()
      local compiled = losses(steps, true)
      local last = compiled[{ { -5, -1 } }]:mean():item()
      assert.is_true(
        compiled[1]:item() > goal and last < goal,
        ("from %g to %g"):format(compiled[1]:item(), last)
      )
      expect.close(losses(3, false), compiled[{ { 1, 3 } }], 2e-3)
    end)

    busted.it("repeats bit for bit in deterministic mode", function()
      ty.set_deterministic(true)
      local ok, same = pcall(function()
        return losses(6, false):equal(losses(6, false))
      end)
      ty.set_deterministic(false)
      assert(ok and same, same or "the runs differ")
    end)
  end)
end
