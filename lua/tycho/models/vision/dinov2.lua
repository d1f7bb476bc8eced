---DINOv2: a vision transformer with scaled branches, for images of any size.
local layers = require("tycho.models.vision.layers")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local SwiGLU = nn.Module:extend("SwiGLU")

function SwiGLU:init(config, inner)
  inner = math.ceil(math.floor(inner * 2 / 3) / 8) * 8
  self.weights_in = nn.Linear(config.hidden_size, 2 * inner)
  self.weights_out = nn.Linear(inner, config.hidden_size)
end

function SwiGLU:forward(x)
  local gate, up = unpack(self.weights_in(x):chunk(2, 3))
  return self.weights_out(F.silu(gate) * up)
end

---Scales a branch by learned factors, and in training drops it for some of the images.
local LayerScale = nn.Module:extend("LayerScale")

function LayerScale:init(config)
  self.first_value, self.drop_rate = config.layerscale_value, config.drop_path_rate
  self.lambda1 = ty.parameter(ty.empty(config.hidden_size))
  self:reset_parameters()
end

function LayerScale:reset_parameters()
  self.lambda1:detach():fill_(self.first_value)
end

function LayerScale:forward(x)
  x = x * self.lambda1
  return self.training and self.drop_rate > 0 and x * F.dropout(x:new_ones({ #x, 1, 1 }), self.drop_rate) or x
end

local Layer = nn.Module:extend("Layer")

function Layer:init(config)
  self.norm1 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
  self.attention = layers.Attention(config)
  self.layer_scale1 = LayerScale(config)
  self.norm2 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
  self.mlp = (config.use_swiglu_ffn and SwiGLU or layers.MLP)(config, config.hidden_size * config.mlp_ratio)
  self.layer_scale2 = LayerScale(config)
end

function Layer:forward(x)
  x = x + self.layer_scale1(self.attention(self.norm1(x)))
  return x + self.layer_scale2(self.mlp(self.norm2(x)))
end

local Dinov2 = layers.Base:extend("Dinov2")

Dinov2.model_type, Dinov2.base_prefix, Dinov2.processor_type = "dinov2", "dinov2", "BitImageProcessor"
Dinov2.settings = S.extend(layers.Base.settings, {
  patch_size = layers.sides(14),
  mlp_ratio = S.count(4),
  layer_norm_eps = S.positive(1e-6),
  layerscale_value = S.number(1),
  drop_path_rate = S.probability(0),
  use_swiglu_ffn = S.flag(false),
  use_mask_token = S.flag(true),
})
layers.spell_in_files(Dinov2, {})

local Model = Dinov2:extend("Dinov2Model")

function Model:init(config)
  config = self:configure(config)
  self.embeddings = layers.Embeddings(config, config.use_mask_token)
  self.encoder = { layer = {} }
  for i = 1, config.num_hidden_layers do
    self.encoder.layer[i] = Layer(config)
  end
  self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
end

function Model:forward(pixels)
  local x = self.embeddings(pixels, true)
  for _, layer in ipairs(self.encoder.layer) do
    x = layer(x)
  end
  return self.layernorm(x)
end

---transformers' `pooler_output`, from the last hidden state.
function Model:pool(hidden) -- luacheck: no self
  return Dinov2.first_token(hidden)
end

local Classifier = Dinov2:extend("Dinov2ForImageClassification")
Classifier.classifies = true

function Classifier:init(config)
  config = self:configure(config)
  self.dinov2 = Model(config)
  self.classifier = nn.Linear(2 * config.hidden_size, #self.labels)
end

function Classifier:forward(pixels)
  local x = self.dinov2(pixels)
  return self.classifier(ty.cat({ x:select(2, 1), x:narrow(2, 2, x:size(2) - 1):mean(2) }, 2))
end

return { Model, Classifier }
