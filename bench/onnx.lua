---Times a text encoder's ONNX file on the CPU, such as MiniLM's in float32 or int8. Run it with tool/run.
local argparse = require("argparse")
local results = require("bench.results")
local timer = require("tycho.monitor.timer")
local ty = require("tycho")

local SHAPES = { { 1, 16 }, { 8, 128 } }

local parser = argparse("onnx.lua", "Prints a JSON line for each shape of the input and each mode.")
parser:argument("path", "A model that takes input_ids, attention_mask and token_type_ids, in that order.")
parser:option("--runs", "An odd number.", "15", tonumber)
parser:flag("--peer", "Also times ONNX Runtime, in $TYCHO_PYTHON or python3.")
local options = parser:parse()

local function quoted(text)
  return "'" .. text:gsub("'", [['\'']]) .. "'"
end

local model = ty.onnx.load(options.path)
for _, shape in ipairs(SHAPES) do
  local name, ones = table.concat(shape, "x"), ty.ones(shape, { dtype = "int64" })
  local inputs = { ty.randint(1000, 20000, shape), ones, ones * 0 }
  for _, mode in ipairs({ "eager", "compile" }) do
    local run, times = mode == "compile" and ty.compile(model) or model, {}
    for i = -2, options.runs do
      local start = timer.now()
      ty.no_grad(run, unpack(inputs))
      times[math.max(i, 1)] = (timer.now() - start) * 1e6
    end
    local row = results.row(name, "cpu", mode, times)
    row.system = "tycho"
    print(results.encode(row))
  end
  io.stdout:flush()
  if options.peer then
    local python, script = os.getenv("TYCHO_PYTHON") or "python3", arg[0]:gsub("onnx%.lua$", "peer_onnx.py")
    local command = "%s %s %s %s %d %d"
    os.execute(
      command:format(
        quoted(python),
        quoted(script),
        quoted(options.path),
        name,
        ty.get_num_threads(),
        options.runs
      )
    )
  end
end
