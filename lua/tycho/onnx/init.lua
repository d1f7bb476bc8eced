---Models in and out of ONNX files.
local Source = require("tycho.files.source")
local check = require("tycho.check")

local onnx = {}

local load_arguments = check.signature("ty.onnx.load", "path * device? check_sizes?", { check_sizes = true })

---Loads a model as a module in evaluation mode, which takes the graph's inputs and returns its outputs, in
---order. Indices in those tensors count from 0, as the graph's own do.
---
---    local model = ty.onnx.load("model.onnx")
---@overload fun(path: string, options?: { device?: string, check_sizes?: boolean }): tycho.onnx.Model
function onnx.load(...)
  local args = load_arguments(...)
  check.type("ty.onnx.load: the path", args.path, "string")
  check.type("ty.onnx.load: check_sizes", args.check_sizes, "boolean")
  local model = require("tycho.onnx.model")(Source.open(args.path), args.check_sizes):eval()
  return args.device and model:to(args.device) or model
end

---Traces a module, or a function of tensors, in evaluation mode and writes it as an ONNX file whose batch size, or
---whose `dynamic_axes`, stay open. The file takes and returns the very tensors that the model does.
---
---    ty.onnx.export(ty.nn.Linear(4, 2), { ty.randn(1, 4) }, "linear.onnx")
---@param ... any model, inputs, path, { batch_dim, dynamic_axes, ranges, input_names, output_names, external_data }
---@overload fun(model: any, inputs: any[], path: string, options?: { batch_dim?: integer|false|(integer|false)[], dynamic_axes?: table<string, table>, ranges?: table<string, integer[]>, input_names?: string[], output_names?: string[], external_data?: boolean })
function onnx.export(...)
  require("tycho.onnx.export")(...)
end

---Exports a text encoder, an embedder or a decoder of `ty.models` for any batch and length, with the inputs that
---Hugging Face's tokenizers give, so its ids count from 0. A decoder takes and returns its KV cache.
---
---    local model = ty.models.from_config({ model_type = "gpt2", n_layer = 1, n_embd = 24, vocab_size = 99 })
---    ty.onnx.export_pretrained(model, "decoder.onnx")
---@param ... any model, path, { external_data }
---@overload fun(model: any, path: string, options?: { external_data?: boolean })
function onnx.export_pretrained(...)
  require("tycho.onnx.export.pretrained")(...)
end

---Whether the caller is being traced by `export`. A shortcut that some sizes take must then be left out.
---
---    local skips_mask = not ty.onnx.is_in_onnx_export()
---@param ... nil
---@return boolean
function onnx.is_in_onnx_export(...)
  check.no_more("ty.onnx.is_in_onnx_export", ...)
  return require("tycho.recording").is_export()
end

---The names of the ONNX operators that `load` runs, sorted.
---
---    table.concat(ty.onnx.operators(), " ")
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
