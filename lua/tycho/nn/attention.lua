local check = require("tycho.check")
local F = require("tycho.nn.functional")
local init = require("tycho.nn.initializers")
local Linear = require("tycho.nn.linear")
local Module = require("tycho.nn.module")
local operators = require("tycho.native").operators
local recording = require("tycho.recording")
local ty = require("tycho")

---Attention with several heads, over [length, batch, embed_dim] unless `batch_first`.
---
---    local attention, x = nn.MultiheadAttention(32, 4, { batch_first = true }), ty.randn(2, 7, 32)
---    local output = attention(x, x, x, { is_causal = true, need_weights = false })
---@class tycho.nn.MultiheadAttention: tycho.nn.Module
---@field in_proj_weight? tycho.Tensor The three projections, stacked, when keys and values have embed_dim.
---@field in_proj_bias? tycho.Tensor
---@field bias_k? tycho.Tensor
---@field bias_v? tycho.Tensor
---@field out_proj tycho.nn.Linear
---@field [string] any
local MultiheadAttention = Module:extend("MultiheadAttention")

local read = check.signature(
  "nn.MultiheadAttention",
  "embed_dim num_heads dropout? bias? add_bias_kv? add_zero_attn? kdim? vdim? batch_first? * device? dtype?",
  { dropout = 0, bias = true, add_bias_kv = false, add_zero_attn = false, batch_first = false }
)

local function check_settings(args)
  local owner = "nn.MultiheadAttention: "
  for _, name in ipairs({ "embed_dim", "num_heads", "kdim", "vdim" }) do
    args[name] = args[name] or args.embed_dim
    check.positive_integer(owner .. name, args[name])
  end
  for _, name in ipairs({ "bias", "add_bias_kv", "add_zero_attn", "batch_first" }) do
    check.type(owner .. name, args[name], "boolean")
  end
  check.range(owner .. "dropout", args.dropout, 0, 1)
  local multiple = ("a multiple of num_heads, %d"):format(args.num_heads)
  check.that(args.embed_dim % args.num_heads == 0, owner .. "embed_dim", multiple, args.embed_dim)
end

---@param ... any embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim, batch_first
function MultiheadAttention:init(...)
  local args = read(...)
  check_settings(args)
  for _, name in ipairs({
    "embed_dim",
    "num_heads",
    "dropout",
    "add_zero_attn",
    "kdim",
    "vdim",
    "batch_first",
  }) do
    self[name] = args[name]
  end
  local width, options = args.embed_dim, { device = args.device, dtype = args.dtype }
  local function parameter(fill, ...)
    return ty.parameter(fill(ty.empty({ ... }, options)))
  end
  if args.kdim == width and args.vdim == width then
    self.in_proj_weight = parameter(init.xavier_uniform_, 3 * width, width)
  else
    self.q_proj_weight = parameter(init.xavier_uniform_, width, width)
    self.k_proj_weight = parameter(init.xavier_uniform_, width, args.kdim)
    self.v_proj_weight = parameter(init.xavier_uniform_, width, args.vdim)
  end
  self.in_proj_bias = args.bias and parameter(init.zeros_, 3 * width) or nil
  if args.add_bias_kv then
    self.bias_k = parameter(init.xavier_normal_, 1, 1, width)
    self.bias_v = parameter(init.xavier_normal_, 1, 1, width)
  end
  self.out_proj = Linear(width, width, args.bias, options)
  if args.bias then
    init.zeros_(self.out_proj.bias)
  end
end

---@return string
function MultiheadAttention:extra_repr()
  return ("%d, %d heads"):format(self.embed_dim, self.num_heads)
end

---[batch, heads, length, head width] from a projection in the layer's own layout.
local function split_heads(self, x)
  if x:dim() == 2 then
    x = x:unsqueeze(self.batch_first and 1 or 2)
  end
  x = x:reshape(x:size(1), x:size(2), self.num_heads, self.embed_dim / self.num_heads)
  return self.batch_first and x:transpose(2, 3) or x:permute(2, 3, 1, 4)
end

local function project(self, query, key, value)
  local parts
  if self.in_proj_weight and rawequal(query, key) and rawequal(key, value) then
    parts = F.linear(query, self.in_proj_weight, self.in_proj_bias):chunk(3, -1)
  else
    local weights = self.in_proj_weight and self.in_proj_weight:chunk(3)
      or { self.q_proj_weight, self.k_proj_weight, self.v_proj_weight }
    local biases = self.in_proj_bias and self.in_proj_bias:chunk(3) or {}
    parts = {}
    for i, x in ipairs({ query, key, value }) do
      parts[i] = F.linear(x, weights[i], biases[i])
    end
  end
  return split_heads(self, parts[1]), split_heads(self, parts[2]), split_heads(self, parts[3])
end

local function check_inputs(self, args)
  for _, input in ipairs({ { "query", self.embed_dim }, { "key", self.kdim }, { "value", self.vdim } }) do
    local name, width = input[1], input[2]
    local x = args[name]
    check.tensor(name, x)
    if x:dim() < 2 or x:dim() > 3 or x:dim() ~= args.query:dim() or x:size(-1) ~= width then
      local layout = args.query:dim() == 2 and "length"
        or self.batch_first and "batch, length"
        or "length, batch"
      check.fail("%s is %s, expected [%s, %d]", name, check.describe(x), layout, width)
    end
  end
end

---A mask as numbers to add, after checking that it has one of `shapes`.
local function as_bias(name, mask, dtype, shapes)
  local valid = ty.is_tensor(mask) and (mask.dtype == "bool" or mask.dtype:find("float"))
  check.that(valid, name, "a bool tensor (true to hide) or a float one (to add)", mask)
  local wanted, fits = {}, false
  for i, shape in ipairs(shapes) do
    wanted[i] = table.concat(shape, ", ")
    fits = fits or wanted[i] == table.concat(mask.shape, ", ")
  end
  check.that(fits, name, "of shape [" .. table.concat(wanted, "] or [") .. "]", mask)
  return mask.dtype == "bool" and ty.zeros_like(mask, { dtype = dtype }):masked_fill(mask, -math.huge) or mask
end

---One mask that broadcasts to [batch, heads, queries, keys], or nil, and whether causality is still to apply.
local function merge_masks(self, args, q, keys)
  local batch, heads, queries = q:size(1), q:size(2), q:size(3)
  local mask, causal = args.attn_mask, args.is_causal
  if mask and (args.need_weights or args.key_padding_mask) then
    causal = false -- as in PyTorch, where the hint replaces the mask only if nothing else needs one
  elseif causal and (queries ~= keys or self.bias_k or self.add_zero_attn) then
    check.that(mask, "attn_mask", "given with is_causal unless there is just one key for each query", mask)
    causal = false
  end
  mask = mask and as_bias("attn_mask", mask, q.dtype, { { queries, keys }, { batch * heads, queries, keys } })
  mask = not causal and mask and (mask:dim() == 3 and mask:reshape(batch, heads, queries, keys) or mask)
    or nil
  if args.key_padding_mask then
    local shape = args.query:dim() == 3 and { batch, keys } or { keys }
    local padding =
      as_bias("key_padding_mask", args.key_padding_mask, q.dtype, { shape }):reshape(batch, 1, 1, keys)
    mask = mask and mask + padding or padding
  end
  return mask, causal
end

local function append_position(x, row)
  local batch, heads, _, width = unpack(x.shape)
  return ty.cat({ x, row:to(x.dtype):reshape(1, heads, 1, width):expand(batch, heads, 1, width) }, 3)
end

local function add_extra_keys(self, k, v, mask)
  local keys = k:size(3)
  if self.bias_k then
    k, v = append_position(k, self.bias_k), append_position(v, self.bias_v)
  end
  if self.add_zero_attn then
    local zeros = ty.zeros({ self.embed_dim }, { device = k.device })
    k, v = append_position(k, zeros), append_position(v, zeros)
  end
  return k, v, mask and k:size(3) > keys and F.pad(mask, { 0, k:size(3) - keys }) or mask
end

local read_call = check.signature(
  "forward",
  "query key value key_padding_mask? need_weights? attn_mask? average_attn_weights? is_causal?",
  { need_weights = true, average_attn_weights = true, is_causal = false }
)

---A bool mask is true where attention is forbidden. `is_causal` stands for the usual triangular `attn_mask`,
---which may then be left out; it must not go with any other. With `need_weights = false` the fused kernels run.
---
---    local x = ty.randn(5, 2, 8)
---    local y, weights = nn.MultiheadAttention(8, 2)(x, x, x)
---@param ... any query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
---@return tycho.Tensor output Shaped like the query.
---@return tycho.Tensor? weights Shape [batch, queries, keys], with heads second if not averaged.
function MultiheadAttention:forward(...)
  local args = read_call(...)
  check_inputs(self, args)
  local q, k, v = project(self, args.query, args.key, args.value)
  if q:size(1) ~= k:size(1) or k:size(1) ~= v:size(1) then
    check.fail("query, key and value have batches of %d, %d and %d; is batch_first right?", #q, #k, #v)
  end
  local mask, causal = merge_masks(self, args, q, k:size(3))
  k, v, mask = add_extra_keys(self, k, v, mask)

  local dropout = self.training and self.dropout or 0
  local heads, weights
  if args.need_weights then
    weights = F.dropout(operators.attention_weights(q, k, mask, causal), dropout)
    -- A compiled function leaves the weights out if nothing uses them.
    local is_fused = dropout == 0
      and args.average_attn_weights
      and recording.active()
      and not recording.is_export()
    heads = is_fused and F.scaled_dot_product_attention(q, k, v, mask, 0, causal) or weights:matmul(v)
    weights = args.average_attn_weights and weights:mean(2) or weights
    weights = args.query:dim() == 2 and weights[1] or weights
  else
    heads = F.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
  end
  local joined = self.batch_first and heads:transpose(2, 3) or heads:permute(3, 1, 2, 4)
  return self.out_proj(joined:reshape(args.query.shape)), weights
end

return MultiheadAttention
