---Attention and recurrent layers.
local values = require("tycho.onnx.export.values")

local op, cast = values.op, values.cast
local count_to = values.count_to

local rules = {}

local function masked(scores, visible)
  return op.Where(visible, scores, -math.huge)
end

local function as_column(bound)
  return op.Unsqueeze(cast(bound, "int64"), { -1 })
end

function rules.scaled_dot_product_attention(a, y)
  values.require(a.dropout_p == 0, "with dropout")
  local query, key, value = cast(a.query, y.dtype), cast(a.key, y.dtype), cast(a.value, y.dtype)
  local rank, key_rank = #query.shape, #key.shape
  local queries, keys, width = query.shape[rank - 1], key.shape[key_rank - 1], query.shape[rank]
  if a.enable_gqa then
    local heads = query.shape[rank - 2]
    local shared = count_to(heads) / (heads / key.shape[key_rank - 2])
    key, value = op.Gather(key, shared, { axis = -3 }), op.Gather(value, shared, { axis = -3 })
  end
  local in_range
  if a.first_key or a.last_key then
    local position = op.Unsqueeze(count_to(keys) + 1, { 0 })
    local from_first = a.first_key and op.GreaterOrEqual(position, as_column(a.first_key))
    local to_last = a.last_key and op.GreaterOrEqual(as_column(a.last_key), position)
    in_range = from_first and to_last and op.And(from_first, to_last) or from_first or to_last
    local users = op.ReduceMax(cast(in_range, "float32"), { -2 }, { keepdims = 0 })
    value = op.Where(op.Equal(op.Unsqueeze(users, { -1 }), 0), 0, value) -- unused slots may hold NaN
  end
  local scores = op.MatMul(query, values.swap(key, key_rank, -2, -1)) * (a.scale or 1 / math.sqrt(width))
  local mask, lead = a.attn_mask, a.causal_align == "end" and keys - queries or 0
  if mask then
    scores = mask.dtype == "bool" and masked(scores, mask) or scores + cast(mask, y.dtype)
  end
  if a.is_causal then
    scores = masked(scores, op.GreaterOrEqual(op.Unsqueeze(count_to(queries) + lead, { 1 }), count_to(keys)))
  end
  if in_range then
    scores = masked(scores, in_range)
  end
  local weights = op.Softmax(scores, { axis = -1 })
  if mask or in_range or lead < 0 then -- a row that sees nothing gives zeros
    weights = op.Where(op.Equal(op.ReduceMax(scores, { -1 }), -math.huge), 0, weights)
  end
  return op.MatMul(weights, value)
end

-- `order` lists Tycho's gates in ONNX's order.
local cells = {
  relu = { type = "RNN", order = { 1 }, activations = { "Relu" } },
  tanh = { type = "RNN", order = { 1 } },
  gru = { type = "GRU", order = { 2, 1, 3 }, linear_before_reset = 1 },
  lstm = { type = "LSTM", order = { 1, 4, 2, 3 } },
}

local function reordered(x, order)
  local gates, list = { op.Split(x, { num_outputs = #order, outputs = #order }) }, {}
  for i, gate in ipairs(order) do
    list[i] = gates[gate]
  end
  list[#list + 1] = { axis = 0 }
  return #order == 1 and x or op.Concat(unpack(list))
end

local function run_cell(a, x)
  local cell, dtype = cells[a.cell], x.dtype
  local function weights(w)
    return reordered(cast(w, dtype), cell.order)
  end
  local function with_direction(value)
    return value and op.Unsqueeze(cast(value, dtype), { 0 }) or false
  end
  local bias = a.bias_ih and op.Concat(weights(a.bias_ih), weights(a.bias_hh), { axis = 0 })
  local inputs =
    { x, with_direction(weights(a.weight_ih)), with_direction(weights(a.weight_hh)), with_direction(bias) }
  inputs[5], inputs[6] = a.lengths and cast(a.lengths, "int32") or false, with_direction(a.h)
  inputs[#inputs + 1] = a.c and with_direction(a.c) or nil
  inputs[#inputs + 1] = {
    hidden_size = a.weight_hh.shape[2],
    direction = a.reverse and "reverse" or "forward",
    activations = cell.activations,
    linear_before_reset = cell.linear_before_reset,
    outputs = a.cell == "lstm" and 3 or 2,
  }
  local output, h, c = op[cell.type](unpack(inputs))
  return op.Squeeze(output, { 1 }), op.Squeeze(h, { 0 }), c and op.Squeeze(c, { 0 })
end

function rules.recurrent_layer(a, y)
  values.require(not a.weight_hr, "with proj_size")
  return run_cell(a, cast(a.x, y.dtype))
end

function rules.recurrent_cell(a, y)
  return select(2, run_cell(a, op.Unsqueeze(cast(a.x, y.dtype), { 0 })))
end

return rules
