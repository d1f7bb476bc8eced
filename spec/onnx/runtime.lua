-- ONNX Runtime and onnx.checker as references, in the Python process that serves PyTorch.
local busted = require("busted")
local torch = require("spec.support.torch")

local runtime = {}

function runtime.it(title, body)
  if torch.available() and not pcall(torch.eval, "import onnx, onnxruntime") then
    busted.pending(title .. ": TYCHO_PYTHON lacks onnx or onnxruntime")
  else
    torch.it(title, body)
  end
end

-- Checks the file, with strict shape inference, and returns the list of its outputs for each list of inputs.
function runtime.run(path, ...)
  return torch.eval(
    [[
import onnx, onnxruntime
onnx.checker.check_model(path, full_check=True)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
session = onnxruntime.InferenceSession(path, options)
results = []
for inputs in calls:
    feed = dict(zip([value.name for value in session.get_inputs()], [x.detach().numpy() for x in inputs]))
    results.append([torch.from_numpy(y) for y in session.run(None, feed)])
tuple(results)]],
    { path = path, calls = { ... } }
  )
end

-- Writes a model given in ONNX's text syntax.
function runtime.write(path, text)
  torch.eval(
    "import onnx, onnx.parser\nonnx.save(onnx.parser.parse_model(text), path)",
    { path = path, text = text }
  )
  return path
end

return runtime
