local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local support = require("spec.sequence.support")
local torch = require("spec.support.torch")
local ty = require("tycho")

local attention = ty.nn.functional.scaled_dot_product_attention
local tolerances = { float64 = 1e-12, float32 = 2e-5, float16 = 5e-3, bfloat16 = 3e-2 }

local reference = [[
L, S = q.shape[-2], k.shape[-2]
bias = torch.zeros(L, S).double()
if mask is not False:
    bias = bias + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
if align:
    bias = bias + torch.full((L, S), -math.inf).triu(1 + (S - L if align == "end" else 0))
outputs = [F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=q.dim() > 2)]
]]

-- Sizes are batch, heads, key heads, queries, keys, width and the values' width.
local cases = {
  { "ragged tiles", { 2, 3, 3, 77, 131, 32, 32 } },
  { "a causal mask", { 2, 2, 2, 150, 150, 64, 64 }, align = "start" },
  { "causal from the start", { 1, 2, 2, 20, 70, 16, 16 }, align = "start" },
  { "causal from the end", { 1, 2, 2, 20, 70, 16, 16 }, align = "end" },
  { "queries before the first key", { 1, 2, 2, 90, 16, 16, 16 }, align = "end" },
  { "grouped queries", { 2, 4, 2, 66, 66, 16, 16 }, align = "start" },
  { "a bool mask with blind rows", { 2, 2, 2, 33, 141, 16, 16 }, mask = "bool" },
  { "a padding mask", { 2, 2, 2, 40, 200, 16, 16 }, mask = "padding" },
  { "a float mask and causality", { 2, 2, 1, 40, 40, 16, 16 }, mask = "float", align = "start" },
  { "short sequences", { 3, 2, 2, 64, 64, 32, 32 }, align = "start" },
  { "short, ragged sequences", { 1, 3, 3, 51, 37, 56, 56 } },
  { "odd widths", { 1, 2, 2, 9, 5, 7, 19 } },
}

local decoding_cases = {
  { "one query", { 1, 3, 3, 1, 256, 64, 64 }, mask = "padding" },
  { "a long cache", { 1, 2, 1, 1, 1500, 64, 64 }, mask = "padding" },
  { "a few causal queries", { 2, 2, 2, 3, 37, 24, 24 }, align = "end" },
  { "blind rows", { 1, 2, 2, 4, 19, 8, 8 }, mask = "bool" },
  { "a float mask", { 1, 1, 1, 2, 70, 128, 128 }, mask = "float" },
}

local function mask_for(case, dtype)
  local batch, _, _, queries, keys = unpack(case[2])
  if case.mask == "float" then
    return ty.randn(queries, keys):to(dtype)
  elseif case.mask == "padding" then -- on the left, so that whole tiles are hidden before any key is seen
    return ty.range(1, keys):gt(ty.range(1, batch):reshape(batch, 1, 1, 1) * (keys * 0.4))
  end
  local mask = ty.rand(batch, 1, queries, keys):gt(0.5)
  mask[{ 1, 1, 2 }] = false
  return mask
end

devices.each("scaled_dot_product_attention", function(device)
  local function inputs_for(case, dtype)
    local batch, heads, key_heads, queries, keys, width, value_width = unpack(case[2])
    return {
      q = support.leaf({ batch, heads, queries, width }, device, dtype),
      k = support.leaf({ batch, key_heads, keys, width }, device, dtype),
      v = support.leaf({ batch, key_heads, keys, value_width }, device, dtype),
      mask = case.mask and mask_for(case, dtype):to(device) or false,
      align = case.align or false,
    }
  end

  local function run(x)
    local options = { is_causal = x.align ~= false, causal_align = x.align or nil, enable_gqa = true }
    return attention(x.q, x.k, x.v, x.mask or nil, options)
  end

  before_each(function()
    ty.manual_seed(1)
  end)

  for _, dtype in ipairs({ "float32", "bfloat16" }) do
    for _, case in ipairs(cases) do
      torch.it(("agrees with PyTorch on %s in %s"):format(case[1], dtype), function()
        local x = inputs_for(case, dtype)
        support.agrees({
          variables = x,
          outputs = { run(x) },
          code = reference,
          tolerance = tolerances[dtype],
        })
      end)
    end
  end

  for _, dtype in ipairs({ "float32", "float16" }) do
    for _, case in ipairs(decoding_cases) do
      it(("decodes %s in %s as it does in float64"):format(case[1], dtype), function()
        local x = inputs_for(case, dtype)
        local got = ty.no_grad(run, x)
        x.q, x.k, x.v = x.q:to("float64"), x.k:to("float64"), x.v:to("float64")
        support.near(run(x), got, tolerances[dtype])
      end)
    end
  end

  for _, dtype in ipairs({ "float32", "float16" }) do
    torch.it("takes views of one packed " .. dtype .. " tensor", function()
      local packed = support.leaf({ 2, 70, 3, 2, 32 }, device, dtype)
      local q, k, v = unpack(packed:permute(3, 1, 4, 2, 5):unbind(1))
      support.agrees({
        variables = { packed = packed },
        outputs = { attention(q, k, v, { is_causal = true }) },
        code = "outputs = [F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=True)]",
        tolerance = tolerances[dtype],
      })
    end)

    torch.it("takes one " .. dtype .. " tensor as both query and key", function()
      local x = support.leaf({ 3, 1, 2, 20, 16 }, device, dtype)
      support.agrees({
        variables = { x = x },
        outputs = { attention(x[1], x[1], x[3]) },
        code = "outputs = [F.scaled_dot_product_attention(x[0], x[0], x[2])]",
        tolerance = tolerances[dtype],
      })
    end)

    -- With the identity for values, the output is the weights, and shows which of them were dropped.
    it("drops the same weights forwards and backwards in " .. dtype, function()
      local x = inputs_for({ "", { 2, 2, 2, 80, 64, 64, 64 } }, dtype)
      local v = ty.eye(64, { device = device, dtype = dtype }):expand(2, 2, 64, 64):clone():requires_grad_()
      local leaves = { x.q, x.k, v }
      local got = attention(x.q, x.k, v, { dropout_p = 0.25, scale = 0.05 })
      local kept = got:detach():ne(0):to("float64")
      assert.near(0.75, kept:mean():item(), 0.015)
      assert.near(0.75 ^ 2, (kept[1] * kept[2]):mean():item(), 0.02)
      assert.is_false(got:equal(attention(x.q, x.k, v, { dropout_p = 0.25, scale = 0.05 })))

      local scores = x.q:to("float64"):matmul(x.k:to("float64"):transpose(3, 4)) * 0.05
      local wanted = (scores:softmax(-1) * kept / 0.75):matmul(v:to("float64"))
      support.near(wanted, got, tolerances[dtype])
      local grads = ty.grad(support.loss({ got }), leaves)
      for i, grad in ipairs(ty.grad(support.loss({ wanted }), leaves)) do
        support.near(grad, grads[i], tolerances[dtype], "gradient " .. i)
      end
    end)

    it("gives zeros and finite gradients for a fully masked row in " .. dtype, function()
      local x = inputs_for({ "", { 1, 2, 2, 16, 16, 16, 16 } }, dtype)
      x.mask = ty.zeros({ 16, 16 }, { device = device, dtype = dtype })
      x.mask[3] = -math.huge
      local y = run(x)
      support.loss({ y }):backward()
      assert.equal(0, y[{ {}, {}, 3 }]:abs():sum():item())
      assert.equal(0, x.q.grad[{ {}, {}, 3 }]:abs():sum():item())
      assert.is_true((x.q.grad + x.k.grad + x.v.grad):abs():amax():item() < math.huge)
    end)
  end

  it("repeats its gradients bit for bit when asked to", function()
    ty.set_deterministic(true)
    finally(function()
      ty.set_deterministic(false)
    end)
    local x = inputs_for({ "", { 1, 2, 2, 300, 300, 32, 32 }, align = "start" }, "bfloat16")
    local first = ty.grad(support.loss({ run(x) }), { x.q })[1]
    assert.is_true(first:equal(ty.grad(support.loss({ run(x) }), { x.q })[1]))
    local exact = attention(x.q:to("float64"), x.k:to("float64"), x.v:to("float64"), { is_causal = true })
    support.near(ty.grad(support.loss({ exact }), { x.q })[1], first, tolerances.bfloat16)
  end)

  it("has finite gradients under a mask that is far below zero everywhere", function()
    local x = inputs_for({ "", { 1, 1, 1, 192, 192, 32, 32 } }, "bfloat16")
    local wanted = ty.grad(support.loss({ run(x) }), { x.q })[1]
    x.mask = ty.full({ 192, 192 }, -256, { device = device, dtype = "bfloat16" })
    support.near(wanted, ty.grad(support.loss({ run(x) }), { x.q })[1], tolerances.bfloat16)
  end)

  it("has the gradients of equal weights under a mask that swamps the scores", function()
    local x = inputs_for({ "", { 1, 1, 1, 16, 32, 16, 16 } }, "bfloat16")
    x.mask = ty.full({ 16, 32 }, -3e38, { device = device, dtype = "bfloat16" })
    support.near(ty.full(x.v.shape, 16 / 32), ty.grad(run(x):sum(), { x.v })[1], 1e-6)
  end)

  -- cuDNN takes 1,024, but gives NaN if its last tile of 128 keys is half full.
  local sizes = { { 2, 192 }, { 2, 320 } }
  if device ~= "cpu" and not os.getenv("TYCHO_EMULATED") then
    sizes = { { 2, 192 }, { 2, 200 }, { 16, 1088 }, { 16, 1024 } }
  end
  for _, size in ipairs(sizes) do
    it(("has the right gradients when all %d scores are far below zero"):format(size[2]), function()
      local inputs, precise = {}, {}
      for i, centre in ipairs({ 4, -4, 0 }) do
        local x = (ty.randn(1, size[1], size[2], 64) * 0.05 + centre):to(device):bfloat16()
        inputs[i], precise[i] = x:requires_grad_(), x:detach():double():requires_grad_()
      end
      local grads = ty.grad(support.loss({ attention(unpack(inputs)) }), inputs)
      for i, grad in ipairs(ty.grad(support.loss({ attention(unpack(precise)) }), precise)) do
        support.near(grad, grads[i], tolerances.bfloat16, "gradient " .. i)
      end
    end)
  end

  for _, queries in ipairs({ 1, 16 }) do
    it(("keeps many small weights beside a dominant one, for %d queries"):format(queries), function()
      local keys = os.getenv("TYCHO_EMULATED") and 4096 or 65536
      local k, v = ty.full({ 1, 1, keys, 16 }, -20 / 4), ty.full({ 1, 1, keys, 16 }, 3)
      k[{ 1, 1, 1 }], v[{ 1, 1, 1 }] = 0, 1
      local rest = (keys - 1) * math.exp(-20)
      local got = attention(ty.ones(1, 1, queries, 16):to(device), k:to(device), v:to(device))
      support.near(ty.full(got.shape, (1 + 3 * rest) / (1 + rest)), got, 1e-5)
    end)
  end

  if device ~= "cpu" and not os.getenv("TYCHO_EMULATED") then
    it("agrees with float64 on long grouped, causal sequences, with and without cuDNN's gradient", function()
      finally(function()
        ty.set_deterministic(false)
      end)
      local x = inputs_for({ "", { 1, 4, 2, 4096, 4096, 128, 128 }, align = "start" }, "bfloat16")
      local precise = { q = x.q:double(), k = x.k:double(), v = x.v:double(), align = x.align }
      local wanted = ty.grad(support.loss({ run(precise) }), { x.q, x.k, x.v })
      for _, deterministic in ipairs({ false, true }) do
        ty.set_deterministic(deterministic)
        for i, grad in ipairs(ty.grad(support.loss({ run(x) }), { x.q, x.k, x.v })) do
          support.near(wanted[i], grad, tolerances.bfloat16, "gradient " .. i)
        end
      end
    end)
  end

  it("passes NaN on", function()
    local x = inputs_for({ "", { 1, 1, 1, 2, 9, 8, 8 } }, "float32")
    x.k.data[{ 1, 1, 4, 2 }] = 0 / 0
    assert.is_true(run(x):isnan():all():item())
    assert.is_true(ty.no_grad(run, x):isnan():all():item())
  end)

  it("has a second derivative in float64", function()
    local x = inputs_for({ "", { 1, 1, 1, 3, 3, 2, 2 } }, "float64")
    expect.gradients(function(q, k, v)
      local y = attention(q, k, v, { is_causal = true })
      return ty.grad(support.loss({ y }), { q }, { create_graph = true })[1]
    end, { x.q, x.k, x.v })
  end)

  it("has a second derivative through the fused kernels, with their dropout", function()
    local x = inputs_for({ "", { 2, 4, 2, 20, 16, 8, 16 } }, "float32")
    local v = ty.eye(16, { device = device }):expand(2, 2, 16, 16):clone():requires_grad_()
    local last = ty.range(1, 20):long():to(device)
    local got = attention(x.q, x.k, v, { dropout_p = 0.25, last_key = last, enable_gqa = true })
    local identity = ty.eye(16, { device = device, dtype = "float64" }):expand(2, 2, 16, 16)
    local weights = attention(x.q:double(), x.k:double(), identity, { last_key = last, enable_gqa = true })
    local wanted = (weights * got:detach():ne(0) / 0.75):matmul(v:double():repeat_interleave(2, 2))
    local function penalty_gradients(y)
      local first = ty.grad(support.loss({ y:square() }), { x.q, x.k, v }, { create_graph = true })
      return ty.grad(support.loss(first), { x.q, x.k, v })
    end
    local grads = penalty_gradients(got)
    for i, grad in ipairs(penalty_gradients(wanted)) do
      support.near(grad, grads[i], tolerances.float32, "gradient " .. i)
    end
  end)

  it("follows autocast", function()
    local x = inputs_for({ "", { 1, 2, 2, 16, 16, 16, 16 } }, "float32")
    local y = ty.autocast("bfloat16", run, x)
    assert.equal("bfloat16", y.dtype)
    support.near(run(x), y, tolerances.bfloat16)
  end)

  it("gives zeros when there are no keys", function()
    local x = inputs_for({ "", { 1, 1, 1, 2, 0, 2, 3 } }, "float32")
    assert.same({ { 0, 0, 0 }, { 0, 0, 0 } }, run(x)[{ 1, 1 }]:totable())
  end)
end)

describe("scaled_dot_product_attention refuses", function()
  local q, k = ty.zeros(2, 4, 3, 8), ty.zeros(2, 4, 5, 8)
  for title, case in pairs({
    ["causality without an alignment"] = {
      { q, k, k, { is_causal = true } },
      "3 queries and 5 keys",
      "causal_align",
    },
    ["unequal widths"] = { { q, ty.zeros(2, 4, 5, 7), k }, "float32[2, 4, 5, 7]" },
    ["groups that were not asked for"] = { { q, k:narrow(2, 1, 2), k:narrow(2, 1, 2) }, "enable_gqa" },
    ["a mask of the wrong shape"] = { { q, k, k, ty.zeros(5, 3) }, "attn_mask", "[2, 4, 3, 5]" },
    ["a mask of integers"] = { { q, k, k, ty.zeros(3, 5):long() }, "must be bool" },
    ["mixed dtypes"] = { { q, k:to("float64"), k }, "float64" },
    ["a dropout above 1"] = { { q, k, k, { dropout_p = 2 } }, "dropout_p" },
  }) do
    it(title, function()
      expect.error(function()
        attention(unpack(case[1]))
      end, unpack(case, 2))
    end)
  end
end)
