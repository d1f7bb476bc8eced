-- Scans, sorts and selections at the lengths where they split their work, against the CPU's.
local devices = require("spec.support.devices")
local ty = require("tycho")

local long = os.getenv("TYCHO_EMULATED") and 9001 or 300001

devices.gpu("long rows", function(device)
  -- Whole numbers with many ties, a row that rises, and one that falls.
  local function rows(length, dtype)
    ty.manual_seed(length)
    local x = ty.randint(-1000, 1000, { 3, length }):to(dtype)
    x[2], x[3] = x[2]:sort(1), x[3]:sort(1, { descending = true })
    if dtype ~= "int64" then
      x[{ 1, length }], x[{ 1, 2 }] = 0 / 0, -math.huge
    end
    return x
  end

  local function same(x, method, ...)
    local there = x:to(device)
    local got = { there[method](there, ...) }
    for i, wanted in ipairs({ x[method](x, ...) }) do
      local other = got[i]:to("cpu")
      local title = ("%s of %s%s"):format(method, x.dtype, table.concat(x.shape, "x"))
      assert.is_true((wanted:eq(other) + wanted:isnan() * other:isnan()):all():item(), title)
    end
  end

  it("are scanned", function()
    local x = rows(long, "int64")
    same(x, "cumsum", 2)
    same(x:t():contiguous(), "cumsum", 1)
    same(x:to("float64"), "cumsum", 2)
    same((x % 2 * 2 - 1):to("float32"), "cumprod", 2)
  end)

  it("are scanned in logarithms", function()
    local x = ty.randn(3, long) * 3
    x[{ 2, { 1, 2000 } }], x[{ 3, 3000 }] = -math.huge, math.huge
    assert.is_true(x:to(device):logcumsumexp(2):cpu():allclose(x:logcumsumexp(2), { atol = 1e-5 }))
  end)

  it("are sorted by just the bytes that a narrow dtype fills", function()
    for i, dtype in ipairs({ "bfloat16", "float16", "int32", "int16", "int8", "uint8", "bool" }) do
      local x = dtype:find("float") and rows(5000, "float32") / 7 or rows(5000, "int64") * 30011
      same(x:to(dtype), "sort", 2, { descending = i % 2 == 0 })
    end
    local extremes = ty.tensor({ 2 ^ 31 - 1, -2 ^ 31, 0 }, { dtype = "int32" }):tile(100)
    for _, largest in ipairs({ false, true }) do
      same(extremes, "sort", 1, largest)
      same(extremes, "topk", 3, 1, largest)
    end
  end)

  for _, dtype in ipairs({ "float32", "int64" }) do
    it("are sorted in " .. dtype, function()
      for _, length in ipairs({ 37, 200, 2049, 4096, long }) do
        same(rows(length, dtype), "sort", 2, { descending = length % 2 == 0 })
      end
    end)

    it("are sorted when few of their bytes differ, in " .. dtype, function()
      local x = ty.randint(1, 16, { 3, 9001 }):to(dtype)
      x[2], x[3] = 7, x[3] * 2 ^ 16
      same(x, "sort", 2)
    end)

    it("give their first few in " .. dtype, function()
      for _, case in ipairs({
        { 65, 1 },
        { 1025, 5 },
        { 1030, 8 },
        { long, 3 },
        { long, 32 },
        { long, 33 },
        { 5000, 600 },
        { 3000, 1025 },
      }) do
        same(rows(case[1], dtype), "topk", case[2], 2, { largest = case[2] % 2 == 1 })
      end
    end)
  end

  it("give their first few when a few threads hold all of those", function()
    local x = ty.rand(8192) - ty.arange(0, 8192) % 128
    same(x, "topk", 100)
  end)

  it("give their medians", function()
    for _, length in ipairs({ 200, 2000, long }) do
      same(rows(length, "int64"), "median", 2)
    end
  end)

  it("are counted, and list their true elements", function()
    local x = rows(long * 3, "int64")
    same(x:flatten():abs() + 1, "bincount")
    same(x:flatten():abs() * 20 + 1, "bincount")
    same(x:float(), "histc", 64, -512, 512)
    same(x:gt(300):view(3, 3, long), "nonzero")
  end)

  it("keep the signs of their zeros", function()
    local sorted = ty.tensor({ 0, -0.0, 1, -0.0 }, { device = device }):sort()
    assert.same({ math.huge, -math.huge, -math.huge, 1 }, sorted:reciprocal():totable())
  end)

  if not os.getenv("TYCHO_EMULATED") then
    it("give their first few when there are rows for every warp", function()
      same(ty.randn({ 2100, 5000 }), "topk", 5, 2)
    end)
  end
end)
