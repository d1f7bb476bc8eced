---The command behind tool/bench. Every measurement runs in a child process, so that none affects another.
local argparse = require("argparse")
local results = require("bench.results")
local timer = require("tycho.monitor.timer")
local workloads = require("bench.workloads")

local folder = arg[0]:match("^(.*)/") or "."
local JAX_WORKLOADS = { mlp = true, minigpt = true, gpt2 = true }
local GGUF_WORKLOADS = { gguf135m = true, gguf1b = true }
local STARTUP_RUNS = 3
local ONLY_AVX2 = "TYCHO_CPU_ISA=avx2 TYCHO_CPU_EXTENSIONS=none OPENBLAS_CORETYPE=Haswell ONEDNN_MAX_CPU_ISA=AVX2 "
  .. "ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 XLA_FLAGS=--xla_cpu_max_isa=AVX2 "
  .. "TORCHINDUCTOR_CPP_MARCH=x86-64-v3 "

---@param choices string
---@return fun(text: string): string[]?, string?
local function list_of(choices)
  return function(text)
    local list = {}
    for item in text:gmatch("[^,]+") do
      if not (" " .. choices .. " "):find(" " .. item .. " ", 1, true) then
        return nil, ("unknown mode '%s'; choose from %s"):format(item, choices)
      end
      list[#list + 1] = item
    end
    return list
  end
end

---@param text string
---@return number?, string?
local function positive(text)
  local number = tonumber(text)
  if number and number > 0 and number < math.huge then
    return number
  end
  return nil, ("'%s' is not a positive number"):format(text)
end

local parser = argparse("tool/bench", "Prints one JSON line for each workload and mode.")
parser:epilog(
  "`tool/bench operators` times single operators and `tool/bench races` whole programs; each has a --help."
)
parser
  :argument("workloads", "By default, all that suit the device, except those of GGUF files.")
  :args("*")
  :choices({ "gguf135m", "gguf1b", unpack(workloads.names) })
parser:option("--device", "Where to run.", "cpu"):choices({ "cpu", "cuda" })
parser:option("--modes", "Tycho's modes.", "eager,compile", list_of("eager compile"))
parser:flag("--peers", "Also run PyTorch and JAX, or for GGUF files llama.cpp, and print ratios.")
parser:option(
  "--peer-modes",
  "The peers' modes.",
  "eager,graph,compile,compile+graph,jax",
  list_of("eager graph compile compile+graph autotune+graph jax")
)
parser:option("--batch-scale", "Multiply each batch size.", "1", positive)
parser:option("--width-scale", "Multiply each model's width.", "1", positive)
parser:option(
  "--ranks",
  "Train with DataParallel on this many ranks, started by $MPIRUN or mpirun.",
  nil,
  positive
)
parser:flag("--sharded", "With --ranks: use ShardedDataParallel.")
parser:option("--memory-limit", "Give Tycho's step this many MiB of the device.", nil, positive)
parser:flag("--avx2", "Hold Tycho, the peers and their libraries to AVX2.")
parser:flag("--alternate", "Keep all of a workload's processes alive, and have them take turns at windows.")
parser:flag("--cold", "Start each process with empty kernel caches.")
parser:flag("--explain", "Print each of Tycho's steps: its plan, and the time of each kernel.")
parser
  :option(
    "--against",
    "Also run another checkout, or this one with NAME=VALUE set, and fail if this is slower."
  )
  :argname("<other>")
parser:option("--ratios", "Run nothing: print the ratios of a result file."):argname("<file>")
parser
  :option("--compare", "Run nothing: compare two result files, and fail on a slowdown.")
  :args(2)
  :argname({ "<before>", "<after>" })
parser:option("--tolerance", "The slowdown that --against and --compare let pass.", "0.05", positive)
local options = parser:parse()
if options.alternate and (options.against or options.ranks) then
  parser:error("--alternate does not go with --against or --ranks")
end

local python = os.getenv("TYCHO_PYTHON") or "python3"
---@type tycho.bench.Row[]
local rows = {}
---@type tycho.bench.Row[]
local baseline = {}
local failures = {}

---@param words string[]
---@return string
local function shell_command(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = "'" .. word:gsub("'", [['\'']]) .. "'"
  end
  local command = (options.avx2 and ONLY_AVX2 or "") .. table.concat(quoted, " ")
  if options.cold then
    local caches = "TYCHO_CACHE=$d TORCHINDUCTOR_CACHE_DIR=$d TRITON_CACHE_DIR=$d CUDA_CACHE_PATH=$d "
    return "(d=$(mktemp -d); trap 'rm -rf \"$d\"' EXIT; " .. caches .. command .. ")"
  end
  return command
end

---@param row tycho.bench.Row
local function report(row)
  row.batch_scale = options.batch_scale ~= 1 and options.batch_scale or nil
  row.width_scale = options.width_scale ~= 1 and options.width_scale or nil
  row.avx2 = options.avx2
  row.ranks = row.system == "tycho" and row.workload ~= "startup" and options.ranks or nil
  row.sharded = row.ranks and options.sharded
  row.limit_mib = row.system == "tycho" and options.memory_limit or nil
  rows[#rows + 1] = row
  print(results.encode(row))
  io.stdout:flush()
end

---With --alternate, for each process that waits: runs its next window, and says whether another follows.
---@type (fun(): boolean)[]
local waiting = {}

---Runs a measuring script, which prints rows, to its end or until it waits for a turn.
---@param system string
---@param workload string
---@param words string[] The interpreter, the script and any options of its own.
---@param take? fun(row: tycho.bench.Row) In place of `report`.
local function measure(system, workload, words, take)
  take = take or report
  for _, name in ipairs({ "device", "batch_scale", "width_scale" }) do
    words[#words + 1] = ("--%s=%s"):format(name:gsub("_", "-"), options[name])
  end
  words[#words + 1] = workload
  local command, fifo = shell_command(words), options.alternate and os.tmpname()
  if fifo then
    os.execute(("rm %s && mkfifo %s"):format(fifo, fifo))
    command = ("export TYCHO_BENCH_TURNS=1; %s <%s"):format(command, fifo)
  end
  -- Closing a pipe does not give the status in every build of LuaJIT.
  local child = assert(io.popen(command .. "; echo status $?"))
  local turns = fifo and assert(io.open(fifo, "w"))
  if fifo then
    os.remove(fifo)
  end
  local function follow()
    for line in child:lines() do
      local row = results.decode(line)
      if row then
        take(row)
      elseif line == "waiting" then
        return true
      elseif not line:match("status %d+$") then
        io.stderr:write(line, "\n")
      elseif not line:match("status 0$") then
        failures[#failures + 1] = ("%s in %s"):format(workload, system)
      end
    end
    child:close()
    return false
  end
  if follow() and turns then
    waiting[#waiting + 1] = function()
      turns:write("\n")
      turns:flush()
      return follow()
    end
  end
end

local function take_turns()
  while #waiting > 0 do
    local turn = table.remove(waiting, 1)
    os.execute("sleep 0.25") -- PyTorch's idle threads spin for 0.2 s, and would take cores from the next turn
    waiting[#waiting + 1] = turn() and turn or nil
  end
end

---Times whole processes, up to the line they print after their first step.
---@param system string
---@param words string[]
local function measure_startup(system, words)
  local times = {}
  for i = 1, STARTUP_RUNS do
    local start = timer.now()
    local child = assert(io.popen(shell_command(words)))
    local line = child:read()
    times[i] = (timer.now() - start) * 1e6
    child:close()
    if not tonumber(line) then
      failures[#failures + 1] = "startup in " .. system
      return
    end
  end
  local row = results.row("startup", options.device, "eager", times)
  row.system = system
  report(row)
end

---@param workload string
local function run_jax(workload)
  local words = { python, folder .. "/peer_jax.py" }
  local library = options.avx2 and os.tmpname()
  if library then
    os.execute(
      shell_command({ "cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, folder .. "/hide_avx512.c" })
    )
    words = { "env", "LD_PRELOAD=" .. library, unpack(words) }
  end
  measure("jax", workload, words)
  if library then
    os.remove(library)
  end
end

---@param workload string
local function run_peers(workload)
  local torch_modes = {}
  for _, mode in ipairs(options.peer_modes) do
    if mode ~= "jax" and (options.device == "cuda" or not mode:find("graph")) then
      torch_modes[#torch_modes + 1] = mode
    elseif mode == "jax" and JAX_WORKLOADS[workload] then
      run_jax(workload)
    end
  end
  if not options.alternate and #torch_modes > 0 then
    torch_modes = { table.concat(torch_modes, ",") }
  end
  for _, modes in ipairs(torch_modes) do
    measure("pytorch", workload, { python, folder .. "/peer_torch.py", "--modes", modes })
  end
end

---@param workload string
local function run_baseline(workload)
  local other = options.against
  local words = other:find("^[%a_][%w_]*=") and { "env", other, folder .. "/../tool/bench" }
    or { other .. "/tool/bench" }
  local usage = assert(io.popen(shell_command(words) .. " --help"))
  local text = usage:read("*a")
  usage:close()
  if text:find("{startup,", 1, true) and not text:gsub("[{}]", ","):find("," .. workload .. ",", 1, true) then
    return -- an older checkout lacks it
  end
  words[#words + 1] = "--modes=" .. table.concat(options.modes, ",")
  measure(other, workload, words, function(row)
    baseline[#baseline + 1] = row
  end)
end

---@param mode string
---@return string[]
local function tycho_command(mode)
  local words = {}
  for word in
    (options.ranks and ("%s -n %d"):format(os.getenv("MPIRUN") or "mpirun", options.ranks) or ""):gmatch(
      "%S+"
    )
  do
    words[#words + 1] = word
  end
  for _, word in ipairs({ "luajit", folder .. "/measure.lua", "--mode", mode }) do
    words[#words + 1] = word
  end
  words[#words + 1] = options.explain and "--explain" or nil
  words[#words + 1] = options.memory_limit and "--memory-limit=" .. options.memory_limit or nil
  words[#words + 1] = options.ranks
      and (options.sharded and "--wrapper=ShardedDataParallel" or "--wrapper=DataParallel")
    or nil
  return words
end

---@param workload string
local function run(workload)
  if options.against then
    run_baseline(workload)
  end
  if workload == "startup" then
    measure_startup("tycho", { "luajit", folder .. "/startup.lua", options.device })
    if options.peers then
      measure_startup("pytorch", { python, folder .. "/peer_startup.py", options.device })
    end
    return
  end
  if GGUF_WORKLOADS[workload] then
    return measure(
      "tycho or llama.cpp",
      workload,
      { "luajit", folder .. "/gguf.lua", options.peers and "--peer" or nil }
    )
  end
  for _, mode in ipairs(options.modes) do
    if mode == "eager" or workload ~= "dispatch" then
      measure("tycho", workload, tycho_command(mode))
    end
  end
  if options.peers and not workloads.without_peer[workload] then
    run_peers(workload)
  end
  take_turns()
end

---@param path string
---@return tycho.bench.Row[]
local function read(path)
  local list, message = results.read(path)
  return list or parser:error(message)
end

if options.compare then
  local text, ok = results.compare(read(options.compare[1]), read(options.compare[2]), options.tolerance)
  io.write(text)
  os.exit(ok)
elseif options.ratios then
  io.write(results.ratios(read(options.ratios)))
  os.exit(true)
end

local chosen = #options.workloads > 0
for _, workload in ipairs(chosen and options.workloads or workloads.names) do
  local unsuited = options.device == "cuda" and workloads.cpu_only or workloads.gpu_only
  if chosen or not workloads.on_request[workload] and not unsuited[workload] then
    run(workload)
  end
end
if options.peers then
  io.stderr:write("\n", results.ratios(rows))
end
if options.against then
  local text, ok = results.compare(baseline, rows, options.tolerance)
  io.stderr:write("\n", text)
  failures[#failures + 1] = not ok and "the comparison with " .. options.against or nil
end
if #failures > 0 then
  io.stderr:write("failed: ", table.concat(failures, ", "), "\n")
  os.exit(false)
end
