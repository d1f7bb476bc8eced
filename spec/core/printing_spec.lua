local devices = require("spec.support.devices")
local ty = require("tycho")

describe("printing", function()
  it("lines up a matrix, and names its dtype and shape", function()
    local x = ty.tensor({ { 1.5, -20 }, { 0.25, 3 } }, { requires_grad = true })
    assert.equal(
      "{{  1.5000, -20.0000},\n {  0.2500,   3.0000}}\n(float32[2, 2], requires_grad)",
      tostring(x)
    )
  end)

  it("keeps small tensors on one line", function()
    assert.equal("2.5000 (float32[])", tostring(ty.tensor(2.5)))
    assert.equal("{1, 2} (float32[2])", tostring(ty.tensor({ 1, 2 })))
    assert.equal("{ true, false} (bool[2])", tostring(ty.tensor({ true, false })))
    assert.equal("{} (float32[3, 0])", tostring(ty.zeros(3, 0)))
    assert.equal("{ nan,  inf, -inf} (float32[3])", tostring(ty.tensor({ 0 / 0, math.huge, -math.huge })))
  end)

  it("never shows a small or huge number as another", function()
    assert.equal("{1.0000e-07, 1.0000e+00} (float32[2])", tostring(ty.tensor({ 1e-7, 1 })))
    assert.equal("3.0000e+30 (float32[])", tostring(ty.tensor(3e30)))
    assert.equal("9007199254740993 (int64[])", tostring(ty.tensor(2 ^ 53, { dtype = "int64" }) + 1))
  end)

  it("wraps long rows and separates matrices", function()
    for line in tostring(ty.linspace(0, 1, 200)):gmatch("[^\n]+") do
      assert.is_true(#line <= 100)
    end
    assert.equal("{{{1}},\n\n {{1}}}\n(float32[2, 1, 1])", tostring(ty.ones(2, 1, 1)))
  end)
end)

devices.each("printing a large tensor", function(device)
  local place = device == "cpu" and "" or " on " .. device

  it("shows its edges", function()
    local text = tostring(ty.range(1, 5000, { device = device }))
    assert.equal("{   1,    2,    3, ..., 4998, 4999, 5000} (int64[5000]" .. place .. ")", text)
  end)

  it("reads no more than it shows", function()
    local text = tostring(ty.ones({ 1 }, { device = device }):expand(1e5, 1e5, 1e5))
    assert.matches("^{{{1, 1, 1, ..., 1, 1, 1},\n", text)
    assert.is_true(#text < 2000)
  end)
end)
