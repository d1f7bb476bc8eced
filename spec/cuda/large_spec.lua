-- Sizes at which kernels split their work, keep rows in shared memory or need long indices.
local against_cpu = require("spec.support.against_cpu")
local devices = require("spec.support.devices")
local ty = require("tycho")

local F = ty.nn.functional

if os.getenv("TYCHO_EMULATED") then
  return pending("large loops: the emulated GPU is too slow")
end

devices.gpu("large loops", function(device)
  local function agrees(title, shapes, fn)
    it(title, function()
      against_cpu(device, "float32", shapes, fn)
      against_cpu(device, "bfloat16", shapes, fn)
    end)
  end

  for _, classes in ipairs({ 50304, 50257, 128256 }) do
    agrees("take the cross-entropy of " .. classes .. " classes", { { 140, classes } }, function(x)
      local labels = ty.range(1, 140, { device = x.device }) * 358
      return F.cross_entropy(x * 4, labels, { reduction = "none" }):to(x.dtype)
    end)
  end

  agrees("normalise rows", { { 3000, 768 }, { 768 }, { 768 } }, function(x, weight, bias)
    return F.layer_norm(x, { 768 }, weight, bias)
  end)

  agrees("normalise columns", { { 30001, 72 }, { 72 }, { 72 } }, function(x, weight, bias)
    return F.batch_norm(x, nil, nil, weight, bias, true)
  end)

  agrees("take a softmax down long columns", { { 20000, 24 } }, function(x)
    return x:softmax(1)
  end)

  agrees("read a transposed matrix", { { 1000, 1048 }, { 1048, 1000 } }, function(a, b)
    return a * b:t()
  end)

  it("add the gradients of repeated tokens", function()
    against_cpu(device, "float32", { { 65, 128 } }, function(weight)
      return F.embedding(ty.range(1, 8192, { device = weight.device }) % 65 + 1, weight)
    end)
  end)

  it("add to elements of half precision from many threads", function()
    local positions = ty.range(1, 7 * 200, { device = device }) % 7 + 1
    for _, dtype in ipairs({ "bfloat16", "float16" }) do
      local options = { device = device, dtype = dtype }
      local counts = ty.zeros({ 7, 3 }, options):index_add_(1, positions, ty.ones({ 7 * 200, 3 }, options))
      assert.is_true(counts:eq(200):all():item())
    end
  end)

  it("reach the last of 2^31 + 8 elements", function()
    local count = 2 ^ 31 + 8
    local x = ty.ones({ count }, { dtype = "uint8", device = device })
    x[count] = 7
    assert.equal(7, x:amax():item())
    assert.equal(count, x:argmax():item())
    assert.equal(count + 6, x:sum():item())
    assert.same({ 1, 7 }, x[ty.tensor({ count - 1, count }, { dtype = "int64", device = device })]:totable())
    x:free()
    ty.empty_cache(device)
  end)
end)
