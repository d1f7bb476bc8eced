-- run_cases.lua MODULE DEVICE: what each rank runs for launcher.cases.
local dist = require("tycho").dist

for _, case in ipairs(require(arg[1])) do
  local ok, message = xpcall(case[2], debug.traceback, arg[2])
  if not ok then
    print(("FAILED on rank %d: %s: %s"):format(dist.rank(), case[1], message))
    io.stdout:flush()
  end
  if dist.all_reduce(ok, "min") then
    dist.print("passed: " .. case[1])
  end
end
