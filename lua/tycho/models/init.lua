---Ready-made models, and what goes with them. Each loads on first use.
---@class tycho.models
---@field gpt2 tycho.models.gpt2
---@field resnet tycho.models.resnet
---@field Characters tycho.models.Characters
---@field sampler fun(options?: tycho.models.Sampling): fun(logits: tycho.Tensor): tycho.Tensor
local models = {}

local files = {
  gpt2 = "tycho.models.gpt2",
  resnet = "tycho.models.resnet",
  Characters = "tycho.tokenizers.characters",
  sampler = "tycho.models.sampler",
}

return setmetatable(models, {
  lazy = { files },
  __index = function(_, name)
    return files[name] and require(files[name])
  end,
})
