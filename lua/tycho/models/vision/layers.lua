---What ViT and DINOv2 share.
local activations = require("tycho.models.activations")
local check = require("tycho.check")
local Encoder = require("tycho.models.encoders.encoder")
local S = require("tycho.models.pretrained.settings")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local layers = {}

---A setting that is one side, or { height, width }.
---@param default integer
---@return tycho.models.Setting
function layers.sides(default)
  local function verify(name, value)
    check.that(type(value) ~= "table" or #value == 2, name, "a number or [height, width]", value);
    (type(value) == "table" and S.list(S.count()) or S.count()).verify(name, value)
  end
  return { default = default, verify = verify }
end

local function pair(sides)
  return type(sides) == "table" and sides or { sides, sides }
end

---From pixels [batch, channels, height, width] to the class token and a vector for each patch, with positions added.
---@class tycho.models.PatchEmbeddings: tycho.nn.Module
local Embeddings = nn.Module:extend("Embeddings")
layers.Embeddings = Embeddings

---@param config table
---@param has_mask_token? boolean
function Embeddings:init(config, has_mask_token)
  local width, image, patch = config.hidden_size, pair(config.image_size), pair(config.patch_size)
  self.image_size, self.patch_size, self.std = image, patch, config.initializer_range
  self.rows, self.columns = math.floor(image[1] / patch[1]), math.floor(image[2] / patch[2])
  check.that(self.rows * self.columns > 0, "the setting image_size", "at least patch_size", config.image_size)
  self.cls_token = ty.parameter(ty.empty(1, 1, width))
  self.mask_token = has_mask_token and ty.parameter(ty.empty(1, width)) or nil
  self.position_embeddings = ty.parameter(ty.empty(1, 1 + self.rows * self.columns, width))
  self.patch_embeddings = { projection = nn.Conv2d(config.num_channels, width, patch, { stride = patch }) }
  self.dropout = nn.Dropout(config.hidden_dropout_prob)
  self:reset_parameters()
end

function Embeddings:reset_parameters()
  self.cls_token:detach():normal_(0, self.std)
  self.position_embeddings:detach():normal_(0, self.std)
  if self.mask_token then
    self.mask_token:detach():zero_()
  end
end

---The learned positions, stretched to another grid of patches.
---@param rows integer
---@param columns integer
---@return tycho.Tensor
function Embeddings:positions(rows, columns)
  local learned = self.position_embeddings
  if rows == self.rows and columns == self.columns then
    return learned
  end
  local grid = learned
    :narrow(2, 2, self.rows * self.columns)
    :unflatten(2, { self.rows, self.columns })
    :permute(1, 4, 2, 3)
  grid = grid.dtype == "float64" and grid or grid:float()
  grid = F.interpolate(grid, { size = { rows, columns }, mode = "bicubic", align_corners = false })
  return ty.cat({ learned:narrow(2, 1, 1), grid:flatten(3):transpose(2, 3):to(learned.dtype) }, 2)
end

---@param pixels tycho.Tensor
---@param any_size boolean
---@return tycho.Tensor
function Embeddings:forward(pixels, any_size)
  local projection = self.patch_embeddings.projection
  local channels = projection.weight:size(2)
  local fits = check.is_tensor(pixels)
    and pixels:dim() == 4
    and pixels:is_floating_point()
    and pixels:size(2) == channels
  check.that(
    fits,
    "the pixels",
    ("floats [batch, %d, height, width], as preprocess gives"):format(channels),
    pixels
  )
  if not any_size and (pixels:size(3) ~= self.image_size[1] or pixels:size(4) ~= self.image_size[2]) then
    local format =
      "the images are %d x %d, and the model's are %d x %d; resize them, or pass { interpolate_pos_encoding = true }"
    check.fail(format, pixels:size(3), pixels:size(4), unpack(self.image_size))
  end
  local patches = projection(pixels:to(projection.weight.dtype))
  local first = self.cls_token:to(patches.dtype):expand(#pixels, -1, -1)
  local x = ty.cat({ first, patches:flatten(3):transpose(2, 3) }, 2)
  return self.dropout(x + self:positions(patches:size(3), patches:size(4)))
end

---@class tycho.models.PatchAttention: tycho.nn.Module
---@field [string] any
local Attention = nn.Module:extend("Attention")
layers.Attention = Attention

---@param config table
function Attention:init(config)
  self.heads, self.attention_dropout = config.num_attention_heads, config.attention_probs_dropout_prob
  if not config.head_dim then
    Encoder.check_heads(config, "hidden_size", "num_attention_heads")
  end
  local inner = config.head_dim and config.head_dim * self.heads or config.hidden_size
  for _, name in ipairs({ "q_proj", "k_proj", "v_proj" }) do
    self[name] = nn.Linear(config.hidden_size, inner, config.qkv_bias)
  end
  self.o_proj = nn.Linear(inner, config.hidden_size)
end

---@param x tycho.Tensor
---@return tycho.Tensor
function Attention:forward(x)
  return self.o_proj(Encoder.attend(self, self.q_proj(x), self.k_proj(x), self.v_proj(x)))
end

---@class tycho.models.PatchMLP: tycho.nn.Module
local MLP = nn.Module:extend("MLP")
layers.MLP = MLP

---@param config table
---@param inner integer
function MLP:init(config, inner)
  self.activation = activations[config.hidden_act]
  self.fc1 = nn.Linear(config.hidden_size, inner)
  self.fc2 = nn.Linear(inner, config.hidden_size)
end

---@param x tycho.Tensor
---@return tycho.Tensor
function MLP:forward(x)
  return self.fc2(self.activation(self.fc1(x)))
end

---The base of both families.
---@class tycho.models.VisionEncoder: tycho.models.Encoder
---@field processor_type string
local Base = Encoder:extend("VisionEncoder")
layers.Base = Base

Base.settings = {
  hidden_size = S.count(768),
  num_hidden_layers = S.layers(12),
  num_attention_heads = S.count(12),
  head_dim = S.count(),
  num_channels = S.count(3),
  image_size = layers.sides(224),
  qkv_bias = S.flag(true),
  hidden_act = S.activation("gelu"),
  hidden_dropout_prob = S.probability(0),
  attention_probs_dropout_prob = S.probability(0),
  initializer_range = S.number(0.02),
}

local ATTENTION_SPELLINGS = {
  { ".attention.attention.query.", ".attention.q_proj." },
  { ".attention.attention.key.", ".attention.k_proj." },
  { ".attention.attention.value.", ".attention.v_proj." },
  { ".attention.output.dense.", ".attention.o_proj." },
}

---transformers renames these weights as it reads and writes files, and so does the class.
---@param class any
---@param spellings string[][] Pairs of a part of a name in files and in the model, besides those of attention.
function layers.spell_in_files(class, spellings)
  local function respell(name, from, to)
    for _, list in ipairs({ ATTENTION_SPELLINGS, spellings }) do
      for _, parts in ipairs(list) do
        name = name:gsub(parts[from]:gsub("%.", "%%."), parts[to])
      end
    end
    return name
  end
  function class.rename(key)
    return respell(key, 1, 2)
  end
  function class.stored_parts(_, name, weight)
    return { [respell(name, 2, 1)] = weight }
  end
end

---@param source string
---@param options { revision?: string }
---@return tycho.models.ImageSettings?
---@nodoc
function Base:load_processor(source, options)
  return require("tycho.models.vision.image_settings").read(source, options.revision, self)
end

return layers
