-- Seeded random programs give the same results, gradients and side effects compiled as eagerly.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local random_program = require("spec.support.random_program")
local ty = require("tycho")

-- TYCHO_TEST_PROGRAMS=FIRST-LAST runs other seeds.
local first, last = (os.getenv("TYCHO_TEST_PROGRAMS") or ""):match("(%d+)-(%d+)")

local function compare(wanted, got, program, call)
  local tolerance = program.dtype == "float64" and 1e-8 or 1e-3
  assert.equal(#wanted, #got)
  for i = 1, #wanted do
    assert.same({ wanted[i].dtype, wanted[i].shape }, { got[i].dtype, got[i].shape })
    if not ty.allclose(got[i], wanted[i], { rtol = tolerance, atol = tolerance }) then
      expect.close(
        wanted[i],
        got[i],
        tolerance,
        ("value %d of call %d of\n%s\n"):format(i, call, program.source)
      )
    end
  end
end

-- What the call leaves: the instance's state, the results, and the arguments.
local function observe_call(instance, run, a, b, c)
  local x, y, z = run(a, b, c)
  return instance.observe(x, y, z, a, b, c)
end

devices.each("compiled random programs", function(device)
  local count = device == "cpu" and 200 or 12
  for seed = tonumber(first) or 1, tonumber(last) or count do
    it("agree with eager ones for seed " .. seed, function()
      local program = random_program.new(seed)
      local eager, compiled = program:instance(device), program:instance(device)
      local step, kept = ty.compile(compiled.run), {}
      local other = ({ "overlapping", "captured" })[seed % 3]
      for call = 1, other and 5 or 3 do
        local aliasing = call % 2 == 0 and other
        ty.manual_seed(seed + call)
        local ok, wanted = pcall(observe_call, eager, eager.run, program:arguments(device, aliasing, eager))
        if not ok then -- a write has reached a tensor that backward needs
          return assert.truthy(aliasing, wanted)
        end
        ty.manual_seed(seed + call)
        local ran, got = pcall(observe_call, compiled, step, program:arguments(device, aliasing, compiled))
        if not ran then
          return assert.truthy(aliasing and got:find("pass a :clone() of it", 1, true), got)
        end
        compare(wanted, got, program, call)
        kept[call] = { wanted, got }
      end
      for call, pair in ipairs(kept) do
        compare(pair[1], pair[2], program, call)
      end
      assert.is_true(step:recording_count() <= (other and 3 or 2), step:explain())
    end)
  end

  local aliasings = { false, "overlapping", "the second", "captured", "a captured view" }

  -- The gradient, from outside, of all that a call left.
  local function gradient_after(instance, seen)
    local total = instance.weight:sum()
    for _, x in ipairs(seen) do
      total = total + x:sum()
    end
    return { ty.grad(total, { instance.weight }, { retain_graph = true })[1] }
  end

  for seed = tonumber(first) or 1, tonumber(last) or count do
    it("give eager gradients or an error through writes and aliases for seed " .. seed, function()
      local program = random_program.new(seed, "tracked")
      local eager, compiled = program:instance(device), program:instance(device)
      local step, other = ty.compile(compiled.run), aliasings[seed % #aliasings + 1]
      for call = 1, 5 do
        local aliasing = (call > 2 or seed % 2 == 0) and other
        ty.manual_seed(seed + call)
        local ok, wanted = pcall(observe_call, eager, eager.run, program:arguments(device, aliasing, eager))
        ty.manual_seed(seed + call)
        local ran, got = pcall(observe_call, compiled, step, program:arguments(device, aliasing, compiled))
        if not ran then
          return assert.truthy(not ok or got:find("compiled function"), got)
        end
        assert.is_true(ok, ("call %d should fail, as eagerly: %s\n%s"):format(call, wanted, program.source))
        compare(wanted, got, program, call)
        local has_eager, eager_gradient = pcall(gradient_after, eager, wanted)
        local has_compiled, gradient = pcall(gradient_after, compiled, got)
        assert.is_true(has_compiled or not has_eager or gradient:find("cannot flow back") ~= nil, gradient)
        if has_eager and has_compiled then
          compare(eager_gradient, gradient, program, call)
        end
      end
    end)
  end

  for seed = tonumber(first) or 1, tonumber(last) or count / 2 do
    it("pass gradients through several calls for seed " .. seed, function()
      local program = random_program.new(seed, "forward")
      local function gradients(wrap)
        local instance, found = program:instance(device), {}
        local run = wrap(instance.run)
        for round = 1, 3 do
          ty.manual_seed(seed + round)
          local leaf, total = ty.ones({}, { dtype = program.dtype, device = device }):requires_grad_(), 0
          for call = 1, round do
            local a, b, c = program:arguments(device)
            local x, y = run(a, b, c * leaf)
            total = total + x:sin():mean() + (call == 2 and y:sum() or 0)
          end
          local _ = (total + leaf + instance.weight:sum()):backward()
          found[2 * round - 1], found[2 * round] = leaf.grad, instance.weight.grad:clone()
        end
        return found
      end
      local ok, wanted = pcall(gradients, function(fn)
        return fn
      end)
      if ok then -- or a later call has written to a tensor that backward needs
        compare(wanted, gradients(ty.compile), program, 0)
      end
    end)
  end

  for seed = tonumber(first) or 1, tonumber(last) or count / 4 do
    it("follow changing Lua state for seed " .. seed, function()
      local program = random_program.new(seed, "stateful")
      local eager, compiled = program:instance(device), program:instance(device)
      local step = ty.compile(compiled.run)
      for call = 1, 10 do
        local aliasing = call % 4 == 0 and "captured"
        ty.manual_seed(seed + call)
        local ok, wanted = pcall(observe_call, eager, eager.run, program:arguments(device, aliasing, eager))
        ty.manual_seed(seed + call)
        local ran, got = pcall(observe_call, compiled, step, program:arguments(device, aliasing, compiled))
        if not (ok and ran) then -- a write has reached a tensor that backward needs
          return assert.truthy(
            not ran and (not ok or aliasing and got:find("a :clone() of it", 1, true)),
            got
          )
        end
        compare(wanted, got, program, call)
        for _ = 1, call % 2 == 0 and 3 or 0 do
          random_program.disturb(eager, compiled)
        end
      end
    end)
  end
end)
