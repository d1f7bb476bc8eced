-- Trains a GPT on the characters of a text file, then lets it write. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local dist, F = ty.dist, ty.nn.functional

local parser =
  argparse("char_gpt.lua", "Trains a character-level GPT. The last tenth of the text is held out.")
parser:argument("text", "A text file.")
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
parser:option("--steps", "Training steps.", "2000", tonumber)
parser:option("--layers", "Transformer blocks: 4 on a CPU, 6 on a GPU.", nil, tonumber)
parser:option("--width", "Features, a multiple of 32: 128 on a CPU, 384 on a GPU.", nil, tonumber)
parser:option("--context", "Characters in view: 64 on a CPU, 256 on a GPU.", nil, tonumber)
parser:option("--batch-size", "Passages in a step, on each rank: 12 on a CPU, 64 on a GPU.", nil, tonumber)
parser:option("--dropout", "0 on a CPU, 0.2 on a GPU.", nil, tonumber)
parser:option("--lr", "The learning rate at its peak.", "0.0015", tonumber)
parser:option("--sample", "Characters to write at the end.", "500", tonumber)
parser:option("--seed", "Fixes the weights, the batches and the sample.", "1", tonumber)
local options = parser:parse()

dist.init() -- under mpirun, each rank draws batches of its own and all train one model
local device = options.device or ty.best_device()
local small = { layers = 4, width = 128, context = 64, batch_size = 12, dropout = 0 }
local large = { layers = 6, width = 384, context = 256, batch_size = 64, dropout = 0.2 }
setmetatable(options, { __index = device == "cpu" and small or large })

---The mean loss of predicting each character of the passages from those before it.
---@param model tycho.nn.Module
---@param passages tycho.Tensor Shape [batch, context + 1].
---@return tycho.Tensor
local function loss_on(model, passages)
  local function forward()
    local logits = model(passages[{ {}, { 1, -2 } }])
    return F.cross_entropy(logits:flatten(1, 2), passages[{ {}, { 2, -1 } }]:flatten())
  end
  return device == "cpu" and forward() or ty.autocast("bfloat16", forward)
end

---@param model tycho.nn.Module
---@param passages tycho.Tensor
---@return number
local function validate(model, passages)
  local total = 0
  model:eval()
  for i, batch in ipairs(passages:split(options.batch_size)) do
    if i % dist.size() == dist.rank() then
      total = total + loss_on(model, batch):item() * #batch
    end
  end
  model:train()
  return dist.all_reduce(total) / #passages
end

local function main()
  ty.manual_seed(options.seed + dist.rank())
  local tokenizer, ids = ty.models.Characters.read(options.text)
  local held, span = math.floor(#ids / 10), options.context + 1
  if held < span then
    error(
      ("%s is too short: it needs %d characters, or a smaller --context"):format(options.text, 10 * span),
      0
    )
  end
  ids = ids:to(device)
  local training = ids[{ { 1, -held - 1 } }]:unfold(1, span, 1)
  local held_out = ids[{ { -held, -1 } }]:unfold(1, span, options.context)

  local gpt = ty.models.gpt2.GPT2({
    vocab_size = #tokenizer.symbols,
    n_positions = options.context,
    n_layer = options.layers,
    n_embd = options.width,
    n_head = options.width / (options.width % 64 == 0 and options.width > 128 and 64 or 32),
    embd_pdrop = options.dropout,
    attn_pdrop = options.dropout,
    resid_pdrop = options.dropout,
  })
  local model = dist.DataParallel(gpt:to(device))
  local parameters = model:parameters()
  local optimizer = ty.optim.AdamW(parameters, { lr = options.lr, betas = { 0.9, 0.99 }, weight_decay = 0.1 })

  local step = ty.compile(function(passages)
    optimizer:zero_grad()
    local loss = loss_on(model, passages)
    loss:backward()
    ty.nn.utils.clip_grad_norm_(parameters, 1)
    optimizer:step()
    return loss:detach()
  end)

  local timer = ty.timer()
  for count = 1, options.steps do
    local warmed, left = math.min(count / 100, 1), 0.55 + 0.45 * math.cos(math.pi * count / options.steps)
    optimizer.lr = options.lr * warmed * left
    local loss = step(training[ty.randint(1, #training, { options.batch_size }, { device = device })])
    if count % 250 == 0 or count == options.steps then
      local report = "step %d: loss %.4f, validation loss %.4f, %.1f s"
      local mean, validation = dist.all_reduce(loss:item(), "avg"), ty.no_grad(validate, model, held_out)
      dist.print(report:format(count, mean, validation, timer:elapsed()))
    end
  end

  local first = ids[{ { 1, 1 } }]:totable()
  dist.print(tokenizer:decode(gpt:generate(first, { max_new_tokens = options.sample, temperature = 0.8 })))
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
