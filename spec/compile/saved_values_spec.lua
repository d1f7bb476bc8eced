-- A compiled step does not save what its backward pass can make from values that it reads anyway.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local F = ty.nn.functional

local LAYERS, WIDTH, HIDDEN = 12, 32, 256

devices.each("a compiled step's saved values", function(device)
  local rows = device == "cpu" and 1024 or 4096

  local function gradients_and_memory(block, wrap)
    ty.manual_seed(1)
    local weights, x = {}, ty.randn({ rows, WIDTH }, { device = device })
    for i = 1, 3 * LAYERS do
      weights[i] = (ty.randn({ HIDDEN, WIDTH }, { device = device }) / 8):requires_grad_()
    end
    local step = wrap(function()
      local h = x
      for i = 1, 3 * LAYERS, 3 do
        h = h + block(F.rms_norm(h, { WIDTH }), weights[i], weights[i + 1]):mm(weights[i + 2])
      end
      h:sin():mean():backward()
    end)
    collectgarbage()
    local before = ty.memory_stats(device).live
    step()
    collectgarbage()
    local held, gradients = ty.memory_stats(device).live - before, {}
    for _, weight in ipairs(weights) do
      gradients[#gradients + 1] = weight.grad
    end
    return ty.cat(gradients), held / (rows * HIDDEN * 4)
  end

  local blocks = {
    {
      name = "a GELU",
      products = 1,
      run = function(h, up)
        return F.gelu(F.linear(h, up))
      end,
    },
    {
      name = "a gate",
      products = 2,
      run = function(h, gate, up)
        return F.silu(F.linear(h, gate)) * F.linear(h, up)
      end,
    },
  }
  for _, block in ipairs(blocks) do
    it("are just the products in front of " .. block.name, function()
      local wanted = gradients_and_memory(block.run, function(fn)
        return fn
      end)
      local got, matrices = gradients_and_memory(block.run, ty.compile)
      expect.close(wanted, got, 1e-5)
      if device == "cpu" then -- a GPU keeps so little memory apart, for its streams
        assert.is_true(matrices < (block.products + 1) * LAYERS, matrices)
      end
    end)
  end
end)
