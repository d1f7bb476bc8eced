-- Trains an LSTM on the characters of a text file, carrying its state through the text. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local nn = ty.nn

local parser =
  argparse("char_lstm.lua", "Trains a character-level LSTM. The last tenth of the text is held out.")
parser:argument("text", "A text file.")
parser:option("--epochs", "Passes over the text.", "3", tonumber)
parser:option("--hidden", "Units in each layer.", "256", tonumber)
parser:option("--layers", "Stacked LSTM layers.", "2", tonumber)
parser:option("--streams", "Parts of the text that are read side by side.", "32", tonumber)
parser:option("--unroll", "Characters that a gradient reaches back.", "64", tonumber)
parser:option("--lr", "Adam's learning rate.", "0.003", tonumber)
parser:option("--sample", "Characters to write at the end.", "500", tonumber)
parser:option("--seed", "Fixes the weights and the sample.", "1", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local Net = nn.Module:extend("CharLSTM")

---@param symbols integer
function Net:init(symbols)
  self.embedding = nn.Embedding(symbols, 64)
  self.lstm = nn.LSTM(64, options.hidden, options.layers, { dropout = 0.1 })
  self.head = nn.Linear(options.hidden, symbols)
end

---@param ids tycho.Tensor Shape [steps, streams].
---@param state? tycho.Tensor[]
---@return tycho.Tensor logits Shape [steps * streams, symbols].
---@return tycho.Tensor[] state Cut off from its history.
function Net:forward(ids, state)
  local output, last = self.lstm(self.embedding(ids), state)
  return self.head(output:flatten(1, 2)), { last[1]:detach(), last[2]:detach() }
end

---Reads the text once and returns the mean loss. `learn`, if given, gets the loss of each stretch.
---@param model tycho.nn.Module
---@param ids tycho.Tensor
---@param learn? fun(loss: tycho.Tensor)
---@return number
local function read_through(model, ids, learn)
  local steps = math.floor(#ids / options.streams)
  if steps < 2 then
    error(
      ("%s is too short: it needs %d characters, or fewer --streams"):format(
        options.text,
        20 * options.streams
      ),
      0
    )
  end
  local columns = ids:narrow(1, 1, steps * options.streams):reshape(options.streams, steps):t()
  local targets, total = columns[{ { 2, -1 } }]:split(options.unroll), ty.zeros({}, { device = ids.device })
  local logits, state
  model:train(learn ~= nil)
  for i, inputs in ipairs(columns[{ { 1, -2 } }]:split(options.unroll)) do
    logits, state = model(inputs, state)
    local loss = nn.functional.cross_entropy(logits, targets[i]:flatten())
    total:add_(loss:detach(), { alpha = #inputs })
    if learn then
      learn(loss)
    end
  end
  return total:item() / (steps - 1)
end

---@param model tycho.nn.Module
---@param id tycho.Tensor The first character, of shape [1, 1].
---@return integer[]
local function write(model, id)
  local pick, written = ty.models.sampler({ temperature = 0.8 }), {}
  local logits, state
  for i = 1, options.sample do
    logits, state = model(id, state)
    id = pick(logits)
    written[i] = id:item()
  end
  return written
end

local ok, message = pcall(function()
  ty.manual_seed(options.seed)
  ty.set_tf32(true)
  local tokenizer, text = ty.models.Characters.read(options.text)
  local ids, trained = text:to(options.device or ty.best_device()), math.ceil(#text * 0.9)
  local model = Net(#tokenizer.symbols):to(ids.device)
  local optimizer = ty.optim.Adam(model:parameters(), { lr = options.lr })
  local function learn(loss)
    optimizer:zero_grad()
    loss:backward()
    nn.utils.clip_grad_norm_(model:parameters(), 5)
    optimizer:step()
  end

  for epoch = 1, options.epochs do
    local timer = ty.timer()
    local loss = read_through(model, ids:narrow(1, 1, trained), learn)
    local held_out = ty.no_grad(read_through, model, ids:split(trained)[2] or ids:narrow(1, 1, 0))
    print(("epoch %d: loss %.4f, validation loss %.4f, %.1f s"):format(epoch, loss, held_out, timer:stop()))
    io.stdout:flush()
  end
  print(tokenizer:decode(ty.no_grad(write, model:eval(), ids[1]:reshape(1, 1))))
end)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
