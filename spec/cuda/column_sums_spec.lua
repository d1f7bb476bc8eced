local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

devices.gpu("a compiled layer norm's gradient", function(device)
  it("sums the parameters' gradients in the kernel of the input's", function()
    ty.manual_seed(1)
    local inputs = { ty.randn(2801, 768), ty.randn(768), ty.randn(768), ty.randn(768), ty.randn(2801, 768) }
    local function gradients(x, shift, weight, bias, upstream)
      local leaves = {}
      for i, leaf in ipairs({ x, shift, weight, bias }) do
        leaves[i] = leaf:detach():requires_grad_()
      end
      local y = F.layer_norm(leaves[1] + leaves[2], { 768 }, leaves[3], leaves[4])
      return unpack(ty.grad((y * upstream):sum(), leaves))
    end
    local precise, there = {}, {}
    for i, x in ipairs(inputs) do
      precise[i], there[i] = x:to("float64"), x:to(device)
    end
    local step = ty.compile(gradients)
    local wanted, got = { gradients(unpack(precise)) }, { step(unpack(there)) }
    for i, reference in ipairs(wanted) do
      local worst = (got[i]:to("cpu") - reference):abs():amax():item() / reference:abs():amax():item()
      assert.is_true(worst < 2e-5, ("gradient %d is off by %g"):format(i, worst))
    end
    assert.matches("has 1 kernel from", step:explain())
  end)
end)
