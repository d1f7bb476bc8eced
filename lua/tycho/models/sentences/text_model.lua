---What embedders and rerankers share: a model with its tokenizer, run on any number of texts.
local check = require("tycho.check")
local evaluating = require("tycho.nn.evaluating")
local open = require("tycho.models.pretrained.open")
local ty = require("tycho")

---@class tycho.models.TextModel: tycho.nn.Module
---@field model any
---@field tokenizer any
---@field max_seq_length integer Longer texts are cut to this many tokens.
---@field prompts table<string, string>
---@field default_prompt_name? string
---@field do_lower_case boolean
---@field uses_token_types boolean
local TextModel = ty.nn.Module:extend("TextModel")

local function gives_token_types(tokenizer)
  for _, name in ipairs(tokenizer.model_input_names or {}) do
    if name == "token_type_ids" then
      return true
    end
  end
  return not tokenizer.model_input_names
end

---@param folder tycho.models.SentenceFolder
---@param args table For `from_pretrained`.
---@param class? function
function TextModel:init(folder, args, class)
  self.model, self.tokenizer = open.load(args, class)
  local model, tokenizer = self.model, self.tokenizer
  if not (check.has(tokenizer, "batch") and model.config.vocab_size and model.model_type ~= "whisper") then
    check.fail("%s is not a model of text with a tokenizer", args.source)
  end
  local positions = (model[model.base_prefix] or model).max_length
    or model.config.max_position_embeddings
    or math.huge
  self.max_seq_length =
    math.min(folder.transformer.max_seq_length or tokenizer.model_max_length or 2 ^ 31, positions)
  self.uses_token_types = (model.config.type_vocab_size or 0) > 1 and gives_token_types(tokenizer)
  self.do_lower_case = folder.transformer.do_lower_case
  self.prompts, self.default_prompt_name = folder.settings.prompts or {}, folder.settings.default_prompt_name
end

---The text that the options put before each input.
---@param owner string
---@param args { prompt?: string, prompt_name?: string }
---@return string
---@nodoc
function TextModel:prompt_of(owner, args)
  local name = args.prompt_name or self.default_prompt_name
  local prompt = args.prompt
    or name == nil and ""
    or self.prompts[name]
    or (name == "query" or name == "document") and ""
  check.that(prompt, owner .. ": prompt_name", "one of the model's prompts", name)
  check.type(owner .. ": prompt", prompt, "string")
  return prompt
end

local lowering

---Lua knows only the cases of ASCII, so a tokenizer of bytes does it.
local function lowercase(text)
  if not lowering then
    local model = { type = "BPE", vocab = {}, merges = {}, byte_fallback = true }
    for byte = 0, 255 do
      model.vocab[("<0x%02X>"):format(byte)] = byte
    end
    lowering = ty.tokenizers.new({
      model = model,
      normalizer = { type = "Lowercase" },
      decoder = { type = "ByteFallback" },
    })
  end
  return lowering:decode(lowering:encode(text))
end

---@param text string
---@return string
---@nodoc
function TextModel:cased(text)
  return self.do_lower_case and lowercase(text) or text
end

---Calls `fn(ids, options)` on batches of texts or pairs of like length, without gradients or dropout, and gives its
---rows in the order of the items.
---@param items (string|string[])[]
---@param batch_size integer
---@param fn fun(ids: tycho.Tensor, options: table): tycho.Tensor
---@return tycho.Tensor
---@nodoc
function TextModel:map(items, batch_size, fn)
  local order, lengths, device = {}, {}, self:parameters()[1].device
  for i, item in ipairs(items) do
    order[i], lengths[i] = i, type(item) == "table" and #item[1] + #item[2] or #item
  end
  table.sort(order, function(a, b)
    return lengths[a] > lengths[b] or lengths[a] == lengths[b] and a < b
  end)
  local function run()
    local rows = {}
    for first = 1, #items, batch_size do
      local batch = {}
      for i = first, math.min(first + batch_size - 1, #items) do
        batch[#batch + 1] = items[order[i]]
      end
      local ids, mask, types = self.tokenizer:batch(
        batch,
        { max_length = self.max_seq_length, padding_side = "right", device = device }
      )
      rows[#rows + 1] =
        fn(ids, { attention_mask = mask, token_type_ids = self.uses_token_types and types or nil })
    end
    return ty.cat(rows)[ty.tensor(order, { dtype = "int64", device = device }):argsort()]
  end
  return evaluating(self.model, function()
    return ty.no_grad(run)
  end)
end

return TextModel
