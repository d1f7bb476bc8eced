-- Each of the benchmark's models, at a small size, takes the same 20 steps compiled as eagerly.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local workloads = require("bench.workloads")

local sizes = {
  mlp = { batch_scale = 1 / 4, width_scale = 1 / 4 },
  convnet = { batch_scale = 1 / 16, width_scale = 1 / 4 },
  lstm = { batch_scale = 1 / 32, width_scale = 1 / 16 },
  minigpt = { batch_scale = 1 / 6, width_scale = 1 / 2 },
  gpt2 = { batch_scale = 1 / 8, width_scale = 1 / 6 },
  resnet50 = { batch_scale = 1 / 16 },
  decode = { width_scale = 1 / 12 },
}
-- Fusion changes the order of sums. In bfloat16 that moves roundings, and training carries them on.
local in_half_precision = { minigpt = true, gpt2 = true, resnet50 = true }

devices.each("compiled workloads", function(device)
  local function losses(name, compile)
    ty.manual_seed(1)
    local step, x, y = workloads.make(name, setmetatable({ device = device }, { __index = sizes[name] }))
    local list = {}
    step = compile and ty.compile(step) or step
    for i = 1, 20 do
      list[i] = step(x, y):sum():item()
    end
    return list, step
  end

  for _, name in ipairs(workloads.names) do
    if sizes[name] and not (device == "cpu" and workloads.gpu_only[name]) then
      it("agree with eager " .. name, function()
        local compiled, step = losses(name, true)
        expect.close(
          losses(name, false),
          compiled,
          device ~= "cpu" and in_half_precision[name] and 2e-2 or 1e-4
        )
        assert.equal(1, step:recording_count())
      end)
    end
  end
end)
