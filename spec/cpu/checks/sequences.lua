-- In float64 these layers are composed of operators, and so share no kernel with float32.
local support = require("spec.cpu.checks.support")
local ty = require("tycho")

local nn = ty.nn

for _, sizes in ipairs({ -- queries, keys, width, the values' width
  { 1, 259, 64, 64 },
  { 3, 21, 7, 75 },
  { 4, 5, 3, 2 },
  { 64, 64, 32, 32 },
  { 67, 150, 24, 17 },
  { 131, 45, 16, 16 },
  { 80, 81, 20, 12 },
  { 145, 144, 8, 8 },
  { 4, 1040, 8, 8 },
  { 5, 1100, 8, 8 },
}) do
  local queries, keys, width, value_width = unpack(sizes)
  local inputs = {
    ty.randn(2, queries, 4, width):transpose(2, 3),
    ty.randn(2, keys, 2, width):transpose(2, 3),
    ty.randn(2, 2, keys, value_width),
  }
  local masks = {
    {},
    { is_causal = true, causal_align = "start" },
    { is_causal = true, causal_align = "end" },
    { attn_mask = ty.rand(queries, keys):gt(0.6) },
    { first_key = ty.randint(1, keys, { queries }), last_key = ty.randint(1, keys, { 2, 1, 1 }) },
  }
  for i, options in ipairs(masks) do
    options.enable_gqa = true
    support.agree_with_doubles(function(q, k, v)
      return nn.functional.scaled_dot_product_attention(q, k, v, options)
    end, inputs, ("attention %s, mask %d"):format(table.concat(sizes, " "), i), 2e-5)
  end
end

for _, kind in ipairs({ "LSTM", "GRU", "RNN" }) do
  for _, sizes in ipairs({ { 2, 1, 5 }, { 5, 13, 83 }, { 4, 40, 128 }, { 4, 7, 531 } }) do
    local steps, batch, hidden = unpack(sizes)
    local layer = nn[kind](6, hidden, 1, { bidirectional = true })
    support.agree_with_doubles(function(x)
      return (layer:to(x.dtype)(x))
    end, { ty.randn(steps, batch, 6) }, kind .. " " .. table.concat(sizes, " "), 2e-5)
  end
end

-- Gates far into saturation.
local layer = nn.LSTM(1, 9)
local x = ty.tensor({ -1e30, -1e4, -300, 300, 1e4, 1e30 }):reshape(1, 6, 1):requires_grad_()
local y = layer(x)
y:sum():backward()
assert(x.grad:isfinite():all():item(), "a saturated LSTM's gradient is not finite")
support.agree(layer:to("float64")(x:double()), y, "a saturated LSTM", 2e-5)
