---DistilBERT and its heads. It has no token types, and passes over any that it is given, as transformers does.
local activations = require("tycho.models.activations")
local Encoder = require("tycho.models.encoders.encoder")
local S = require("tycho.models.pretrained.settings")
local text = require("tycho.models.encoders.text")
local ty = require("tycho")

local nn, EPSILON = ty.nn, 1e-12

local Attention = nn.Module:extend("Attention")

function Attention:init(config)
  self.heads, self.attention_dropout = config.n_heads, config.attention_dropout
  for _, name in ipairs({ "q_lin", "k_lin", "v_lin", "out_lin" }) do
    self[name] = nn.Linear(config.dim, config.dim)
  end
end

function Attention:forward(x, visible)
  return self.out_lin(Encoder.attend(self, self.q_lin(x), self.k_lin(x), self.v_lin(x), visible))
end

local Layer = nn.Module:extend("Layer")

function Layer:init(config)
  self.attention = Attention(config)
  self.sa_layer_norm = nn.LayerNorm(config.dim, EPSILON)
  self.ffn =
    { lin1 = nn.Linear(config.dim, config.hidden_dim), lin2 = nn.Linear(config.hidden_dim, config.dim) }
  self.activation, self.dropout = activations[config.activation], nn.Dropout(config.dropout)
  self.output_layer_norm = nn.LayerNorm(config.dim, EPSILON)
end

function Layer:forward(x, visible)
  x = self.sa_layer_norm(self.attention(x, visible) + x)
  return self.output_layer_norm(self.dropout(self.ffn.lin2(self.activation(self.ffn.lin1(x)))) + x)
end

local Embeddings = nn.Module:extend("Embeddings")

function Embeddings:init(config)
  self.word_embeddings = text.word_embeddings(config, config.dim)
  self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.dim)
  self.LayerNorm = nn.LayerNorm(config.dim, EPSILON)
  self.dropout = nn.Dropout(config.dropout)
end

function Embeddings:forward(ids, positions)
  local places = positions and self.position_embeddings(positions)
    or self.position_embeddings.weight:narrow(1, 1, ids:size(2))
  return self.dropout(self.LayerNorm(self.word_embeddings(ids) + places))
end

local DistilBert = Encoder:extend("DistilBert")

DistilBert.model_type, DistilBert.base_prefix = "distilbert", "distilbert"
DistilBert.ignored_weights = { "embeddings%.position_ids$" }
DistilBert.settings = {
  vocab_size = S.count(30522),
  dim = S.alias("hidden_size", S.count(768)),
  n_layers = S.alias("num_hidden_layers", S.layers(6)),
  n_heads = S.alias("num_attention_heads", S.count(12)),
  hidden_dim = S.count(3072),
  max_position_embeddings = S.count(512),
  sinusoidal_pos_embds = S.flag(false),
  activation = S.activation("gelu"),
  dropout = S.probability(0.1),
  attention_dropout = S.probability(0.1),
  qa_dropout = S.probability(0.1),
  seq_classif_dropout = S.probability(0.2),
  initializer_range = S.number(0.02),
  pad_token_id = S.nullable(S.natural(0)),
  tie_word_embeddings = S.flag(true),
}

function DistilBert:initialize(layer)
  local positions = (self.distilbert or self).embeddings.position_embeddings
  if layer ~= positions or not self.config.sinusoidal_pos_embds then
    return Encoder.initialize(self, layer)
  end
  local columns = ty.arange(0, self.config.dim):double()
  local angles =
    ty.outer(ty.arange(0, #layer.weight):double(), 10000 ^ ((columns % 2 - columns) / self.config.dim))
  layer.weight:detach():copy_((angles + columns % 2 * (math.pi / 2)):sin())
end

function DistilBert.head_dropout(config)
  return config.dropout
end

local Model = DistilBert:extend("DistilBertModel")
DistilBert.new_base = Model

function Model:init(config)
  config = self:configure(config)
  Encoder.check_heads(config, "dim", "n_heads")
  self.max_length = config.max_position_embeddings
  self.embeddings = Embeddings(config)
  self.transformer = { layer = {} }
  for i = 1, config.n_layers do
    self.transformer.layer[i] = Layer(config)
  end
end

function Model:forward(...)
  local args = text.read_inputs(self.max_length, ...)
  local x = self.embeddings(args.input_ids, args.position_ids)
  for _, layer in ipairs(self.transformer.layer) do
    x = layer(x, args.visible)
  end
  return x
end

local Classifier = DistilBert:extend("DistilBertForSequenceClassification")
Classifier.classifies = true

function Classifier:init(config)
  config = self:configure(config)
  self.distilbert = Model(config)
  self.pre_classifier = nn.Linear(config.dim, config.dim)
  self.dropout = nn.Dropout(config.seq_classif_dropout)
  self.classifier = nn.Linear(config.dim, #self.labels)
end

function Classifier:forward(...)
  return self.classifier(self.dropout(self.pre_classifier(self.distilbert(...):select(2, 1)):relu()))
end

local MaskedLM = DistilBert:extend("DistilBertForMaskedLM")

function MaskedLM:init(config)
  config = self:configure(config)
  self.distilbert = Model(config)
  self.activation = activations[config.activation]
  self.vocab_transform = nn.Linear(config.dim, config.dim)
  self.vocab_layer_norm = nn.LayerNorm(config.dim, EPSILON)
  self.vocab_projector = text.word_scores(config, self.distilbert.embeddings.word_embeddings)
end

function MaskedLM:forward(...)
  return self.vocab_projector(
    self.vocab_layer_norm(self.activation(self.vocab_transform(self.distilbert(...))))
  )
end

return {
  Model,
  Classifier,
  text.token_classifier(DistilBert, "DistilBertForTokenClassification"),
  text.answer_finder(DistilBert, "DistilBertForQuestionAnswering"),
  MaskedLM,
}
