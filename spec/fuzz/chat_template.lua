-- The targets for chat templates, and for the JSON that their messages come from.
local mutate = require("spec.fuzz.mutate")
local shell = require("spec.support.shell")

local TEMPLATE = "spec/tokenizers/tools_template.jinja"
local MESSAGES = [[[{"role": "user", "content": "é"}, {"role": "assistant", "content": "b", "thinking": "c",
  "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1.0, "y": [null, {}, [], -2e3, "\u00e9\""]}}}]}] ]]

local function words_of(text)
  local words = {}
  for word in text:gmatch(".[%w_]*") do
    words[#words + 1], words[#words + 2] = word:sub(1, 1), #word > 1 and word:sub(2) or nil
  end
  return words
end

local template = { anonymous = true }

function template.seeds()
  return { shell.read(TEMPLATE), unpack((require("spec.tokenizers.jinja_samples"))) }
end

-- Mostly a name or a number gives way to another, so that the template still parses and then runs.
function template.mutate(bytes, other, random)
  local words, others = words_of(bytes), words_of(other .. " missing none true map list word x 0 99999")
  if random(4) == 1 or #words == 0 then
    return mutate.bytes(bytes, other, random)
  end
  for _ = 1, 8 do
    local at, word = random(#words), others[random(2) == 1 and random(#others) or #others + 1 - random(18)]
    if words[at]:find("^%w") and word:find("^%w") then
      words[at] = word
    end
  end
  return table.concat(words)
end

local function apply(source, messages)
  local chat = require("tycho.tokenizers.chat")
  local variables = chat.parse_json(require("spec.tokenizers.jinja_samples").variables)
  chat.apply({ chat_template = source }, chat.parse_json(messages), variables)
end

function template.run(path)
  apply(shell.read(path), MESSAGES)
end

local messages = { anonymous = true }

function messages.seeds()
  return { MESSAGES }
end

function messages.run(path)
  apply(shell.read(TEMPLATE), shell.read(path))
end

return { template = template, messages = messages }
