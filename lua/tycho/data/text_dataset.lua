local Characters = require("tycho.tokenizers.characters")
local Dataset = require("tycho.data.dataset")
local check = require("tycho.check")
local class = require("tycho.support.class")

---Windows of a long text, for a language model. A sample is `length` int64 ids, and the ids that follow each.
---
---    local set = data.TextDataset("input.txt", 64)
---@class tycho.data.TextDataset: tycho.data.Dataset
---@field ids tycho.Tensor
---@field tokenizer? tycho.models.Characters If the text came from a file: an id for each of its characters.
---@field length integer
---@field stride integer From one window's start to the next. Default: `length`.
---@overload fun(text: string|tycho.Tensor, length: integer, options?: { stride?: integer, encoding?: string }): self
local TextDataset = class(Dataset)

local NAME = "data.TextDataset"
local read = check.signature(NAME, "text length * stride? encoding?")

---@param ... any A file's path or a tensor of ids, the length, and options.
function TextDataset:init(...)
  local args = read(...)
  self.ids, self.length, self.stride = args.text, args.length, args.stride or args.length
  check.positive_integer(NAME .. ": length", self.length)
  check.positive_integer(NAME .. ": stride", self.stride)
  if type(args.text) == "string" then
    self.tokenizer, self.ids = Characters.read(args.text, { encoding = args.encoding })
  end
  local are_ids = check.is_tensor(self.ids) and self.ids:dim() == 1 and self.ids.dtype:find("int")
  check.that(are_ids, NAME .. ": text", "a file's path or an integer tensor of one dimension", self.ids)
  if #self.ids <= self.length then
    check.fail("%s: a window needs %d ids, and the text has %d", NAME, self.length + 1, #self.ids)
  end
end

---@return integer
function TextDataset:size()
  return math.floor((#self.ids - self.length - 1) / self.stride) + 1
end

---@param i integer
---@return tycho.Tensor inputs, tycho.Tensor targets
function TextDataset:get(i)
  self:check_position(i)
  local first = (i - 1) * self.stride + 1
  return self.ids:narrow(1, first, self.length):long(), self.ids:narrow(1, first + 1, self.length):long()
end

return TextDataset
