---`tycho chat SOURCE`: a conversation with a language model, in the terminal or through pipes.
local check = require("tycho.check")
local native = require("tycho.native")
local text = require("tycho.support.text")
local ty = require("tycho")

local function parse(words)
  local parser =
    require("argparse")("tycho chat", "Talks with a language model. Each line of the input is a message.")
  parser:argument("source", "A model on the Hugging Face hub, a folder, or a GGUF file.")
  parser:option("--file", "Which of the source's GGUF files to open.")
  parser:option("--quantize", "A format such as q8_0 or q4_k for the linear layers.")
  parser:option("--system", "A message that tells the model how to behave.")
  parser:option(
    "--temperature",
    "0 always takes the likeliest token. The model's own if absent.",
    nil,
    tonumber
  )
  parser:option("--max-new-tokens", "The most tokens in an answer.", "2048", tonumber)
  parser:option("--seed", "Fixes the answers.", nil, tonumber)
  parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
  parser:option("--dtype", "bfloat16, float16 or float32. The file's if absent.")
  parser:option("--revision", "A branch, tag or commit on the hub.")
  return parser:parse(words)
end

local function show(piece)
  io.stdout:write((piece:gsub("[^\n\t]+", text.printable)))
  io.stdout:flush()
end

local function warn(message)
  local line = tostring(message):gsub("^[^\n]-tycho:%d+: ", "") -- no line of the user's is to blame
  io.stderr:write("tycho chat: ", line, "\n")
end

local function is_interrupt(message)
  return tostring(message):find("interrupted!?$") ~= nil
end

---@class tycho.commands.Chat
---@field model tycho.models.Decoder
---@field tokenizer any
---@field options table
---@field turns { role: string, content: string }[] A question and its answer, in turn.
---@field cache? tycho.models.Cache
local Chat = {}
Chat.__index = Chat

---@param options table
---@return tycho.commands.Chat
function Chat.open(options)
  local request =
    { device = options.device or ty.best_device(), dtype = options.dtype, revision = options.revision }
  request.file, request.quantize = options.file, options.quantize
  local model, tokenizer = ty.hub.snapshot(function()
    return ty.models.from_pretrained(options.source, request)
  end, { refresh = false })
  if not model:is_a(ty.models.Decoder) then
    error(("%s is a %s, which does not write text"):format(options.source, model.class_name), 0)
  elseif not (tokenizer and tokenizer.chat_template) then
    local lacks = tokenizer and "chat template" or "tokenizer"
    error(
      ("%s has no %s; choose a model that was tuned to chat, often named Instruct"):format(
        options.source,
        lacks
      ),
      0
    )
  end
  if options.seed then
    ty.manual_seed(options.seed)
  end
  return setmetatable({ model = model, tokenizer = tokenizer, options = options, turns = {} }, Chat)
end

---The ids of the conversation up to the answer. The oldest turns are dropped when little room is left for that.
---@param question string
---@return integer[] ids
---@return integer room
function Chat:prompt(question)
  local positions = self.model.config.max_position_embeddings or self.model.config.n_positions or math.huge
  for first = 1, #self.turns + 1, 2 do
    local messages = { self.options.system and { role = "system", content = self.options.system } }
    table.move(self.turns, first, #self.turns, #messages + 1, messages)
    table.insert(messages, { role = "user", content = question })
    local prompt = self.tokenizer:apply_chat_template(messages, { add_generation_prompt = true })
    local ids = self.tokenizer:encode(prompt, { add_special_tokens = false })
    local room = positions - #ids
    if room >= math.min(self.options.max_new_tokens, positions / 4) or first > #self.turns and room > 0 then
      self.turns = table.move(self.turns, first, #self.turns, 1, {})
      return ids, room
    end
  end
  error(("the message is longer than the model's %d tokens"):format(positions), 0)
end

---Prints the answer as it comes. What was printed stays in the conversation, even if it is cut short.
---@param question string
function Chat:answer(question)
  if not native.is_utf8(question) then
    error("the message is not UTF-8; convert it first, as iconv does", 0)
  end
  local ids, room = self:prompt(question)
  local reply, text_of =
    { role = "assistant", content = "" }, self.tokenizer:stream({ skip_special_tokens = true })
  local function add(piece)
    reply.content = reply.content .. piece
    show(piece)
  end
  table.move({ { role = "user", content = question }, reply }, 1, 2, #self.turns + 1, self.turns)
  self.cache = self.cache or self.model:new_cache()
  local count, limit = 0, math.min(self.options.max_new_tokens, room)
  self.model:generate(ids, {
    cache = self.cache,
    max_new_tokens = limit,
    temperature = self.options.temperature,
    stop = self.tokenizer.eos_token_id,
    on_token = function(id)
      count = count + 1
      add(text_of(id))
    end,
  })
  add(text_of())
  show("\n")
  if count == limit then
    warn(("the answer was cut at %d tokens"):format(limit))
  end
end

---In a terminal, Ctrl-C or an error ends only this answer.
---@param question string
function Chat:answer_until_interrupted(question)
  local ok, message = pcall(function()
    native.catch_interrupts(true)
    self:answer(question)
    native.catch_interrupts(false)
  end)
  native.catch_interrupts(false)
  if not ok then
    self.cache = nil -- it may be half written
    if not is_interrupt(message) then
      warn(message)
    end
    if #self.turns > 0 and self.turns[#self.turns].content == "" then
      self.turns = table.move(self.turns, 1, #self.turns - 2, 1, {})
    end
  end
  show("\n")
end

local function no_completions()
  return {}, ""
end

---@param interactive boolean
function Chat:loop(interactive)
  local editor = interactive and require("tycho.repl.editor").open(no_completions)
  show(interactive and "Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D quits.\n" or "")
  while true do
    local line
    if editor then
      line = editor:read("> ")
    else
      show(interactive and "> " or "")
      line = io.stdin:read()
    end
    local message = line and line:gsub("^\239\187\191", ""):match("^%s*(.*%S)")
    if line == nil or message == "/exit" then
      break
    elseif message == "/clear" then
      self.turns = {}
    elseif message then
      if editor then
        editor:remember(line)
      end
      (interactive and self.answer_until_interrupted or self.answer)(self, message)
    end
  end
  if editor then
    editor:close()
  end
  show(interactive and "\n" or "")
end

---@param ... string The words after `chat`.
---@return boolean ok
return function(...)
  local options = parse({ ... })
  local ok, message = pcall(function()
    check.positive_integer("--max-new-tokens", options.max_new_tokens)
    check.range("--temperature", options.temperature or 0, 0)
    Chat.open(options):loop(native.terminal_size(io.stdin) ~= nil)
  end)
  if not ok and is_interrupt(message) then
    show("\n")
  elseif not ok then
    warn(message)
  end
  return ok
end
