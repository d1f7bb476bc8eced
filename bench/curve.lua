---Trains a model here and in PyTorch, from the same weights and batches, and compares the two curves of the loss.
local folder = arg[0]:match("^(.*)/") or "."
local argparse = require("argparse")
local transformers = dofile(folder .. "/transformers.lua")
local ty = require("tycho")

local parser = argparse("bench/curve.lua", "Fails unless a model's loss follows PyTorch's, step by step.")
parser:argument("text", "A UTF-8 text file to train on.")
parser
  :option("--model", "The library's GPT-2, or the benchmark's Llama.", "gpt2")
  :choices({ "gpt2", "llama" })
parser:option("--tokenizer", "A model on the hub, or a folder.", "openai-community/gpt2")
parser:option("--device", "A GPU trains in bfloat16, the CPU in float32.", "cuda")
parser:option("--mode", "How Tycho runs the step.", "compile"):choices({ "eager", "compile" })
parser:option("--steps", "Training steps.", "200", tonumber)
parser:option("--batch-size", "Passages in a step.", "8", tonumber)
parser:option("--context", "Tokens in a passage.", "1024", tonumber)
parser:option("--layers", "Transformer blocks.", "12", tonumber)
parser:option("--heads", "Heads, each of 64 features: 12 in GPT-2, and 16 in Llama.", nil, tonumber)
parser:option("--tolerance", "The largest difference allowed in any mean of ten steps.", "0.05", tonumber)
local options = parser:parse()

local PEAK_RATE, WARM_UP, VOCABULARY = 3e-4, 50, 50304

---@return tycho.Tensor # Shape [steps, batch, context + 1].
local function draw_batches()
  local tokenizer = ty.models.gpt2.tokenizer(options.tokenizer)
  local ids = tokenizer:encode(assert(io.open(options.text, "rb")):read("*a"))
  local passages = ty.tensor(ids, { dtype = "int64" }):unfold(1, options.context + 1, 1)
  return passages[ty.randint(1, #passages, { options.steps, options.batch_size })]
end

---@param model tycho.nn.Module
---@param batches tycho.Tensor
---@param rates number[]
---@return number[]
local function train(model, batches, rates)
  local parameters, losses = model:parameters(), ty.zeros({ #batches }, { device = options.device })
  local optimizer = ty.optim.AdamW(parameters, { betas = { 0.9, 0.95 }, weight_decay = 0.1 })
  local function loss_on(batch)
    local logits = model(batch[{ {}, { 1, -2 } }])
    return ty.nn.functional.cross_entropy(logits:flatten(1, 2), batch[{ {}, { 2, -1 } }]:flatten())
  end
  local function step(batch)
    optimizer:zero_grad()
    local loss = ty.autocast(options.device ~= "cpu" and "bfloat16", loss_on, batch)
    loss:backward()
    ty.nn.utils.clip_grad_norm_(parameters, 1)
    optimizer:step()
    return loss:detach()
  end
  local run = options.mode == "compile" and ty.compile(step) or step
  for i, rate in ipairs(rates) do
    optimizer.lr = rate
    losses[i] = run(batches[i]:clone())
  end
  return losses:totable()
end

local makers = {}

---@return tycho.nn.Module
function makers.gpt2()
  local heads = options.heads or 12
  return ty.models.gpt2.GPT2({
    vocab_size = VOCABULARY,
    n_layer = options.layers,
    n_head = heads,
    n_embd = 64 * heads,
  })
end

---@return tycho.nn.Module
function makers.llama()
  local heads = options.heads or 16
  return transformers.Llama({
    layers = options.layers,
    heads = heads,
    kv_heads = heads % 4 == 0 and heads / 4 or heads,
    head_width = 64,
    hidden = 176 * heads,
    vocab = VOCABULARY,
    context = options.context,
  })
end

ty.manual_seed(1)
local model, batches, rates = makers[options.model](), draw_batches(), {}
for i = 1, options.steps do
  rates[i] = PEAK_RATE * math.min(i / WARM_UP, 1)
end

local start, path = model:state_dict(), os.tmpname()
start.batches, start.rates = batches - 1, ty.tensor(rates, { dtype = "float64" })
ty.save(path, start)
local command = ("'%s' '%s/peer_curve.py' '%s' %s"):format(
  os.getenv("TYCHO_PYTHON") or "python3",
  folder,
  path,
  options.device:match("^[%w:]+")
)
local peer = assert(io.popen(command))
local ok, ours = pcall(train, model:to(options.device), batches:to(options.device), rates)
local theirs = {}
for line in peer:lines() do
  theirs[#theirs + 1] = tonumber(line)
end
peer:close()
os.remove(path)
assert(ok, ours)
assert(#theirs == options.steps, "PyTorch did not finish")

local gaps = ty.tensor(ours) - ty.tensor(theirs)
print(" step    Tycho  PyTorch")
for i = 1, options.steps do
  if i == 1 or i % 10 == 0 then
    print(("%5d %8.4f %8.4f"):format(i, ours[i], theirs[i]))
  end
end
local widest = gaps:unfold(1, math.min(10, options.steps), 1):mean(2):abs():amax():item()
print(
  ("The largest difference is %.4f in one step, and %.4f over ten."):format(gaps:abs():amax():item(), widest)
)
os.exit(widest <= options.tolerance)
