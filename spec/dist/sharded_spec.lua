local devices = require("spec.support.devices")
local launcher = require("spec.dist.launcher")

if not launcher.is_missing() then
  devices.each("ShardedDataParallel", function(device)
    for i, ranks in ipairs(launcher.sizes(device)) do
      -- Further sizes run the cases that are about ranks: their weights, their memory, and uneven work.
      launcher.cases("spec.dist.sharded_cases", ranks, device, i > 1 and "rank" or nil)
    end
  end)
end
