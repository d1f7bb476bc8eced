---How much of a loader's work hides behind a busy GPU. Run it with tool/run.
local json = require("cjson")
local ty = require("tycho")

local device, BATCH_SIZE, BATCHES = arg[1] or "cuda", 32, 100

local images = ty.rand(2 * BATCH_SIZE, 3, 224, 224)
local sampler = ty.data.WeightedRandomSampler(ty.ones(#images), BATCH_SIZE * BATCHES)
local side = device == "cpu" and 256 or 4096
local weights = ty.randn({ side, side }, { device = device })
local resident = images:narrow(1, 1, BATCH_SIZE):to(device)

---@param x tycho.Tensor
local function compute(x)
  weights:matmul(weights):add_(x:sum())
end

---@param to? string
---@return fun(): tycho.Tensor?
local function batches(to)
  return ty.data
    .Loader(ty.data.TensorDataset(images), { batch_size = BATCH_SIZE, sampler = sampler, device = to })
    :iter()
end

local ways = {
  compute_alone_ms = function()
    for _ = 1, BATCHES do
      compute(resident)
    end
  end,
  loader_alone_ms = function()
    for x in batches(device) do
      x:sum()
    end
  end,
  together_ms = function()
    for x in batches(device) do
      compute(x)
    end
  end,
  copied_by_hand_ms = function()
    for x in batches() do
      compute(x:to(device))
    end
  end,
}

local row = { batch_mb = resident:numel() * 4 / 1e6 }
for name, run in pairs(ways) do
  for _ = 1, 2 do -- the first time fills the caches
    ty.synchronize(device)
    local timer = ty.timer()
    run()
    ty.synchronize(device)
    row[name] = timer:stop() / BATCHES * 1e3
  end
end
row.peak_mib = ty.memory_stats(device).peak / 2 ^ 20
row.host_peak_mib = io.open("/proc/self/status"):read("*a"):match("VmHWM:%s*(%d+)") / 1024
print(json.encode(row))
