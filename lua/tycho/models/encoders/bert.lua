---BERT and its heads. The plain tables inside the layers only give the weights the names that transformers uses.
local activations = require("tycho.models.activations")
local Encoder = require("tycho.models.encoders.encoder")
local S = require("tycho.models.pretrained.settings")
local text = require("tycho.models.encoders.text")
local ty = require("tycho")

local nn = ty.nn

---The end of a sublayer: back to the model's width, plus the sublayer's input, and normalised.
local Output = nn.Module:extend("Output")

function Output:init(config, width)
  self.dense = nn.Linear(width, config.hidden_size)
  self.dropout = nn.Dropout(config.hidden_dropout_prob)
  self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
end

function Output:forward(y, x)
  return self.LayerNorm(self.dropout(self.dense(y)) + x)
end

local SelfAttention = nn.Module:extend("SelfAttention")

function SelfAttention:init(config)
  local width = config.hidden_size
  self.heads, self.attention_dropout = config.num_attention_heads, config.attention_probs_dropout_prob
  self.query = nn.Linear(width, width)
  self.key = nn.Linear(width, width)
  self.value = nn.Linear(width, width)
end

function SelfAttention:forward(x, visible)
  return Encoder.attend(self, self.query(x), self.key(x), self.value(x), visible)
end

local Layer = nn.Module:extend("Layer")

function Layer:init(config)
  self.attention = { self = SelfAttention(config), output = Output(config, config.hidden_size) }
  self.intermediate = { dense = nn.Linear(config.hidden_size, config.intermediate_size) }
  self.activation = activations[config.hidden_act]
  self.output = Output(config, config.intermediate_size)
end

function Layer:forward(x, visible)
  x = self.attention.output(self.attention.self(x, visible), x)
  return self.output(self.activation(self.intermediate.dense(x)), x)
end

local Embeddings = nn.Module:extend("Embeddings")

function Embeddings:init(config, padding_position)
  self.word_embeddings = text.word_embeddings(config, config.hidden_size)
  self.position_embeddings =
    nn.Embedding(config.max_position_embeddings, config.hidden_size, padding_position)
  self.token_type_embeddings = nn.Embedding(config.type_vocab_size, config.hidden_size)
  self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
  self.dropout = nn.Dropout(config.hidden_dropout_prob)
end

function Embeddings:forward(ids, types, positions)
  local x = self.word_embeddings(ids)
    + (types and self.token_type_embeddings(types) or self.token_type_embeddings.weight[1])
  x = x
    + (
      positions and self.position_embeddings(positions)
      or self.position_embeddings.weight:narrow(1, 1, ids:size(2))
    )
  return self.dropout(self.LayerNorm(x))
end

local Bert = Encoder:extend("Bert")

Bert.model_type, Bert.base_prefix = "bert", "bert"
Bert.settings = {
  vocab_size = S.count(30522),
  hidden_size = S.count(768),
  num_hidden_layers = S.layers(12),
  num_attention_heads = S.count(12),
  intermediate_size = S.count(3072),
  max_position_embeddings = S.count(512),
  type_vocab_size = S.count(2),
  hidden_act = S.activation("gelu"),
  layer_norm_eps = S.positive(1e-12),
  hidden_dropout_prob = S.probability(0.1),
  attention_probs_dropout_prob = S.probability(0.1),
  classifier_dropout = S.probability(),
  initializer_range = S.number(0.02),
  pad_token_id = S.nullable(S.natural(0)),
  tie_word_embeddings = S.flag(true),
  position_embedding_type = S.only("absolute"),
  is_decoder = S.only(false),
  add_cross_attention = S.only(false),
}
-- Published files keep the pooler and the next-sentence head of pretraining, whatever their architecture.
Bert.ignored_weights = {
  "embeddings%.position_ids$",
  "embeddings%.token_type_ids$",
  "^bert%.pooler%.dense%.",
  "^cls%.seq_relationship%.",
}
Bert.head_weights = { "pooler%.dense%." }

local Model = Bert:extend("BertModel")

function Bert.new_base(config)
  return Model(config, { add_pooling_layer = false })
end

function Bert.head_dropout(config)
  return config.classifier_dropout or config.hidden_dropout_prob
end

function Model:init(config, options)
  config = self:configure(config)
  Encoder.check_heads(config, "hidden_size", "num_attention_heads")
  local padding_position = self.padding_position and self.padding_position(config)
  self.max_length = config.max_position_embeddings - (padding_position or 0)
  self.embeddings = Embeddings(config, padding_position)
  self.encoder = { layer = {} }
  for i = 1, config.num_hidden_layers do
    self.encoder.layer[i] = Layer(config)
  end
  if not options or options.add_pooling_layer then
    self.pooler = { dense = nn.Linear(config.hidden_size, config.hidden_size) }
  end
end

function Model:forward(...)
  local args = text.read_inputs(self.max_length, ...)
  local positions = args.position_ids or self.positions_of and self:positions_of(args.input_ids)
  local x = self.embeddings(args.input_ids, args.token_type_ids, positions)
  for _, layer in ipairs(self.encoder.layer) do
    x = layer(x, args.visible)
  end
  return x
end

---transformers' `pooler_output`, from the last hidden state.
function Model:pool(hidden)
  local first = Encoder.first_token(hidden)
  return self.pooler.dense(first):tanh()
end

local Classifier = Bert:extend("BertForSequenceClassification")
Classifier.classifies = true

function Classifier:init(config)
  config = self:configure(config)
  self.bert = Model(config)
  self.dropout = nn.Dropout(Bert.head_dropout(config))
  self.classifier = nn.Linear(config.hidden_size, #self.labels)
end

function Classifier:forward(...)
  return self.classifier(self.dropout(self.bert:pool(self.bert(...))))
end

local Predictions = text.WordHead:extend("Predictions")

function Predictions:init(config, words)
  text.WordHead.init(self, config, words)
  self.activation = activations[config.hidden_act]
  self.transform = {
    dense = nn.Linear(config.hidden_size, config.hidden_size),
    LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps),
  }
end

function Predictions:forward(x)
  return self.decoder(self.transform.LayerNorm(self.activation(self.transform.dense(x))))
end

local MaskedLM = Bert:extend("BertForMaskedLM")

function MaskedLM:init(config)
  config = self:configure(config)
  self.bert = Bert.new_base(config)
  self.cls = { predictions = Predictions(config, self.bert.embeddings.word_embeddings) }
end

function MaskedLM:forward(...)
  return self.cls.predictions(self.bert(...))
end

local PreTraining = Bert:extend("BertForPreTraining")

function PreTraining:init(config)
  config = self:configure(config)
  self.bert = Model(config)
  self.cls = {
    predictions = Predictions(config, self.bert.embeddings.word_embeddings),
    seq_relationship = nn.Linear(config.hidden_size, 2),
  }
end

function PreTraining:forward(...)
  local hidden = self.bert(...)
  return self.cls.predictions(hidden), self.cls.seq_relationship(self.bert:pool(hidden))
end

return {
  Model,
  Classifier,
  text.token_classifier(Bert, "BertForTokenClassification"),
  text.answer_finder(Bert, "BertForQuestionAnswering"),
  MaskedLM,
  PreTraining,
}
