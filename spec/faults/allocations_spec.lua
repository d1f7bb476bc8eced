local devices = require("spec.support.devices")
local shell = require("spec.support.shell")

local folder = shell.folder()
local library, journal = folder .. "/failing_malloc.so", folder .. "/journal"

if os.getenv("TYCHO_SANITIZE") then
  return pending("failing allocations: a sanitizer has its own malloc")
end
local built, status = shell.run(
  ("%s -D_GNU_SOURCE -shared -fPIC spec/faults/failing_malloc.c -o %s"):format(shell.CC, shell.quote(library))
)
assert(status == 0, built)

devices.each("when an allocation fails, the error can be caught and training goes on, in", function(device)
  -- Every allocation with TYCHO_TEST_THOROUGH; otherwise those of one model, and a share of the others.
  local function stride(usual)
    return os.getenv("TYCHO_TEST_THOROUGH") and 1 or device == "cpu" and usual or 3 * usual
  end

  for _, case in ipairs({
    "convnet eager later lasting 1",
    ("convnet eager %s once %d"):format(device == "cpu" and "cold" or "first", stride(7)),
    "convnet compiled first once " .. stride(11),
    "checkpointed eager later once " .. stride(1),
    "lstm eager later once " .. stride(5),
    "lstm compiled first lasting " .. stride(23),
    "transformer eager first lasting " .. stride(17),
    "transformer compiled first once " .. stride(41),
  }) do
    it(case, function()
      local command = "LD_PRELOAD=%s OMP_NUM_THREADS=1 luajit spec/faults/failing_steps.lua %s %s %s"
      local output, ended =
        shell.run(command:format(shell.quote(library), shell.quote(journal), device, case))
      assert.equal(0, ended, shell.read(journal):match("[^\n]*") .. ": " .. output)
      assert.is_true(tonumber(output:match("(%d+) errors")) > 0, output)
    end)
  end
end)
