-- Trains a small convolutional network on Fashion-MNIST, on the GPU if there is one. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local nn, optim, data = ty.nn, ty.optim, ty.data
local F = nn.functional

---@param text string
---@return number?, string?
local function positive(text)
  local number = tonumber(text)
  if number and number > 0 and number < math.huge then
    return number
  end
  return nil, ("expected a positive number, got '%s'"):format(text)
end

---@param text string
---@return number?, string?
local function whole(text)
  if text:match("^%d+$") then
    return tonumber(text)
  end
  return nil, ("expected a whole number, got '%s'"):format(text)
end

---@param text string
---@return number?, string?
local function count(text)
  local number, complaint = whole(text)
  if number then
    return positive(text)
  end
  return nil, complaint
end

local parser = argparse("train.lua", "Trains a convolutional network on Fashion-MNIST and saves it.")
parser:option("--epochs", "Passes over the training set.", "3", count)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
parser:option("--batch-size", "Images in a step.", "128", count)
parser:option("--lr", "The learning rate at its peak.", "0.003", positive)
parser:option("--seed", "Fixes the first weights and the order of the images.", "1", whole)
parser:option("--data", "A folder with Fashion-MNIST's four files.")
parser:option("--output", "Where to save the weights.", "model.safetensors")
parser:option("--checkpoints", "Where to keep the state after each epoch, and at Ctrl-C.", "checkpoints")
parser:flag("--resume", "Go on from the last checkpoint.")
local options = parser:parse()

---@param inputs integer
---@param outputs integer
---@return tycho.nn.Module
local function stage(inputs, outputs)
  local conv = nn.Conv2d(inputs, outputs, 3, { padding = 1, bias = false })
  return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
end

---The share of the images that the model labels correctly.
---@param model tycho.nn.Module
---@param loader tycho.data.Loader
---@return number
local function accuracy(model, loader)
  local correct, total = 0, 0
  model:eval()
  for images, labels in loader:iter() do
    correct = correct + model(images):argmax(2):eq(labels):sum():item()
    total = total + #labels
  end
  model:train()
  return correct / total
end

---The share of the peak learning rate: it rises over the first quarter of the run, then falls to nothing.
---@param done number From 0 to 1.
---@return number
local function ramp(done)
  return math.min(done / 0.25, (1 - done) / 0.75)
end

---@return boolean finished
local function main()
  local device = options.device or ty.best_device()
  ty.manual_seed(options.seed)
  local model = nn.Sequential(
    stage(1, 32),
    stage(32, 64),
    nn.Flatten(),
    nn.Linear(64 * 7 * 7, 128),
    nn.ReLU(),
    nn.Linear(128, 10)
  ):to(device)
  local optimizer = optim.AdamW(model:parameters(), { lr = options.lr })

  local train_set, test_set = data.fashion_mnist(options.data)
  local train = data.Loader(train_set, { batch_size = options.batch_size, shuffle = true, device = device })
  local test = data.Loader(test_set, { batch_size = 500, device = device })
  local size = train_set:size()
  print(("Training on %s with %d images"):format(device, size))

  local objects = { model = model, optimizer = optimizer, loader = train }
  local checkpoints = ty.Checkpoints(options.checkpoints, objects, { mode = "max" })
  local progress = { images = 0, loss = ty.zeros({}) } -- in this epoch
  if options.resume then
    local saved, path = checkpoints:restore()
    progress = saved or progress
    print(
      path and "Resuming from " .. path or "No checkpoint in " .. options.checkpoints .. ": starting afresh"
    )
  end
  progress.loss = progress.loss:to(device) -- a tensor, so that no step waits for the GPU

  local step = ty.compile(function(images, labels)
    optimizer:zero_grad()
    local loss = F.cross_entropy(model(images), labels)
    loss:backward()
    optimizer:step()
    return loss:detach()
  end)

  for epoch = train.epoch, options.epochs do
    local label, first = ("epoch %d/%d"):format(epoch, options.epochs), progress.images
    local bar = ty.progress(size, { label = label, unit = "images", initial = first, leave = false })
    local timer = ty.timer()
    for images, labels in train:iter() do
      optimizer.lr = options.lr * ramp((epoch - 1 + (progress.images + #labels / 2) / size) / options.epochs)
      local loss = step(images, labels)
      progress.loss:add_(loss, { alpha = #labels })
      progress.images = progress.images + #labels
      bar:update(#labels, { loss = loss })
      if ty.interrupted() and progress.images < size then
        bar:close()
        print(("Stopped, and saved %s; go on with --resume"):format(checkpoints:save(progress)))
        return false
      end
    end
    local rate, loss = (size - first) / timer:stop(), progress.loss:item() / size
    bar:close()
    local correct = ty.no_grad(accuracy, model, test)
    print(("%s: loss %.4f, test accuracy %.2f%%, %.0f images/s"):format(label, loss, 100 * correct, rate))
    progress = { images = 0, loss = progress.loss:zero_() }
    checkpoints:save(progress, correct)
  end

  ty.save(options.output, model:state_dict())
  print("Saved the weights to " .. options.output)
  return true
end

io.stdout:setvbuf("line")
local ok, result = pcall(ty.defer_interrupts, main)
if not ok then
  io.stderr:write(tostring(result), "\n")
  os.exit(1)
elseif not result then
  os.exit(130)
end
