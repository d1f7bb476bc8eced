local devices = require("spec.support.devices")
local ty = require("tycho")

devices.each("a tensor of 2 GiB", function(device)
  it("reaches elements beyond 2^31", function()
    local count = 2 ^ 31 + 8
    local x = ty.ones({ count }, { dtype = "uint8", device = device })
    local function positions(...)
      return ty.tensor({ ... }, { dtype = "int64", device = device })
    end
    x[-1] = 9
    local largest, position = x:max(1)
    assert.same({ 9, count }, { largest:item(), position:item() })
    assert.same({ 1, 9 }, x[positions(count - 1, count)]:totable())
    x:index_fill_(1, positions(count - 2), 5)
    assert.same({ 9, 1, 5, 1 }, x[{ { count - 3, count } }]:flip(1):totable())
    x:free()
  end)
end)
