---Layers that add a product of two thin matrices to a frozen layer. Their fields have peft's names. The base layer
---is only called, so its weight may be of any kind.
local F = require("tycho.nn.functional")
local Linear = require("tycho.nn.linear")
local Module = require("tycho.nn.module")
local ty = require("tycho")

---@class tycho.nn.lora.Design
---@field r integer
---@field scaling number
---@field settings tycho.nn.lora.Settings

---@class tycho.nn.lora.Adapter: tycho.nn.Module
---@field base_layer any
---@field r integer
---@field scaling number
---@field settings tycho.nn.lora.Settings
---@field delta fun(self: any): tycho.Tensor What it adds to the base layer's weight.
local Adapter = Module:extend("Adapter")

---@param base any
---@param design tycho.nn.lora.Design
---@return table options For the new tensors. Beside a half-precision weight they are float32.
function Adapter:wrap(base, design)
  self.base_layer, self.training = base, base.training
  self.r, self.scaling, self.settings = design.r, design.scaling, design.settings
  return { dtype = base.weight.dtype == "float64" and "float64" or "float32", device = base.weight.device }
end

---@return string
function Adapter:extra_repr()
  return ("rank %d, scaled by %g"):format(self.r, self.scaling)
end

---Lets a model go on reading the base layer's fields through its adapter.
local function show_fields(class, names, weight_of)
  local shown = {}
  for name in names:gmatch("%S+") do
    shown[name] = true
  end
  function class.__index(self, key)
    if key == "weight" then
      return weight_of(self)
    elseif shown[key] then
      return self.base_layer[key]
    end
    return class[key]
  end
end

local LoraLinear = Adapter:extend("LoraLinear")

function LoraLinear:init(base, design)
  local options, settings = self:wrap(base, design), design.settings
  local outputs, inputs = base.weight:size(1), base.weight:size(2)
  if base.fan_in_fan_out then
    inputs, outputs = outputs, inputs
  end
  self.lora_dropout = settings.lora_dropout
  self.lora_A = Linear(inputs, self.r, false, options)
  self.lora_B = Linear(self.r, outputs, false, options)
  if settings.init_lora_weights == "gaussian" then
    self.lora_A.weight:detach():normal_(0, 1 / self.r)
  end
  if settings.init_lora_weights then
    self.lora_B.weight:detach():zero_()
  end
end

function LoraLinear:forward(x)
  local y = self.base_layer(x)
  x = ty.autocast_dtype() and x or x:to(self.lora_A.weight.dtype)
  x = self.training and self.lora_dropout > 0 and F.dropout(x, self.lora_dropout) or x
  return (y + self.lora_B(self.lora_A(x) * self.scaling)):to(y.dtype)
end

function LoraLinear:delta()
  local delta = self.lora_B.weight:matmul(self.lora_A.weight * self.scaling)
  return self.base_layer.fan_in_fan_out and delta:t() or delta
end

show_fields(LoraLinear, "bias in_features out_features", function(self)
  return self.base_layer.weight
end)

local LoraEmbedding = Adapter:extend("LoraEmbedding")

function LoraEmbedding:init(base, design)
  local options = self:wrap(base, design)
  local a = (design.settings.init_lora_weights and ty.zeros or ty.randn)({ #base.weight, self.r }, options)
  self.lora_embedding_A = ty.parameter(a:t()) -- so that each id's numbers lie together
  self.lora_embedding_B = ty.parameter(ty.randn({ base.weight:size(2), self.r }, options))
end

function LoraEmbedding:forward(ids)
  local y, thin = self.base_layer(ids), F.embedding(ids, self.lora_embedding_A:t(), self.padding_idx)
  return (y + F.linear(thin * self.scaling, self.lora_embedding_B)):to(y.dtype)
end

function LoraEmbedding:delta()
  return F.linear(self.lora_embedding_A:t() * self.scaling, self.lora_embedding_B)
end

-- Models slice a table of positions instead of calling it, and must not lose the adapter that way.
show_fields(LoraEmbedding, "padding_idx num_embeddings embedding_dim", function(self)
  local weight = self.base_layer.weight
  return (weight + self:delta()):to(weight.dtype)
end)

return { Adapter = Adapter, Linear = LoraLinear, Embedding = LoraEmbedding }
