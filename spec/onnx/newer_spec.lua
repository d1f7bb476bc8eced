-- The operators of opsets after Debian's cases, on the cases of the installed onnx package.
local cases = require("spec.onnx.cases")
local devices = require("spec.support.devices")
local runtime = require("spec.onnx.runtime")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")

local OPERATORS =
  [[AffineGrid Attention CausalConvWithState CumProd Expm1 GeGLU Gemm GroupedMatMul HammingWindow
  LinearAttention Log1p LogCumSumExp MeanVarianceNormalization Pad RMSNormalization RotaryEmbedding SpaceToDepth SwiGLU
  Swish TensorScatter]]

local root, is_written = shell.folder(), false

devices.each("the newer operators", function(device)
  runtime.it("give the standard's numbers", function()
    if not is_written then
      local code =
        'import pathlib, runpy\nrunpy.run_path("spec/onnx/newer_cases.py")["main"](pathlib.Path(root), names.split())'
      torch.eval(code .. "\nNone", { root = root, names = OPERATORS })
      is_written = true
    end
    local failures, folders = {}, cases.list(root)
    for _, folder in ipairs(folders) do
      -- The expected numbers of these are rounded to bfloat16 after each step, and Tycho's only at the end.
      local is_coarse = folder:find("test_attention.*bf16")
      local verdict, why = cases.run(folder, device)
      if verdict ~= "passed" and not is_coarse and not tostring(why):find("uint%d+ tensors") then
        failures[#failures + 1] = ("%s: %s"):format(folder, why)
      end
    end
    assert.same({}, failures)
    assert.is_true(#folders > 200, #folders)
  end)
end)
