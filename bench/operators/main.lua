---The command behind `tool/bench operators`.
local argparse = require("argparse")
local draw = require("bench.operators.draw")
local sweep = require("bench.operators.sweep")

local parser = argparse("tool/bench operators", "Times single operators, and prints a JSON line for each.")
parser:argument("text", "Only the cases that hold this."):args("?")
parser:option("--device", "Where to run.", "cpu"):choices({ "cpu", "cuda" })
parser:flag("--peers", "Also run PyTorch, in $TYCHO_PYTHON or python3, and print ratios.")
parser:option("--random", "Draw this many cases, in place of those of cases.txt.", nil, tonumber)
parser:option("--seed", "Of those draws.", "1", tonumber)
parser:option("--window", "The seconds that a window takes.", "0.004", tonumber)
parser:option("--rounds", "How often to go through the cases. Each keeps its best.", "5", tonumber)
local options = parser:parse()

if not (options.rounds >= 1 and options.rounds % 1 == 0 and options.window > 0 and options.window < 60) then
  parser:error("--rounds must be a whole number from 1, and --window between 0 and 60")
end
if options.random and not (options.random >= 1 and options.random <= 5000 and options.random % 1 == 0) then
  parser:error("--random must be a whole number from 1 to 5000")
end
local runners = { sweep.tycho(options.device), options.peers and sweep.pytorch(options.device) or nil }
local cases = options.random
    and sweep.drawn_cases(draw(options.device, options.seed), options.random, runners, options.text)
  or sweep.cases(options.device, options.text)
if #cases == 0 then
  parser:error(("no case holds '%s'"):format(options.text))
end
local rows = {}
for round = 1, options.rounds do
  for i, case in ipairs(cases) do
    local times, row = sweep.time(case, runners, options.window), rows[i] or { case = case.name }
    row.us = math.min(times[1], row.us or math.huge)
    row.pytorch_us = times[2] and math.min(times[2], row.pytorch_us or math.huge)
    rows[i] = row
    if round == options.rounds then
      local peer = row.pytorch_us and (', "pytorch_us": %.2f'):format(row.pytorch_us) or ""
      print(('{"case": %q, "device": %q, "us": %.2f%s}'):format(case.name, options.device, row.us, peer))
      io.stdout:flush()
    end
  end
end
if options.peers then
  io.stderr:write("\n", sweep.summary(rows))
end
