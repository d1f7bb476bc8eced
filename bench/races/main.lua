---The command behind `tool/bench races`: whole processes, timed from their start to the result that they print.
local argparse = require("argparse")
local json = require("cjson")
local timer = require("tycho.monitor.timer")

local folder = arg[0]:match("^(.*)/") or "."
local CACHES = { "TYCHO_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH" }
local RACES = { { name = "fashion", least = 0.94 }, { name = "shakespeare", most = 1.47 } }

local parser =
  argparse("tool/bench races", "Times each race with empty caches, and again with those it left.")
parser:option("--fashion", "A folder with Fashion-MNIST's four .gz files: runs that race.")
parser:option("--shakespeare", "Tiny Shakespeare's text file: runs that race.")
parser:flag("--peers", "Also run PyTorch, and print ratios.")
parser:option("--peer-modes", "PyTorch's modes.", "eager,graph,compile,compile+graph")
parser:option("--seed", "Of the weights and the batches.", "1", tonumber)
local options = parser:parse()
if not (options.fashion or options.shakespeare) then
  parser:error("name the data of a race")
end

---@return string
local function quoted(word)
  return "'" .. tostring(word):gsub("'", [['\'']]) .. "'"
end

---@param words (string|number)[]
---@return number seconds
---@return number? result
local function run(words, caches)
  local command = {}
  for _, name in ipairs(CACHES) do
    command[#command + 1] = name .. "=" .. quoted(caches)
  end
  for _, word in ipairs(words) do
    command[#command + 1] = quoted(word)
  end
  local start = timer.now()
  local child = assert(io.popen(table.concat(command, " ")))
  local result = tonumber(child:read())
  local seconds = timer.now() - start
  child:close()
  return seconds, result
end

local has_failed = false

---The seconds with cold and with warm caches, of the runs that reach the target.
---@return table<string, number>
local function compete(race, system, mode, words)
  local caches, times = os.tmpname(), {}
  os.remove(caches)
  for _, state in ipairs({ "cold", "warm" }) do
    local seconds, result = run(words, caches)
    local is_reached = result ~= nil and result >= (race.least or 0) and result <= (race.most or math.huge)
    local row =
      '{"race": "%s", "system": "%s", "mode": %s, "caches": "%s", "seconds": %.2f, "result": %s, "reached": %s}'
    local shown = result and result == result and ("%.4f"):format(result) or "null"
    print(row:format(race.name, system, json.encode(mode), state, seconds, shown, is_reached))
    io.stdout:flush()
    times[state], has_failed = is_reached and seconds or nil, has_failed or not is_reached
  end
  os.execute("rm -rf " .. quoted(caches))
  return times
end

for _, race in ipairs(RACES) do
  local script, data = folder .. "/" .. race.name, options[race.name]
  local ours = data and compete(race, "tycho", "compile", { "luajit", script .. ".lua", data, options.seed })
  local best = {}
  for mode in (data and options.peers and options.peer_modes or ""):gmatch("[^,]+") do
    local words = { os.getenv("TYCHO_PYTHON") or "python3", script .. ".py", data, options.seed, mode }
    for state, seconds in pairs(compete(race, "pytorch", mode, words)) do
      best[state] = best[state] and best[state].seconds < seconds and best[state]
        or { seconds = seconds, mode = mode }
    end
  end
  for _, state in ipairs({ "cold", "warm" }) do
    local peer = best[state]
    if peer and ours[state] then
      local line = "%s, %s caches: %.2f s, against %.2f s in PyTorch's %s mode; a ratio of %.2f\n"
      io.stderr:write(
        line:format(race.name, state, ours[state], peer.seconds, peer.mode, peer.seconds / ours[state])
      )
    end
  end
end
os.exit(not has_failed)
