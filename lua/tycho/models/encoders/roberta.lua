---RoBERTa and XLM-RoBERTa: BERT with positions that skip the padding, and heads of their own.
local Encoder = require("tycho.models.encoders.encoder")
local check = require("tycho.check")
local S = require("tycho.models.pretrained.settings")
local text = require("tycho.models.encoders.text")
local ty = require("tycho")

local nn, F, BertModel = ty.nn, ty.nn.functional, require("tycho.models.encoders.bert")[1]

---Padding takes the position of its id, and the tokens those after it.
local function padding_position(config)
  local fits = config.pad_token_id + 1 < config.max_position_embeddings
  check.that(
    fits,
    "the setting max_position_embeddings",
    "above pad_token_id + 1",
    config.max_position_embeddings
  )
  return config.pad_token_id + 1
end

local function positions_of(model, ids)
  local padding = model.embeddings.position_embeddings.padding_idx
  local is_token = ids:ne(padding):long()
  return is_token:cumsum(2) * is_token + padding
end

local ClassificationHead = nn.Module:extend("ClassificationHead")

function ClassificationHead:init(config)
  self.dropout = nn.Dropout(BertModel.head_dropout(config))
  self.dense = nn.Linear(config.hidden_size, config.hidden_size)
  self.out_proj = nn.Linear(config.hidden_size, config.num_labels)
end

function ClassificationHead:forward(x)
  return self.out_proj(self.dropout(self.dense(self.dropout(x:select(2, 1))):tanh()))
end

local LMHead = text.WordHead:extend("LMHead")

function LMHead:init(config, words)
  text.WordHead.init(self, config, words)
  self.dense = nn.Linear(config.hidden_size, config.hidden_size)
  self.layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
end

function LMHead:forward(x)
  return self.decoder(self.layer_norm(F.gelu(self.dense(x))))
end

---The two families differ only in their names and their default vocabulary.
local function family(name, model_type, vocab_size)
  local Base, Model = Encoder:extend(name), BertModel:extend(name .. "Model")
  for _, class in ipairs({ Base, Model }) do
    class.model_type, class.base_prefix, class.head_weights = model_type, "roberta", BertModel.head_weights
    class.settings =
      S.extend(BertModel.settings, { vocab_size = S.count(vocab_size), pad_token_id = S.natural(1) })
    class.ignored_weights =
      { "embeddings%.position_ids$", "embeddings%.token_type_ids$", "^roberta%.pooler%.dense%." }
  end
  Model.padding_position, Model.positions_of = padding_position, positions_of
  Base.head_dropout = BertModel.head_dropout

  function Base.new_base(config)
    return Model(config, { add_pooling_layer = false })
  end

  local Classifier = Base:extend(name .. "ForSequenceClassification")
  Classifier.classifies = true

  function Classifier:init(config)
    config = self:configure(config)
    self.roberta = Base.new_base(config)
    self.classifier = ClassificationHead(config)
  end

  function Classifier:forward(...)
    return self.classifier(self.roberta(...))
  end

  local MaskedLM = Base:extend(name .. "ForMaskedLM")

  function MaskedLM:init(config)
    config = self:configure(config)
    self.roberta = Base.new_base(config)
    self.lm_head = LMHead(config, self.roberta.embeddings.word_embeddings)
  end

  function MaskedLM:forward(...)
    return self.lm_head(self.roberta(...))
  end

  return {
    Model,
    Classifier,
    text.token_classifier(Base, name .. "ForTokenClassification"),
    text.answer_finder(Base, name .. "ForQuestionAnswering"),
    MaskedLM,
  }
end

local roberta = family("Roberta", "roberta", 50265)
roberta.xlm = family("XLMRoberta", "xlm-roberta", 30522)
return roberta
