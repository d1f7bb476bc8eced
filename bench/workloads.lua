---The workloads of README.md. Each matches its namesake in peer_torch.py.
local ty = require("tycho")

local nn, optim = ty.nn, ty.optim
local F = nn.functional

local workloads = {}

workloads.names = { "startup", "dispatch", "mlp", "convnet", "lstm", "minigpt", "gpt2", "resnet50", "decode" }
workloads.gpu_only = { gpt2 = true, resnet50 = true }

---@alias tycho.bench.Scale fun(size: integer): integer
---@alias tycho.bench.Task fun(batch: tycho.bench.Scale, width: tycho.bench.Scale): any, any, any, boolean

---Each returns a model, one batch, its labels, and whether a GPU runs it under autocast.
---@type table<string, tycho.bench.Task>
local tasks = {}

function tasks.mlp(batch, width)
  local hidden = width(512)
  local model = nn.Sequential(
    nn.Linear(784, hidden),
    nn.ReLU(),
    nn.Linear(hidden, hidden),
    nn.ReLU(),
    nn.Linear(hidden, 10)
  )
  return model, ty.randn(batch(128), 784), ty.randint(1, 10, { batch(128) }), false
end

function tasks.convnet(batch, width)
  local function stage(inputs, outputs)
    local conv = nn.Conv2d(inputs, outputs, 3, { padding = 1, bias = false })
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
  end
  local model = nn.Sequential(
    stage(1, width(32)),
    stage(width(32), width(64)),
    nn.Flatten(),
    nn.Linear(width(64) * 7 * 7, width(128)),
    nn.ReLU(),
    nn.Linear(width(128), 10)
  )
  return model, ty.randn(batch(128), 1, 28, 28), ty.randint(1, 10, { batch(128) }), false
end

function tasks.resnet50(batch, width)
  local model = require("bench.models.resnet50")(width(64))
  return model, ty.randn(batch(256), 3, 224, 224), ty.randint(1, 1000, { batch(256) }), true
end

function tasks.lstm(batch, width)
  local model, shape = require("bench.models.char_lstm")(width(512)), { batch(64), 128 }
  return model, ty.randint(1, 65, shape), ty.randint(1, 65, shape), false
end

function tasks.minigpt(batch, width)
  local model, shape = require("bench.models.gpt")(65, 64, 4, 32 * width(4), width(4)), { batch(12), 64 }
  return model, ty.randint(1, 65, shape), ty.randint(1, 65, shape), true
end

---@param heads integer
---@return tycho.bench.GPT
local function gpt2(heads)
  return require("bench.models.gpt")(50304, 1024, 12, 64 * heads, heads)
end

function tasks.gpt2(batch, width)
  local shape = { batch(16), 1024 }
  return gpt2(width(12)), ty.randint(1, 50257, shape), ty.randint(1, 50257, shape), true
end

---@param name string
---@param device string
---@param compile fun(fn: function): function
---@param batch tycho.bench.Scale
---@param width tycho.bench.Scale
---@return fun(): tycho.Tensor
local function training_step(name, device, compile, batch, width)
  local model, inputs, labels, mixed = tasks[name](batch, width)
  model, inputs, labels = model:to(device), inputs:to(device), labels:to(device)
  local optimizer = name == "resnet50"
      and optim.SGD(model:parameters(), { lr = 0.01, momentum = 0.9, weight_decay = 1e-4 })
    or optim.AdamW(model:parameters(), { lr = 1e-4 })
  local autocast = mixed and device ~= "cpu"

  local function loss_of(x, y)
    return F.cross_entropy(model(x):flatten(1, -2), y:flatten())
  end
  local step = compile(function(x, y)
    optimizer:zero_grad()
    local loss = autocast and ty.autocast("bfloat16", loss_of, x, y) or loss_of(x, y)
    loss:backward()
    optimizer:step()
    return loss:detach()
  end)
  return function()
    return step(inputs, labels)
  end
end

---@param device string
---@param batch integer
---@param heads integer
---@return fun(): tycho.Tensor
local function decode_step(device, batch, heads)
  local dtype = device == "cpu" and "float32" or "bfloat16"
  local model = gpt2(heads):to(device):to(dtype):requires_grad_(false)
  local caches = {}
  for i in ipairs(model.blocks) do
    local shape, options = { batch, heads, 256, 64 }, { device = device, dtype = dtype }
    caches[i] = { keys = ty.randn(shape, options), values = ty.randn(shape, options) }
  end
  local token = ty.ones({ batch, 1 }, { dtype = "int64", device = device })
  local position = ty.tensor({ 256 }, { dtype = "int64", device = device })
  local slots = ty.range(1, 256):to(device)

  return function()
    local mask = slots:le(position):view(1, 1, 1, -1)
    local x = model.tokens(token) + model.positions(position)
    for i, block in ipairs(model.blocks) do
      x = block(x, caches[i], position, mask)
    end
    return token:copy_(F.linear(model.norm(x), model.tokens.weight):argmax(-1))
  end
end

---@param factor? number
---@return tycho.bench.Scale
local function scale_by(factor)
  return function(size)
    return math.max(1, math.floor(size * (factor or 1) + 0.5))
  end
end

---Builds a workload and returns its step, which gives the loss, the sum or the next token.
---@param name string
---@param options { device: string, mode: string, batch_scale?: number, width_scale?: number }
---@return fun(): tycho.Tensor
function workloads.make(name, options)
  local device, batch, width = options.device, scale_by(options.batch_scale), scale_by(options.width_scale)
  local function compile(fn)
    return options.mode == "compile" and ty.compile(fn) or fn
  end
  if name == "dispatch" then
    local a, b = ty.randn(batch(16)):to(device), ty.randn(batch(16)):to(device)
    return function()
      return a + b
    end
  elseif name == "decode" then
    return compile(decode_step(device, batch(1), width(12)))
  end
  return training_step(name, device, compile, batch, width)
end

return workloads
