-- Trains a small convolutional network on Fashion-MNIST, on the GPU if there is one. See --help.
-- Under mpirun, all ranks train one model.
local argparse = require("argparse")
local ty = require("tycho")

local nn, optim, data, dist = ty.nn, ty.optim, ty.data, ty.dist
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
parser:option("--batch-size", "Images in a step, on each rank.", "128", count)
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
  return dist.all_reduce(correct) / dist.all_reduce(total)
end

---The share of the peak learning rate: it rises over the first quarter of the run, then falls to nothing.
---@param done number From 0 to 1.
---@return number
local function ramp(done)
  return math.min(done / 0.25, (1 - done) / 0.75)
end

---@return tycho.nn.Module
local function convnet()
  local head = { nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10) }
  return nn.Sequential(stage(1, 32), stage(32, 64), unpack(head))
end

---@return boolean finished
local function main()
  dist.init()
  ty.manual_seed(options.seed)
  local device = options.device or ty.best_device()
  local model = dist.DataParallel(convnet():to(device)) --[[@as tycho.nn.Module]]
  local optimizer = optim.AdamW(model:parameters(), { lr = options.lr })

  local train_set, test_set = data.fashion_mnist(options.data)
  local train = data.Loader(train_set, { batch_size = options.batch_size, shuffle = true, device = device })
  local test = data.Loader(test_set, { batch_size = 500, device = device })
  local size = train_set:size()
  dist.print(("Training on %s with %d images"):format(device, size))

  local objects = { model = model, optimizer = optimizer, loader = train }
  local checkpoints = ty.Checkpoints(options.checkpoints, objects, { mode = "max" })
  local earlier = { images = 0, loss = 0 } -- of the epoch, when a run stopped in it
  if options.resume then
    local saved, path = checkpoints:restore()
    earlier = saved or earlier
    dist.print(path and "Resuming from " .. path or "Found no checkpoint in " .. options.checkpoints)
  end

  local loss_sum = ty.zeros({}, { device = device }) -- a tensor, so that no step waits for the GPU
  local step = ty.compile(function(images, labels)
    optimizer:zero_grad()
    local loss = F.cross_entropy(model(images), labels)
    loss:backward()
    optimizer:step()
    loss_sum:add_(loss:detach(), { alpha = #labels })
    return loss:detach()
  end)

  for epoch = train.epoch, options.epochs do
    local label, seen = ("epoch %d/%d"):format(epoch, options.epochs), earlier.images
    local bar = ty.progress(size, { label = label, unit = "images", initial = seen, leave = false })
    local timer = ty.timer()
    for images, labels in train:iter() do
      local batch = dist.all_reduce(#labels)
      optimizer.lr = options.lr * ramp((epoch - 1 + (seen + batch / 2) / size) / options.epochs)
      bar:update(batch, { loss = step(images, labels) })
      seen = seen + batch
      if dist.all_reduce(ty.interrupted()) then
        break
      end
    end
    local loss, seconds = earlier.loss + dist.all_reduce(loss_sum:item()), timer:stop()
    bar:close()
    if seen < size then
      dist.print(
        ("Stopped, and saved %s; go on with --resume"):format(
          checkpoints:save({ images = seen, loss = loss })
        )
      )
      return false
    end
    local correct, rate = ty.no_grad(accuracy, model, test), (size - earlier.images) / seconds
    dist.print(
      ("%s: loss %.4f, test accuracy %.2f%%, %.0f images/s"):format(label, loss / size, 100 * correct, rate)
    )
    earlier = { images = 0, loss = 0 }
    loss_sum:zero_()
    checkpoints:save(earlier, correct)
  end

  if dist.rank() == 0 then
    ty.save(options.output, model:state_dict())
    print("Saved the weights to " .. options.output)
  end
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
