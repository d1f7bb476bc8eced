local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

devices.each("batch norm's variance", function(device)
  local function assert_keeps_digits(x)
    local mean, variance = ty.zeros({ 2 }, { device = device }), ty.zeros({ 2 }, { device = device })
    F.batch_norm(x:to(device), mean, variance, { training = true, momentum = 1 })
    local wanted = x:double():var({ 1, 3 })
    assert.near(0, ((variance:cpu() - wanted) / wanted):abs():amax():item(), 2e-5)
  end

  before_each(function()
    ty.manual_seed(1)
  end)

  it("keeps its digits beside a large mean", function()
    assert_keeps_digits(ty.randn(16, 2, 4096) + 1e4)
  end)

  it("keeps its digits wherever one value lies far out", function()
    for _, place in ipairs({ { 1, 1 }, { 5, 1025 }, { 9, 2049 }, { 13, 3073 }, { 16, 4096 } }) do
      local x = ty.randn(16, 2, 4096)
      x[{ place[1], {}, place[2] }] = 3001.7
      assert_keeps_digits(x)
    end
  end)
end)
