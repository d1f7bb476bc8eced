-- Teaches a pretrained ResNet the classes of a folder of images. See --help.
local argparse = require("argparse")
local json = require("cjson")
local ty = require("tycho")

local nn, data, T = ty.nn, ty.data, ty.image.transforms

local parser =
  argparse("resnet_finetune.lua", "Fine-tunes a ResNet. Use the result with classify.lua --model.")
parser:argument("images", "A folder with a subfolder of images for each class. A fifth is held out.")
parser:option(
  "--model",
  "One of timm's ResNets on the Hugging Face hub, or a folder.",
  "timm/resnet18.a1_in1k"
)
parser:option("--output", "The folder to save the model in.", "resnet-finetuned")
parser:option("--epochs", "Passes over the images.", "5", tonumber)
parser:option("--batch-size", "Images in a step.", "16", tonumber)
parser:option("--lr", "The new classifier's first learning rate. The rest gets a tenth.", "0.01", tonumber)
parser:option("--workers", "Threads that read images.", "2", tonumber)
parser:option("--seed", "Fixes the held-out images, their order and their crops.", "1", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local device = options.device or ty.best_device()

---Random crops of most of the images, and the middles of the rest.
---@param about tycho.models.AboutResNet
---@return tycho.data.Loader train
---@return tycho.data.Loader held_out
---@return string[] classes
local function read_images(about)
  local input = about.config.pretrained_cfg
  local augment = T.Compose({
    T.RandomResizedCrop(input.input_size[2], { scale = { 0.5, 1 } }),
    T.RandomHorizontalFlip(),
    T.Normalize(input.mean, input.std),
  })
  local cropped, whole =
    data.ImageFolder(options.images, augment), data.ImageFolder(options.images, about.preprocess)
  if #whole.classes < 2 or whole:size() < 5 then
    error(options.images .. " needs at least two classes and five images", 0)
  end
  local order, held = ty.randperm(whole:size()), math.floor(whole:size() / 5)
  local train = data.Loader(data.subset(cropped, order[{ { held + 1, -1 } }]), {
    batch_size = math.min(options.batch_size, #order - held),
    shuffle = true,
    drop_last = true, -- batch norm learns little from a batch of one or two
    workers = options.workers,
    device = device,
  })
  local held_out = data.Loader(
    data.subset(whole, order[{ { 1, held } }]),
    { batch_size = options.batch_size, workers = options.workers, device = device }
  )
  return train, held_out, whole.classes
end

---@param model tycho.nn.Module
---@param loader tycho.data.Loader
---@return number
local function accuracy(model, loader)
  local correct = 0
  for images, labels in loader:iter() do
    correct = correct + model(images):argmax(2):eq(labels):sum():item()
  end
  return correct / loader.set:size()
end

---With model.safetensors beside it, this is what `from_pretrained` and timm read.
---@param config table
---@param classes string[]
local function write_config(config, classes)
  config.num_classes, config.pretrained_cfg.num_classes, config.label_names = #classes, #classes, classes
  local file = assert(io.open(options.output .. "/config.json", "w"))
  assert(file:write(json.encode(config)))
  assert(file:close())
end

local function main()
  local model, about = ty.models.resnet.from_pretrained(options.model)
  ty.manual_seed(options.seed)
  local train, held_out, classes = read_images(about)
  os.execute(("mkdir -p -- '%s'"):format(options.output:gsub("'", [['\'']])))
  assert(io.open(options.output .. "/config.json", "a")):close() -- to fail now, and not after the training

  local features = model.fc.weight:size(2)
  model.fc = nn.Identity()
  local backbone = model:parameters()
  model.fc = nn.Linear(features, #classes)
  model:to(device)
  local optimizer = ty.optim.AdamW({
    { params = backbone, lr = options.lr / 10 },
    { params = model.fc:parameters(), lr = options.lr },
  })
  local schedule = ty.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * train:size())

  local function loss_on(images, labels)
    return nn.functional.cross_entropy(model(images), labels)
  end
  local step = ty.compile(function(images, labels)
    optimizer:zero_grad()
    local loss = ty.autocast(device ~= "cpu" and "bfloat16", loss_on, images, labels)
    loss:backward()
    optimizer:step()
    return loss:detach()
  end)

  for epoch = 1, options.epochs do
    local total, timer = ty.zeros({}, { device = device }), ty.timer()
    model:train()
    for images, labels in train:iter() do
      total:add_(step(images, labels))
      schedule:step()
    end
    local loss, correct = total:item() / train:size(), ty.no_grad(accuracy, model:eval(), held_out)
    print(
      ("epoch %d: loss %.4f, held-out accuracy %.1f%%, %.1f s"):format(
        epoch,
        loss,
        100 * correct,
        timer:stop()
      )
    )
    io.stdout:flush()
  end
  ty.save(options.output .. "/model.safetensors", model:state_dict())
  write_config(about.config, classes)
  print("Saved the model in " .. options.output)
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
