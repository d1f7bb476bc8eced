---The workloads of README.md. Each matches its namesake in peer_torch.py.
local architectures = require("bench.architectures")
local hybrids = require("bench.hybrids")
local transformers = require("bench.transformers")
local ty = require("tycho")

local nn, optim = ty.nn, ty.optim
local F = nn.functional

local workloads = {}

workloads.names = { "startup", "dispatch", "mlp", "convnet", "lstm", "minigpt", "gpt2", "resnet50", "decode" }
workloads.names[#workloads.names + 1] = "persample"
workloads.gpu_only = { gpt2 = true, resnet50 = true }
local clips = {}
local large = "llama lora bert vit moe ragged chat convnext mobilenet unet recommender mixer swin whisper"
for name in (large .. " logits qlora llama8b"):gmatch("%S+") do
  workloads.names[#workloads.names + 1], workloads.gpu_only[name], clips[name] = name, true, true
end
workloads.cpu_only = {}
for name in ("llama lora bert vit moe convnext mobilenet unet recommender"):gmatch("%S+") do
  name = name .. "-cpu"
  workloads.names[#workloads.names + 1], workloads.cpu_only[name], clips[name] = name, true, true
end
workloads.on_request = { logits = true, qlora = true, llama8b = true }
workloads.without_peer = { qlora = true }

---@type table<string, { size: string, format?: string, batch?: integer, prompt?: integer }>
local inference = { chat = { size = "1b" } }
for _, work in ipairs({ { "chat8b" }, { "batch8b", batch = 16 }, { "prompt8b", prompt = 2048 } }) do
  for _, format in ipairs({ false, "q8_0", "q4_k" }) do
    local name = work[1] .. (format and "-" .. format or "")
    inference[name] = { size = "8b", format = format or nil, batch = work.batch, prompt = work.prompt }
    workloads.names[#workloads.names + 1], workloads.gpu_only[name] = name, true
    workloads.without_peer[name] = name ~= "chat8b"
  end
end

---For each decoding workload that has been built, the bytes of weights that a step reads.
---@type table<string, integer>
workloads.weight_bytes = {}

---@alias tycho.bench.Scale fun(size: integer): integer
---@alias tycho.bench.Task fun(batch: tycho.bench.Scale, width: tycho.bench.Scale, device: string): any, any, any, boolean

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
  local model = ty.models.resnet.new(50, { width_per_group = width(64) })
  return model, ty.randn(batch(256), 3, 224, 224), ty.randint(1, 1000, { batch(256) }), true
end

local CharLSTM = nn.Module:extend("CharLSTM")

---@param hidden integer
function CharLSTM:init(hidden)
  self.tokens = nn.Embedding(65, 128)
  self.lstm = nn.LSTM(128, hidden, 2, { batch_first = true })
  self.head = nn.Linear(hidden, 65)
end

---@param ids tycho.Tensor Shape [batch, length].
---@return tycho.Tensor
function CharLSTM:forward(ids)
  local states = self.lstm(self.tokens(ids))
  return self.head(states)
end

function tasks.lstm(batch, width)
  local shape = { batch(64), 128 }
  return CharLSTM(width(512)), ty.randint(1, 65, shape), ty.randint(1, 65, shape), false
end

function tasks.minigpt(batch, width)
  local config = { vocab_size = 65, n_positions = 64, n_layer = 4, n_embd = 32 * width(4), n_head = width(4) }
  local shape = { batch(12), 64 }
  return ty.models.gpt2.GPT2(config), ty.randint(1, 65, shape), ty.randint(1, 65, shape), true
end

---@param heads integer
---@return tycho.models.GPT2
local function gpt2(heads)
  return ty.models.gpt2.GPT2({ vocab_size = 50304, n_embd = 64 * heads, n_head = heads })
end

function tasks.gpt2(batch, width)
  local shape = { batch(16), 1024 }
  return gpt2(width(12)), ty.randint(1, 50257, shape), ty.randint(1, 50257, shape), true
end

local function language_task(shape, batch, block)
  local size = { batch, shape.context }
  return transformers.Llama(shape, block),
    ty.randint(1, shape.vocab, size),
    ty.randint(1, shape.vocab, size),
    true
end

function tasks.llama(batch, width, device)
  return language_task(transformers.shape("llama", width, { context = 2048, device = device }), batch(4))
end

function tasks.moe(batch, width, device)
  local shape = transformers.shape("moe", width, { context = 2048, device = device })
  return language_task(shape, batch(4), transformers.MixtureBlock)
end

local function lora_task(size, context, batch, width, device)
  local dtype = device == "cpu" and "float32" or "bfloat16"
  local more = { context = context, rank = 16, device = device, dtype = dtype }
  local model, inputs, labels = language_task(transformers.shape(size, width, more), batch)
  for _, weight in ipairs(model:parameters()) do
    local is_adapter = weight:dim() == 2 and (weight:size(1) == 16 or weight:size(2) == 16)
    weight.requires_grad = is_adapter
    weight.data = is_adapter and weight.data or weight.data:to(dtype)
  end
  return model, inputs, labels, true
end

function tasks.lora(batch, width, device)
  return lora_task("1b", 512, batch(4), width, device)
end

function tasks.llama8b(batch, width, device)
  local shape = transformers.shape("8b", width, { context = 2048, device = device, dtype = "bfloat16" })
  return language_task(shape, batch(1))
end

-- The library's model, with its weights as a GGUF file has them.
function tasks.qlora(batch, width, device)
  local shape = transformers.shape("8b", width, {})
  local model = ty.models.from_config({
    model_type = "llama",
    vocab_size = shape.vocab,
    hidden_size = shape.heads * shape.head_width,
    intermediate_size = shape.hidden,
    num_hidden_layers = shape.layers,
    num_attention_heads = shape.heads,
    num_key_value_heads = shape.kv_heads,
  }, { device = device, dtype = "bfloat16" }) ---@type any
  ty.quantize(model, "q4_k")
  local embedding = model.model.embed_tokens.weight:requires_grad_(false)
  embedding.data = embedding:to("q4_k")
  nn.lora.add(model, { r = 16, target_modules = "all-linear" })
  local ids = ty.randint(1, shape.vocab, { batch(1), 2048 })
  return model:train(), ids, ids, true
end

function tasks.bert(batch, width)
  local inputs, labels = transformers.padded_batch(batch(32), 128)
  return transformers.Bert(12, width(12), 64), inputs, labels, true
end

function tasks.ragged(batch, width)
  local inputs, labels = transformers.padded_batch(batch(16), 119)
  return transformers.Bert(6, width(12), 32), inputs, labels, true
end

local function image_task(model, batch, side)
  return model, ty.randn(batch, 3, side, side), ty.randint(1, 1000, { batch }), true
end

function tasks.convnext(batch, width)
  return image_task(architectures.convnext(8 * width(12)), batch(64), 224)
end

function tasks.mobilenet(batch, width)
  return image_task(architectures.mobilenet(width), batch(128), 224)
end

function tasks.unet(batch, width)
  local model = architectures.UNet(8 * width(16))
  return model, ty.randn(batch(32), 3, 64, 64), ty.randint(1, 16, { batch(32), 64, 64 }), true
end

function tasks.mixer(batch, width)
  return image_task(hybrids.Mixer(64 * width(8)), batch(128), 224)
end

function tasks.swin(batch, width)
  return image_task(hybrids.Swin(32 * width(3)), batch(64), 224)
end

function tasks.whisper(batch, width)
  local shape = { batch(32), 100 }
  local model = hybrids.Whisper(64 * width(8), ty.randint(1, 5001, shape))
  return model, ty.randn(batch(32), 80, 1500), ty.randint(1, 5001, shape), true
end

function tasks.recommender(batch, width)
  local model, ids =
    architectures.Recommender(24, width(100000)), ty.randint(1, width(100000), { batch(4096), 24 })
  return model, ids, ty.randint(1, 2, { batch(4096) }), true
end

function tasks.vit(batch, width)
  return image_task(transformers.ViT(12, width(6), 224, 16), batch(128), 224)
end

tasks["llama-cpu"] = function(batch, width, device)
  return language_task(transformers.shape("llama-cpu", width, { context = 256, device = device }), batch(4))
end

tasks["lora-cpu"] = function(batch, width, device)
  return lora_task("lora-cpu", 256, batch(2), width, device)
end

tasks["moe-cpu"] = function(batch, width, device)
  local shape = transformers.shape("moe-cpu", width, { context = 256, device = device })
  return language_task(shape, batch(4), transformers.MixtureBlock)
end

tasks["bert-cpu"] = function(batch, width)
  local inputs, labels = transformers.padded_batch(batch(8), 128)
  return transformers.Bert(4, width(4), 64), inputs, labels, true
end

tasks["vit-cpu"] = function(batch, width)
  return image_task(transformers.ViT(4, width(3), 32, 4), batch(16), 32)
end

tasks["convnext-cpu"] = function(batch, width)
  return image_task(architectures.convnext(8 * width(6)), batch(8), 96)
end

tasks["mobilenet-cpu"] = function(batch, width)
  return image_task(architectures.mobilenet(width), batch(16), 96)
end

tasks["unet-cpu"] = function(batch, width)
  local model = architectures.UNet(8 * width(4))
  return model, ty.randn(batch(8), 3, 32, 32), ty.randint(1, 16, { batch(8), 32, 32 }), true
end

tasks["recommender-cpu"] = function(batch, width)
  local ids = ty.randint(1, width(5000), { batch(512), 24 })
  return architectures.Recommender(24, width(5000)), ids, ty.randint(1, 2, { batch(512) }), true
end

---@param name string
---@param device string
---@param batch tycho.bench.Scale
---@param width tycho.bench.Scale
---@param wrapper? string A class of `ty.dist`.
---@return fun(x: tycho.Tensor, y: tycho.Tensor): tycho.Tensor step
---@return tycho.Tensor inputs
---@return tycho.Tensor labels
local function training_step(name, device, batch, width, wrapper)
  local model, inputs, labels, mixed = tasks[name](batch, width, device)
  model, inputs, labels = model:to(device), inputs:to(device), labels:to(device)
  model = wrapper and ty.dist[wrapper](model) or model
  if inputs:dim() == 4 then -- as a loader delivers images
    inputs = inputs:contiguous({ memory_format = "channels_last" })
  end
  local trained = {}
  for _, weight in ipairs(model:parameters()) do
    trained[#trained + 1] = weight.requires_grad and weight or nil
  end
  local optimizer = name == "resnet50"
      and optim.SGD(trained, { lr = 0.01, momentum = 0.9, weight_decay = 1e-4 })
    or optim.AdamW(trained, { lr = 1e-4, bfloat16_state = name == "llama8b" }) -- as PyTorch's is
  local autocast = mixed and device ~= "cpu"

  local function loss_of(x, y)
    return name == "qlora" and model:loss(x, y) or F.cross_entropy(model(x):flatten(1, -2), y:flatten())
  end
  local function step(x, y)
    optimizer:zero_grad()
    local loss = autocast and ty.autocast("bfloat16", loss_of, x, y) or loss_of(x, y)
    loss:backward()
    if clips[name] then
      nn.utils.clip_grad_norm_(trained, 1)
    end
    optimizer:step()
    return loss:detach()
  end
  return step, inputs, labels
end

---@param device string
---@param tokens integer
---@param width tycho.bench.Scale
---@return fun(): tycho.Tensor
local function logits_step(device, tokens, width)
  local options, classes = { device = device, dtype = "bfloat16" }, 64 * width(4000)
  local h = ty.randn({ tokens, 64 * width(36) }, options):requires_grad_()
  local w = ty.empty({ classes, h:size(2) }, options):normal_(0, 0.02):requires_grad_()
  local y = ty.randint(1, classes, { tokens }, { device = device })
  return function()
    h.grad, w.grad = nil, nil
    local loss = F.linear_cross_entropy(h, w, y)
    loss:backward()
    return loss:detach()
  end
end

---@param device string
---@param batch integer
---@param heads integer
---@return fun(): tycho.Tensor
local function decode_step(device, batch, heads)
  local dtype = device == "cpu" and "float32" or "bfloat16"
  local model = gpt2(heads) ---@type any
  model:to(device):to(dtype):requires_grad_(false):eval()
  local cache = model:new_cache(batch, 256)
  for _, layer in ipairs(cache) do
    layer.keys:normal_()
    layer.values:normal_()
  end
  local token = ty.ones({ batch, 1 }, { dtype = "int64", device = device })
  local position = ty.full({ 1 }, 256, { dtype = "int64", device = device })
  return function()
    return token:copy_(model(token, cache, position):argmax(-1))
  end
end

---Llama for inference, and the bytes of the weights that it multiplies by.
---@param shape tycho.bench.LlamaShape
---@param format? string That of its linear layers.
---@return tycho.nn.Module
---@return integer
local function frozen_llama(shape, format)
  local model, bytes = transformers.Llama(shape):to(shape.device):to(shape.dtype):requires_grad_(false), 0
  for _, layer in ipairs(model:modules()) do
    if layer:is_a(nn.Linear) then
      local linear = format and ty.quantize(layer, format) or layer ---@type any
      local weight = linear.weight
      bytes = bytes + weight:numel() * weight:element_size()
    end
  end
  return model, bytes
end

---@param name string A key of `inference`.
---@param device string
---@param batch tycho.bench.Scale
---@param width tycho.bench.Scale
---@return fun(): tycho.Tensor
local function inference_step(name, device, batch, width)
  local work = inference[name]
  local options = { device = device, dtype = device == "cpu" and "float32" or "bfloat16" }
  local more = { context = work.prompt or 1024, device = device, dtype = options.dtype }
  local shape, sequences = transformers.shape(work.size, width, more), batch(work.batch or 1)
  local model, bytes = frozen_llama(shape, work.format)
  if work.prompt then
    local ids = ty.randint(1, shape.vocab, { sequences, work.prompt }):to(device)
    return function()
      return model(ids):select(2, -1):argmax(-1)
    end
  end
  workloads.weight_bytes[name] = bytes
  local caches = {}
  for i = 1, shape.layers do
    local cache_size = { sequences, shape.kv_heads, shape.context, shape.head_width }
    caches[i] = { ty.randn(cache_size, options), ty.randn(cache_size, options) }
  end
  local token = ty.ones({ sequences, 1 }, { dtype = "int64", device = device })
  local position = ty.full({ 1 }, shape.context, { dtype = "int64", device = device })
  return function()
    return token:copy_(model(token, caches, position):argmax(-1))
  end
end

---@param device string
---@param batch tycho.bench.Scale
---@param width tycho.bench.Scale
---@return fun(x: tycho.Tensor, y: tycho.Tensor): table<string, tycho.Tensor> step
---@return tycho.Tensor inputs
---@return tycho.Tensor labels
local function per_sample_step(device, batch, width)
  local model, inputs, labels = tasks.convnet(batch, width, device)
  local parameters = {}
  for name, weight in model:to(device):eval():named_parameters() do
    parameters[name] = weight:detach()
  end
  local function loss_of(weights, x, y)
    return F.cross_entropy(ty.func.functional_call(model, weights, x:unsqueeze(1)), y:unsqueeze(1))
  end
  local gradients = ty.func.vmap(ty.func.grad(loss_of), { in_dims = { false, 1, 1 } })
  return function(x, y)
    return gradients(parameters, x, y)
  end, inputs:to(device), labels:to(device)
end

---@param factor? number
---@return tycho.bench.Scale
local function scale_by(factor)
  return function(size)
    return math.max(1, math.floor(size * (factor or 1) + 0.5))
  end
end

---Builds a workload. Its step gives the loss, the sum, the next token or a table of gradients.
---@param name string
---@param options { device: string, batch_scale?: number, width_scale?: number, wrapper?: string }
---@return fun(...: tycho.Tensor): tycho.Tensor step
---@return tycho.Tensor? ... The step's arguments.
function workloads.make(name, options)
  local device, batch, width = options.device, scale_by(options.batch_scale), scale_by(options.width_scale)
  if name == "dispatch" then
    local function add(a, b)
      return a + b
    end
    return add, ty.randn(batch(16)):to(device), ty.randn(batch(16)):to(device)
  elseif name == "persample" then
    return per_sample_step(device, batch, width)
  elseif name == "decode" then
    return decode_step(device, batch(1), width(12))
  elseif name == "logits" then
    return logits_step(device, batch(8192), width)
  elseif inference[name] then
    return inference_step(name, device, batch, width)
  end
  return training_step(name, device, batch, width, options.wrapper)
end

return workloads
