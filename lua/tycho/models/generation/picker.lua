---Chooses the next tokens from logits, on their device: penalties, banned tokens, then the draw.
local sampler = require("tycho.models.generation.sampler")
local ty = require("tycho")

local Picker = ty.nn.Module:extend("Picker")

---@param options tycho.models.GenerateOptions
---@param logits tycho.Tensor
---@param bans boolean
function Picker:init(options, logits, bans)
  local like = { dtype = "bool", device = logits.device }
  self.draw, self.penalty = sampler(options.sampling), options.repetition_penalty
  self.seen = self.penalty ~= 1 and ty.zeros(logits.shape, like)
  self.banned = bans and ty.zeros({ logits:size(2) }, like)
  self.tokens = ty.zeros({ #logits, 1 }, { dtype = "int64", device = logits.device })
end

---A picker for these options: the last call's if that fits, since it is already compiled.
---@param last? table
---@param options tycho.models.GenerateOptions
---@param logits tycho.Tensor
---@return { module: any, compiled: function }
function Picker.reuse(last, options, logits)
  local sampling, bans = options.sampling, options.min_new_tokens > 0 or #options.suppressed > 0
  local key = ("%s "):rep(7):format(
    sampling.temperature,
    sampling.top_k,
    sampling.top_p,
    sampling.min_p,
    options.repetition_penalty,
    bans,
    logits:size(2)
  )
  if last and last.key == key then
    return last
  end
  local module = Picker(options, logits, bans)
  return { key = key, module = module, compiled = ty.compile(module) }
end

local function mark(flags, ids)
  flags:zero_()
  if ids[1] then
    flags:index_fill_(1, ty.tensor(ids, { dtype = "int64", device = flags.device }), true)
  end
end

---@param rows integer[][] The ids that each row has so far.
function Picker:start(rows)
  for row, ids in ipairs(self.seen and rows or {}) do
    mark(self.seen[row], ids)
  end
end

---@param ids integer[]
function Picker:ban(ids)
  if self.banned then
    mark(self.banned, ids)
  end
end

---Also leaves the choice in `tokens`, where a compiled step can read it with no copy.
---@param logits tycho.Tensor
---@return tycho.Tensor
function Picker:forward(logits)
  if self.seen then
    logits = logits:float()
    logits = ty.where(self.seen, ty.where(logits:lt(0), logits * self.penalty, logits / self.penalty), logits)
  end
  local tokens = self.draw(self.banned and logits:masked_fill(self.banned, -math.huge) or logits)
  if self.seen then
    self.seen:scatter_(2, tokens, true)
  end
  self.tokens:copy_(tokens)
  return tokens
end

return Picker
