---The tokens that are found in a text before its model sees it: those that the files add, and the special ones.
local check = require("tycho.check")
local fields = require("tycho.tokenizers.fields")
local json = require("cjson.safe")
local native = require("tycho.native")
local patterns = require("tycho.tokenizers.patterns")

---@class tycho.tokenizers.AddedToken
---@field content string
---@field id? integer From 1.
---@field text? string As it is looked for and decoded: normalised, if it asks to be.
---@field special boolean Whether `skip_special_tokens` leaves it out.
---@field normalized boolean Whether it is looked for after the normaliser, rather than before.
---@field single_word boolean
---@field lstrip boolean Whether it takes the white space before it.
---@field rstrip boolean

---@class tycho.tokenizers.AddedTokens
---@field by_id table<integer, tycho.tokenizers.AddedToken>
---@field by_content table<string, tycho.tokenizers.AddedToken>
---@field last_id integer Of these and of the model's.
---@field private model table
---@field private normalizer table[]
---@field private normalize table A native pipeline of those steps.
local AddedTokens = {}
AddedTokens.__index = AddedTokens

local MAX_TOKENS = 2 ^ 18

---@param model table A native token model.
---@param normalizer table[] Steps.
---@return tycho.tokenizers.AddedTokens
function AddedTokens.new(model, normalizer)
  local self =
    { by_id = {}, by_content = {}, last_id = model:sizes(), model = model, normalizer = normalizer }
  self.normalize = native.text_pipeline(normalizer)
  return setmetatable(self, AddedTokens)
end

---@return tycho.tokenizers.AddedTokens
function AddedTokens:copy()
  local copy = AddedTokens.new(self.model, self.normalizer)
  for _, token in ipairs(self:list()) do
    copy:add(token)
  end
  return copy
end

---A token from its text or from a table with `content` and flags.
---@param given any
---@param special? boolean Unless it says otherwise.
---@return tycho.tokenizers.AddedToken
function AddedTokens.read(given, special)
  given = type(given) == "string" and { content = given } or given
  check.that(type(given) == "table", "an added token", "text, or an object with content", given)
  local token = { content = fields.required(given, "content", "string") }
  token.special = fields.optional(given, "special", "boolean", special or false)
  token.normalized = fields.optional(given, "normalized", "boolean", not token.special)
  for _, name in ipairs({ "single_word", "lstrip", "rstrip" }) do
    token[name] = fields.optional(given, name, "boolean", false)
  end
  return token
end

---The tokens of a list whose items have ids, or of a table by id such as `added_tokens_decoder`, in order of id.
---@param listed table
---@return tycho.tokenizers.AddedToken[]
function AddedTokens.read_all(listed)
  local tokens = {}
  for key, given in pairs(listed) do
    local token = AddedTokens.read(given ~= json.null and given or nil)
    token.id = type(key) == "string" and tonumber(key) or given.id
    check.natural("the id of the added token " .. check.describe(token.content), token.id)
    token.id, tokens[#tokens + 1] = token.id + 1, token
  end
  table.sort(tokens, function(a, b)
    return a.id < b.id or a.id == b.id and a.content < b.content
  end)
  return tokens
end

---As in transformers, a new token takes the next id whatever its file says. Only in a vocabulary with gaps, where
---transformers would reuse another token's id, does the file decide.
---@private
---@param stated? integer
---@return integer
function AddedTokens:new_id(stated)
  local last_id, count = self.model:sizes()
  local is_free = stated and not (self.by_id[stated] or self.model:token(stated))
  return count < last_id and is_free and stated or self.last_id + 1
end

---Adds a token, or changes its flags.
---@param token tycho.tokenizers.AddedToken
function AddedTokens:add(token)
  if token.content == "" then
    return
  end
  local known = self.by_content[token.content]
  token.id = known and known.id or self.model:id(token.content) or self:new_id(token.id)
  if token.id - self.model:sizes() > MAX_TOKENS then
    check.fail("there are more than %d added tokens", MAX_TOKENS)
  end
  token.text = token.normalized and self.normalize:run(token.content) or token.content
  token.special = token.special or known ~= nil and known.special
  self.by_id[token.id], self.by_content[token.content] = token, token
  self.last_id = math.max(self.last_id, token.id)
end

---All steps from a text to its words.
---@param pre_tokenizer table[]
---@param split_special boolean Whether special tokens count as plain text.
---@return table pipeline A native one.
function AddedTokens:pipeline(pre_tokenizer, split_special)
  local raw, normalized = {}, {}
  for _, token in ipairs(self:list()) do
    local list = token.normalized and normalized or raw
    list[#list + 1] = {
      text = token.text,
      id = not (split_special and token.special) and token.id or nil,
      single_word = token.single_word,
      lstrip = token.lstrip,
      rstrip = token.rstrip,
    }
  end
  local function finding(tokens)
    return { tokens[1] and { kind = "added_tokens", tokens = tokens, pattern = "[" .. patterns.WORD .. "]" } }
  end
  local all = {}
  for _, stage in ipairs({ finding(raw), self.normalizer, finding(normalized), pre_tokenizer }) do
    for _, step in ipairs(stage) do
      all[#all + 1] = step
    end
  end
  return native.text_pipeline(all)
end

---@return tycho.tokenizers.AddedToken[] tokens In order of id.
function AddedTokens:list()
  local tokens = {}
  for _, token in pairs(self.by_id) do
    tokens[#tokens + 1] = token
  end
  table.sort(tokens, function(a, b)
    return a.id < b.id
  end)
  return tokens
end

return AddedTokens
