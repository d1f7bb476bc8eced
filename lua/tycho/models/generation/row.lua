---One text of a batch while it is generated.
---@class tycho.models.Row
---@field ids integer[] The prompt, and what has been added.
---@field fresh integer[] Only the latter.
---@field first integer The first of `ids` that the model still sees.
---@field done boolean
---@field private number integer
---@field private options tycho.models.GenerateOptions
---@field private text_of? fun(id: integer): string
---@field private longest integer The bytes of the longest stop string.
---@field private tail string As much of the text's end as could begin a stop string.
local Row = {}
Row.__index = Row

---@param options tycho.models.GenerateOptions
---@param number integer
---@return tycho.models.Row
function Row.new(options, number)
  local prompt = options.prompts[number]
  local self =
    setmetatable({ options = options, number = number, fresh = {}, first = 1, done = false, tail = "" }, Row)
  self.ids = table.move(prompt, 1, #prompt, 1, {})
  if options.stop_strings[1] then
    self.text_of, self.longest = options.tokenizer:stream(), 0
    for _, stop in ipairs(options.stop_strings) do
      self.longest = math.max(self.longest, #stop)
    end
    -- A stop string may begin in the prompt. The few ids more settle a leading space or a character that was begun.
    for i = math.max(#prompt - self.longest - 3, 1), #prompt do
      self.tail = self.tail .. self.text_of(prompt[i])
    end
  end
  return self
end

---@private
---@param id integer
---@return boolean
function Row:completes_stop_string(id)
  local text = self.tail .. self.text_of(id)
  for _, stop in ipairs(self.options.stop_strings) do
    if text:find(stop, math.max(#self.tail - #stop + 2, 1), true) then
      return true
    end
  end
  self.tail = text:sub(-self.longest)
  return false
end

---Takes the next token. A row that is done still follows the batch, and keeps nothing.
---@param id integer
function Row:add(id)
  local options = self.options
  self.ids[#self.ids + 1] = id
  self.done = self.done or options.stop_ids[id] ~= nil
  if not self.done then
    self.fresh[#self.fresh + 1] = id
    local declined = options.on_token and options.on_token(id, self.number) == false
    self.done = declined or self.text_of ~= nil and self:completes_stop_string(id)
  end
end

return Row
