local cases = require("spec.onnx.cases")
local devices = require("spec.support.devices")
local ty = require("tycho")

local folders = cases.list()

if #folders == 0 then
  return pending("the standard's cases: libonnx-testdata is not installed")
end

devices.each("the ONNX standard's cases", function(device)
  it("give the expected numbers or are refused", function()
    local counts, failures = { passed = 0, refused = 0, random = 0, failed = 0 }, {}
    for _, folder in ipairs(folders) do
      local verdict, why = cases.run(folder, device)
      counts[verdict] = counts[verdict] + 1
      failures[#failures + 1] = verdict == "failed" and folder .. ": " .. why or nil
    end
    assert.same({}, failures)
    assert.is_true(counts.passed >= 0.92 * #folders, ("only %d of %d pass"):format(counts.passed, #folders))
  end)

  it(
    "give the same through ty.compile, unless they take a size or a branch from an input's values",
    function()
      local compiled, failures = 0, {}
      for _, folder in ipairs(folders) do
        local verdict, why = cases.run(folder, device, ty.compile)
        compiled = compiled + (verdict == "passed" and 1 or 0)
        if verdict == "failed" and not why:find("inside a compiled function") then
          failures[#failures + 1] = folder .. ": " .. why
        end
      end
      assert.same({}, failures)
      assert.is_true(compiled >= 0.7 * #folders, ("only %d of %d compile"):format(compiled, #folders))
    end
  )
end)
