---Writes a tokenizer as tokenizer.json, tokenizer_config.json and its chat templates.
local check = require("tycho.check")
local json = require("cjson")
local output = require("tycho.files.output")

local LISTS = {
  normalizers = true,
  pretokenizers = true,
  processors = true,
  decoders = true,
  added_tokens = true,
  single = true,
  pair = true,
  ids = true,
  tokens = true,
  model_input_names = true,
}

local FIELDS = "model_max_length model_input_names padding_side truncation_side clean_up_tokenization_spaces "
  .. "split_special_tokens"

---JSON that is already written.
local Written = {}

local function written(open, items, close)
  return setmetatable({ open .. "\n" .. table.concat(items, ",\n") .. "\n" .. close }, Written)
end

-- cjson would round the scores, write an empty list as an object, and order the keys by chance.
local function encoded(value, name)
  if type(value) == "number" then
    return ("%.17g"):format(value)
  elseif type(value) ~= "table" then
    return (json.encode(value):gsub("\\/", "/"))
  elseif getmetatable(value) == Written then
    return value[1]
  end
  local items, is_list = {}, value[1] ~= nil or LISTS[name] and not next(value)
  for key, item in (is_list and ipairs or pairs)(value) do
    items[#items + 1] = is_list and encoded(item) or encoded(tostring(key)) .. ": " .. encoded(item, key)
  end
  if is_list then
    return "[" .. table.concat(items, ", ") .. "]"
  end
  table.sort(items)
  return "{" .. table.concat(items, ", ") .. "}"
end

local function copy(source)
  local copied = {}
  for key, value in pairs(source) do
    copied[key] = value
  end
  return copied
end

local function described_model(state)
  local model, vocab, merges = copy(state.parts.model), {}, {}
  local last_id, _, merge_count = state.model:sizes()
  for id = 1, last_id do
    local token, score = state.model:token(id)
    if model.type == "Unigram" then
      vocab[id] = ("[%s, %.17g]"):format(json.encode(token or ""), score or 0)
    elseif token and state.model:id(token) == id then
      vocab[#vocab + 1] = json.encode(token) .. ": " .. id - 1
    end
  end
  for rank = 1, merge_count do
    merges[rank] = json.encode({ state.model:merge(rank) })
  end
  model.vocab = model.type == "Unigram" and written("[", vocab, "]") or written("{", vocab, "}")
  model.merges = model.type == "BPE" and written("[", merges, "]") or nil
  return model
end

local function files_of(tokenizer)
  local state = tokenizer._
  local file, config = copy(state.parts), copy(state.config)
  file.version, file.model, file.added_tokens, config.added_tokens_decoder =
    "1.0", described_model(state), {}, {}
  for i, token in ipairs(state.added:list()) do
    local listed = copy(token)
    listed.id, listed.text = nil, nil
    file.added_tokens[i], config.added_tokens_decoder[tostring(token.id - 1)] = copy(listed), listed
    file.added_tokens[i].id = token.id - 1
  end
  for name in pairs(config) do -- a token that was taken away must not come back as the class's default
    if name:find("_token$") and type(config[name]) == "string" then
      config[name] = json.null
    end
  end
  for name, token in pairs(tokenizer.special_tokens_map) do
    config[name] = token
  end
  for name in FIELDS:gmatch("%S+") do
    config[name] = tokenizer[name]
  end
  config.additional_special_tokens, config.extra_special_tokens = state.unnamed[1] and state.unnamed, nil

  local files =
    { ["tokenizer.json"] = encoded(file) .. "\n", ["tokenizer_config.json"] = encoded(config) .. "\n" }
  files["vocab.json"] = state.class.model == "WordLevel" and encoded(file.model.vocab) or nil -- all that its class reads
  local templates = tokenizer.chat_template
  for name, text in pairs(type(templates) == "table" and templates or { default = templates }) do
    check.that(
      tostring(name):find("^[%w_][%w_.-]*$"),
      "save_pretrained: a chat template's name",
      "fit for a file",
      name
    )
    check.type("save_pretrained: a chat template", text, "string")
    files[name == "default" and "chat_template.jinja" or "additional_chat_templates/" .. name .. ".jinja"] =
      text
  end
  return files
end

---@param tokenizer tycho.Tokenizer
---@param path string
return function(tokenizer, path)
  check.that(type(path) == "string" and path ~= "", "save_pretrained: path", "the name of a folder", path)
  for name, text in pairs(files_of(tokenizer)) do
    output.make_folder((path .. "/" .. name):match("^(.*)/"))
    output.write(path .. "/" .. name, { text })
  end
end
