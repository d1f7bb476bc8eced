-- Continues a prompt with a pretrained GPT-2, printing the text as it comes. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local parser = argparse("gpt2_text.lua", "Writes text with a pretrained GPT-2.")
parser:argument("prompt", "The text to continue.", "The lighthouse keeper looked out at")
parser:option("--model", "A model on the Hugging Face hub, or a folder.", "openai-community/gpt2")
parser:option("--weights", "Weights from gpt2_finetune.lua, in place of the model's own.")
parser:option("--tokens", "The most tokens to write.", "100", tonumber)
parser:option("--temperature", "0 always takes the likeliest token.", "0.8", tonumber)
parser:option("--top-k", "Draw from this many of the likeliest tokens.", "50", tonumber)
parser:option("--top-p", "Draw from the likeliest tokens that add up to this probability.", "1", tonumber)
parser:option("--seed", "Fixes the text.", nil, tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local ok, message = pcall(function()
  local model, tokenizer = ty.models.gpt2.from_pretrained(options.model)
  if options.weights then
    model:load_state_dict(ty.load(options.weights))
  end
  model:to(options.device or ty.best_device())
  ty.manual_seed(options.seed or os.time())

  local prompt, text_of = tokenizer:encode(options.prompt), tokenizer:stream()
  io.write(options.prompt)
  model:generate(#prompt > 0 and prompt or { tokenizer.end_of_text }, {
    max_new_tokens = options.tokens,
    temperature = options.temperature,
    top_k = options.top_k,
    top_p = options.top_p,
    stop = tokenizer.end_of_text,
    on_token = function(id)
      io.stdout:write(text_of(id))
      io.stdout:flush()
    end,
  })
  io.write("\n")
end)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
