---Every ONNX operator that Tycho runs, by name.
for _, family in ipairs({
  "control",
  "elementwise",
  "indexing",
  "layers",
  "making",
  "quantized",
  "recurrent",
  "reductions",
  "resampling",
  "shapes",
  "transformers",
  "windows",
}) do
  require("tycho.onnx.operators." .. family)
end

return require("tycho.onnx.operators.define").all
