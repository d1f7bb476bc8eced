---Puts a tokenizer's special tokens around one text or a pair, and cuts them to a length.
local check = require("tycho.check")
local fields = require("tycho.tokenizers.fields")

local post_processors = {}

---Each item is a special token's id, or which of the texts goes there. All count from 1.
---@alias tycho.tokenizers.Template { id?: integer, text?: integer, type_id: integer }[]

local MAX_ITEMS, MAX_ID = 256, 2 ^ 22

---A "TemplateProcessing" part.
---@param single string[] "$A", and tokens.
---@param pair string[] With "$B" too.
---@param second integer? The place in `pair` from which the type is the second.
---@param id_of fun(token: string): integer From 0.
---@return table
function post_processors.describe(single, pair, second, id_of)
  local part = { type = "TemplateProcessing", single = {}, pair = {}, special_tokens = {} }
  for name, items in pairs({ single = single, pair = pair }) do
    for i, item in ipairs(items) do
      local text, type_id = item:match("^%$([AB])$"), name == "pair" and second and i >= second and 1 or 0
      part[name][i] = { [text and "Sequence" or "SpecialToken"] = { id = text or item, type_id = type_id } }
      if not text then
        part.special_tokens[item] = { id = item, ids = { id_of(item) }, tokens = { item } }
      end
    end
  end
  return part
end

local function counted_from_one(part, name)
  local number = fields.natural(part, name)
  check.that(number < MAX_ID, "an id of the post_processor", "below " .. MAX_ID, number)
  return number + 1
end

local function read_template(part, name)
  local items, template = fields.required(part, name, "table"), {}
  for i = 1, #items do
    local item = fields.required(items, i, "table")
    local text = fields.optional(item, "Sequence", "table")
    local found = text or fields.required(item, "SpecialToken", "table")
    local label, type_id = fields.required(found, "id", "string"), counted_from_one(found, "type_id")
    if text then
      check.one_of("a Sequence of the post_processor", label, name == "pair" and { "A", "B" } or { "A" })
      template[#template + 1] = { text = label == "A" and 1 or 2, type_id = type_id }
    else
      local token = fields.required(fields.required(part, "special_tokens", "table"), label, "table")
      for place in ipairs(fields.required(token, "ids", "table")) do
        template[#template + 1] = { id = counted_from_one(token.ids, place), type_id = type_id }
      end
    end
    if #template > MAX_ITEMS then
      check.fail("the post_processor has more than %d tokens", MAX_ITEMS)
    end
  end
  return template
end

local known = {}

function known.ByteLevel() end -- it only moves offsets

function known.TemplateProcessing(part)
  return { read_template(part, "single"), read_template(part, "pair") }
end

local function between_marks(pair, second)
  return function(part)
    return known.TemplateProcessing(
      post_processors.describe({ "cls", "$A", "sep" }, pair, second, function(name)
        return fields.natural(fields.required(part, name, "table"), 2)
      end)
    )
  end
end

known.BertProcessing = between_marks({ "cls", "$A", "sep", "$B", "sep" }, 4)
known.RobertaProcessing = between_marks({ "cls", "$A", "sep", "sep", "$B", "sep" })

---@param description table A decoded tokenizer.json.
---@return tycho.tokenizers.Template[] templates For one text and for two.
function post_processors.read(description)
  local templates
  for _, part in ipairs(fields.parts(description, "post_processor", "processors", known)) do
    local found = known[part.type](part)
    if found and templates then
      check.fail("a post_processor with two parts that add tokens is not supported")
    end
    templates = found or templates
  end
  local first = { text = 1, type_id = 1 }
  return templates or { { first }, { first, { text = 2, type_id = 2 } } }
end

---How many ids each text keeps.
local function kept_lengths(first, second, room, strategy)
  if first + second <= room then
    return first, second
  elseif strategy == "only_first" and room > second then
    return room - second, second
  elseif strategy == "only_second" and room > first then
    return first, room - first
  elseif strategy ~= "longest_first" and room > 0 then
    check.fail('truncation = "%s" cannot reach max_length, since the other text is too long', strategy)
  end
  local shorter = math.min(first, second, math.floor(room / 2))
  if first > second then
    return room - shorter, shorter
  end
  return shorter, room - shorter
end

---@param template tycho.tokenizers.Template
---@param texts integer[][] The ids of one or two.
---@param options { add_special_tokens: boolean, max_length?: integer, truncation?: string, truncation_side: string }
---@return integer[] ids
---@return integer[] type_ids
function post_processors.apply(template, texts, options)
  local kept = { #texts[1], #(texts[2] or {}) }
  if options.truncation then
    local room = options.max_length
    for _, item in ipairs(template) do
      room = room - (item.id and options.add_special_tokens and 1 or 0)
    end
    if room < 0 then
      check.fail("max_length must be at least %d, for the special tokens", options.max_length - room)
    end
    kept = { kept_lengths(kept[1], kept[2], room, options.truncation) }
  end
  local ids, type_ids, count = {}, {}, 0
  for _, item in ipairs(template) do
    local source = texts[item.text] or { item.id }
    local length = kept[item.text] or options.add_special_tokens and 1 or 0
    local skipped = options.truncation_side == "left" and #source - length or 0
    for i = 1, length do
      ids[count + i], type_ids[count + i] = source[skipped + i], item.type_id
    end
    count = count + length
  end
  return ids, type_ids
end

return post_processors
