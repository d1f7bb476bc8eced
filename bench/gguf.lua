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
parser:option("--prompt", "Its length.", "512", tonumber)
parser:option("--runs", "An odd number.", "3", tonumber)
parser:flag("--peer", "Also run $LLAMA_BENCH, or llama-bench.")
for name, only in pairs({ device = "cpu", ["batch-scale"] = "1", ["width-scale"] = "1" }) do
  parser:option("--" .. name):choices({ only }):hidden(true) -- tool/bench gives these to every script
end
local options = parser:parse()

local function report(system, name, work, times)
  local row = results.row(("%s-%s"):format(name, work), "cpu", "generate", times)
  row.system = system
  print(results.encode(row))
  io.stdout:flush()
end

local function time_tycho(name, path)
  local model, prompt = ty.models.from_pretrained(path), {}
  for i = 1, options.prompt do
    prompt[i] = math.random(model.config.vocab_size)
  end
  ---Microseconds up to the first new token, and from there to the last.
  local function generate(ids, count)
    local start, times = timer.now(), {}
    local function on_token()
      times[#times + 1] = timer.now()
    end
    model:generate(ids, { max_new_tokens = count, do_sample = false, eos_token_id = {}, on_token = on_token })
    return (times[1] - start) * 1e6, (times[count] - times[1]) * 1e6
  end
  local decode, read = {}, {}
  generate({ 1 }, 8) -- which compiles the step
  for i = 1, options.runs do
    decode[i] = select(2, generate({ 1 }, options.tokens + 1)) / options.tokens
  end
  report("tycho", name, "decode", decode)
  generate(prompt, 1)
  for i = 1, options.runs do
    read[i] = generate(prompt, 1) / #prompt
  end
  report("tycho", name, "prompt", read)
end

local function time_peer(name, path)
  local command = ("%s -m '%s' -t %d -p %d -n %d -r %d -o jsonl"):format(
    os.getenv("LLAMA_BENCH") or "llama-bench",
    path:gsub("'", [['\'']]),
    ty.get_num_threads(),
    options.prompt,
    options.tokens,
    options.runs
  )
  local child, count = assert(io.popen(command)), 0
  for line in child:lines() do
    local result, times = json.decode(line), {}
    for i, nanoseconds in ipairs(result.samples_ns) do
      times[i] = nanoseconds / 1000 / (result.n_prompt + result.n_gen)
    end
    report("llama.cpp", name, result.n_gen > 0 and "decode" or "prompt", times)
    count = count + 1
  end
  child:close()
  assert(count == 2, "llama-bench failed; LLAMA_BENCH gives its path")
end

local function time_both(name, path)
  ty.scope(time_tycho, name, path)
  collectgarbage()
  ty.empty_cache()
  if options.peer then
    time_peer(name, path)
  end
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
