-- A published model against ONNX Runtime. TYCHO_TEST_MODELS must name it, since it has to be downloaded.
local devices = require("spec.support.devices")
local runtime = require("spec.onnx.runtime")
local ty = require("tycho")

local name = "Xenova/all-MiniLM-L6-v2"
if not (os.getenv("TYCHO_TEST_MODELS") or ""):find(name, 1, true) then
  return pending("MiniLM: add " .. name .. " to TYCHO_TEST_MODELS")
end

devices.each(name, function(device)
  runtime.it("gives ONNX Runtime's embeddings within 1e-4, eagerly and compiled, with padding", function()
    local path = ty.hub.download(name, "onnx/model.onnx")
    local model = ty.onnx.load(path, { device = device })
    local compiled = ty.compile(model)
    ty.manual_seed(1)
    for _, shape in ipairs({ { 1, 9 }, { 3, 150 } }) do
      local ids = ty.randint(1000, 30000, shape)
      local mask = ty.range(1, shape[2]):le(ty.randint(2, shape[2], { shape[1], 1 })):long()
      local wanted = runtime.run(path, { ids, mask, ids * 0 })[1]
      for _, run in ipairs({ model, compiled }) do
        local got = ty.no_grad(run, ids:to(device), mask:to(device), ids:to(device) * 0)
        local furthest = (got:cpu() - wanted):abs():max():item()
        assert.is_true(furthest < 1e-4, tostring(furthest))
      end
    end
  end)
end)
