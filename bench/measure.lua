---Times one workload in one mode, by the peers' method, and prints its row.
local argparse = require("argparse")
local results = require("bench.results")
local timer = require("tycho.monitor.timer")
local ty = require("tycho")
local workloads = require("bench.workloads")

local parser = argparse("measure.lua")
parser:argument("workload")
parser:option("--device", nil, "cpu")
parser:option("--mode", nil, "eager")
parser:option("--batch-scale", nil, "1", tonumber)
parser:option("--width-scale", nil, "1", tonumber)
parser:option("--memory-limit", nil, nil, tonumber)
parser:flag("--explain")
parser:option("--wrapper")
local options = parser:parse()

local device, now = options.device, timer.now
if options.wrapper then
  ty.dist.init()
end
ty.manual_seed(1)
ty.set_tf32(device ~= "cpu")
local eager, x, y = workloads.make(options.workload, options)
local step = options.mode == "compile" and ty.compile(eager) or eager
ty.empty_cache(device)
ty.set_memory_limit(device, options.memory_limit and math.floor(options.memory_limit * 2 ^ 20))
ty.reset_peak_memory_stats(device)
ty.synchronize(device)

---@param count integer
---@return number
local function seconds_for(count)
  local start = now()
  for _ = 1, count do
    step(x, y)
  end
  ty.synchronize(device)
  return now() - start
end

local function peak_mib()
  return device ~= "cpu" and math.floor(ty.memory_stats(device).peak / 2 ^ 20) or nil
end

local function time_windows()
  local first = seconds_for(1)
  seconds_for(3)
  local count = math.max(3, math.floor(0.2 / (seconds_for(3) / 3)))
  count = options.wrapper and ty.dist.broadcast(count) or count
  local windows = {}
  for i = 1, 7 do
    if os.getenv("TYCHO_BENCH_TURNS") then
      print("waiting")
      io.stdout:flush()
      assert(io.read())
    end
    windows[i] = seconds_for(count) / count * 1e6
  end
  local row = results.row(options.workload, device, options.mode, windows)
  row.first_step_s, row.peak_mib = first, peak_mib()
  local bytes = workloads.weight_bytes[options.workload]
  row.weights_gb_s = bytes and math.floor(bytes / row.us / 1e3)
  return row
end

-- Three passes over the lengths. Then some of them again, each as the only shape of a function of its own.
local function time_lengths()
  local ids, batches, passes = assert(x), {}, {}
  for i = 1, 100 do
    batches[i] = ids:narrow(2, 1, 20 + i * 37 % 100):contiguous()
  end
  for pass = 1, 3 do
    local start = now()
    for _, batch in ipairs(batches) do
      step(batch, y)
    end
    ty.synchronize(device)
    passes[pass] = (now() - start) / #batches * 1e6
  end
  local row = results.row(options.workload, device, options.mode, { unpack(passes) })
  row.us, row.later_us = (passes[1] + passes[2] + passes[3]) / 3, (passes[2] + passes[3]) / 2
  row.peak_mib = peak_mib()
  for _, length in ipairs(options.mode == "compile" and { 36, 70, 103, 119 } or {}) do
    x, step = ids:narrow(2, 1, length):contiguous(), ty.compile(eager)
    collectgarbage()
    ty.reset_peak_memory_stats(device)
    seconds_for(3)
    row.alone_us = (row.alone_us or 0) + (length < 119 and seconds_for(30) / 90 * 1e6 or 0)
    row.alone_mib = peak_mib()
  end
  return row
end

local row = options.workload == "ragged" and time_lengths() or time_windows()
row.system = "tycho"
local outcome = step(x, y)
for _, result in pairs(ty.is_tensor(outcome) and { outcome } or outcome) do
  assert(math.abs(result:sum():item()) < math.huge, "the step's result is not finite")
end
local report = options.wrapper and ty.dist.print or print
report(results.encode(row))

if options.explain then
  if options.mode == "compile" then
    report(step:explain())
  end
  report(ty.profile(step, x, y):table({ by = "kernel", limit = 60 }))
end
