local devices = require("spec.support.devices")
local launcher = require("spec.dist.launcher")

if not launcher.is_missing() then
  devices.each("DataParallel", function(device)
    for _, ranks in ipairs(launcher.sizes(device)) do
      launcher.cases("spec.dist.training_cases", ranks, device)
    end
  end)
end
