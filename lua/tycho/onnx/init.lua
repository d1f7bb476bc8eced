---Models in and out of ONNX files.
local Source = require("tycho.files.source")
local check = require("tycho.check")

local onnx = {}

local load_arguments = check.signature("ty.onnx.load", "path * device?")

---Loads a model as a module in evaluation mode, which takes the graph's inputs and returns its outputs, in
---order. Indices in those tensors count from 0, as the graph's own do.
---@overload fun(path: string, options?: { device?: string }): tycho.onnx.Model
function onnx.load(...)
  local args = load_arguments(...)
  check.type("ty.onnx.load: the path", args.path, "string")
  local model = require("tycho.onnx.model")(Source.open(args.path)):eval()
  return args.device and model:to(args.device) or model
end

---Traces a module, or a function of tensors, in evaluation mode and writes it as an ONNX file whose batch size is
---open. The file takes and returns the very tensors that the model does.
---
---    ty.onnx.export(ty.nn.Linear(4, 2), { ty.randn(1, 4) }, "linear.onnx")
---@param ... any model, inputs, path, { batch_dim, input_names, output_names, external_data }
---@overload fun(model: any, inputs: any[], path: string, options?: { batch_dim?: integer|false|(integer|false)[], input_names?: string[], output_names?: string[], external_data?: boolean })
function onnx.export(...)
  require("tycho.onnx.export")(...)
end

---The names of the ONNX operators that `load` runs, sorted.
---@param ... nil
---@return string[]
function onnx.operators(...)
  check.that(select("#", ...) == 0, "ty.onnx.operators: the number of arguments", "0", select("#", ...))
  local names = {}
  for name in pairs(require("tycho.onnx.operators")) do
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

return onnx
