-- Runs a group of specs once on each device. TYCHO_TEST_DEVICES=cpu or =cuda narrows the choice.
local busted = require("busted")
local ty = require("tycho")

local devices = {}

local wanted = os.getenv("TYCHO_TEST_DEVICES") or "cpu,cuda"

-- Defines `body(device)` for the GPU alone, or reports a skip.
function devices.gpu(title, body)
  if not wanted:find("cuda") then
    return
  elseif ty.best_device() == "cpu" then
    busted.pending(title .. " on cuda: no GPU")
  else
    busted.describe(title .. " on cuda:0", function()
      body("cuda:0")
    end)
  end
end

-- A function from sizes to normal draws on the device.
function devices.randn(device, dtype)
  return function(...)
    return ty.randn({ ... }, { device = device, dtype = dtype })
  end
end

function devices.each(title, body)
  if wanted:find("cpu") then
    busted.describe(title .. " on cpu", function()
      body("cpu")
    end)
  end
  devices.gpu(title, body)
end

return devices
