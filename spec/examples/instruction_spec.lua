local devices = require("spec.support.devices")
local json = require("cjson")
local runner = require("spec.examples.runner")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_gpt2")
local ty = require("tycho")

local TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token if m.role == 'assistant' }}"
  .. "{% endfor %}{{ 'a:' if add_generation_prompt }}"

local function line(...)
  local messages = {}
  for i, text in ipairs({ ... }) do
    messages[i] = { role = i % 2 == 1 and "user" or "assistant", content = text }
  end
  return json.encode({ messages = messages }) .. "\r\n"
end

devices.each("instruction_tune", function(device)
  local folder, run = shell.folder(), runner(device)
  local model_folder = folder .. "/model"
  tiny.write(folder)
  ty.manual_seed(1)
  local config = { model_type = "llama", vocab_size = 262, hidden_size = 32, intermediate_size = 64 }
  config.num_hidden_layers, config.num_attention_heads, config.eos_token_id, config.initializer_range =
    2, 2, 261, 0.2
  ty.models.from_config(config):save_pretrained(model_folder)
  local tokenizer = ty.tokenizers.from_pretrained(folder)
  tokenizer:save_pretrained(model_folder)
  shell.write(model_folder .. "/chat_template.jinja", TEMPLATE)

  local function tune(text, arguments, status)
    local chats = shell.write(folder .. "/chats.jsonl", text)
    return run(
      "instruction_tune",
      ("%s --model %s --output %s/adapter %s"):format(chats, model_folder, folder, arguments),
      status
    )
  end

  it("teaches the answers, and saves a model that gives them", function()
    local chats = "\239\187\191" .. line("sky?", "blue", "and?", "far") .. "\n" .. line("fox?", "red")
    assert.matches(
      "now gets: blue\n",
      tune(chats, ("--epochs 60 --lr 0.01 --merged %s/merged"):format(folder))
    )
    local model = ty.models.from_pretrained(folder .. "/merged", { device = device })
    assert.equal("red", tokenizer:decode(model:generate(tokenizer:encode("u:fox?a:"))))
  end)

  it("takes the loss on the answers only", function()
    local ids = ty.tensor(
      { tokenizer:encode("u:qqa:xy<|endoftext|>u:qa:z<|endoftext|>") },
      { dtype = "int64" }
    )
    local chances = ty.models.from_pretrained(model_folder)(ids)[1]:log_softmax(2)
    local total = 0
    for _, t in ipairs({ 7, 8, 9, 15, 16 }) do
      total = total - chances[t - 1][ids[1][t]:item()]:item()
    end
    local loss = tune(line("qq", "xy", "q", "z"), "--epochs 1"):match("loss ([%d.]+)")
    assert.near(total / 5, tonumber(loss), device == "cpu" and 1e-3 or 0.1)
  end)

  it("names the line of a chat that it cannot use", function()
    assert.matches("line 2: .*is not JSON", tune(line("a", "b") .. "{", "", 1))
    assert.matches("line 1: the chat has no answer", tune(line("a"), "", 1))
  end)
end)
