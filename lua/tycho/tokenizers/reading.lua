---Reads the files of a tokenizer from a folder or the hub.
local build = require("tycho.tokenizers.build")
local check = require("tycho.check")
local classes = require("tycho.tokenizers.classes")
local fields = require("tycho.tokenizers.fields")
local hub = require("tycho.hub")
local json = require("cjson.safe")
local native = require("tycho.native")

local reading = {}

local MAX_FILE_BYTES = 2 ^ 27

---Runs `read`, and puts `name` in front of what it raises.
---@generic T
---@param name string
---@param read fun(...: any): T
---@param ... any
---@return T
function reading.naming(name, read, ...)
  local ok, result = pcall(read, ...)
  if not ok then
    local line, message = check.user_line(), tostring(result)
    check.fail("%s: %s", name, message:sub(1, #line) == line and message:sub(#line + 1) or message)
  end
  return result
end

---Unlike `hub.read_json` it keeps nulls, which switch off a class's defaults.
---@param text string
---@return table
function reading.decode(text)
  local value, why = json.decode(text)
  return type(value) == "table" and value or check.fail("not a JSON object (%s)", why or type(value))
end

---Decodes a tokenizer.json, but leaves its vocabulary and merges as JSON, which the core reads much faster.
---@param text string
---@return table
function reading.decode_description(text)
  local places, rest, done = native.find_model_json(text), {}, 0
  local vocab, merges = places.vocab, places.merges
  for _, place in ipairs(vocab and merges and merges[1] < vocab[1] and { merges, vocab } or { vocab, merges }) do
    rest[#rest + 1], done = text:sub(done + 1, place[1] - 1) .. "0", place[2]
  end
  local file = json.decode(table.concat(rest) .. text:sub(done + 1))
  if not (vocab and type(file) == "table" and type(file.model) == "table") then
    return reading.decode(text)
  end
  for name, place in pairs(places) do
    file.model[name] = text:sub(place[1], place[2])
  end
  return file
end

---@class tycho.tokenizers.Folder
---@field source string
---@field options table For the hub.
local Folder = {}
Folder.__index = Folder

function Folder:text(name)
  local path = hub.download(self.source, name, self.options)
  if path and select(2, native.describe_path(path)) > MAX_FILE_BYTES then
    check.fail("%s: the file has more than %d MiB, which is the limit", path, MAX_FILE_BYTES / 2 ^ 20)
  end
  return hub.read_text(self.source, name, self.options)
end

function Folder:json(name, decode)
  local text, path = self:text(name)
  return text and reading.naming(path, decode or reading.decode, text)
end

local function read_merges(folder)
  local text, path = folder:text("merges.txt")
  if text == "" then
    check.fail("%s: the file is empty; delete it and fetch it again", path)
  end
  local merges = text and {}
  for line in (text or ""):gsub("^#version[^\r\n]*", ""):gmatch("[^\r\n]+") do
    local left, right = line:match("([^ \t]+)[ \t]*([^ \t]*)")
    merges[#merges + 1] = left and left .. " " .. right
  end
  return merges
end

---The model in the files that came before tokenizer.json, and the class that such files are usually for.
local function read_vocabulary(folder)
  local vocab = folder:json("vocab.json")
  if vocab then
    local merges = read_merges(folder)
    return { type = merges and "BPE" or "WordLevel", vocab = vocab, merges = merges }, "GPT2Tokenizer"
  end
  local text = folder:text("vocab.txt")
  if text then
    vocab = {}
    for token in text:gsub("\r\n?", "\n"):gsub("([^\n])$", "%1\n"):gmatch("([^\n]*)\n") do
      vocab[#vocab + 1] = token
    end
    return { type = "WordPiece", vocab = vocab }, "BertTokenizer"
  end
end

---Before tokenizer_config.json listed the added tokens, two more files did.
local function add_older_files(folder, config, file)
  for key, value in pairs(folder:json("special_tokens_map.json") or {}) do
    config[key] = value
  end
  local special, by_id = {}, {}
  local function note(token)
    special[type(token) == "table" and token.content or token] = true
  end
  for key, value in pairs(config) do
    if key == "additional_special_tokens" or key == "extra_special_tokens" then
      for _, token in pairs(fields.optional(config, key, "table", {})) do
        note(token)
      end
    elseif tostring(key):find("_token$") then
      note(value)
    end
  end
  for content, id in pairs(folder:json("added_tokens.json") or {}) do
    by_id[tostring(id)] = { content = content, special = special[content] }
  end
  for _, token in ipairs(next(by_id) and fields.optional(file, "added_tokens", "table") or {}) do
    by_id[type(token) == "table" and tostring(token.id) or ""] = token
  end
  config.added_tokens_decoder = next(by_id) and by_id or nil
end

local function read_chat_templates(folder)
  local default, path = folder:text("chat_template.jinja")
  local others = (path and path:match("^(.*)/") or folder.source) .. "/additional_chat_templates"
  local names = native.describe_path(others) == "folder" and native.list_folder(others) or {}
  names[#names + 1] = default and "tool_use.jinja" -- the hub cannot be asked for a list
  local templates = {}
  for _, name in ipairs(names) do
    if name:find(".%.jinja$") then
      templates[name:sub(1, -7)] = folder:text("additional_chat_templates/" .. name)
    end
  end
  if not next(templates) then
    return default
  end
  templates.default = default or templates.default
  return templates
end

local function refuse_absent(folder)
  if hub.download(folder.source, "tokenizer.model", folder.options) then
    check.fail(
      "%s has only SentencePiece's tokenizer.model; save it with transformers, which writes tokenizer.json",
      folder.source
    )
  end
  hub.download(folder.source, "tokenizer.json", { revision = folder.options.revision }) -- which says why
end

local function open(source, options)
  local folder =
    setmetatable({ source = source, options = { revision = options.revision, optional = true } }, Folder)
  local file, rebuild, usual_class =
    folder:json("tokenizer.json", reading.decode_description), nil, options.usual_class
  local has_file = file ~= nil
  if not has_file then
    file, rebuild = {}, true
    file.model, usual_class = read_vocabulary(folder)
    if not file.model then
      return not options.optional and refuse_absent(folder) or nil
    end
  end
  local config = folder:json("tokenizer_config.json")
  if has_file and not config and not options.tokenizer_class then
    rebuild = false -- a class would put its defaults in place of the file's settings
  end
  config = config or {}
  if has_file then -- whose post-processor has the last word
    config.add_bos_token, config.add_eos_token = nil, nil
  end
  if not config.added_tokens_decoder then
    add_older_files(folder, config, file)
  end
  config.chat_template = read_chat_templates(folder) or config.chat_template
  config.tokenizer_class = options.tokenizer_class
    or classes.choose(config, folder:json("config.json") or {})
    or usual_class
  local wanted = (classes.find(config.tokenizer_class) or {}).model
  if not has_file and wanted == "BPE" and file.model.type == "WordLevel" then
    check.fail("%s has vocab.json, but no merges.txt", source)
  elseif not has_file and wanted ~= file.model.type then
    local name = check.describe(config.tokenizer_class)
    check.fail(
      "%s has no tokenizer.json, and the tokenizer_class %s is not supported without one",
      source,
      name
    )
  end
  return reading.naming(source .. (has_file and "/tokenizer.json" or ""), build, file, config, rebuild)
end

---@param source string
---@param options { revision?: string, optional?: boolean, tokenizer_class?: string, usual_class?: string } The last is for files that name none.
---@return tycho.Tokenizer?
function reading.open(source, options)
  return hub.snapshot(function()
    return open(source, options)
  end)
end

return reading
