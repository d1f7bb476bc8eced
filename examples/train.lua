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
    return positive(text)
  end
  return nil, ("expected a whole number, got '%s'"):format(text)
end

local parser = argparse("train.lua", "Trains a convolutional network on Fashion-MNIST and saves it.")
parser:option("--epochs", "Passes over the training set.", "3", whole)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
parser:option("--batch-size", "Images in a step.", "128", whole)
parser:option("--lr", "The learning rate at its peak.", "0.003", positive)
parser:option("--seed", "Fixes the first weights and the order of the images.", "1", tonumber)
parser:option("--data", "A folder with Fashion-MNIST's four files.")
parser:option("--output", "Where to save the weights.", "model.safetensors")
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
  local correct, count = 0, 0
  model:eval()
  for images, labels in loader:iter() do
    correct = correct + model(images):argmax(2):eq(labels):sum():item()
    count = count + #labels
  end
  model:train()
  return correct / count
end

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

  local train_set, test_set = data.fashion_mnist(options.data)
  local train = data.Loader(train_set, { batch_size = options.batch_size, shuffle = true, device = device })
  local test = data.Loader(test_set, { batch_size = 500, device = device })
  local size = train_set:size()
  print(("Training on %s with %d images"):format(device, size))

  local optimizer = optim.AdamW(model:parameters(), { lr = options.lr })
  local steps = options.epochs * math.ceil(size / options.batch_size)
  local schedule = optim.lr_scheduler.OneCycleLR(optimizer, options.lr, { total_steps = steps })

  local function step(images, labels)
    optimizer:zero_grad()
    local loss = F.cross_entropy(model(images), labels)
    loss:backward()
    optimizer:step()
    return loss:detach()
  end

  for epoch = 1, options.epochs do
    local label = ("epoch %d/%d"):format(epoch, options.epochs)
    local bar = ty.progress(size, { label = label, unit = "images", leave = false })
    local timer = ty.timer()
    local total_loss = ty.zeros({}, { device = device }) -- a tensor, so that no step waits for the GPU
    for images, labels in train:iter() do
      local loss = step(images, labels)
      schedule:step()
      total_loss:add_(loss, { alpha = #labels })
      bar:update(#labels, { loss = loss })
    end
    local rate = size / timer:stop()
    bar:close()
    local correct = ty.no_grad(accuracy, model, test)
    local report = "%s: loss %.4f, test accuracy %.2f%%, %.0f images/s"
    print(report:format(label, total_loss:item() / size, 100 * correct, rate))
    io.stdout:flush()
  end

  ty.save(options.output, model:state_dict())
  print("Saved the weights to " .. options.output)
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
