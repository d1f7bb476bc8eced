local check = require("tycho.check")
local nn = require("tycho.nn")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

local F = nn.functional

local defaults = {
  d_model = 512,
  nhead = 8,
  num_encoder_layers = 6,
  num_decoder_layers = 6,
  dim_feedforward = 2048,
  dropout = 0.1,
  activation = "relu",
  layer_norm_eps = 1e-5,
  batch_first = false,
  norm_first = false,
  bias = true,
}

local layer_signature = "d_model nhead dim_feedforward? dropout? activation? layer_norm_eps? batch_first? "
  .. "norm_first? bias? * device? dtype?"
local decoder_call = "tgt memory tgt_mask? memory_mask? tgt_key_padding_mask? memory_key_padding_mask? "
  .. "tgt_is_causal? memory_is_causal?"

local function layer_norm(args)
  local options = { eps = args.layer_norm_eps, bias = args.bias, device = args.device, dtype = args.dtype }
  return nn.LayerNorm(args.d_model, options)
end

---Gives a layer the named attention modules, the feed-forward network, and a norm for each of these.
local function build_layer(self, args, attentions)
  local owner, place = "nn." .. self.class_name .. ": ", { device = args.device, dtype = args.dtype }
  check.type(owner .. "norm_first", args.norm_first, "boolean")
  for _, name in ipairs(attentions) do
    local options = { batch_first = args.batch_first, device = args.device, dtype = args.dtype }
    self[name] = nn.MultiheadAttention(args.d_model, args.nhead, args.dropout, args.bias, options)
  end
  self.linear1 = nn.Linear(args.d_model, args.dim_feedforward, args.bias, place)
  self.dropout = nn.Dropout(args.dropout)
  self.linear2 = nn.Linear(args.dim_feedforward, args.d_model, args.bias, place)
  self.norm_first = args.norm_first
  for i = 1, #attentions + 1 do
    self["norm" .. i], self["dropout" .. i] = layer_norm(args), nn.Dropout(args.dropout)
  end
  local activation = args.activation
  if type(activation) ~= "function" and not tree.module_of(activation) then
    check.one_of(owner .. "activation, unless a function or a module,", activation, { "relu", "gelu" })
    activation = F[activation]
  end
  self.activation = activation
end

---Adds `branch(x)` to x, with the layer's norm and dropout of that number.
local function residual(self, number, x, branch)
  local norm, dropout = self["norm" .. number], self["dropout" .. number]
  if self.norm_first then
    return x + dropout(branch(norm(x)))
  end
  return norm(x + dropout(branch(x)))
end

---A branch that attends to `memory`, or to its own input if there is none.
local function attending(attention, memory, mask, padding, is_causal)
  return function(x)
    local options =
      { attn_mask = mask, key_padding_mask = padding, is_causal = is_causal, need_weights = false }
    return (attention(x, memory or x, memory or x, options))
  end
end

local function feeding_forward(self)
  return function(x)
    return self.linear2(self.dropout(self.activation(self.linear1(x))))
  end
end

---Self-attention and a feed-forward network, each with a residual connection and a norm.
---
---    nn.TransformerEncoderLayer(32, 4, { batch_first = true })(ty.randn(2, 7, 32), { is_causal = true })
---@class tycho.nn.TransformerEncoderLayer: tycho.nn.Module
---@field self_attn tycho.nn.MultiheadAttention
local TransformerEncoderLayer = nn.Module:extend("TransformerEncoderLayer")

local read_encoder_layer = check.signature("nn.TransformerEncoderLayer", layer_signature, defaults)

---@param ... any d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
function TransformerEncoderLayer:init(...)
  build_layer(self, read_encoder_layer(...), { "self_attn" })
end

local read_encoder_layer_call = check.signature("forward", "src src_mask? src_key_padding_mask? is_causal?")

---Masks are as in `nn.MultiheadAttention`. The result has the shape of `src`.
---
---    nn.TransformerEncoderLayer(8, 2, 16)(ty.randn(5, 2, 8))
---@param ... any src, src_mask, src_key_padding_mask, is_causal
---@return tycho.Tensor
function TransformerEncoderLayer:forward(...)
  local args = read_encoder_layer_call(...)
  local attend = attending(self.self_attn, nil, args.src_mask, args.src_key_padding_mask, args.is_causal)
  return residual(self, 2, residual(self, 1, args.src, attend), feeding_forward(self))
end

---Self-attention, attention to an encoder's output, and a feed-forward network.
---
---    nn.TransformerDecoderLayer(32, 4)(ty.randn(5, 2, 32), ty.randn(7, 2, 32), { tgt_is_causal = true })
---@class tycho.nn.TransformerDecoderLayer: tycho.nn.Module
---@field self_attn tycho.nn.MultiheadAttention
---@field multihead_attn tycho.nn.MultiheadAttention
local TransformerDecoderLayer = nn.Module:extend("TransformerDecoderLayer")

local read_decoder_layer = check.signature("nn.TransformerDecoderLayer", layer_signature, defaults)

---@param ... any d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
function TransformerDecoderLayer:init(...)
  build_layer(self, read_decoder_layer(...), { "self_attn", "multihead_attn" })
end

local read_decoder_call = check.signature("forward", decoder_call)

---Masks are as in `nn.MultiheadAttention`. The result has the shape of `tgt`.
---
---    nn.TransformerDecoderLayer(8, 2, 16)(ty.randn(3, 2, 8), ty.randn(5, 2, 8))
---@param ... any tgt, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask, tgt_is_causal, memory_is_causal
---@return tycho.Tensor
function TransformerDecoderLayer:forward(...)
  local args = read_decoder_call(...)
  local own = attending(self.self_attn, nil, args.tgt_mask, args.tgt_key_padding_mask, args.tgt_is_causal)
  local padding = args.memory_key_padding_mask
  local across = attending(self.multihead_attn, args.memory, args.memory_mask, padding, args.memory_is_causal)
  return residual(self, 3, residual(self, 2, residual(self, 1, args.tgt, own), across), feeding_forward(self))
end

local function build_stack(self, layer, args)
  local owner = "nn." .. self.class_name .. ": "
  tree.checked_module(layer, owner .. "the layer")
  check.positive_integer(owner .. "num_layers", args.num_layers)
  check.that(args.norm == nil or tree.module_of(args.norm), owner .. "norm", "a module", args.norm)
  self.layers = nn.ModuleList()
  for _ = 1, args.num_layers do
    self.layers:append(layer:clone())
  end
  self.num_layers, self.norm = args.num_layers, args.norm
end

local function run_stack(self, x, ...)
  for _, layer in ipairs(self.layers) do
    x = layer(x, ...)
  end
  return self.norm and self.norm(x) or x
end

---Copies of an encoder layer, one after another, and an optional last norm.
---
---    nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4), 6)
---@class tycho.nn.TransformerEncoder: tycho.nn.Module
local TransformerEncoder = nn.Module:extend("TransformerEncoder")

-- The last two choose among PyTorch's inner paths, and change nothing here.
local read_encoder =
  check.signature("nn.TransformerEncoder", "encoder_layer num_layers norm? enable_nested_tensor? mask_check?")

---@param ... any encoder_layer, num_layers, norm
function TransformerEncoder:init(...)
  local args = read_encoder(...)
  build_stack(self, args.encoder_layer, args)
end

local read_encoder_call = check.signature("forward", "src mask? src_key_padding_mask? is_causal?")

---Masks are as in `nn.MultiheadAttention`. The result has the shape of `src`.
---
---    nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)(ty.randn(5, 2, 8))
---@param ... any src, mask, src_key_padding_mask, is_causal
---@return tycho.Tensor
function TransformerEncoder:forward(...)
  local args = read_encoder_call(...)
  return run_stack(self, args.src, args.mask, args.src_key_padding_mask, args.is_causal)
end

---Copies of a decoder layer, one after another, and an optional last norm.
---
---    nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 4), 6)
---@class tycho.nn.TransformerDecoder: tycho.nn.Module
local TransformerDecoder = nn.Module:extend("TransformerDecoder")

local read_decoder = check.signature("nn.TransformerDecoder", "decoder_layer num_layers norm?")

---@param ... any decoder_layer, num_layers, norm
function TransformerDecoder:init(...)
  local args = read_decoder(...)
  build_stack(self, args.decoder_layer, args)
end

---Masks are as in `nn.MultiheadAttention`. The result has the shape of `tgt`.
---
---    nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2)(ty.randn(3, 2, 8), ty.randn(5, 2, 8))
---@param ... any As for a decoder layer.
---@return tycho.Tensor
function TransformerDecoder:forward(...)
  local args = read_decoder_call(...)
  local target = args.tgt
  args.tgt = nil
  return run_stack(self, target, args)
end

---An encoder and a decoder.
---
---    nn.Transformer(32, 4, { batch_first = true })(ty.randn(2, 7, 32), ty.randn(2, 5, 32))
---@class tycho.nn.Transformer: tycho.nn.Module
---@field encoder tycho.nn.Module
---@field decoder tycho.nn.Module
local Transformer = nn.Module:extend("Transformer")

local read_transformer = check.signature(
  "nn.Transformer",
  "d_model? nhead? num_encoder_layers? num_decoder_layers? dim_feedforward? dropout? activation? custom_encoder? "
    .. "custom_decoder? layer_norm_eps? batch_first? norm_first? bias? * device? dtype?",
  defaults
)

---@param ... any d_model, nhead, num_encoder_layers, num_decoder_layers, dim_feedforward, dropout, activation, custom_encoder, custom_decoder, layer_norm_eps, batch_first, norm_first, bias
function Transformer:init(...)
  local args, of_layer = read_transformer(...), {}
  for name in layer_signature:gmatch("[%w_]+") do
    of_layer[name] = args[name]
  end
  self.encoder = args.custom_encoder
    or TransformerEncoder(TransformerEncoderLayer(of_layer), args.num_encoder_layers, layer_norm(args))
  self.decoder = args.custom_decoder
    or TransformerDecoder(TransformerDecoderLayer(of_layer), args.num_decoder_layers, layer_norm(args))
  for _, parameter in ipairs(self:parameters()) do
    if parameter:dim() > 1 then
      nn.init.xavier_uniform_(parameter)
    end
  end
end

local read_transformer_call = check.signature(
  "forward",
  "src tgt src_mask? tgt_mask? memory_mask? src_key_padding_mask? tgt_key_padding_mask? "
    .. "memory_key_padding_mask? src_is_causal? tgt_is_causal? memory_is_causal?"
)

---Masks are as in `nn.MultiheadAttention`. The result has the shape of `tgt`.
---
---    nn.Transformer(8, 2, 1, 1, 16)(ty.randn(5, 2, 8), ty.randn(3, 2, 8))
---@param ... any src, tgt, src_mask, tgt_mask, memory_mask, src_key_padding_mask, tgt_key_padding_mask, memory_key_padding_mask, src_is_causal, tgt_is_causal, memory_is_causal
---@return tycho.Tensor
function Transformer:forward(...)
  local args, of_decoder = read_transformer_call(...), {}
  for name in decoder_call:gmatch("([%w_]+)%?") do
    of_decoder[name] = args[name]
  end
  local memory = self.encoder(args.src, args.src_mask, args.src_key_padding_mask, args.src_is_causal)
  return self.decoder(args.tgt, memory, of_decoder)
end

local read_mask = check.signature("generate_square_subsequent_mask", "sz device? dtype?")

---A mask that hides later positions: -inf above the diagonal and 0 elsewhere.
---
---    nn.Transformer.generate_square_subsequent_mask(4)
---@param ... any sz, device, dtype
---@return tycho.Tensor
function Transformer.generate_square_subsequent_mask(...)
  local args = read_mask(...)
  check.natural("generate_square_subsequent_mask: sz", args.sz)
  return ty.full({ args.sz, args.sz }, -math.huge, { device = args.device, dtype = args.dtype }):triu(1)
end

return {
  TransformerEncoderLayer = TransformerEncoderLayer,
  TransformerDecoderLayer = TransformerDecoderLayer,
  TransformerEncoder = TransformerEncoder,
  TransformerDecoder = TransformerDecoder,
  Transformer = Transformer,
}
