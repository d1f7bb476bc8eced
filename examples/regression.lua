-- Learns to predict one column of a CSV file from the others. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local parser = argparse("regression.lua", "Fits a small network to a table. A fifth of the rows is held out.")
parser:argument("table", "A CSV file with a header row.")
parser:option("--target", "The column to predict. The last if absent.")
parser:option("--ignore", "A column to leave out, such as an id. May be repeated."):count("*")
parser:option("--steps", "Training steps.", "2000", tonumber)
parser:option("--hidden", "Units in each hidden layer.", "64", tonumber)
parser:option("--batch-size", "Rows in a step.", "64", tonumber)
parser:option("--lr", "The first learning rate, which then falls to zero.", "0.003", tonumber)
parser:option("--seed", "Fixes the weights, the held-out rows and the batches.", "1", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local MOST_CATEGORIES = 100

---A column as the network sees it, [rows, features]. Text gets a feature for each of its values. Numbers are
---standardised by the training rows, and get a second feature that marks the missing ones.
---@param column tycho.Tensor|string[]
---@param training tycho.Tensor The training rows.
---@return tycho.Tensor? features Nothing for text with too many values, such as names.
local function encode(column, training)
  if type(column) == "table" then
    local codes, levels = ty.data.categories(column)
    return #levels <= MOST_CATEGORIES and F.one_hot(codes, #levels):float() or nil
  end
  local missing, seen = column:isfinite():logical_not(), column[training]
  seen = seen[seen:isfinite()]
  if #seen < 2 then
    return nil
  end
  local scaled = (column - seen:mean()) / seen:std():clamp(1e-12)
  return ty.stack({ scaled:masked_fill(missing, 0):float(), missing:float() }, 2)
end

---@return tycho.Tensor inputs
---@return tycho.Tensor targets
---@return tycho.Tensor training
---@return tycho.Tensor held_out
local function read_table()
  local columns, names = ty.data.read_csv(options.table)
  options.target = options.target or names[#names]
  local targets = columns[options.target]
  for _, name in ipairs({ options.target, unpack(options.ignore) }) do
    assert(columns[name], ("there is no column %s, only %s"):format(name, table.concat(names, ", ")))
  end
  assert(ty.is_tensor(targets), ("%s holds text; choose numbers with --target"):format(options.target))
  local known = ty.range(1, #targets)[targets:isfinite()]
  assert(#known >= 10, ("%s needs a number in at least 10 rows"):format(options.target))
  local rows, held = known[ty.randperm(#known)], math.floor(#known / 5)
  local training = rows[{ { held + 1, -1 } }]

  for _, name in ipairs({ options.target, unpack(options.ignore) }) do
    columns[name] = nil
  end
  local features = {}
  for _, name in ipairs(names) do
    local encoded = columns[name] and encode(columns[name], training)
    features[#features + 1] = encoded
    if columns[name] and not encoded then
      print(("Leaving out %s, which has too many kinds of text or too few numbers"):format(name))
    elseif encoded and type(columns[name]) == "table" then
      print(("Taking %s as text, of %d kinds"):format(name, encoded:size(2)))
    end
  end
  assert(#features > 0, "no column is left to predict from")
  return ty.cat(features, 2), targets, training, rows[{ { 1, held } }]
end

local function main()
  local device = options.device or ty.best_device()
  ty.manual_seed(options.seed)
  local inputs, targets, training, held_out = read_table()
  local mean, spread = targets[training]:mean(), targets[training]:std():clamp(1e-12)
  local x, y = inputs[training]:to(device), ((targets[training] - mean) / spread):float():to(device)

  local model = nn.Sequential(
    nn.Linear(inputs:size(2), options.hidden),
    nn.GELU(),
    nn.Linear(options.hidden, options.hidden),
    nn.GELU(),
    nn.Linear(options.hidden, 1),
    nn.Flatten(1, 2)
  ):to(device)
  local optimizer = ty.optim.AdamW(model:parameters(), { lr = options.lr, weight_decay = 0.1 })
  for count = 0, options.steps - 1 do
    local batch = ty.randint(1, #x, { options.batch_size }, { device = device })
    optimizer.lr = options.lr * (1 - count / options.steps)
    optimizer:zero_grad()
    F.mse_loss(model(x[batch]), y[batch]):backward()
    optimizer:step()
  end

  local truth = targets[held_out]
  local guesses = ty.no_grad(model, inputs[held_out]:to(device)):to("cpu") * spread + mean
  local missed, missed_by_mean = ((guesses - truth) ^ 2):mean():item(), ((mean - truth) ^ 2):mean():item()
  print(("Trained on %d rows to predict %s. On %d others:"):format(#training, options.target, #held_out))
  print(
    ("root mean square error %.4g, against %.4g for guessing the mean"):format(
      missed ^ 0.5,
      missed_by_mean ^ 0.5
    )
  )
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
