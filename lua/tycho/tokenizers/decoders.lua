---The decoders of tokenizer.json, as stages that take one token at a time. `decode` and `stream` run the same ones.
local check = require("tycho.check")
local fields = require("tycho.tokenizers.fields")
local native = require("tycho.native")
local patterns = require("tycho.tokenizers.patterns")
local steps = require("tycho.tokenizers.steps")
local streams = require("tycho.tokenizers.streams")

local decoders = {}

---@class tycho.tokenizers.DecodeMode
---@field streaming? boolean Whether text is wanted as early as it is known.
---@field keep_bytes? boolean Whether broken characters stay as they are, and added tokens are not read as bytes.
---@field is_added fun(token: string): boolean

---@alias tycho.tokenizers.Stage fun(emit: tycho.tokenizers.Sink, mode: tycho.tokenizers.DecodeMode): tycho.tokenizers.Sink

local MAX_PARTS, MAX_GROWTH = 16, 256

local byte_of = {}
do
  local free = 256
  for byte = 0, 255 do
    local code = byte
    if byte <= 32 or (byte >= 127 and byte <= 160) or byte == 173 then
      code, free = free, free + 1
    end
    local letter = code < 128 and string.char(code)
      or string.char(192 + math.floor(code / 64), 128 + code % 64)
    byte_of[letter] = string.char(byte)
  end
end

local function replaced(text, old, new)
  local start, rest = streams.replace(text, old, new)
  return start .. rest
end

local function text_field(part, name, default)
  local text = fields.optional(part, name, "string", default) or fields.required(part, name, "string")
  check.that(text ~= "" and #text <= 64 and native.is_utf8(text), name, "UTF-8 of 1 to 64 bytes", text)
  return text
end

---@param rewrite fun(token: string, place: integer): string
---@return tycho.tokenizers.Stage
local function each_token(rewrite)
  return function(emit)
    local place = 0
    return function(token)
      place = place + 1
      emit(token and rewrite(token, place))
    end
  end
end

-- What a clean-up takes the spaces out of.
local TOO_SPACED = { " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're" }

local function tightened(text)
  return (text:gsub(" ", ""))
end

local function cleaned(token)
  if token:find(" [.?!,'nd]") then
    for _, spaced in ipairs(TOO_SPACED) do
      token = replaced(token, spaced, tightened(spaced))
    end
    token = replaced(token, " do not", " don't")
  end
  return token
end

-- Each gives its stage, and perhaps another for the pieces of one token that "Fuse" has joined.
local known = {}

function known.Fuse()
  local function fuse(emit, mode)
    return mode.streaming and emit or streams.gathered(emit)
  end
  return fuse, fuse
end

local function bytes_of(token)
  if not token:find("[^!-~]") then
    return token
  end
  local bytes, count, at = {}, 0, 1
  while at <= #token do
    local last = token:byte(at) < 128 and at or at + 1
    count = count + 1
    bytes[count], at = byte_of[token:sub(at, last)], last + 1
    if not bytes[count] then
      return token -- an added one, which is spelt as it reads
    end
  end
  return table.concat(bytes)
end

function known.ByteLevel()
  return function(emit, mode)
    local function exact(token)
      return mode.is_added(token) and token or bytes_of(token)
    end
    local join = known.Fuse()(streams.characters(emit, mode.keep_bytes), mode)
    return each_token(mode.keep_bytes and exact or bytes_of)(join, mode)
  end
end

-- A run of bytes that is not UTF-8 becomes one U+FFFD for each. A stream cannot wait for the end of the run,
-- which may be the end of the text, so it gives each character as it is completed.
function known.ByteFallback()
  return function(emit, mode)
    local run, is_broken = {}, false
    return function(token)
      local code = token and #token == 6 and token:match("^<0x(%x%x)>$")
      run[#run + 1] = code and string.char(tonumber(code, 16)) or nil
      if code and mode.streaming then
        local valid, needed = streams.character_at(table.concat(run), 1)
        is_broken = is_broken and not mode.keep_bytes or valid < #run
        if not is_broken and valid < needed then
          return
        end
      elseif code then
        return
      end
      if run[1] then
        local bytes = table.concat(run)
        local is_text = mode.keep_bytes or not is_broken and native.is_utf8(bytes)
        run = {}
        emit(is_text and bytes or streams.REPLACEMENT:rep(#bytes))
      end
      if not code then
        is_broken = false
        emit(token)
      end
    end
  end
end

function known.Replace(part)
  local pattern, literal = patterns.of(part)
  local new = fields.required(part, "content", "string")
  local pipeline = native.text_pipeline({ { kind = "replace", pattern = pattern, text = new } })
  if not literal or literal == "" then
    return each_token(function(token)
      return pipeline:run(token)
    end)
  end
  return each_token(function(token)
    return replaced(token, literal, new)
  end),
    function(emit)
      return streams.replacing(emit, literal, new)
    end
end

function known.Strip(part)
  local mark, start, stop =
    text_field(part, "content"), fields.natural(part, "start"), fields.natural(part, "stop")
  local function trimmed(text, most)
    local first, last = 1, #text
    while first <= most * #mark and text:sub(first, first + #mark - 1) == mark do
      first = first + #mark
    end
    while last >= first and #text - last < stop * #mark and text:sub(last - #mark + 1, last) == mark do
      last = last - #mark
    end
    return text:sub(first, last), text:sub(last + 1), (first - 1) / #mark
  end
  return each_token(function(token)
    return (trimmed(token, start))
  end),
    function(emit)
      local left = start
      return streams.holding(emit, function(text, is_last)
        local middle, tail, taken = trimmed(text, left)
        left = middle == "" and left - taken or 0
        return middle, is_last and "" or tail
      end)
    end
end

function known.Metaspace(part)
  local mark, scheme = steps.metaspace(part)
  return each_token(function(token, place)
    return replaced(token, mark, place == 1 and scheme ~= "never" and "" or " ")
  end)
end

function known.WordPiece(part)
  local prefix, cleans =
    fields.optional(part, "prefix", "string", "##"), fields.optional(part, "cleanup", "boolean", true)
  return each_token(function(token, place)
    if place > 1 then
      token = token:sub(1, #prefix) == prefix and token:sub(#prefix + 1) or " " .. token
    end
    return cleans and cleaned(token) or token
  end)
end

function known.BPEDecoder(part)
  local suffix = text_field(part, "suffix", "</w>")
  return function(emit)
    local held
    return function(token)
      if held then
        emit(replaced(held, suffix, token and " " or ""))
      end
      held = token
      if not token then
        emit(nil)
      end
    end
  end
end

function known.CTC(part)
  local blank, space = text_field(part, "pad_token", "<pad>"), text_field(part, "word_delimiter_token", "|")
  local cleans = fields.optional(part, "cleanup", "boolean", true)
  return function(emit)
    local before
    return function(token)
      local text = token and token ~= before and replaced(token, blank, "")
      before = token
      if text ~= false and text ~= "" then
        emit(text and cleans and replaced(cleaned(text), space, " ") or text)
      end
    end
  end
end

local spaced = each_token(function(token, place)
  return place > 1 and " " .. token or token
end)

---A stage that sees the whole of what came before it as one token.
local function at_the_end(stage)
  return function(emit, mode)
    return streams.gathered(stage(emit, mode))
  end
end

---The stages for a tokenizer.json. The last gives pieces of one text.
---@param description table
---@return tycho.tokenizers.Stage[]
function decoders.read(description)
  local parts, stages, is_fused, growth =
    fields.parts(description, "decoder", "decoders", known), {}, false, 1
  if #parts > MAX_PARTS then
    check.fail("the decoder has %d parts, and the limit is %d", #parts, MAX_PARTS)
  end
  for i, part in ipairs(parts) do
    local stage, for_pieces = known[part.type](part)
    stages[i] = is_fused and (for_pieces or at_the_end(stage)) or stage
    is_fused = is_fused or part.type == "Fuse" or part.type == "ByteLevel"
    growth = growth * (part.type == "Replace" and #part.content + 1 or 1)
  end
  if growth > MAX_GROWTH then
    check.fail("the decoder's replacements could make a text more than %d times as long", MAX_GROWTH)
  end
  stages[#stages + 1] = not fields.optional(description, "decoder", "table") and spaced or nil
  stages[#stages + 1] = known.Fuse()
  return stages
end

---The stage for transformers' `clean_up_tokenization_spaces`.
---@type tycho.tokenizers.Stage
function decoders.clean_up(emit)
  for i = #TOO_SPACED, 1, -1 do
    emit = streams.replacing(emit, TOO_SPACED[i], tightened(TOO_SPACED[i]))
  end
  return emit
end

return decoders
