local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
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

devices.gpu("a tensor of 2^31 half-precision numbers", function(device)
  local F, on = ty.nn.functional, { dtype = "bfloat16", device = device }

  -- `fn` treats the slices of its input's first dimension alike, so the last must come out as it does alone.
  local function check_last(shape, fn)
    ty.scope(function()
      local x = ty.zeros(shape, on)
      local last = x:narrow(1, -2, 2):normal_():clone():requires_grad_()
      local y, wanted = fn(x:requires_grad_()), fn(last)
      expect.close(wanted, y:narrow(1, -2, 2), 2e-2, "result")
      y:backward(y:detach())
      wanted:backward(wanted:detach())
      expect.close(last.grad, x.grad:narrow(1, -2, 2), 5e-2, "gradient")
      x.grad = nil
      x:free()
    end)
    ty.empty_cache(device)
  end

  local rows, images = { 2 ^ 22 + 8, 512 }, { 2 ^ 21 + 8, 16, 8, 8 }
  for name, case in pairs({
    gelu = { rows, F.gelu },
    softmax = { rows, F.softmax, -1 },
    layer_norm = { rows, F.layer_norm, 512 },
    amax = { rows, ty.amax, 2 },
    linear = { rows, F.linear, ty.randn({ 8, 512 }, on) / 32 },
    conv2d = { images, F.conv2d, ty.randn({ 8, 16, 3, 3 }, on) / 16 },
    max_pool2d = { images, F.max_pool2d, 2 },
  }) do
    it("goes through " .. name .. " and its gradient", function()
      check_last(case[1], function(x)
        return case[2](x, case[3])
      end)
    end)
  end
end)

devices.gpu("a workspace above 2 GiB", function(device)
  it("holds the runs of a long sort", function()
    ty.scope(function()
      local count = 2 ^ 28 + 8 -- the workspace has a key and a position, 8 bytes or more, for each
      local values, positions = ty.range(count, 1, -1, { dtype = "int32", device = device }):sort()
      assert.is_true(values:diff():eq(1):all():item())
      assert.is_true((values + positions):eq(count + 1):all():item())
    end)
    ty.empty_cache(device)
  end)
end)
