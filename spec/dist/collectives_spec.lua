local devices = require("spec.support.devices")
local launcher = require("spec.dist.launcher")

devices.each("ty.dist with no launcher", function(device)
  for _, case in ipairs(require("spec.dist.collective_cases")) do
    it(case[1], function()
      case[2](device)
    end)
  end
end)

if not launcher.is_missing() then
  devices.each("ty.dist", function(device)
    for _, ranks in ipairs(launcher.sizes(device)) do
      launcher.cases("spec.dist.collective_cases", ranks, device)
    end
  end)
end
