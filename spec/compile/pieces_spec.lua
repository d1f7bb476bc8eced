-- Joins, slices and padding fuse with the loops around them, and clipping with the optimiser.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

local function kernels_of(step)
  local kernels = {}
  for line in step:explain():gsub("stream %d+  ", ""):gmatch("\n +%d+  (.-)  %(") do
    kernels[#kernels + 1] = line
  end
  return kernels
end

devices.each("ty.compile", function(device)
  local randn = devices.randn(device)

  local function assert_kernels(count, fn, ...)
    local step = ty.compile(fn)
    ty.manual_seed(1)
    local wanted = fn(...)
    ty.manual_seed(1)
    expect.close(wanted, step(...), 1e-5)
    assert.equal(count, #kernels_of(step), step:explain())
  end

  it("rounds the pieces of a join as it gathers them", function()
    local rows = ty.randint(1, 50, { 300 }, { device = device })
    assert_kernels(2, function(a, b)
      return ty.cat({ a:index_select(1, rows), b:index_select(1, rows) }, 2):to("bfloat16")
    end, randn(50, 8), randn(50, 24))
  end)

  it("rolls an image in the loop that reads it, and its gradient back", function()
    local function by_slices(x)
      x = ty.cat({ x:narrow(2, 4, 2), x:narrow(2, 1, 3) }, 2)
      return ty.cat({ x:narrow(3, 2, 5), x:narrow(3, 1, 1) }, 3)
    end
    local x, weights = randn(2, 5, 6, 8):requires_grad_(), randn(2, 5, 6, 8)
    local function both(roll)
      local y = roll(x) * weights
      return ty.stack({ y:detach(), ty.grad(y:sum(), { x })[1] })
    end
    local function at_once(image)
      return image:roll({ 7, -1 }, { 2, 3 })
    end
    expect.close(both(by_slices), both(at_once), 0)
    assert_kernels(1, function(image)
      return at_once(image) * weights
    end, x:detach())
  end)

  local turns = {
    chunks = function(x)
      local halves = x:chunk(2, -1)
      return ty.cat({ -halves[2], halves[1] }, -1)
    end,
    slices = function(x)
      return ty.cat({ -x:narrow(-1, 17, 16), x:narrow(-1, 1, 16) }, -1)
    end,
    pairs = function(x)
      local pairs = x:view(2, 3, 40, 16, 2)
      return ty.stack({ -pairs:select(-1, 2), pairs:select(-1, 1) }, -1):flatten(-2)
    end,
  }
  for style, turn in pairs(turns) do
    it("makes one kernel in each direction of a rotary embedding written with " .. style, function()
      local x, cos, sin = randn(2, 40, 3, 32):transpose(2, 3), randn(40, 32), randn(40, 32)
      x = style == "pairs" and x:contiguous() or x
      local function rotate(y)
        return y * cos + turn(y) * sin
      end
      assert_kernels(1, rotate, x)
      assert_kernels(1, function(grad)
        local leaf = x:detach():requires_grad_()
        return ty.grad(rotate(leaf), { leaf }, { grad_outputs = { grad } })[1]
      end, ty.randn_like(x))
    end)
  end

  for count = 2, 4 do
    it(("writes the gradients of %d slices straight to their places"):format(count), function()
      assert_kernels(1, function(x, grad)
        local leaf, y = x:detach():requires_grad_(), 1
        for i = 1, count do
          y = y * leaf:narrow(2, 32 * i - 31, 32)
        end
        return ty.grad(y, { leaf }, { grad_outputs = { grad } })[1]
      end, randn(200, 32 * count), randn(200, 32))
    end)
  end

  it("cuts a reader at the seams of unequal pieces", function()
    assert_kernels(2, function(a, b)
      return F.dropout(ty.cat({ a:sin(), b }, 2) * 2, 0.5):softmax(3)
    end, randn(4, 1, 32), randn(4, 50, 32))
  end)

  it("fills only the margins of padding, and both at once", function()
    assert_kernels(2, function(x)
      return F.pad(x:sin(), { 16, 16 }, "constant", 0.5):exp()
    end, randn(80, 64))
  end)

  it("computes just the slice that is read", function()
    assert_kernels(1, function(x, scale)
      return (x * scale):narrow(2, 3, 20):narrow(1, 2, 90):sum(2)
    end, randn(100, 64), randn(64))
  end)

  it("keeps a join whose reader overwrites its source", function()
    local x = randn(6, 32)
    local wanted = x:roll(16, 2) * 2
    ty.compile(function()
      x:copy_(x:roll(16, 2) * 2)
    end)()
    expect.close(wanted, x, 0)
  end)

  -- Two large gradients arrive in half precision. Returns all that the steps leave, and their kernels.
  local function train(wrap, norm_type)
    ty.manual_seed(1)
    local parameters = { randn(600, 501), randn(3), randn(1), randn(8193, 37), randn(5, 7):t() }
    local sources = {}
    for i, parameter in ipairs(parameters) do
      sources[i] = ty.randn_like(parameter:requires_grad_()):to(i % 3 == 1 and "bfloat16" or "float32")
    end
    local optimiser = ty.optim.AdamW(parameters, { lr = 0.1 })
    local step = wrap(function()
      for i, parameter in ipairs(parameters) do
        parameter.grad = i % 3 == 1 and sources[i]:float() or sources[i]
      end
      local norm = nn.utils.clip_grad_norm_(parameters, 0.5, norm_type)
      optimiser:step()
      return norm
    end)
    local flat = {}
    for i, source in ipairs(sources) do
      flat[i] = source:double():flatten()
    end
    local left = { step() }
    expect.close(ty.cat(flat):norm(norm_type), left[1]:double(), 1e-5)
    left[2] = step()
    for _, parameter in ipairs(parameters) do
      left[#left + 1], left[#left + 2] = parameter:detach(), parameter.grad
    end
    return left, step
  end

  for _, norm_type in ipairs({ 2, 3, math.huge }) do
    it("scales gradients inside the optimiser after taking their norm " .. norm_type, function()
      local wanted = train(function(fn)
        return fn
      end, norm_type)
      local got, step = train(ty.compile, norm_type)
      for i = 1, #wanted do
        assert.is_true(ty.allclose(got[i], wanted[i], { rtol = 1e-5, atol = 1e-7 }), i)
      end
      local norms = 0
      for _, kernel in ipairs(kernels_of(step)) do
        norms = norms + (kernel:find("gradient_norm") and 1 or 0)
        assert.is_true(kernel:find("adamw") ~= nil or not kernel:find("scale_gradients"), step:explain())
      end
      assert.is_true(norms <= 3, step:explain()) -- one for each dtype, and their total
    end)
  end
end)
