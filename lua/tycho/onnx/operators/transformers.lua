---The operators of language models: attention, rotary embedding, caches, gates and experts.
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local F = require("tycho.nn.functional")
local ty = require("tycho")

---Half precision is widened, as these operators ask.
local function wide(x)
  return x.dtype == "float64" and x or x:float()
end

---[batch, length, heads * width] as [batch, heads, length, width].
local function by_head(x, heads, name)
  check.that(x:dim() == 3, "an input", "of 3 dimensions", x)
  check.that(heads and heads > 0 and x:size(3) % heads == 0, name, "a divisor of the last size", heads)
  return x:unflatten(3, { heads, x:size(3) / heads }):transpose(2, 3)
end

---Each head of `x` repeated, side by side, until there are that many.
local function with_heads(x, heads)
  return x:size(2) == heads and x or x:repeat_interleave(heads / x:size(2), 2)
end

-- ---- Attention ----

---The first and last key that each query may see, where there is such a bound.
local function key_range(node, queries, earlier, lengths)
  local own = ty.arange(1, queries + 1, { device = node.device })
  lengths = lengths and lengths:reshape(#lengths, 1, 1)
  own = own + (earlier or lengths and lengths - queries or 0)
  local ahead = node.is_causal and 0 or node.right_window_size
  local last = ahead >= 0 and own + math.min(ahead, 2 ^ 40) or nil
  last = last and lengths and last:minimum(lengths) or last or lengths
  return node.left_window_size >= 0 and own - math.min(node.left_window_size, 2 ^ 40) or nil, last
end

---With the scores written out, for the nodes that cap or return them.
local function attend_by_steps(node, q, k, v, options)
  local stages = { [0] = wide(q):matmul(wide(with_heads(k, q:size(2))):transpose(3, 4)) * options.scale }
  stages[1] = node.softcap > 0 and (stages[0] / node.softcap):tanh() * node.softcap or stages[0]
  local scores, mask, key =
    stages[1], options.attn_mask, ty.arange(1, k:size(3) + 1, { device = node.device })
  if mask then
    scores = mask.dtype == "bool" and scores:where(mask, -math.huge) or scores + mask
  end
  scores = options.first_key and scores:masked_fill(key:lt(options.first_key:unsqueeze(-1)), -math.huge)
    or scores
  scores = options.last_key and scores:masked_fill(key:gt(options.last_key:unsqueeze(-1)), -math.huge)
    or scores
  local sees_nothing = scores:eq(-math.huge):all(4, true)
  stages[2], stages[3] = scores, scores:masked_fill(sees_nothing, 0):softmax(4):masked_fill(sees_nothing, 0)
  local shown = stages[node.qk_matmul_output_mode] or check.fail("qk_matmul_output_mode must be from 0 to 3")
  return stages[3]:matmul(wide(with_heads(v, q:size(2)))):type_as(q), shown:type_as(q)
end

define(
  "Attention",
  "Q K V attn_mask? past_key? past_value? nonpad_kv_seqlen?",
  [[is_causal:flag q_num_heads:int kv_num_heads:int qk_matmul_output_mode:int=0 scale:float softcap:float=0
    softmax_precision:int left_window_size:int=-1 right_window_size:int=-1]],
  function(node, q, k, v, mask, past_keys, past_values, lengths)
    local is_flat = q:dim() == 3
    if is_flat then
      q = by_head(q, node.q_num_heads, "q_num_heads")
      k, v = by_head(k, node.kv_num_heads, "kv_num_heads"), by_head(v, node.kv_num_heads, "kv_num_heads")
    end
    define.counted("the shape of Q", q.shape, 4)
    k, v = past_keys and ty.cat({ past_keys, k }, 3) or k, past_values and ty.cat({ past_values, v }, 3) or v
    if mask then
      local hidden = mask.dtype == "bool" and 0 or -math.huge
      mask = mask.dtype == "bool" and mask or mask:type_as(q)
      mask = mask:size(-1) < k:size(3) and mask:pad({ 0, k:size(3) - mask:size(-1) }, "constant", hidden)
        or mask
    end
    local options = { attn_mask = mask, scale = node.scale or q:size(4) ^ -0.5, enable_gqa = true }
    options.first_key, options.last_key = key_range(node, q:size(3), past_keys and past_keys:size(3), lengths)
    local y, scores
    if node.softcap > 0 or node.output_count > 3 then
      y, scores = attend_by_steps(node, q, k, v, options)
    else
      y = F.scaled_dot_product_attention(q, k, v:type_as(q), options)
    end
    return is_flat and y:transpose(2, 3):flatten(3) or y, k, v, scores
  end
)

define(
  "RotaryEmbedding",
  "X cos_cache sin_cache position_ids?",
  "interleaved:flag num_heads:int rotary_embedding_dim:int=0",
  function(node, x, cos, sin, positions)
    local heads = x:dim() == 3 and by_head(x, node.num_heads, "num_heads") or x
    local width = node.rotary_embedding_dim > 0 and node.rotary_embedding_dim or heads:size(4)
    if positions then
      cos, sin = F.embedding(positions + 1, cos), F.embedding(positions + 1, sin)
    end
    cos, sin = cos:unsqueeze(2), sin:unsqueeze(2)
    local turned, kept = unpack(heads:split({ width, heads:size(4) - width }, 4))
    local pair_dim = node.interleaved and 5 or 4
    local a, b = unpack(turned:unflatten(4, node.interleaved and { -1, 2 } or { 2, -1 }):unbind(pair_dim))
    local y = ty.stack({ a * cos - b * sin, a * sin + b * cos }, pair_dim):flatten(4)
    y = kept:size(4) > 0 and ty.cat({ y, kept }, 4) or y
    return x:dim() == 3 and y:transpose(2, 3):flatten(3) or y
  end
).statistics =
  { [2] = true, [3] = true }

define(
  "TensorScatter",
  "past_cache update write_indices?",
  "axis:int=-2 mode:linear|circular=linear",
  function(node, cache, update, starts)
    local rank = cache:dim()
    local dim = define.dim(node.axis, rank)
    local places = define.along(ty.arange(0, update:size(dim), { device = node.device }), dim, rank)
    places = starts and places + define.along(starts, 1, rank) or places
    places = node.mode == "circular" and places % cache:size(dim) or places
    return cache:scatter(dim, (places + 1):expand(update.shape), update)
  end
)

-- ---- Layers with a state ----

define(
  "CausalConvWithState",
  "input weight bias? past_state?",
  "activation:none|silu|swish=none dilation:int=1",
  function(node, x, weight, bias, state)
    local history = (weight:size(3) - 1) * node.dilation
    local whole = state and ty.cat({ state, x }, 3) or x:pad({ history, 0 })
    local y = x:size(3) > 0
        and F.conv1d(whole, weight, bias, { dilation = node.dilation, groups = x:size(2) })
      or x
    return node.activation == "none" and y or F.silu(y), whole:split({ x:size(3), history }, 3)[2]
  end
)

local function stacked(list, empty_shape, like)
  return list[1] and ty.stack(list, 2) or like:new_zeros(empty_shape)
end

define(
  "LinearAttention",
  "query key value past_state? decay? beta?",
  [[q_num_heads:int! kv_num_heads:int! v_num_heads:int=0 scale:float=0 chunk_size:int
    update_rule:linear|gated|delta|gated_delta=gated_delta]],
  function(node, query, key, value, past, decay, beta)
    local rule, heads = node.update_rule, node.v_num_heads > 0 and node.v_num_heads or node.kv_num_heads
    if not decay ~= not rule:find("gated") or not beta ~= not rule:find("delta") then
      check.fail("decay and beta must be given just where the rule %s uses them", rule)
    end
    local readers = math.max(node.q_num_heads, heads)
    local q = with_heads(by_head(wide(query), node.q_num_heads, "q_num_heads"), readers)
    local k = with_heads(by_head(wide(key), node.kv_num_heads, "kv_num_heads"), heads)
    local v = by_head(wide(value), heads, "v_num_heads")
    local kept = decay and by_head(wide(decay), heads, "v_num_heads"):exp()
    local state = past and wide(past) or v:new_zeros({ #v, heads, k:size(4), v:size(4) })
    local outputs, states = {}, {}
    for t = 1, q:size(3) do
      local column, news = k:select(3, t):unsqueeze(4), v:narrow(3, t, 1)
      state = kept and state * kept:select(3, t):unsqueeze(4) or state
      news = beta and (news - (state * column):sum(3, true)) * beta:select(2, t):unsqueeze(3):unsqueeze(4)
        or news
      state = state + column * news
      outputs[t] = q:narrow(3, t, 1):matmul(with_heads(state, readers)):flatten(2)
      states[t] = node.output_count > 2 and state or nil
    end
    local y = stacked(outputs, { #v, 0, readers * v:size(4) }, v)
      * (node.scale ~= 0 and node.scale or k:size(4) ^ -0.5)
    local all_states = stacked(states, { #v, 0, unpack(state.shape, 2) }, v)
    return y:type_as(query), state:type_as(past or query), all_states:type_as(past or query)
  end
)

-- ---- Norms, gates and experts ----

define(
  "RMSNormalization",
  "X scale",
  "axis:int=-1 epsilon:float=1e-5 stash_type:int",
  function(node, x, scale)
    local shape = { unpack(x.shape, define.dim(node.axis, x:dim())) }
    if scale:dim() <= #shape and scale.dtype == x.dtype then
      return F.rms_norm(x, shape, scale:expand(shape), node.epsilon)
    end
    return (F.rms_norm(x, shape, { eps = node.epsilon }) * scale):type_as(scale)
  end
)

local function swish(node, x)
  return node.alpha == 1 and F.silu(x) or x * (x * node.alpha):sigmoid()
end

define("Swish", "X", "alpha:float=1", swish)

define("SwiGLU", "A B", "alpha:float=1", function(node, gate, x)
  return (swish(node, wide(gate)) * x):type_as(x)
end)

define("GeGLU", "A B", "approximate:none|tanh=none", function(node, gate, x)
  return (F.gelu(wide(gate), node.approximate) * x):type_as(x)
end)

-- One matmul for each group that is used, so the choices are read from the device.
define(
  "GroupedMatMul",
  "input weights group_indices bias?",
  "transB:flag",
  function(node, x, weights, chosen, bias)
    local rows, choices = unpack(define.counted("the shape of group_indices", chosen.shape, 2))
    weights = node.transB and weights or weights:transpose(2, 3)
    if chosen:numel() == 0 then
      return x:new_zeros({ rows, choices, weights:size(2) })
    end
    local groups, order = (chosen:long():flatten() + 1):sort()
    check.that(
      groups[1]:item() > 0 and groups[-1]:item() <= #weights,
      "group_indices",
      "within the weights",
      chosen
    )
    local sizes, outputs = groups:bincount():totable(), {}
    for group, part in ipairs(x:index_select(1, (order - 1):floor_divide(choices) + 1):split(sizes)) do
      outputs[#outputs + 1] = #part > 0 and F.linear(part, weights[group], bias and bias[group]) or nil
    end
    return ty.cat(outputs):index_select(1, order:argsort()):unflatten(1, chosen.shape)
  end
)
