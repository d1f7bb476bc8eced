-- Trains a variational autoencoder on Fashion-MNIST, and draws clothes that it makes up. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local parser = argparse("vae.lua", "Trains a variational autoencoder and writes a picture of its samples.")
parser:option("--epochs", "Passes over the training set.", "10", tonumber)
parser:option("--latent", "Numbers in an image's code.", "16", tonumber)
parser:option("--hidden", "Units in each hidden layer.", "400", tonumber)
parser:option("--batch-size", "Images in a step.", "128", tonumber)
parser:option("--lr", "Adam's learning rate.", "0.001", tonumber)
parser:option("--seed", "Fixes the weights, the batches and the samples.", "1", tonumber)
parser:option("--data", "A folder with Fashion-MNIST's four files.")
parser:option("--output", "Where to write the picture.", "samples.png")
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local VAE = nn.Module:extend("VAE")

---@param hidden integer
---@param latent integer
function VAE:init(hidden, latent)
  self.encoder =
    nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, hidden), nn.ReLU(), nn.Linear(hidden, 2 * latent))
  self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, 28 * 28))
end

---The negative evidence lower bound, summed over the images: how badly they are rebuilt from a random code, plus
---how far the codes are from a standard normal distribution.
---@param images tycho.Tensor Shape [batch, 1, 28, 28], in 0..1.
---@return tycho.Tensor
function VAE:forward(images)
  local mean, log_variance = unpack(self.encoder(images):chunk(2, 2))
  local code = mean + ty.randn_like(mean) * (log_variance / 2):exp()
  local misfit =
    F.binary_cross_entropy_with_logits(self.decoder(code), images:flatten(2), nil, { reduction = "sum" })
  local divergence = (mean * mean + log_variance:exp() - 1 - log_variance):sum() / 2
  return misfit:add(divergence)
end

---The mean of `loss_on` for an image.
---@param loader tycho.data.Loader
---@param loss_on tycho.Compiled|tycho.nn.Module From images to their summed loss.
---@return number
local function mean_loss(loader, loss_on)
  local total = ty.zeros({}, { device = loader.device })
  for images in loader:iter() do
    total:add_(loss_on(images))
  end
  return total:item() / loader.set:size()
end

local function main()
  local device = options.device or ty.best_device()
  ty.manual_seed(options.seed)
  local train_set, test_set = ty.data.fashion_mnist(options.data)
  local train =
    ty.data.Loader(train_set, { batch_size = options.batch_size, shuffle = true, device = device })
  local test = ty.data.Loader(test_set, { batch_size = 500, device = device })
  local model = VAE(options.hidden, options.latent):to(device)
  local optimizer = ty.optim.Adam(model:parameters(), { lr = options.lr })
  local codes = ty.randn({ 64, options.latent }, { device = device })

  local step = ty.compile(function(images)
    optimizer:zero_grad()
    local loss = model(images)
    local mean = loss / #images
    mean:backward()
    optimizer:step()
    return loss:detach()
  end)

  local function draw()
    ty.image.save(options.output, ty.image.grid(model.decoder(codes):sigmoid():reshape(-1, 1, 28, 28)))
  end

  draw()
  for epoch = 1, options.epochs do
    local timer = ty.timer()
    local loss, test_loss = mean_loss(train, step), ty.no_grad(mean_loss, test, model)
    print(("epoch %d: loss %.2f, test loss %.2f, %.1f s"):format(epoch, loss, test_loss, timer:stop()))
    io.stdout:flush()
    draw()
  end
  print("Wrote 64 samples to " .. options.output)
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
