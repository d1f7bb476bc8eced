-- F.grouped_mm against one matmul for each group, in float64 on the CPU.
local devices = require("spec.support.devices")
local support = require("spec.sequence.support")
local ty = require("tycho")

local F = ty.nn.functional

local tolerances = { float64 = 1e-12, float32 = 2e-5, tf32 = 2e-3, float16 = 2e-3, bfloat16 = 1.6e-2 }

local function one_by_one(x, weights, ends)
  local parts, last = {}, 0
  for i, row in ipairs(ends:totable()) do
    parts[#parts + 1] = row > last and x:narrow(1, last + 1, row - last):matmul(weights[i]) or nil
    last = row
  end
  parts[#parts + 1] = ty.zeros({ #x - last, weights:size(3) }, { dtype = x.dtype })
  return ty.cat(parts)
end

local function grouped(x, weights, ends)
  return F.grouped_mm(x, weights, { offs = ends })
end

local function with_gradients(multiply, is_linear)
  return function(x, weights, upstream, ends)
    x, weights = x:detach():requires_grad_(), weights:detach():requires_grad_()
    local y = multiply(x, is_linear and weights:transpose(2, 3) or weights, ends)
    return y:detach(), unpack(ty.grad(y, { x, weights }, upstream))
  end
end

devices.each("F.grouped_mm", function(device)
  local function agrees(precision, rows, inner, columns, ends, is_linear)
    ty.manual_seed(1)
    ty.set_tf32(precision == "tf32")
    local dtype, precise, there = precision:gsub("^tf", "float"), {}, {}
    local weights = is_linear and { #ends, columns, inner } or { #ends, inner, columns }
    for i, shape in ipairs({ { rows, inner }, weights, { rows, columns } }) do
      local x = ty.randn(shape):to(dtype)
      precise[i], there[i] = x:to("float64"), x:to(device)
    end
    precise[4] = ty.tensor(ends, { dtype = "int32" })
    there[4] = precise[4]:to(device)
    local got = { with_gradients(grouped, is_linear)(unpack(there)) }
    for i, wanted in ipairs({ with_gradients(one_by_one, is_linear)(unpack(precise)) }) do
      support.near(wanted, got[i], tolerances[precision], "result " .. i)
    end
  end

  after_each(function()
    ty.set_tf32(false)
  end)

  for _, precision in ipairs({ "float64", "float32", "tf32", "float16", "bfloat16" }) do
    if not os.getenv("TYCHO_EMULATED") or precision == "float32" or precision == "bfloat16" then
      it("takes empty groups, long ones and rows after the last in " .. precision, function()
        agrees(precision, 290, 200, 136, { 0, 3, 3, 270, 281 }, true)
        agrees(precision, 150, 37, 131, { 129, 150, 150 }, false)
      end)
    end
  end

  it("takes weights in either order", function()
    agrees("bfloat16", 140, 136, 72, { 70, 140 }, false)
  end)

  it("takes a few rows among many groups", function()
    local ends = {}
    for i = 1, 140 do
      ends[i] = i < 7 and 0 or i < 130 and 1 or i < 140 and 3 or 4
    end
    agrees("bfloat16", 5, 64, 16, ends, true)
  end)

  it("compiles once for any sizes of the groups", function()
    local step = ty.compile(with_gradients(grouped, true))
    local x, weights, upstream = ty.randn(20, 8), ty.randn(3, 12, 8), ty.randn(20, 12)
    for _, list in ipairs({ { 5, 11, 20 }, { 0, 0, 20 }, { 20, 20, 20 }, { 1, 2, 3 } }) do
      local ends = ty.tensor(list):long()
      local got = { step(x:to(device), weights:to(device), upstream:to(device), ends:to(device)) }
      for i, wanted in ipairs({ with_gradients(one_by_one, true)(x, weights, upstream, ends) }) do
        support.near(wanted, got[i], tolerances.float32)
      end
    end
    assert.equal(1, step:recording_count())
  end)

  it("compiles with the sort and the counts of a router", function()
    local weights = ty.randn({ 4, 8, 6 }, { device = device })
    local function route(x, scores)
      local experts, order = select(2, scores:topk(1)):flatten():sort()
      return grouped(x:index_select(1, order), weights, experts:bincount({ minlength = 4 }):cumsum(1))
    end
    local step = ty.compile(route)
    for _ = 1, 2 do
      local x, scores = ty.randn({ 9, 8 }, { device = device }), ty.randn({ 9, 4 }, { device = device })
      support.near(route(x, scores), step(x, scores), tolerances.float32)
    end
    assert.error_matches(function()
      step(ty.ones({ 1, 8 }, { device = device }), ty.range(1, 5, { device = device }):float():view(1, 5))
        :sum()
        :item()
    end, "5 is outside 1..4", nil, true)
  end)

  it("refuses ends that fall or lie outside", function()
    local x, weights = ty.ones({ 6, 4 }, { device = device }), ty.ones({ 2, 4, 3 }, { device = device })
    for _, ends in ipairs({ { 4, 3 }, { 2, 7 }, { -1, 6 }, { 2, 2 ^ 40 } }) do
      assert.error_matches(function()
        grouped(x, weights, ty.tensor(ends, { dtype = "int64", device = device })):sum():item()
      end, "in order and within 0..6", nil, true)
    end
    assert.error_matches(function()
      F.grouped_mm(x, weights)
    end, "needs offs")
    assert.error_matches(function()
      grouped(x, weights, ty.ones({ 3 }, { dtype = "int64", device = device }))
    end, "an end for each of the 2 matrices")
  end)
end)
