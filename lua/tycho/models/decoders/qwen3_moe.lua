---Qwen3's mixture of experts: a router sends each token through a few of many small MLPs.
local activations = require("tycho.models.activations")
local check = require("tycho.check")
local Decoder = require("tycho.models.decoders.decoder")
local deferred = require("tycho.nn.deferred")
local qwen3 = require("tycho.models.decoders.qwen3")
local quantization = require("tycho.nn.quantization")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local Experts = nn.Module:extend("Experts")

Experts.quantizable = "gate_up_proj down_proj"

function Experts:init(config)
  local count, width, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
  self.activation, self.std = config.hidden_act, config.initializer_range
  self.gate_up_proj = deferred.parameter({ count, 2 * inner, width })
  self.down_proj = deferred.parameter({ count, width, inner })
  self:reset_parameters()
end

function Experts:reset_parameters()
  nn.init.normal_(self.gate_up_proj, 0, self.std)
  nn.init.normal_(self.down_proj, 0, self.std)
end

---The output [tokens, k, width] of the experts that were chosen, [tokens, k], for x [tokens, width].
function Experts:forward(x, chosen)
  local experts, order = chosen:flatten():sort()
  local ends = { offs = experts:le(ty.range(1, #self.down_proj, { device = x.device }):unsqueeze(2)):sum(2) }
  local grouped = x:index_select(1, (order - 1):floor_divide(chosen:size(2)) + 1)
  local gate, up = unpack(F.grouped_linear(grouped, self.gate_up_proj, ends):chunk(2, 2))
  local y = F.grouped_linear(activations[self.activation](gate) * up, self.down_proj, ends)
  local places = ty.zeros_like(order):scatter_(1, order, ty.range(1, #order, { device = x.device }))
  return y:index_select(1, places):unflatten(1, chosen.shape)
end

local Mixture = nn.Module:extend("Mixture")

function Mixture:init(config)
  self.top_k, self.normalises = config.num_experts_per_tok, config.norm_topk_prob
  check.that(self.top_k <= config.num_experts, "num_experts_per_tok", "at most num_experts", self.top_k)
  check.range("num_experts", config.num_experts, 1, 4096)
  self.experts = Experts(config)
  self.gate = nn.Linear(config.hidden_size, config.num_experts, false)
  self.gate.quantizable = false -- it is small, and its errors change the choice of experts
end

function Mixture:forward(x, context)
  local tokens = x:flatten(1, 2)
  local probabilities = self.gate(tokens):softmax(2, "float32")
  local shares, chosen = probabilities:topk(self.top_k)
  if context.routing then
    table.insert(context.routing, probabilities)
  end
  shares = self.normalises and shares / shares:sum(2, true) or shares
  return (self.experts(tokens, chosen) * shares:to(x.dtype):unsqueeze(3)):sum(2):view_as(x)
end

local Model = qwen3.Model:extend("Qwen3MoeModel")

Model.settings = S.extend(qwen3.Model.settings, {
  hidden_size = S.count(2048),
  intermediate_size = S.count(6144),
  num_hidden_layers = S.layers(24),
  num_key_value_heads = S.count(4),
  head_dim = S.count(),
  num_experts = S.alias("num_local_experts", S.natural(128)),
  num_experts_per_tok = S.count(8),
  moe_intermediate_size = S.count(768),
  norm_topk_prob = S.flag(false),
  decoder_sparse_step = S.count(1),
  mlp_only_layers = S.list(S.natural(), {}),
  output_router_logits = S.flag(false),
  router_aux_loss_coef = S.number(0.001),
  max_window_layers = false,
  layer_types = false,
})

function Model.window_of(config)
  return config.use_sliding_window and config.sliding_window
end

function Model:new_mlp(config, layer)
  local is_sparse = config.num_experts > 0 and layer % config.decoder_sparse_step == 0
  for _, dense in ipairs(config.mlp_only_layers) do
    is_sparse = is_sparse and dense + 1 ~= layer
  end
  return is_sparse and Mixture(config) or qwen3.Model.new_mlp(self, config, layer)
end

---Files have three matrices for each expert.
function Model:stored_parts(name, weight) -- luacheck: no self
  local experts, kind = name:match("^(.*%.experts)%.([%w_]+)$")
  local parts = { [name] = not experts and weight or nil }
  local names = kind == "down_proj" and { "down" } or { "gate", "up" }
  for i = 1, experts and #weight or 0 do
    for j, matrix in ipairs(names) do
      parts[("%s.%d.%s_proj.weight"):format(experts, i - 1, matrix)] = quantization.by_rows(function(stack)
        return stack[i]:chunk(#names)[j]
      end, weight)
    end
  end
  return parts
end

local ForCausalLM = Decoder:around("Qwen3MoeForCausalLM", Model)

---With `output_router_logits`, the loss also asks for an even load on the experts (Fedus et al., 2021).
function ForCausalLM:loss_of(context, targets)
  local config = self.config
  context.routing = config.output_router_logits and {} or nil
  local loss = Decoder.loss_of(self, context, targets)
  if not (context.routing and context.routing[1]) then
    return loss
  end
  local probabilities = ty.stack(context.routing):transpose(1, 2) -- [tokens, layers, experts]
  local device, tokens = probabilities.device, #probabilities
  local real = context.counts and context:places():le(context.counts:narrow(2, -1, 1))
  local weights = real and real:float():view(tokens, 1, 1) or ty.ones({ tokens, 1, 1 }, { device = device })
  weights = weights / (weights:sum() * #context.routing)
  local _, chosen = probabilities:topk(config.num_experts_per_tok)
  local load = (ty.zeros_like(probabilities):scatter_(3, chosen, 1) * weights):sum({ 1, 2 })
  local balance = (load * (probabilities * weights):sum({ 1, 2 })):sum()
  return loss + config.router_aux_loss_coef * config.num_experts * balance
end

return { ForCausalLM, Model }
