-- The parsers that can be reached from Lua. A target has `seeds(folder)`, a list of valid files as strings, and
-- `run(path, folder)`. It may name its `file`, and have a `mutate` of its own. `anonymous` says that its errors
-- need not name the file. An error that starts with "wrong result" is always a finding.
local ffi = require("ffi")
local map_tensors = require("tycho.support.map_tensors")
local mutate = require("spec.fuzz.mutate")
local native = require("tycho.native")
local shell = require("spec.support.shell")
local t7 = require("spec.files.t7_writer")
local ty = require("tycho")

local data, nn = ty.data, ty.nn

local targets = {}

local function text_of(bytes)
  return ffi.string(bytes:data_ptr(), #bytes)
end

local function saved(path, value)
  ty.save(path, value)
  return shell.read(path)
end

-- The files of a folder that are small enough to mutate quickly, if the folder is there.
local function files_in(folder, pattern, list)
  local names = native.describe_path(folder) and native.list_folder(folder) or {}
  table.sort(names)
  for _, name in ipairs(names) do
    local kind, size = native.describe_path(folder .. "/" .. name)
    list[#list + 1] = kind == "file"
        and size < 20000
        and name:find(pattern)
        and shell.read(folder .. "/" .. name)
      or nil
  end
  return list
end

local function public(folder, pattern, list)
  local root = os.getenv("TYCHO_TEST_DATA")
  return root and files_in(root .. "/" .. folder, pattern, list) or list
end

-- Reads the ends of every tensor, where a wrong size or offset would show.
local function touch(value, seen)
  if ty.is_tensor(value) and value:numel() > 0 then
    value = native.block_formats[value.dtype] and value:float() or value
    local first, last = value, value
    while first:dim() > 0 do
      first, last = first[1], last[-1]
    end
    return first:item(), last:item()
  elseif type(value) == "table" and not seen[value] then
    seen[value] = true
    for key, item in next, value do
      touch(key, seen)
      touch(item, seen)
    end
  end
end

local function load(path)
  touch(ty.load(path), {})
end

local function sample()
  return ty.arange(0, 12):float():reshape(3, 4)
end

targets.safetensors = {
  seeds = function(folder)
    local nested =
      { a = { sample(), sample():gt(3), { 1.5, "text", true } }, [7] = sample():half(), b = 1 / 0 }
    return files_in("spec/files/saved", "safetensors$", { saved(folder .. "/seed", nested) })
  end,
  -- Half of the time the header alone changes, and its stated length follows.
  mutate = function(bytes, other, random)
    local length = #bytes > 8 and bytes:byte(1) + 256 * bytes:byte(2)
    if not length or random(2) == 1 then
      return mutate.bytes(bytes, other, random)
    end
    local header = mutate.bytes(bytes:sub(9, 8 + length), other, random)
    return ffi.string(ffi.new("int64_t[1]", #header), 8) .. header .. bytes:sub(9 + length)
  end,
  run = load,
}

targets.gguf = {
  seeds = function(folder)
    local sizes = { vocab_size = 5, intermediate_size = 32, num_hidden_layers = 1 }
    local model = ty.quantize(require("spec.models.small_llama")(sizes), "q4_0")
    model.sessions.tokenizer = require("tycho.tokenizers.gguf").read({
      ["tokenizer.ggml.model"] = "gpt2",
      ["tokenizer.ggml.pre"] = "qwen2",
      ["tokenizer.ggml.tokens"] = { "a", "b", "ab" },
      ["tokenizer.ggml.merges"] = { "a b" },
    })
    model:save_pretrained(folder .. "/seed.gguf")
    return { shell.read(folder .. "/seed.gguf") }
  end,
  -- Half of the time only the header changes, and no byte moves.
  mutate = function(bytes, other, random)
    if #bytes < 2 or random(2) == 1 then
      return mutate.bytes(bytes, other, random)
    end
    local at = random(math.min(#bytes, 1700))
    return bytes:sub(1, at - 1) .. string.char(random(256) - 1) .. bytes:sub(at + 1)
  end,
  run = function(path)
    load(path)
    ty.models.from_pretrained(path)
  end,
}

targets.npy = {
  seeds = function(folder)
    return public(
      "npy",
      "npy$",
      { saved(folder .. "/seed.npy", sample()), saved(folder .. "/seed.npy", ty.tensor(true)) }
    )
  end,
  run = load,
}

targets.npz = {
  seeds = function(folder)
    return files_in(
      "spec/fuzz/seeds",
      "npz$",
      { saved(folder .. "/seed.npz", { a = sample(), b = sample():long() }) }
    )
  end,
  run = load,
}

targets.pytorch = {
  seeds = function()
    return files_in("spec/fuzz/seeds", "pt$", {})
  end,
  run = load,
}

local function in_each_encoding(value)
  return { t7.encode(value), t7.encode(value, 4), t7.encode(value, "ascii") }
end

targets.t7 = {
  seeds = function()
    local value =
      { t7.tensor(sample()), "text", true, t7.object("Thing", { size = 2 }), t7.closure(8, "code", {}) }
    return public("t7/objects", "t7$", in_each_encoding(value))
  end,
  run = load,
}

targets.t7_model = {
  seeds = function()
    local function ones(...)
      return t7.tensor(ty.ones(...))
    end
    local window = { kW = 2, kH = 2, dW = 1, dH = 1, padW = 0, padH = 0, nInputPlane = 1, nOutputPlane = 2 }
    local convolution = { weight = ones(2, 1, 2, 2), bias = ones(2) }
    for key, value in pairs(window) do
      convolution[key] = value
    end
    local layers = {
      t7.object("nn.SpatialConvolution", convolution),
      t7.object(
        "nn.SpatialBatchNormalization",
        { running_mean = ones(2), running_var = ones(2), eps = 0.1 },
        2
      ),
      t7.object("nn.SpatialMaxPooling", window),
      t7.object(
        "nn.Concat",
        { dimension = 2, modules = { t7.object("nn.ReLU"), t7.object("nn.Dropout", { p = 0.5 }) } }
      ),
      t7.object("nn.View", { size = t7.storage(ty.tensor({ 4 }):long()) }),
      t7.object("nn.Linear", { weight = ones(2, 4), bias = ones(2) }),
    }
    return public("t7/ascii", "_net", in_each_encoding(t7.object("nn.Sequential", { modules = layers })))
  end,
  run = function(path)
    pcall(ty.t7.load_model(path), ty.ones(2, 1, 3, 3))
  end,
}

local function onnx_seeds(folder)
  local path, list = folder .. "/seed.onnx", {}
  local models =
    { [nn.LSTM(3, 2)] = { 2, 2, 3 }, [nn.Sequential(nn.Conv1d(2, 2, 2), nn.LayerNorm(2))] = { 2, 2, 3 } }
  for model, shape in pairs(models) do
    ty.onnx.export(model, { ty.ones(shape) }, path)
    list[#list + 1] = shell.read(path)
  end
  table.sort(list)
  for _, case in ipairs(require("spec.onnx.cases").list()) do
    local bytes = shell.read(case .. "/model.onnx")
    list[#list + 1] = #bytes < 3000
        and not bytes:find("_expanded")
        and pcall(ty.onnx.load, case .. "/model.onnx")
        and bytes
      or nil
  end
  return list
end

targets.onnx = {
  seeds = onnx_seeds,
  run = function(path)
    ty.onnx.load(path)
  end,
}

local function made_up(input)
  local shape = {}
  for d, size in ipairs(input.shape or {}) do
    shape[d] = type(size) == "number" and size or 2
  end
  local x = ty.randint(0, 2, shape):to(input.dtype or "float32")
  return input.sequence and { x, x } or x
end

-- Valid protobuf with odd contents. The model is run too, unless it could loop for ever.
targets.onnx_graph = {
  seeds = onnx_seeds,
  mutate = function(bytes, _, random)
    local model = map_tensors(native.decode_onnx("Model", bytes), function(x)
      return x.dtype == "uint8" and x or x:totable()
    end)
    for _ = 1, random(3) do
      mutate.tree(model, random, { op_type = ty.onnx.operators() })
    end
    return text_of(native.encode_onnx("Model", model))
  end,
  run = function(path)
    local model, inputs = ty.onnx.load(path), {}
    for i, input in ipairs(model.inputs) do
      inputs[i] = select(2, pcall(made_up, input))
    end
    if not shell.read(path):find("Loop") then
      touch({ model(unpack(inputs)) }, {})
    end
  end,
}

targets.onnx_external = {
  seeds = function(folder)
    ty.onnx.export(nn.Linear(40, 30), { ty.ones(1, 40) }, folder .. "/seed.onnx", { external_data = true })
    return { shell.read(folder .. "/seed.onnx") }
  end,
  run = function(path)
    touch(ty.onnx.load(path):state_dict(), {})
  end,
}

targets.records = {
  seeds = function(folder)
    local writer = data.RecordWriter(folder .. "/seed.rec")
    for _, record in ipairs({ "text", sample(), { x = sample(), label = 2, tags = { "a" } } }) do
      writer:write(record)
    end
    writer:close()
    return { shell.read(folder .. "/seed.rec"), "one\r\ntwo\n\nthree" }
  end,
  run = function(path)
    for record in data.RecordReader(path):iter() do
      touch(record, {})
    end
  end,
}

targets.csv = {
  seeds = function()
    return public("csv", "csv$", {
      'name,size,note\r\n"a, b",1.5,"say ""hi""\nagain"\r\nc,,NA\r\n',
      "\239\187\191sep=;\nx;y\n1.234,5;2\n-3,5;1e3\n",
      "Title\n\n1 2\t3\n4  5 6\n",
      "\255\254" .. ("a\tb\n1\t\233\n"):gsub(".", "%0\0"),
    })
  end,
  run = function(path)
    touch({ data.read_csv(path) }, {})
  end,
}

targets.image = {
  seeds = function()
    local pixels = ty.arange(0, 3 * 9 * 11):reshape(3, 9, 11):byte()
    local function encoded(format)
      local bytes = ty.image.encode(pixels, format)
      return ty.is_tensor(bytes) and text_of(bytes) or bytes
    end
    return public("jpeg", "jpg$", public("png", "^[bet].*png$", { encoded("png"), encoded("jpeg") }))
  end,
  run = function(path)
    touch(ty.image.load(path, 3), {})
  end,
}

targets.audio = {
  seeds = function()
    local tone, list = (ty.arange(0, 1600) * 0.2):sin():reshape(2, 800) / 2, {}
    for i, format in ipairs({ "wav", "flac", "ogg", "opus", "mp3" }) do
      list[i] = ty.audio.encode(tone, 8000, format)
    end
    return { ty.audio.encode(tone, 8000, { bits_per_sample = 32 }), unpack(list) }
  end,
  run = function(path)
    touch(ty.audio.load(path), {})
    touch(ty.audio.load(path, { sample_rate = 16000, channels = 1 }), {})
  end,
}

targets.idx = {
  file = "train-images-idx3-ubyte",
  anonymous = true,
  seeds = function(folder)
    local images = "\0\0\8\3\0\0\0\2\0\0\0\2\0\0\0\3" .. ("x"):rep(12)
    shell.write(folder .. "/t10k-images-idx3-ubyte", images)
    for _, part in ipairs({ "train", "t10k" }) do
      shell.write(("%s/%s-labels-idx1-ubyte"):format(folder, part), "\0\0\8\1\0\0\0\2\1\2")
    end
    shell.run(("cd %s && gzip -n <t10k-images-idx3-ubyte >packed"):format(shell.quote(folder)))
    return { images, shell.read(folder .. "/packed") }
  end,
  run = function(_, folder)
    touch({ data.mnist(folder) }, {})
  end,
}

targets.cifar = {
  file = "test.bin",
  anonymous = true,
  seeds = function(folder)
    local record = "\0\1" .. ("x"):rep(3072)
    shell.write(folder .. "/train.bin", record)
    shell.write(folder .. "/fine_label_names.txt", "ant\nbee\n")
    return { record, record:rep(2) }
  end,
  run = function(_, folder)
    touch({ data.cifar100(folder) }, {})
  end,
}

targets.metrics = {
  file = "metrics.csv",
  seeds = function(folder)
    local metrics = ty.metrics(folder, { tensorboard = false })
    metrics:log(1, { loss = 0.5, ["a,b"] = 2 })
    metrics:close()
    return { shell.read(folder .. "/metrics.csv") }
  end,
  run = function(_, folder)
    local metrics = ty.metrics(folder, { tensorboard = false })
    metrics:log(2, { loss = 0.25 })
    metrics:close()
  end,
}

targets.resnet_config = {
  file = "config.json",
  anonymous = true,
  seeds = function(folder)
    require("spec.models.tiny_resnet").write(folder)
    return { shell.read(folder .. "/config.json") }
  end,
  run = function(_, folder)
    select(2, ty.models.resnet.from_pretrained(folder)).preprocess(ty.ones(3, 9, 9))
  end,
}

local function transcribe(folder)
  ty.models.from_pretrained(folder):transcribe(ty.ones(20000), { max_new_tokens = 3, compile = false })
end

local function embed(folder)
  ty.models.embedder(folder):encode("the cat")
end

local function classify(folder)
  local model, about = ty.models.from_pretrained(folder)
  model(about.preprocess({ ty.ones(3, 9, 9):byte() }))
end

-- The settings of the encoders: the model, its file, and what uses it.
for name, case in pairs({
  bert_config = { "bert", "config.json", embed },
  modules_config = { "bert", "modules.json", embed },
  vit_config = { "vit", "config.json", classify },
  image_config = { "vit", "preprocessor_config.json", classify },
  whisper_config = { "whisper", "config.json", transcribe },
  spectrogram_config = { "whisper", "preprocessor_config.json", transcribe },
  transcription_config = { "whisper", "generation_config.json", transcribe },
}) do
  local family, file, use = unpack(case)
  targets[name] = {
    file = file,
    anonymous = true,
    seeds = function(folder)
      local image =
        '{"size": {"shortest_edge": 9}, "do_center_crop": true, "crop_size": 8, "image_std": [1, 2, 3]}'
      require("spec.models.tiny_encoders")[family](folder, ({ vit = image, whisper = 0.1 })[family])
      shell.write(
        folder .. "/modules.json",
        [[[{"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "pool", "type": "sentence_transformers.models.Pooling"}] ]]
      )
      native.make_folder(folder .. "/pool")
      shell.write(folder .. "/pool/config.json", "{}")
      return { shell.read(folder .. "/" .. file) }
    end,
    mutate = function(bytes, other, random)
      local ok, value = pcall(require("cjson").decode, bytes)
      if not ok or type(value) ~= "table" or not next(value) or random(4) == 1 then
        return mutate.bytes(bytes, other, random)
      end
      mutate.tree(value, random, {})
      return require("cjson.safe").encode(value) or bytes
    end,
    run = function(_, folder)
      use(folder)
    end,
  }
end

targets.text = {
  anonymous = true,
  seeds = function()
    return { "plain words\r\n", "\239\187\191naïve 日本語 😀 text" }
  end,
  run = function(path)
    local set = data.TextDataset(path, 2)
    set.tokenizer:decode(set:get(set:size()):totable())
  end,
}

for name, file in pairs({
  gpt2_config = "config.json",
  gpt2_vocabulary = "vocab.json",
  gpt2_merges = "merges.txt",
}) do
  targets[name] = {
    file = file,
    anonymous = true,
    seeds = function(folder)
      require("spec.models.tiny_gpt2").write(folder)
      return { shell.read(folder .. "/" .. file) }
    end,
    run = function(path, folder)
      local tokenizer = file == "config.json" and select(2, ty.models.gpt2.from_pretrained(folder))
        or ty.models.gpt2.tokenizer(folder)
      tokenizer:decode(tokenizer:encode("hello  the " .. shell.read(path):sub(-60)))
    end,
  }
end

for name, file in pairs({
  decoder_config = "config.json",
  generation_config = "generation_config.json",
  shard_index = "model.safetensors.index.json",
}) do
  targets[name] = {
    file = file,
    anonymous = true,
    seeds = function(folder)
      local rope = { rope_type = "yarn", factor = 2, original_max_position_embeddings = 8 }
      local model =
        require("spec.models.small_llama")({ model_type = "qwen3", head_dim = 4, rope_scaling = rope })
      model.generation_config =
        { do_sample = true, top_k = 5, top_p = 0.9, eos_token_id = { 1, 2 }, suppress_tokens = { 3 } }
      model:save_pretrained(folder, { max_shard_size = 50000 })
      return { shell.read(folder .. "/" .. file) }
    end,
    run = function(_, folder)
      ty.models.from_pretrained(folder):generate({ 1, 2 }, { max_new_tokens = 2, compile = false })
    end,
  }
end

targets.tokenizer = require("spec.fuzz.tokenizers").description
targets.tokenizer_parts = require("spec.fuzz.tokenizers").parts
targets.tokenizer_settings = require("spec.fuzz.tokenizers").settings

targets.checkpoint = {
  file = "checkpoint-000001.safetensors",
  anonymous = true,
  mutate = targets.safetensors.mutate,
  seeds = function(folder)
    local model = nn.Linear(2, 2)
    local opt = ty.optim.AdamW(model:parameters())
    local schedule = ty.optim.lr_scheduler.StepLR(opt, 2)
    local loader = data.Loader(data.TensorDataset(ty.ones(4, 2)), { batch_size = 2, shuffle = true })
    local checkpoints =
      ty.Checkpoints(folder, { model = model, opt = opt, schedule = schedule, loader = loader })
    local function train()
      for x in loader:iter() do
        opt:zero_grad()
        model(x):sum():backward()
        opt:step()
      end
      schedule:step()
    end
    train()
    checkpoints:save({ epoch = 1 }, 0.5)
    targets.checkpoint.file = checkpoints:path():match("[^/]*$")
    function targets.checkpoint.run()
      checkpoints:restore()
      train()
    end
    return { shell.read(checkpoints:path()) }
  end,
}

targets.hub = require("spec.fuzz.hub")
targets.chat_template = require("spec.fuzz.chat_template").template
targets.chat_messages = require("spec.fuzz.chat_template").messages

-- What the REPL and `help` read of Lua source. Nothing of it is run.
targets.source = {
  anonymous = true,
  seeds = function()
    return {
      shell.read("lua/tycho/support/text.lua"),
      'local a, b = 1, "x\\"" -- note\nreturn ty.nn.Linear(a):forward',
      "---Text.\n---\n---    example()\n---@class a.B: C\n---@field x? integer\nlocal x = list[1].na",
    }
  end,
  run = function(path)
    local annotation, source = require("tycho.help.annotation"), shell.read(path)
    local lines = annotation.lines(path)
    annotation.header(lines)
    annotation.above(lines, #lines)
    require("tycho.repl.scope").new():load(source, "=input")
    local line = (lines[#lines] or ""):sub(-200):gsub("/", "") -- so that only this folder is listed
    pcall(require("tycho.repl.complete"), line, { list = { { name = 1 } } }) -- as the editor calls it
  end,
}

return targets
