local against_cpu = require("spec.support.against_cpu")
local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

local every_precision = { "float32", "tf32", "bfloat16", "float16", "float64" }

devices.gpu("matmuls", function(device)
  local function agrees(title, precisions, shapes, fn)
    it(title, function()
      for _, precision in ipairs(precisions) do
        against_cpu(device, precision, shapes, fn)
      end
    end)
  end

  agrees("add a bias", every_precision, { { 40, 64 }, { 48, 64 }, { 48 } }, F.linear)
  agrees("take odd sizes", every_precision, { { 13, 37 }, { 11, 37 }, { 11 } }, F.linear)
  agrees("take sizes of 1", { "float32", "bfloat16" }, { { 9, 1 }, { 1, 1 }, { 1 } }, F.linear)
  agrees("take a matrix and a vector", { "float32", "bfloat16" }, { { 9, 40 }, { 40 } }, ty.matmul)
  agrees("take batches", { "float32", "bfloat16" }, { { 3, 2, 16, 24 }, { 3, 2, 24, 8 } }, ty.matmul)
  agrees("share a matrix over a batch", { "float32", "float16" }, { { 16, 24 }, { 5, 24, 8 } }, ty.matmul)

  agrees("scale and add a matrix", every_precision, { { 9, 8 }, { 9, 16 }, { 16, 8 } }, function(c, a, b)
    return ty.addmm(c, a, b, { alpha = 0.5, beta = -2 })
  end)

  agrees(
    "take operands that are not aligned",
    every_precision,
    { { 17, 33 }, { 33, 25 }, { 25 } },
    function(a, b, c)
      return F.linear(a:narrow(2, 2, 32), b:narrow(1, 2, 32):narrow(2, 2, 24):t(), c:narrow(1, 2, 24))
    end
  )

  agrees("of one row", every_precision, { { 1, 1544 }, { 70, 1544 }, { 70 } }, F.linear)
  agrees(
    "of three rows of odd length",
    { "float32", "bfloat16" },
    { { 3, 131 }, { 5, 131 }, { 5 } },
    F.linear
  )

  agrees("of two rows in each of a batch", { "float16" }, { { 3, 2, 64 }, { 3, 9, 64 } }, function(a, b)
    return a:matmul(b:transpose(2, 3))
  end)

  agrees("of four rows, with an addend", { "float32" }, { { 4, 6 }, { 4, 48 }, { 6, 48 } }, function(c, a, b)
    return ty.addmm(c, a, b:t(), { alpha = 3, beta = 0.25 })
  end)

  agrees("pad a large odd width #slow", { "bfloat16" }, { { 514, 512 }, { 1027, 512 }, { 1027 } }, F.linear)

  agrees("pad odd sizes on every side #slow", { "float16" }, { { 515, 1027 }, { 1027, 517 } }, ty.mm)

  it("keep all of float32's bits unless TF32 is on", function()
    local x = ty.full({ 64, 64 }, 1 + 2 ^ -20, { device = device })
    local identity = ty.eye(64, { device = device })
    assert.equal(1 + 2 ^ -20, x:matmul(identity):amin():item())
    assert.equal(1 + 2 ^ -20, F.conv2d(x:reshape(1, 64, 8, 8), identity:reshape(64, 64, 1, 1)):amin():item())
  end)
end)
