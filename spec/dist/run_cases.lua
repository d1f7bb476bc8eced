-- run_cases.lua MODULE DEVICE [PATTERN]: what each rank runs for launcher.cases.
local dist = require("tycho").dist

local function run(title, body)
  local ok, message = xpcall(body, debug.traceback, arg[2])
  if not ok then
    print(("FAILED on rank %d: %s: %s"):format(dist.rank(), title, message))
    io.stdout:flush()
  end
  if dist.all_reduce(ok, "min") then
    dist.print("passed: " .. title)
  end
end

for _, case in ipairs(require(arg[1])) do
  if case[1]:find(arg[3] or "") then
    run(unpack(case))
  end
end
