---What the encoders of text, images and sound share: attention over heads, the names of labels, and `features`.
local check = require("tycho.check")
local Pretrained = require("tycho.models.pretrained")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local F = ty.nn.functional

---@class tycho.models.Encoder: tycho.models.Pretrained
---@field labels? string[] The name of each logit of a classifier.
---@field classifies boolean Whether it has `labels`.
local Encoder = Pretrained:extend("Encoder")

Encoder.classifies = false

local MAX_LABELS = 2 ^ 20

---`id2label` counts from 0 in a file, and may be a list in Lua.
local function read_labels(config)
  local given, count, labels = config.id2label or {}, 0, {}
  for _ in pairs(given) do
    count = count + 1
  end
  local wanted = config.num_labels or config.id2label and count or 2
  check.range("the setting num_labels", wanted, 1, MAX_LABELS)
  check.that(count == 0 or count == wanted, "the setting num_labels", count .. ", as in id2label", wanted)
  for i = 1, wanted do
    labels[i] = count == 0 and "LABEL_" .. i - 1 or given[tostring(i - 1)] or given[given[0] and i - 1 or i]
    check.type("the setting id2label: name " .. i, labels[i], "string")
  end
  return labels
end

local function write_labels(config, labels)
  config.num_labels, config.id2label, config.label2id = nil, {}, {}
  for i, label in ipairs(labels) do
    config.id2label[tostring(i - 1)], config.label2id[label] = label, i - 1
  end
end

---@param config table
---@return table
---@nodoc
function Encoder:configure(config)
  config = Pretrained.configure(self, config)
  if self.classifies then
    self.labels = read_labels(S.read({ num_labels = S.count(), id2label = S.table() }, config))
    write_labels(config, self.labels)
    config.num_labels = #self.labels
  end
  return config
end

---@return table
---@nodoc
function Encoder:saved_config()
  local config = Pretrained.saved_config(self)
  if self.classifies then
    write_labels(config, self.labels)
  end
  return config
end

---The last hidden state, whatever the model's head. Arguments as for calling the model.
---
---    local config = { model_type = "bert", hidden_size = 24, num_hidden_layers = 1, vocab_size = 99 }
---    ty.models.from_config(config):features(ty.tensor({ { 5, 6, 7 } }):long()) -- [1, 3, 24]
---@param ... any
---@return tycho.Tensor
function Encoder:features(...)
  return (self[self.base_prefix] or self)(...)
end

---The vector of the first token, which stands for the whole input.
---@param hidden tycho.Tensor Shape [batch, length, width].
---@return tycho.Tensor
---@nodoc
function Encoder.first_token(hidden)
  check.that(
    check.is_tensor(hidden) and hidden:dim() == 3,
    "pool: hidden",
    "a tensor [batch, length, width]",
    hidden
  )
  return hidden:select(2, 1)
end

---Fails unless the heads divide the width.
---@param config table
---@param width string The settings' names.
---@param heads string
---@nodoc
function Encoder.check_heads(config, width, heads)
  local wanted = ("a multiple of %s, %d"):format(heads, config[heads])
  check.that(config[width] % config[heads] == 0, "the setting " .. width, wanted, config[width])
end

---@param x tycho.Tensor Shape [batch, length, width].
---@param heads integer
---@return tycho.Tensor view Shape [batch, heads, length, width / heads].
---@nodoc
function Encoder.split_heads(x, heads)
  return x:unflatten(3, { heads, x:size(3) / heads }):transpose(2, 3)
end

---Attention with no causal order, from and to [batch, length, width].
---@param layer { heads: integer, attention_dropout: number, training: boolean }
---@param q tycho.Tensor
---@param k tycho.Tensor
---@param v tycho.Tensor
---@param mask? tycho.Tensor
---@return tycho.Tensor
---@nodoc
function Encoder.attend(layer, q, k, v, mask)
  local split, heads, dropout =
    Encoder.split_heads, layer.heads, layer.training and layer.attention_dropout or 0
  local y = F.scaled_dot_product_attention(split(q, heads), split(k, heads), split(v, heads), mask, dropout)
  return y:transpose(2, 3):flatten(3)
end

return Encoder
