local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

local function by_definition(x, groups, weight, bias)
  local grouped = x:reshape(#x, groups, -1)
  local apart = grouped - grouped:mean(3, { keepdim = true })
  local unit = apart / ((apart * apart):mean(3, { keepdim = true }) + 1e-5):sqrt()
  return unit:reshape(x.shape) * weight:view(-1, 1, 1) + bias:view(-1, 1, 1)
end

devices.each("group norm of large channels-last images", function(device)
  for _, wrap in ipairs({ false, ty.compile }) do
    it("has the results and gradients of its definition" .. (wrap and " when compiled" or ""), function()
      ty.manual_seed(1)
      local x = (ty.randn(2, 36, 40, 48) + ty.randn(48) + 50):permute(1, 4, 2, 3)
      local weight, bias, grad = ty.randn(48), ty.randn(48), ty.randn_like(x)
      local function results(norm, dtype, where)
        local leaves, g = {}, grad:to(dtype):to(where)
        for i, value in ipairs({ x, weight, bias }) do
          leaves[i] = value:to(dtype):to(where):detach():requires_grad_()
        end
        return function()
          local y = F.silu(norm(leaves[1], 8, leaves[2], leaves[3]))
          return y:detach(), unpack(ty.grad(y, leaves, { grad_outputs = { g } }))
        end
      end
      local run = results(F.group_norm, "float32", device)
      run = wrap and wrap(run) or run
      local wanted, got = { results(by_definition, "float64", "cpu")() }, { run() }
      for i = 1, 4 do
        local largest = wanted[i]:abs():amax():item()
        assert.near(0, (got[i]:cpu():double() - wanted[i]):abs():amax():item() / largest, 2e-5)
      end
      assert.truthy(not wrap or run:explain():find("group_norm_statistics  (2 x 1440 reduced x 48", 1, true))
    end)
  end
end)
