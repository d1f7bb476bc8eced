---Ready-made models, and what goes with them. Each loads on first use.
---@class tycho.models
---@field from_pretrained fun(source: string, options?: table): any, any
---@field from_config fun(config: table, options?: table): any
---@field embedder fun(source: string, options?: table): tycho.models.Embedder
---@field reranker fun(source: string, options?: table): tycho.models.Reranker
---@field register fun(model_type: string, classes: table[])
---@field Pretrained tycho.models.Pretrained
---@field Decoder tycho.models.Decoder
---@field gpt2 tycho.models.gpt2
---@field resnet tycho.models.resnet
---@field Characters tycho.models.Characters
---@field sampler fun(options?: tycho.models.Sampling): fun(logits: tycho.Tensor): tycho.Tensor
local models = {}

---A module, or its field after a colon.
local files = {
  Characters = "tokenizers.characters",
  Decoder = "models.decoders.decoder",
  Pretrained = "models.pretrained",
  embedder = "models.sentences.embedder",
  from_config = "models.pretrained.open:from_config",
  from_pretrained = "models.pretrained.open:from_pretrained",
  gpt2 = "models.gpt2",
  register = "models.pretrained.open:register",
  reranker = "models.sentences.reranker",
  resnet = "models.resnet",
  sampler = "models.generation.sampler",
}

return setmetatable(models, {
  lazy = { files },
  __index = function(_, name)
    local file, field = (files[name] or ""):match("([^:]+):?(.*)")
    local value = file and require("tycho." .. file)
    return field and field ~= "" and value[field] or value
  end,
})
