-- Ranges of keys, and masks that the kernels turn into ranges, against the definition in float64.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local support = require("spec.sequence.support")
local ty = require("tycho")

local attention = ty.nn.functional.scaled_dot_product_attention
local tolerances = { float64 = 1e-12, float32 = 2e-5, float16 = 5e-3, bfloat16 = 3e-2 }

local function integers(values)
  return ty.tensor(values, { dtype = "int64" })
end

local function positions(count)
  return ty.range(1, count):long()
end

local function per_entry(...)
  return integers({ ... }):reshape(-1, 1, 1)
end

local function as_bias(sees)
  return ty.zeros(sees.shape, { dtype = "float64" }):masked_fill(sees:logical_not(), -math.huge)
end

local function by_definition(q, k, v, options)
  local group, key = q:size(2) / k:size(2), positions(k:size(3))
  local scores = q:matmul(k:repeat_interleave(group, 2):transpose(3, 4)) / math.sqrt(q:size(4))
  local mask = options.attn_mask
  scores = mask and scores + (mask.dtype == "bool" and as_bias(mask) or mask:double()) or scores
  scores = options.first_key and scores + as_bias(key:ge(options.first_key:unsqueeze(-1))) or scores
  scores = options.last_key and scores + as_bias(key:le(options.last_key:unsqueeze(-1))) or scores
  scores = options.is_causal and scores + as_bias(key:le(positions(q:size(3)):unsqueeze(2))) or scores
  local blind = scores:amax(-1, true):eq(-math.huge)
  return scores:masked_fill(blind, 0):softmax(-1):masked_fill(blind, 0):matmul(v:repeat_interleave(group, 2))
end

local function band(queries, keys, from, to)
  local ahead = positions(keys) - positions(queries):unsqueeze(2)
  return ahead:ge(from):logical_and(ahead:le(to))
end

local starts = integers({ 1, 31, 32, 140 }):repeat_interleave(integers({ 30, 1, 108, 21 }))

-- Sizes are batch, heads, key heads, queries, keys, width and the values' width. `unused` keys hold NaN.
local cases = {
  {
    "a sliding window",
    { 1, 2, 1, 200, 200, 16, 16 },
    { is_causal = true, first_key = positions(200) - 40 },
  },
  { "packed sequences", { 1, 1, 1, 160, 160, 16, 16 }, { is_causal = true, first_key = starts } },
  {
    "padding on both sides",
    { 3, 1, 1, 20, 150, 16, 16 },
    { first_key = per_entry(4, 70, 90), last_key = per_entry(140, 71, 89) },
    unused = { { 1, 3 }, { 141, 150 } },
  },
  {
    "a prompt in a partly filled cache",
    { 1, 4, 2, 21, 600, 16, 16 },
    { last_key = positions(21) + 60 },
    unused = { { 82, 600 } },
  },
  {
    "a mask over a partly filled cache",
    { 1, 2, 2, 21, 600, 16, 16 },
    { attn_mask = band(21, 600, 5, 60) },
    unused = { { 1, 5 }, { 82, 600 } },
  },
  {
    "that mask as numbers",
    { 1, 2, 2, 21, 600, 16, 16 },
    { attn_mask = as_bias(band(21, 600, 150, 260)) },
    unused = { { 1, 150 }, { 282, 600 } },
  },
  {
    "ranges that differ by head, and lie beyond the keys",
    { 1, 4, 2, 17, 70, 16, 16 },
    {
      first_key = integers({ { -2 ^ 62 }, { 66 }, { 2 ^ 62 }, { 0 } }),
      last_key = integers({ { 3 }, { 2 ^ 62 }, { 2 ^ 62 }, { -2 ^ 62 } }),
    },
  },
  {
    "a mask with holes inside ranges",
    { 1, 2, 1, 70, 90, 16, 16 },
    { attn_mask = (positions(90) * positions(70):unsqueeze(2) % 7):gt(1), first_key = positions(70) - 9 },
  },
  {
    "a bias that the queries share",
    { 2, 1, 1, 20, 70, 16, 16 },
    { attn_mask = (positions(140) % 5):reshape(2, 1, 1, 70):double() },
  },
  { "a transposed mask", { 1, 1, 1, 20, 70, 16, 16 }, { attn_mask = band(70, 20, -30, 0):t() } },
  {
    "heads of width 256",
    { 1, 2, 1, 40, 40, 256, 256 },
    { is_causal = true, first_key = positions(40) - 30 },
  },
  { "heads of width 128", { 1, 1, 1, 70, 70, 128, 128 }, { is_causal = true } },
  { "narrower values", { 1, 1, 1, 20, 40, 88, 40 }, {} },
  { "many keys", { 1, 1, 1, 9, 2200, 16, 16 }, { first_key = integers(30) } },
}

local decoding_cases = {
  {
    "the start of a long cache",
    { 1, 4, 1, 1, 5000, 64, 64 },
    { last_key = integers({ 70 }) },
    unused = { { 71, 5000 } },
  },
  {
    "a window late in the cache",
    { 3, 8, 2, 1, 5000, 64, 64 },
    { first_key = per_entry(2500, 4650, 9), last_key = per_entry(4700, 4700, 8) },
    unused = { { 1, 2499 }, { 4701, 5000 } },
  },
  {
    "a mask late in the cache",
    { 2, 6, 2, 2, 5000, 64, 64 },
    { attn_mask = band(2, 5000, 2999, 3100) },
    unused = { { 1, 2999 }, { 3103, 5000 } },
  },
  {
    "ranges that differ by head",
    { 8, 4, 1, 1, 40, 16, 16 },
    { last_key = integers({ { 3 }, { 0 }, { 40 }, { 7 } }) },
  },
  { "heads of width 256", { 1, 4, 1, 1, 300, 256, 256 }, { first_key = integers(100) } },
}

devices.each("attention", function(device)
  -- The inputs and options for the device, and the same for the definition.
  local function prepare(case, dtype)
    ty.manual_seed(1)
    local batch, heads, key_heads, queries, keys, width, value_width = unpack(case[2])
    local inputs, precise, options = {}, {}, { enable_gqa = true }
    for i, size in ipairs({
      { heads, queries, width },
      { key_heads, keys, width },
      { key_heads, keys, value_width },
    }) do
      local x = ty.randn(batch, unpack(size)):to(dtype)
      precise[i] = x:double():clone():requires_grad_()
      for _, range in ipairs(i > 1 and case.unused or {}) do
        x[{ {}, {}, range }] = 0 / 0
      end
      inputs[i] = x:to(device):requires_grad_()
    end
    for name, value in pairs(case[3]) do
      options[name] = ty.is_tensor(value) and value:to(device) or value
    end
    return inputs, options, precise
  end

  for _, dtype in ipairs({ "float64", "float32", "bfloat16" }) do
    for _, case in ipairs(cases) do
      it(("takes %s in %s"):format(case[1], dtype), function()
        local x, options, precise = prepare(case, dtype)
        local wanted = by_definition(precise[1], precise[2], precise[3], case[3])
        local got = attention(x[1], x[2], x[3], options)
        support.near(wanted, got, tolerances[dtype])
        support.near(wanted, ty.no_grad(attention, x[1], x[2], x[3], options), tolerances[dtype], "inference")
        local grads = ty.grad(support.loss({ got }), x)
        for i, grad in ipairs(ty.grad(support.loss({ wanted }), precise)) do
          support.near(grad, grads[i], tolerances[dtype], "gradient " .. i)
        end
      end)
    end
  end

  -- The result and the gradients, from a compiled step.
  local function compiled(x, options)
    local slopes = ty.arange(0, x[1]:numel() / x[1]:size(4) * x[3]:size(4), { dtype = "float64" }):sin()
    slopes = slopes:to(x[1].dtype):to(device)
    return ty.compile(function(q, k, v)
      local y = attention(q, k, v, options)
      return { y:detach(), unpack(ty.grad(y, { q, k, v }, slopes:reshape(y.shape))) }
    end)(unpack(x))
  end

  local function defined(x, options)
    local y = by_definition(x[1], x[2], x[3], options)
    return { y, unpack(ty.grad(support.loss({ y }), x)) }
  end

  -- A compiled step has other code for a last tile that is mostly empty.
  for _, case in ipairs(device == "cpu" and {} or cases) do
    it(("takes %s when compiled"):format(case[1]), function()
      local x, options, precise = prepare(case, "float16")
      local got = compiled(x, options)
      for i, wanted in ipairs(defined(precise, case[3])) do
        support.near(wanted, got[i], tolerances.float16, "result " .. i)
      end
    end)
  end

  for _, case in ipairs({
    { "float32", { 3, 2, 2, 49, 49, 32, 32 }, {} },
    { "bfloat16", { 3, 2, 2, 49, 49, 32, 32 }, {} },
    { "float16", { 2, 2, 1, 200, 200, 16, 16 }, { is_causal = true, first_key = positions(200) - 40 } },
  }) do
    it(("gives a learned bias its first and second gradients in %s"):format(case[1]), function()
      local x, options, precise = prepare(case, case[1])
      local bias = ty.randn(case[2][2], case[2][4], case[2][5]):to(case[1])
      local function gradients(fn, given, q, k, v, mask, twice)
        local all =
          { attn_mask = mask, is_causal = given.is_causal, first_key = given.first_key, enable_gqa = true }
        local y = fn(q, k, v, all)
        local d = ty.grad(
          (y:double() * y:detach():double():cos()):sum(),
          { q, mask },
          { create_graph = twice }
        )
        return twice and ty.grad((d[2] * d[2]):sum(), { q, mask }) or d
      end
      x[4], precise[4] = bias:clone():to(device):requires_grad_(), bias:double():requires_grad_()
      for _, how in ipairs({ { gradients }, { ty.compile(gradients) }, { gradients, true } }) do
        local got = how[1](attention, options, x[1], x[2], x[3], x[4], how[2])
        local wanted =
          gradients(by_definition, case[3], precise[1], precise[2], precise[3], precise[4], how[2])
        support.near(wanted[1], got[1], tolerances[case[1]], "the queries' gradient")
        support.near(wanted[2], got[2], tolerances[case[1]], "the bias's gradient")
      end
    end)
  end

  it("takes keys that the batch shares", function()
    local x, _, precise = prepare({ "", { 1, 2, 2, 70, 150, 64, 64 }, {} }, "bfloat16")
    local function twice(fn, q, k, v)
      local y = fn(ty.cat({ q, -q }), k:expand(2, -1, -1, -1), v:expand(2, -1, -1, -1), {})
      return { y, unpack(ty.grad(support.loss({ y }), { q, k, v })) }
    end
    local got = twice(attention, unpack(x))
    for i, wanted in ipairs(twice(by_definition, unpack(precise))) do
      support.near(wanted, got[i], tolerances.bfloat16, "result " .. i)
    end
  end)

  -- The keys' gradient then has larger tiles. Only the batch's first entry is worked out by the definition.
  for _, causal in ipairs((device == "cpu" or os.getenv("TYCHO_EMULATED")) and {} or { false, true }) do
    it(("takes thousands of queries for each key%s"):format(causal and ", causally" or ""), function()
      local case = { "", { 120, 16, 1, 270, 270, 64, 64 }, { is_causal = causal } }
      local x, options, precise = prepare(case, "bfloat16")
      local got = compiled(x, options)
      local first = { precise[1]:narrow(1, 1, 1), precise[2]:narrow(1, 1, 1), precise[3]:narrow(1, 1, 1) }
      for i, wanted in ipairs(defined(first, case[3])) do
        support.near(wanted, got[i]:narrow(1, 1, 1), tolerances.bfloat16, "result " .. i)
      end
    end)
  end

  for _, dtype in ipairs({ "float32", "float16" }) do
    for _, case in ipairs(decoding_cases) do
      it(("decodes with %s in %s"):format(case[1], dtype), function()
        local x, options, precise = prepare(case, dtype)
        local wanted = ty.no_grad(by_definition, precise[1], precise[2], precise[3], case[3])
        support.near(wanted, ty.no_grad(attention, x[1], x[2], x[3], options), tolerances[dtype])
      end)
    end
  end

  it("follows a position that moves under a compiled step", function()
    local cache = ty.full({ 2, 1, 2, 3000, 32 }, 0 / 0, { device = device })
    local keys, values, history = cache[1]:clone(), cache[2]:clone(), ty.randn(3, 1, 2, 3, 32)
    local step = ty.compile(function(x, position)
      local k, v = keys:index_copy_(3, position, x[2] * 1), values:index_copy_(3, position, x[3] * 1)
      local options = { first_key = position - 1, last_key = position, enable_gqa = true }
      return attention(x[1]:repeat_interleave(4, 2), k, v, options)
    end)
    for i = 1, 3 do
      local got, seen = step(history:narrow(4, i, 1):to(device), integers({ i }):to(device)), history:double()
      local q = seen[1]:narrow(3, i, 1):repeat_interleave(4, 2)
      support.near(
        by_definition(q, seen[2], seen[3], { first_key = integers(i - 1), last_key = integers(i) }),
        got,
        2e-5
      )
    end
  end)

  it("stores no weights", function()
    local length = os.getenv("TYCHO_EMULATED") and 1024 or 4096
    local q, k = support.leaf({ 1, 2, length, 8 }, device), support.leaf({ 1, 1, length, 8 }, device)
    local options = { is_causal = true, first_key = positions(length):to(device) - 8, enable_gqa = true }
    collectgarbage()
    local before = ty.memory_stats(device).live
    local y = attention(q, k, k, options)
    assert.is_true(ty.memory_stats(device).live - before < length * length / 4)
    assert.same(k.shape, ty.grad(y:sum(), { k })[1].shape)
  end)
end)

describe("attention refuses", function()
  local q = ty.zeros(2, 4, 3, 8)
  for title, case in pairs({
    ["a range of floats"] = { { last_key = ty.ones(3) }, "last_key", "float32[3]" },
    ["a range for each of the wrong dimension"] = {
      { first_key = positions(2) },
      "first_key int64[2]",
      "[2, 4, 3]",
    },
    ["a range of too many dimensions"] = { { last_key = ty.ones(2, 4, 3, 1):long() }, "does not broadcast" },
  }) do
    it(title, function()
      expect.error(function()
        attention(q, q, q, case[1])
      end, unpack(case, 2))
    end)
  end
end)
