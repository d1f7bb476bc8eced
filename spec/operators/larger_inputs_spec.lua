-- Operators that take another way at larger sizes than their samples have, against simpler forms of themselves.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local F = ty.nn.functional

devices.each("larger inputs", function(device)
  local randn = devices.randn(device)

  it("are sorted stably, and give any run of ranks", function()
    for _, x in ipairs({ randn(3000), randn(3000):exp():pow(30), (randn(3000) * 3):long() }) do
      local values, order = x:totable(), ty.range(1, #x):totable()
      table.sort(order, function(i, j)
        return values[i] < values[j] or values[i] == values[j] and i < j
      end)
      assert.same(order, x:argsort():totable())
      for _, k in ipairs({ 7, 21, 300, 1500 }) do
        assert.same({ unpack(order, 1, k) }, select(2, x:topk(k, 1, false)):totable())
        assert.equal(order[k], select(2, x:kthvalue(k)):item())
        assert.is_true(x:sort():topk(k):equal(x:sort(1, true):narrow(1, 1, k)))
      end
    end
  end)

  it("are joined from many parts, of any layout", function()
    local function check(parts, dim)
      local joined, start = ty.cat(parts, dim), 1
      for _, part in ipairs(parts) do
        assert.is_true(joined:narrow(dim, start, part:size(dim)):cpu():equal(part:cpu()))
        start = start + part:size(dim)
      end
    end
    for _, dtype in ipairs({ "float32", "bfloat16", "int8" }) do
      local x = (randn(3, 130, 4, 16) * 30):to(dtype)
      check(x:split(1, 2), 4)
      check(x:split({ 1, 120, 2, 7 }, 2), 2)
      check(x:contiguous({ memory_format = "channels_last" }):split({ 8, 1, 121 }, 2), 2)
      check({ x:narrow(4, 2, 3), x:narrow(4, 1, 1), x[1][1][1]:expand(x.shape) }, 4)
    end
    check({ randn(300, 200), unpack(randn(300, 9):split(1, 2)) }, 2)
  end)

  it("give the same whether or not a gradient is wanted", function()
    local function complex(...)
      return ty.complex(randn(...), randn(...))
    end
    local z, holed = complex(60, 550), randn(3, 6000)
    holed[{ 2, 5 }], holed[{ 1, 9 }] = 0 / 0, math.huge
    local cases = {
      { F.pdist, randn(130, 5) },
      { F.pdist, randn(3, 33):t():tile({ 2, 1 }) + 1e6 },
      { ty.sum, z, -1 },
      { ty.mean, complex(2, 32, 512), 3, true },
      { F.pad, randn(2, 3, 5), { 4, 2 }, "reflect" },
      { F.pad, randn(2, 3, 5), { 0, 3 }, "replicate" },
      { F.pad, randn(2, 3, 5), { 4, 1 }, "circular" },
      { ty.add, z, complex(60, 550) },
      { ty.sub, z, complex(60, 550) },
      { ty.median, randn(8, 16):t() },
      { ty.median, holed },
      { ty.amax, holed, 1 },
      { ty.amin, randn(5, 4, 1000), 2, true },
      { ty.trapezoid, holed },
      { ty.trapezoid, randn(17, 3), { dx = 0.5, dim = 1 } },
    }
    for _, case in ipairs(cases) do
      local wanted = case[1](case[2]:clone():requires_grad_(), unpack(case, 3))
      local got = case[1](unpack(case, 2))
      assert.same({ wanted.dtype, wanted.shape }, { got.dtype, got.shape })
      assert.is_true(got:allclose(wanted, 1e-4, 1e-4, true))
    end
  end)

  it("have the shortest least-squares solution when tall", function()
    local a, b = randn(200, 8):double(), randn(200, 3):double()
    a[{ {}, 8 }] = a:select(2, 1) * 2
    local x, _, rank, values = ty.linalg.lstsq(a, b, { driver = "gelsd" })
    assert.equal(7, rank:item())
    assert.is_true(x:allclose(ty.linalg.pinv(a):matmul(b)))
    assert.is_true(values:allclose(ty.linalg.svdvals(a)))
  end)

  it("give nll_loss a gradient at each label that counts", function()
    local x, labels = randn(4, 70):requires_grad_(), ty.tensor({ 70, 3, 1, 9 }, { device = device }):long()
    F.nll_loss(x, labels, { ignore_index = 3 }):backward()
    assert.is_true(x.grad:allclose(F.one_hot(labels, 70):float() * labels:ne(3):float():unsqueeze(2) / -3))
  end)

  it("are searched", function()
    local values = (randn(60) * 150):round()
    local column = values:unsqueeze(2)
    for _, length in ipairs({ 7, 8, 63, 64, 511, 512, 4095, 4096, 40000 }) do
      local sorted = (randn(length) * 100):round():sort()
      assert.is_true(ty.searchsorted(sorted, values):equal(sorted:lt(column):sum(2) + 1))
      assert.is_true(ty.searchsorted(sorted, values, { right = true }):equal(sorted:le(column):sum(2) + 1))
    end
  end)

  it("have exact distances between rows that are near, and far from 0", function()
    local a, b = randn(2, 40, 3), randn(33, 3)
    a[{ {}, {}, 1 }], b[{ {}, 1 }] = a:select(3, 1) * 1e8, b:select(2, 1) * 1e8
    b[5], b[6] = a[{ 1, 7 }], a[{ 2, 9 }] + ty.tensor({ 0, 0.01, 0 }, { device = device })
    for _, offset in ipairs({ 0, 1e13 }) do
      local x, y = (a + offset):requires_grad_(), b + offset
      local wanted, got = ty.cdist(x:double(), y:double()), ty.cdist(x, y)
      assert.is_true((got - wanted):abs():le(wanted * 3e-7):all():item())
      assert.is_true(ty.grad(got, { x })[1]:allclose(ty.grad(wanted, { x })[1], 1e-4, 1e-4))
    end
  end)

  it("are resized, warped and padded alike in float32 and float64, in either layout", function()
    local image, grid = randn(2, 5, 33, 40), randn(2, 30, 50, 2) / 2
    for _, x in ipairs({ image, image:contiguous({ memory_format = "channels_last" }) }) do
      for _, mode in ipairs({ "nearest", "bilinear", "bicubic" }) do
        local options = { size = { 50, 21 }, mode = mode }
        assert.is_true(F.interpolate(x, options):allclose(F.interpolate(image:double(), options):float(), 0, 1e-4))
      end
      local by_taps = F.grid_sample(image:double():requires_grad_(), grid:double()):detach()
      assert.is_true(F.grid_sample(x, grid):allclose(by_taps:float(), 0, 1e-4))
      local mirrored = ty.cat({ image:narrow(4, 2, 20):flip(4), image }, 4)
      mirrored = ty.cat({ mirrored, mirrored:narrow(3, 30, 3):flip(3) }, 3)
      assert.is_true(F.pad(x, { 20, 0, 0, 3 }, "reflect"):equal(mirrored))
    end
  end)

  it("are multiplied as many tiny matrices", function()
    local a, b = randn(50, 3, 4), randn(50, 2, 4).mT
    expect.close((a:unsqueeze(4) * b:unsqueeze(2)):sum(3):totable(), a:bmm(b))
  end)

  it("are stacked", function()
    local x = randn(9, 5, 7)
    assert.is_true(ty.stack(x:unbind()):equal(x))
    assert.is_true(ty.cat(x.mT:long():split(2)):equal(x.mT:long()))
  end)

  it("draw whole numbers that are the remainders of the same bits", function()
    local function draw(high)
      return ty.randint(0, high, { 500 }, { device = device, generator = ty.Generator(3) })
    end
    local bits = draw(0x7ffffffffffffffeLL)
    for _, span in ipairs({ 1, 3, 1000, 2 ^ 31 + 11, 2 ^ 52 + 1 }) do
      assert.is_true(draw(span - 1):equal(bits % span))
    end
  end)
end)
