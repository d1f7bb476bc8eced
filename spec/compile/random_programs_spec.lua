-- Seeded random programs give the same results, gradients and side effects compiled as eagerly.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local random_program = require("spec.support.random_program")
local ty = require("tycho")

-- TYCHO_TEST_PROGRAMS=FIRST-LAST runs other seeds.
local first, last = (os.getenv("TYCHO_TEST_PROGRAMS") or ""):match("(%d+)-(%d+)")

devices.each("compiled random programs", function(device)
  local count = device == "cpu" and 400 or 12
  for seed = tonumber(first) or 1, tonumber(last) or count do
    it("agree with eager ones for seed " .. seed, function()
      local program = random_program.new(seed)
      local eager, compiled = program:instance(device), program:instance(device)
      local step = ty.compile(compiled.run)
      for call = 1, 3 do
        ty.manual_seed(seed + call)
        local wanted = eager.observe(eager.run(program:arguments(device)))
        ty.manual_seed(seed + call)
        local got = compiled.observe(step(program:arguments(device)))
        assert.equal(#wanted, #got)
        for i = 1, #wanted do
          expect.close(
            wanted[i],
            got[i],
            1e-8,
            ("value %d of call %d of\n%s\n"):format(i, call, program.source)
          )
        end
      end
      assert.is_true(step:recording_count() <= 2, step:explain())
    end)
  end
end)
