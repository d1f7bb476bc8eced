---What the encoders of text share: their inputs, and the parts of their heads.
local check = require("tycho.check")
local ty = require("tycho")

local nn = ty.nn

local text = {}

local read = check.signature("the model", "input_ids attention_mask? token_type_ids? * position_ids?")

---Reads a model's arguments. `visible` is the mask in the form that attention takes.
---@param max_length integer
---@param ... any input_ids, { attention_mask, token_type_ids, position_ids }
---@return { input_ids: tycho.Tensor, token_type_ids?: tycho.Tensor, position_ids?: tycho.Tensor, visible?: tycho.Tensor }
function text.read_inputs(max_length, ...)
  local args = read(...)
  local ids, mask = args.input_ids, args.attention_mask
  local fits = check.is_tensor(ids) and ids:dim() == 2 and not ids:is_floating_point() and ids:size(2) > 0
  check.that(fits, "the ids", "a tensor of integers [batch, length], as tokenizer:batch gives", ids)
  if ids:size(2) > max_length then
    check.fail(
      "got %d ids, and the model has %d positions; pass max_length to the tokenizer",
      ids:size(2),
      max_length
    )
  end
  for _, name in ipairs({ "attention_mask", "token_type_ids", "position_ids" }) do
    local x = args[name]
    fits = x == nil
      or check.is_tensor(x) and x:dim() == 2 and x:size(2) == ids:size(2) and (#x == #ids or #x == 1)
    check.that(fits, name, "a tensor with the shape of the ids", x)
  end
  args.visible = mask and (mask.dtype == "bool" and mask or mask:ne(0)):unsqueeze(2):unsqueeze(2)
  return args
end

---The vectors of the tokens. A config counts its ids from 0.
---@param config table
---@param width integer
---@return tycho.nn.Embedding
function text.word_embeddings(config, width)
  local padding = config.pad_token_id
  check.that(
    not padding or padding < config.vocab_size,
    "the setting pad_token_id",
    "below vocab_size",
    padding
  )
  return nn.Embedding(config.vocab_size, width, padding and padding + 1 or nil)
end

---The layer that scores each word, with the weight of their vectors if the config ties the two.
---@param config table
---@param words tycho.nn.Embedding
---@return tycho.nn.Linear
function text.word_scores(config, words)
  local layer = nn.Linear(words.embedding_dim, words.num_embeddings)
  layer.weight = config.tie_word_embeddings and words.weight or layer.weight
  return layer
end

---The masked-word head of BERT and RoBERTa, less the layers in front. Their files keep the bias beside the decoder.
---@class tycho.models.WordHead: tycho.nn.Module
text.WordHead = nn.Module:extend("WordHead")

---@param config table
---@param words tycho.nn.Embedding
function text.WordHead:init(config, words)
  local decoder = text.word_scores(config, words)
  self.bias = config.tie_word_embeddings and decoder.bias or ty.parameter(ty.zeros(config.vocab_size))
  self.decoder = decoder
end

function text.WordHead:reset_parameters()
  self.bias:detach():zero_()
end

---Adds to a family the class that labels each token.
---@param Base any The family's base class, with `new_base(config)` and `head_dropout(config)`.
---@param name string
---@return any
function text.token_classifier(Base, name)
  local Model = Base:extend(name)
  Model.classifies = true

  function Model:init(config)
    config = self:configure(config)
    self[self.base_prefix] = self.new_base(config)
    self.dropout = nn.Dropout(self.head_dropout(config))
    self.classifier = nn.Linear(self[self.base_prefix].embeddings.word_embeddings.embedding_dim, #self.labels)
  end

  function Model:forward(...)
    return self.classifier(self.dropout(self:features(...)))
  end
  return Model
end

---Adds to a family the class that scores each token as the start of an answer, and as its end.
---@param Base any
---@param name string
---@return any
function text.answer_finder(Base, name)
  local Model = Base:extend(name)

  function Model:init(config)
    config = self:configure(config)
    self[self.base_prefix] = self.new_base(config)
    self.dropout = nn.Dropout(self.settings.qa_dropout and config.qa_dropout or 0)
    self.qa_outputs = nn.Linear(self[self.base_prefix].embeddings.word_embeddings.embedding_dim, 2)
  end

  function Model:forward(...)
    local logits = self.qa_outputs(self.dropout(self:features(...)))
    return logits:select(3, 1), logits:select(3, 2)
  end
  return Model
end

return text
