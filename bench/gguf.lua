---Times a token and a prompt from GGUF files on the CPU, in Tycho and in llama.cpp, and prints their rows.
local argparse = require("argparse")
local gguf_files = require("bench.gguf_files")
local json = require("cjson")
local results = require("bench.results")
local timer = require("tycho.monitor.timer")
local ty = require("tycho")

local parser = argparse("gguf.lua")
parser:argument("model", "gguf135m, gguf1b, or the path of a file.")
parser:option("--types", "Of the files that are made.", "f16,q8_0,q4_0,q4_k_m")
parser:option("--folder", "Keep those files here, and use any that are there.")
parser:option("--tokens", "How many to decode.", "128", tonumber)
parser:option("--prompt", "Its length, or 0 for none.", "512", tonumber)
parser:option("--runs", "An odd number.", "3", tonumber)
parser:flag("--peer", "Also run $LLAMA_BENCH, or llama-bench.")
for name, only in pairs({ device = "cpu", ["batch-scale"] = "1", ["width-scale"] = "1" }) do
  parser:option("--" .. name):choices({ only }):hidden(true) -- tool/bench gives these to every script
end
local options = parser:parse()

---Microseconds up to the first new token, and from there to the last.
local function generate(model, ids, count)
  local start, times = timer.now(), {}
  local function on_token()
    times[#times + 1] = timer.now()
  end
  model:generate(ids, { max_new_tokens = count, do_sample = false, eos_token_id = {}, on_token = on_token })
  return (times[1] - start) * 1e6, (times[count] - times[1]) * 1e6
end

---Microseconds for a prompt or for new tokens, after a warm-up of its own.
local function run_peer(path, prompt, tokens)
  local command = ("%s -m '%s' -t %d -p %d -n %d -r 1 -o jsonl"):format(
    os.getenv("LLAMA_BENCH") or "llama-bench",
    path:gsub("'", [['\'']]),
    ty.get_num_threads(),
    prompt,
    tokens
  )
  local child = assert(io.popen(command))
  local line = child:read()
  child:close()
  return json.decode((assert(line, "llama-bench failed; LLAMA_BENCH gives its path"))).avg_ns / 1000
end

---The systems take turns, since the speed of a shared machine's memory drifts.
local function compare(workload, tokens, ours, theirs)
  local systems, times = { "tycho", options.peer and "llama.cpp" or nil }, { {}, {} }
  for run = 1, options.runs do
    times[1][run] = ours() / tokens
    times[2][run] = options.peer and theirs() / tokens
  end
  for i, system in ipairs(systems) do
    local row = results.row(workload, "cpu", "generate", times[i])
    row.system = system
    print(results.encode(row))
  end
  io.stdout:flush()
end

local function time_model(name, path)
  local model, prompt = ty.models.from_pretrained(path), {}
  generate(model, { 1 }, 8) -- which compiles the step
  compare(name .. "-decode", options.tokens, function()
    return (select(2, generate(model, { 1 }, options.tokens + 1)))
  end, function()
    return run_peer(path, 0, options.tokens)
  end)
  for i = 1, options.prompt do
    prompt[i] = math.random(model.config.vocab_size)
  end
  if #prompt > 0 then
    generate(model, prompt, 1)
    compare(name .. "-prompt", #prompt, function()
      return (generate(model, prompt, 1))
    end, function()
      return run_peer(path, #prompt, 0)
    end)
  end
end

local function time_both(name, path)
  ty.scope(time_model, name, path)
  collectgarbage()
  ty.empty_cache()
end

if not gguf_files.shapes[options.model] then
  return time_both(options.model:match("[^/]*$"), options.model)
end
for type_name in options.types:gmatch("[^,]+") do
  assert(gguf_files.types[type_name], "the types are f16, bf16, q8_0, q4_0 and q4_k_m")
  local name = options.model .. "-" .. type_name
  local stem = options.folder and options.folder .. "/" .. name or os.tmpname()
  local path = stem .. ".gguf"
  local ok, message = pcall(function()
    if not require("tycho.native").describe_path(path) then
      ty.scope(gguf_files.write, path, options.model, type_name)
    end
    time_both(name, path)
  end)
  if not options.folder then
    os.remove(stem)
    os.remove(path)
  end
  assert(ok, message)
end
