---The vision transformer, ViT.
local activations = require("tycho.models.activations")
local check = require("tycho.check")
local layers = require("tycho.models.vision.layers")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn = ty.nn

local Layer = nn.Module:extend("Layer")

function Layer:init(config)
  self.layernorm_before = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
  self.attention = layers.Attention(config)
  self.layernorm_after = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
  self.mlp = layers.MLP(config, config.intermediate_size)
  self.dropout = nn.Dropout(config.hidden_dropout_prob)
end

function Layer:forward(x)
  x = x + self.dropout(self.attention(self.layernorm_before(x)))
  return x + self.dropout(self.mlp(self.layernorm_after(x)))
end

local ViT = layers.Base:extend("ViT")

ViT.model_type, ViT.base_prefix, ViT.processor_type = "vit", "vit", "ViTImageProcessor"
ViT.head_weights, ViT.ignored_weights = { "pooler%.dense%." }, { "^vit%.pooler%.dense%." }
ViT.settings = S.extend(layers.Base.settings, {
  patch_size = layers.sides(16),
  intermediate_size = S.count(3072),
  layer_norm_eps = S.positive(1e-12),
  pooler_output_size = S.count(),
  pooler_act = S.activation("tanh"),
})
layers.spell_in_files(ViT, {
  { "encoder.layer.", "layers." },
  { ".intermediate.dense.", ".mlp.fc1." },
  { ".output.dense.", ".mlp.fc2." },
})

local Model = ViT:extend("ViTModel")

function Model:init(config, options)
  config = self:configure(config)
  self.embeddings = layers.Embeddings(config)
  self.layers = {}
  for i = 1, config.num_hidden_layers do
    self.layers[i] = Layer(config)
  end
  self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
  if not options or options.add_pooling_layer then
    self.pooler = { dense = nn.Linear(config.hidden_size, config.pooler_output_size or config.hidden_size) }
  end
end

local read = check.signature(
  "the model",
  "pixel_values * interpolate_pos_encoding?",
  { interpolate_pos_encoding = false }
)

function Model:forward(...)
  local args = read(...)
  local x = self.embeddings(args.pixel_values, args.interpolate_pos_encoding)
  for _, layer in ipairs(self.layers) do
    x = layer(x)
  end
  return self.layernorm(x)
end

---transformers' `pooler_output`, from the last hidden state.
function Model:pool(hidden)
  local first = ViT.first_token(hidden)
  return activations[self.config.pooler_act](self.pooler.dense(first))
end

local Classifier = ViT:extend("ViTForImageClassification")
Classifier.classifies = true

function Classifier:init(config)
  config = self:configure(config)
  self.vit = Model(config, { add_pooling_layer = false })
  self.classifier = nn.Linear(config.hidden_size, #self.labels)
end

function Classifier:forward(...)
  return self.classifier(self.vit(...):select(2, 1))
end

return { Model, Classifier }
