-- Teaches a chat model the answers in a JSON Lines file, with LoRA. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local parser =
  argparse("instruction_tune.lua", "Fine-tunes a chat model with LoRA, on the assistant's turns only.")
parser:argument(
  "chats",
  'A file with a chat on each line: {"messages": [{"role": "user", "content": "Hi"}, ...]}.'
)
parser:option(
  "--model",
  "A model on the Hugging Face hub, or a folder.",
  "HuggingFaceTB/SmolLM2-135M-Instruct"
)
parser:option("--output", "The folder for the adapter, which ty.nn.lora.load and peft open.", "adapter")
parser:option("--merged", "A folder for the whole tuned model, as tycho chat opens it.")
parser:option("--epochs", "Passes over the chats.", "3", tonumber)
parser:option("--batch-size", "Chats in a step.", "4", tonumber)
parser:option("--max-length", "Tokens at which a chat is cut.", "1024", tonumber)
parser:option("--rank", "The rank of the adapters.", "16", tonumber)
parser:option("--lr", "The first learning rate, which then falls to zero.", "0.0005", tonumber)
parser:option("--seed", "Fixes the adapters' start and the order.", "1", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local IGNORED = -100

---@alias Sample { ids: integer[], labels: integer[] }

---@param a integer[]
---@param b integer[]
---@return integer
local function common_length(a, b)
  local length = 0
  while a[length + 1] and a[length + 1] == b[length + 1] do
    length = length + 1
  end
  return length
end

---The ids that the template makes of a chat's first `count` messages.
local function encode(tokenizer, chat, count, add_generation_prompt)
  local messages = { unpack(chat.messages, 1, count) }
  local text = tokenizer:apply_chat_template(
    messages,
    { tools = chat.tools, add_generation_prompt = add_generation_prompt }
  )
  return tokenizer:encode(text, { add_special_tokens = false })
end

---Each answer is learned after the very prompt that the model would get. Mostly the next prompt continues the text, and
---a chat is one sample; a template that rewrites earlier turns, as Qwen3's does, gives several.
---@return Sample[]
local function samples_of(tokenizer, chat)
  local samples = {}
  for i, message in ipairs(chat.messages) do
    if i > 1 and message.role == "assistant" then
      local ids, labels, previous = encode(tokenizer, chat, i, false), {}, samples[#samples]
      local prompt_length = common_length(encode(tokenizer, chat, i - 1, true), ids)
      local continues = previous and common_length(previous.ids, ids) == #previous.ids
      for t, id in ipairs(ids) do
        labels[t] = t > prompt_length and id or continues and previous.labels[t] or IGNORED
      end
      samples[#samples + (continues and 0 or 1)] = { ids = ids, labels = labels }
    end
  end
  return samples[1] and samples or error("the chat has no answer of the assistant's", 0)
end

---@return Sample[] samples
---@return table first_chat
local function read_chats(tokenizer)
  local samples, first_chat, number, cut = {}, nil, 0, 0
  for line in (assert(io.open(options.chats, "rb")):read("*a") or ""):gmatch("([^\r\n]*)\r?\n?") do
    number = number + 1
    local ok, message = pcall(function()
      local chat = ty.tokenizers.parse_json(line)
      if type(chat) ~= "table" or type(chat.messages) ~= "table" then
        error('there is no list of "messages"', 0)
      end
      first_chat = first_chat or chat
      for _, sample in ipairs(samples_of(tokenizer, chat)) do
        cut = cut + (#sample.ids > options.max_length and 1 or 0)
        for t = #sample.ids, options.max_length + 1, -1 do
          sample.ids[t], sample.labels[t] = nil, nil
        end
        samples[#samples + 1] = ty.tensor(sample.labels, { dtype = "int64" }):max():item() > 0 and sample
          or nil
      end
    end)
    if line:find("%S") and not ok then
      error(
        ("%s, line %d: %s"):format(options.chats, number, tostring(message):gsub("^%S+%.lua:%d+: ", "")),
        0
      )
    end
  end
  if not samples[1] then
    error(
      ("%s has no answer within %d tokens of a chat's start"):format(options.chats, options.max_length),
      0
    )
  end
  print(("%d samples; %d were cut at --max-length"):format(#samples, cut))
  return samples, assert(first_chat)
end

---Padding at the end needs no mask: no token looks ahead, and its labels are ignored.
---@param samples Sample[]
local function padded(samples, device)
  local length, ids, labels = 0, {}, {}
  for _, sample in ipairs(samples) do
    length = math.max(length, #sample.ids)
  end
  for row, sample in ipairs(samples) do
    ids[row], labels[row] = {}, {}
    for t = 1, length do
      ids[row][t], labels[row][t] = sample.ids[t] or 1, sample.labels[t] or IGNORED
    end
  end
  return ty.tensor(ids, { dtype = "int64", device = device }),
    ty.tensor(labels, { dtype = "int64", device = device })
end

local function train(model, samples, device)
  local optimizer = ty.optim.AdamW(model:parameters(), { lr = options.lr, weight_decay = 0 })
  local batches = math.ceil(#samples / options.batch_size)
  model:train()
  for epoch = 1, options.epochs do
    local order, total = ty.randperm(#samples):totable(), 0
    for step = 1, batches do
      local batch = {}
      for i = (step - 1) * options.batch_size + 1, math.min(step * options.batch_size, #samples) do
        batch[#batch + 1] = samples[order[i]]
      end
      optimizer.lr = options.lr * (1 - ((epoch - 1) * batches + step - 1) / (options.epochs * batches))
      optimizer:zero_grad()
      local ids, labels = padded(batch, device)
      local loss = device == "cpu" and model:loss(ids, labels)
        or ty.autocast("bfloat16", model.loss, model, ids, labels)
      loss:backward()
      ty.nn.utils.clip_grad_norm_(model:parameters(), 1)
      optimizer:step()
      total = total + loss:item()
    end
    print(("epoch %d: loss %.4f"):format(epoch, total / batches))
    io.stdout:flush()
    ty.nn.lora.save(model, options.output)
  end
  model:eval()
end

local function show_answer(model, tokenizer, chat)
  local count = 1
  while chat.messages[count + 1].role ~= "assistant" do
    count = count + 1
  end
  local answer =
    model:generate(encode(tokenizer, chat, count, true), { max_new_tokens = 40, do_sample = false })
  print("The first chat now gets: " .. tokenizer:decode(answer, { skip_special_tokens = true }))
end

local ok, message = pcall(function()
  local device = options.device or ty.best_device()
  local model, tokenizer = ty.models.from_pretrained(
    options.model,
    { device = device, dtype = device == "cpu" and "float32" or "bfloat16" }
  )
  local samples, first_chat = read_chats(assert(tokenizer, options.model .. " has no tokenizer"))
  ty.manual_seed(options.seed)
  ty.nn.lora.add(model, { r = options.rank, lora_alpha = 2 * options.rank, target_modules = "all-linear" })
  train(model, samples, device)
  print("Saved the adapter to " .. options.output)
  if options.merged then
    ty.nn.lora.merge(model):save_pretrained(options.merged)
    tokenizer:save_pretrained(options.merged)
    print("Saved the model to " .. options.merged)
  end
  show_answer(model, tokenizer, first_chat)
end)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
