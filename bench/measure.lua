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
parser:flag("--explain")
parser:flag("--data-parallel")
local options = parser:parse()

local device, now = options.device, timer.now
if options.data_parallel then
  ty.dist.init()
end
ty.manual_seed(1)
ty.set_tf32(device ~= "cpu")
local eager, x, y = workloads.make(options.workload, options)
local step = options.mode == "compile" and ty.compile(eager) or eager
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

local first = seconds_for(1)
seconds_for(3)
local count = math.max(3, math.floor(0.2 / (seconds_for(3) / 3)))
count = options.data_parallel and ty.dist.broadcast(count) or count
local windows = {}
for i = 1, 7 do
  windows[i] = seconds_for(count) / count * 1e6
end

local row = results.row(options.workload, device, options.mode, windows)
row.first_step_s, row.system = first, "tycho"
row.peak_mib = device ~= "cpu" and math.floor(ty.memory_stats(device).peak / 2 ^ 20) or nil
local result = step(x, y):sum():item()
assert(math.abs(result) < math.huge, "the step's result is not finite")
local report = options.data_parallel and ty.dist.print or print
report(results.encode(row))

if options.explain then
  if options.mode == "compile" then
    report(step:explain())
  end
  report(ty.profile(step, x, y):table({ by = "kernel", limit = 60 }))
end
