---Turns a conversation into a model's prompt, as `apply_chat_template` of transformers does.
local check = require("tycho.check")
local jinja = require("tycho.jinja")
local json = require("tycho.jinja.json")
local null = require("cjson").null

local chat = {}

local OWNER = "apply_chat_template: "
local END_MARK = "CONTINUE_FINAL_MESSAGE_TAG"
local REASONING_FIELDS = { "reasoning_content", "thinking", "reasoning" }
-- Options of transformers that would be lost among the template's variables.
local FOR_IDS = "tokenize padding truncation max_length return_tensors return_dict return_assistant_tokens_mask"
  .. " sanitize_control_tokens"

---@param text string
---@return any
function chat.parse_json(text)
  check.type("parse_json: text", text, "string")
  local value, why = json.decode((text:gsub("^\239\187\191", "")))
  if why then
    check.fail("%s is not JSON: %s", check.describe(text), why)
  end
  return value
end

local function copy(source)
  local made = {}
  for key, value in pairs(source) do
    made[key] = value
  end
  return setmetatable(made, getmetatable(source))
end

local function choose_template(templates, options)
  local choice = options.chat_template
  check.that(
    choice == nil or type(choice) == "string",
    OWNER .. "chat_template",
    "a template or its name",
    choice
  )
  if type(templates) == "table" then
    choice = choice and (templates[choice] or choice)
      or options.tools and templates.tool_use
      or templates.default
    if not choice or not choice:find("{") then
      local names = {}
      for name in pairs(templates) do
        names[#names + 1] = name
      end
      table.sort(names)
      check.fail(
        "%schoose one of the templates %s with { chat_template = }",
        OWNER,
        table.concat(names, ", ")
      )
    end
  end
  return choice
    or templates
    or check.fail(
      "%sthis tokenizer has no chat template; use a model tuned for chat, or give { chat_template = }",
      OWNER
    )
end

local function check_list(name, list, wanted)
  check.that(type(list) == "table" and (list[1] ~= nil or next(list) == nil), OWNER .. name, "a list", list)
  for i, item in ipairs(list) do
    check.that(type(item) == "table" and item[1] == nil, ("%s%s[%d]"):format(OWNER, name, i), wanted, item)
  end
end

---A copy without nulls, whose reasoning is under each name that templates read.
local function normalised(message)
  message = copy(message)
  for key, value in pairs(message) do
    if rawequal(value, null) then
      message[key] = nil
    end
  end
  message.reasoning_content = message.reasoning_content or message.thinking or message.reasoning
  message.thinking = message.thinking or message.reasoning_content
  return message
end

---Puts a mark after the last message's text, where the prompt will be cut.
local function mark_end(message, field)
  local content = message[field]
  if type(content) == "string" then
    for _, name in ipairs(REASONING_FIELDS) do
      message[name] = field ~= "content" and message[name] == content and content .. END_MARK .. " "
        or message[name]
    end
    message[field] = content .. END_MARK .. " "
    return
  end
  for i = type(content) == "table" and #content or 0, 1, -1 do
    if type(content[i]) == "table" and type(content[i].text) == "string" then
      message[field] = copy(content)
      message[field][i] = copy(content[i])
      return mark_end(message[field][i], "text")
    end
  end
  check.fail("%sthe last message has no %s to continue", OWNER, field)
end

local function cut_at_mark(prompt)
  local kept, space = prompt:match("^(.*)" .. END_MARK .. "( ?)")
  if not kept then
    check.fail("%sthe template leaves out the last message, so it cannot be continued", OWNER)
  end
  -- A template that trimmed the mark's space would have trimmed the message's.
  return space == " " and kept or require("tycho.jinja.strings").strip(kept, nil, "right")
end

---@class tycho.tokenizers.ChatOptions
---@field add_generation_prompt? boolean Ends with the start of the assistant's turn.
---@field continue_final_message? boolean|string Ends inside the last message, or inside that field of it.
---@field tools? table[]
---@field documents? table[]
---@field chat_template? string Another template, or the name of one of the tokenizer's.
---@field [string] any Any other is a variable of the template.

---@param tokenizer { chat_template: string|table<string, string>|nil, special_tokens_map: table<string, any>? }
---@param messages table[]
---@param options? tycho.tokenizers.ChatOptions
---@return string
function chat.apply(tokenizer, messages, options)
  options = options == nil and {} or options
  check.type(OWNER .. "options", options, "table")
  ---@cast options -?
  check_list("messages", messages, "a table such as { role = , content = }")
  check_list("tools", options.tools or {}, "a table that holds a JSON schema")
  check_list("documents", options.documents or {}, "a table such as { title = , text = }")
  if #messages == 0 then
    check.fail("%sthere are no messages", OWNER)
  end
  for name in FOR_IDS:gmatch("%S+") do
    if options[name] then
      check.fail(
        "%s%s is not an option; give the text to encode with { add_special_tokens = false }",
        OWNER,
        name
      )
    end
  end

  local variables = setmetatable(copy(tokenizer.special_tokens_map or {}), getmetatable(options))
  variables.add_generation_prompt = false
  for name, value in pairs(options) do
    check.type(OWNER .. "an option's name", name, "string")
    variables[name] = value
  end
  variables.chat_template, variables.continue_final_message = nil, nil
  variables.tools, variables.documents = options.tools or null, options.documents or null
  variables.messages = copy(messages)
  for i, message in ipairs(messages) do
    variables.messages[i] = normalised(message)
  end

  local continued = options.continue_final_message
  if continued and options.add_generation_prompt then
    check.fail("%scontinue_final_message and add_generation_prompt exclude each other", OWNER)
  elseif continued then
    mark_end(variables.messages[#messages], type(continued) == "string" and continued or "content")
  end
  local prompt = jinja.render(choose_template(tokenizer.chat_template, options), variables)
  return continued and cut_at_mark(prompt) or prompt
end

return chat
