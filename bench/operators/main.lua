---The command behind `tool/bench operators`.
local argparse = require("argparse")
local sweep = require("bench.operators.sweep")

local parser = argparse("tool/bench operators", "Times single operators, and prints a JSON line for each.")
parser:argument("text", "Only the cases of bench/operators/cases.txt that hold this."):args("?")
parser:option("--device", "Where to run.", "cpu"):choices({ "cpu", "cuda" })
parser:flag("--peers", "Also run PyTorch, in $TYCHO_PYTHON or python3, and print ratios.")
parser:option("--window", "The seconds that a window takes.", "0.01", tonumber)
local options = parser:parse()

local cases = sweep.cases(options.device, options.text)
if #cases == 0 then
  parser:error(("no case holds '%s'"):format(options.text))
end
local runners = { sweep.tycho(options.device), options.peers and sweep.pytorch(options.device) or nil }
local rows = {}
for i, case in ipairs(cases) do
  local times = sweep.time(case, runners, options.window)
  rows[i] = { case = case.name, us = times[1], pytorch_us = times[2] }
  local peer = times[2] and (', "pytorch_us": %.2f'):format(times[2]) or ""
  print(('{"case": %q, "device": %q, "us": %.2f%s}'):format(case.name, options.device, times[1], peer))
  io.stdout:flush()
end
if options.peers then
  io.stderr:write("\n", sweep.summary(rows))
end
