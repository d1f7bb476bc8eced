-- Fine-tunes a pretrained GPT-2 on a text file and saves the weights. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local parser = argparse("gpt2_finetune.lua", "Fine-tunes GPT-2. Use the result with gpt2_text.lua --weights.")
parser:argument("text", "A UTF-8 text file.")
parser:option("--model", "A model on the Hugging Face hub, or a folder.", "openai-community/gpt2")
parser:option("--output", "Where to save the weights.", "gpt2-finetuned.safetensors")
parser:option("--steps", "Training steps.", "100", tonumber)
parser:option("--context", "Tokens in a passage.", "128", tonumber)
parser:option("--batch-size", "Passages in a step.", "2", tonumber)
parser:option("--lr", "The first learning rate, which then falls to zero.", "0.0001", tonumber)
parser:option("--seed", "Fixes the passages and the dropout.", "1", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

---Every run of context + 1 tokens in the text, as rows that share their memory.
---@param tokenizer tycho.Tokenizer
---@param device string
---@return tycho.Tensor
local function read_passages(tokenizer, device)
  local file, why = io.open(options.text, "rb")
  local text = file and file:read("*a") or error(why or options.text .. " is not a file", 0)
  local ids = tokenizer:encode((text:gsub("^\239\187\191", ""))) -- without a byte-order mark
  if #ids <= options.context then
    error(("%s has only %d tokens: give a longer text or a smaller --context"):format(options.text, #ids), 0)
  end
  return ty.tensor(ids, { dtype = "int64", device = device }):unfold(1, options.context + 1, 1)
end

local ok, message = pcall(function()
  local device = options.device or ty.best_device()
  local probe = ("%s.%d.tmp"):format(options.output, os.time())
  assert(io.open(probe, "w")):close() -- to fail now, and not after the training
  os.remove(probe)
  local model, tokenizer = ty.models.gpt2.from_pretrained(options.model)
  local passages = read_passages(tokenizer, device)
  model:to(device):train()
  ty.manual_seed(options.seed)
  local optimizer = ty.optim.AdamW(model:parameters(), { lr = options.lr })

  local function loss_on(batch)
    local logits = model(batch:narrow(2, 1, options.context))
    return ty.nn.functional.cross_entropy(logits:flatten(1, 2), batch:narrow(2, 2, options.context):flatten())
  end
  local step = ty.compile(function(batch)
    optimizer:zero_grad()
    local loss = device == "cpu" and loss_on(batch) or ty.autocast("bfloat16", loss_on, batch)
    loss:backward()
    optimizer:step()
    return loss:detach()
  end)

  local recent = 0
  for count = 1, options.steps do
    optimizer.lr = options.lr * (1 - (count - 1) / options.steps)
    recent = recent + step(passages[ty.randint(1, #passages, { options.batch_size }, { device = device })])
    if count % 10 == 0 or count == options.steps then
      print(("step %d: loss %.4f"):format(count, recent:item() / ((count - 1) % 10 + 1)))
      io.stdout:flush()
      recent = 0
    end
  end
  ty.save(options.output, model:state_dict())
  print("Saved the weights to " .. options.output)
end)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
