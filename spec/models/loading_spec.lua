local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local json = require("cjson")
local shell = require("spec.support.shell")
local small_llama = require("spec.models.small_llama")
local tiny_gpt2 = require("spec.models.tiny_gpt2")
local tiny_resnet = require("spec.models.tiny_resnet")
local ty = require("tycho")

local from_pretrained = ty.models.from_pretrained
local ids = ty.tensor({ { 3, 1, 4, 1, 5 } }):long()

local function saved(model, options)
  local folder = shell.folder()
  model:save_pretrained(folder, options)
  return folder
end

local function change_weights(folder, change)
  local weights = ty.load(folder .. "/model.safetensors")
  ty.save(folder .. "/model.safetensors", change(weights) or weights)
  return folder
end

local function is_refused(folder, ...)
  expect.error(function()
    from_pretrained(folder)
  end, ...)
end

devices.each("from_pretrained", function(device)
  it("gives the file's dtype unless told, and draws no random number", function()
    local model = small_llama({}, { dtype = "bfloat16" })
    local folder, state = saved(model, { max_shard_size = 9000 }), ty.get_rng_state()
    for dtype, wanted in pairs({ [false] = "bfloat16", float32 = "float32" }) do
      local loaded, tokenizer = from_pretrained(folder, { device = device, dtype = dtype or nil })
      assert.same({ false }, { loaded.training, tokenizer })
      for name, weight in loaded:named_parameters() do
        assert.same({ wanted, device, true }, { weight.dtype, weight.device, weight.requires_grad })
        assert.is_true(weight:cpu():float():equal(model:state_dict()[name]:float()))
      end
    end
    assert.equal(state, ty.get_rng_state())
  end)

  it("makes a new model as transformers does", function()
    local model = small_llama({ pad_token_id = 0, attention_bias = true }, { device = device })
    local layer = model.model.layers[2]
    assert.near(0.3, layer.mlp.up_proj.weight:std():item(), 0.03)
    assert.same(
      { 0, 1 },
      { layer.self_attn.q_proj.bias:abs():max():item(), layer.input_layernorm.weight:min():item() }
    )
    assert.same(
      { 0, device },
      { model.model.embed_tokens.weight[1]:abs():max():item(), model.lm_head.weight.device }
    )
  end)
end)

describe("from_pretrained", function()
  it("never holds much more than the weights", function()
    local sizes = { hidden_size = 256, intermediate_size = 1024, num_hidden_layers = 12 }
    local folder = saved(small_llama(sizes, { dtype = "bfloat16" }))
    local peak = shell.lua(([[
      local ty = require("tycho")
      local model = ty.models.from_pretrained(%q)
      print(ty.memory_stats().peak)]]):format(folder))
    assert.is_true(tonumber(peak) < 1.2 * #shell.read(folder .. "/model.safetensors"), peak)
  end)

  it("refuses a weight that is missing, left over or of another shape or kind", function()
    for wanted, change in pairs({
      ["it lacks lm_head.weight"] = { ["lm_head.weight"] = false },
      ["no place for model.layers.2.mlp.up_proj.weight"] = {
        ["model.layers.2.mlp.up_proj.weight"] = ty.ones(2),
      },
      ["model.norm.weight is float32[31], but the model has [32]"] = { ["model.norm.weight"] = ty.ones(31) },
      ["model.norm.weight is int8[32]"] = { ["model.norm.weight"] = ty.ones(32):char() },
    }) do
      local folder = change_weights(saved(small_llama()), function(weights)
        local name, value = next(change)
        weights[name] = value or nil
      end)
      is_refused(folder, "does not fit its config.json", wanted)
    end
  end)

  it("takes a tied weight under either name or both, unless they differ", function()
    local model = small_llama({ tie_word_embeddings = true })
    local folder = change_weights(saved(model), function(weights)
      assert.is_nil(weights["lm_head.weight"])
      weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
      weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = ty.ones(4)
    end)
    local loaded = from_pretrained(folder)
    assert.is_true(rawequal(loaded.lm_head.weight, loaded.model.embed_tokens.weight))
    local only_head = change_weights(saved(model), function(weights)
      weights["lm_head.weight"], weights["model.embed_tokens.weight"] =
        weights["model.embed_tokens.weight"], nil
    end)
    expect.close(model(ids), from_pretrained(only_head)(ids), 0)
    change_weights(folder, function(weights)
      weights["lm_head.weight"][{ 262, 32 }] = 7
    end)
    is_refused(folder, "lm_head.weight differs from model.embed_tokens.weight", "tie_word_embeddings")
    local untied = from_pretrained(folder, { config = { tie_word_embeddings = false } })
    assert.equal(7, untied.lm_head.weight[{ 262, 32 }]:item())
  end)

  it("refuses an output layer that GPT-2 would drop, and anything that ResNet would", function()
    local folder = shell.folder()
    tiny_gpt2.write(folder)
    change_weights(folder, function(weights)
      weights["lm_head.weight"] = ty.randn(262, 32)
    end)
    expect.error(function()
      ty.models.gpt2.from_pretrained(folder)
    end, "transformer.wte.weight differs from lm_head.weight")
    folder = shell.folder()
    tiny_resnet.write(folder)
    change_weights(folder, function(weights)
      weights["layer1.0.se.fc1.weight"] = ty.ones(2)
    end)
    is_refused(folder, "no place for layer1.0.se.fc1.weight")
  end)

  it("adds or drops the base model's prefix", function()
    local model = small_llama({ tie_word_embeddings = true })
    local bare = saved(model.model)
    assert.matches('"architectures": ["LlamaModel"]', shell.read(bare .. "/config.json"), 1, true)
    expect.close(model:features(ids), from_pretrained(bare)(ids), 0)
    expect.close(
      model(ids),
      from_pretrained(bare, { config = { architectures = { "LlamaForCausalLM" } } })(ids),
      0
    )
    local body = from_pretrained(saved(small_llama()), { config = { architectures = { "LlamaModel" } } })
    expect.close(small_llama():features(ids), body(ids), 0)
  end)

  it("follows the index of pytorch_model.bin, and refuses one that points elsewhere", function()
    local model = small_llama()
    local folder = saved(model, { max_shard_size = 40000 })
    local index = shell.read(folder .. "/model.safetensors.index.json")
    shell.run(
      ("cd %s && rm *.index.json && for f in *.safetensors; do mv $f ${f%%.*}.bin; done"):format(folder)
    )
    shell.write(folder .. "/pytorch_model.bin.index.json", (index:gsub("%.safetensors", ".bin")))
    expect.close(model(ids), from_pretrained(folder)(ids), 0)
    shell.write(folder .. "/pytorch_model.bin.index.json", '{"weight_map": {"a": "../other.bin"}}')
    is_refused(folder, "a relative path")
    shell.write(folder .. "/pytorch_model.bin.index.json", '{"weight_map": {"a": "absent.bin"}}')
    is_refused(folder, "has no absent.bin")
  end)

  it("refuses a setting that it would get wrong", function()
    local folder = saved(small_llama())
    local text = shell.read(folder .. "/config.json")
    for wanted, changes in pairs({
      ['model_type "phi9" is not supported; these are: '] = { model_type = "phi9" },
      ['"LlamaForJuggling" is not supported'] = { architectures = { "LlamaForJuggling" } },
      ["quantization_config is a table, which is not supported"] = { quantization_config = { bits = 4 } },
      ['hidden_act must be "silu" or'] = { hidden_act = "xielu" },
      ['rope_type must be "default" or'] = { rope_scaling = { type = "su" } },
      ["factor must be given for linear"] = { rope_parameters = { rope_type = "linear" } },
      ["partial_rotary_factor is 0.5"] = { partial_rotary_factor = 0.5 },
      ["attn_logit_softcapping is 50"] = {
        model_type = "gemma3_text",
        architectures = json.null,
        attn_logit_softcapping = 50,
      },
      ["but the model has [262, 2147483648]"] = { hidden_size = 2 ^ 31, num_hidden_layers = 1 },
      ["a divisor of num_attention_heads"] = { num_key_value_heads = 3 },
      ['hidden_size must be a whole number from 1 to 2147483648, got "32"'] = { hidden_size = "32" },
    }) do
      local config = json.decode(text)
      for key, value in pairs(changes) do
        config[key] = value
      end
      shell.write(folder .. "/config.json", json.encode(config))
      is_refused(folder, "config.json", wanted)
    end
  end)

  it("opens a family that a user registers", function()
    local Scale = ty.models.Pretrained:extend("Scale")
    function Scale:init(config)
      self.layer = ty.nn.Linear(2, self:configure(config).width)
    end
    ty.models.register("scale", { Scale })
    local model = ty.models.from_config({ model_type = "scale", width = 3 })
    expect.close(model.layer.weight, from_pretrained(saved(model)).layer.weight, 0)
  end)
end)

describe("save_pretrained", function()
  it("keeps the spellings that transformers tells apart", function()
    local folder = saved(small_llama({ model_type = "mistral", sliding_window = false }))
    local extra =
      '{"note": "a/\\"b", "scale": 2.0, "count": 2, "none": null, "list": [], "map": {}, "third": 0.3333333333333333,'
    shell.write(folder .. "/config.json", extra .. shell.read(folder .. "/config.json"):sub(2))
    shell.write(folder .. "/generation_config.json", '{"temperature": 1.0, "eos_token_id": [1, 2]}')
    local copy = saved(from_pretrained(folder))
    local text = shell.read(copy .. "/config.json") .. shell.read(copy .. "/generation_config.json")
    for part in
      (
        [["scale": 2.0|"count": 2,|"none": null|"list": []|"map": {}|"sliding_window": null|]]
        .. [["attention_dropout": 0.0|"temperature": 1.0|[1, 2]|"a/\"b"]]
      ):gmatch("[^|]+")
    do
      assert.matches(part, text, 1, true)
    end
    assert.equal(1 / 3, from_pretrained(copy).config.third)
  end)

  it("leaves no generation settings of an earlier save", function()
    local earlier, later = small_llama(), small_llama(nil, { dtype = "bfloat16" })
    earlier.generation_config = { max_new_tokens = 1 }
    local folder = saved(earlier)
    later:save_pretrained(folder)
    assert.same(later:generate({ 3, 1 }), from_pretrained(folder, { dtype = "auto" }):generate({ 3, 1 }))
  end)

  it("replaces an earlier save, sharded or not, also in the folder that the model came from", function()
    local folder = saved(small_llama())
    for _, options in ipairs({ { max_shard_size = 30000 }, { max_shard_size = 60000 }, {} }) do
      local model = from_pretrained(folder)
      model.lm_head.weight:detach():add_(1)
      model:save_pretrained(folder, options)
      expect.close(model(ids), from_pretrained(folder)(ids), 0)
    end
    assert.equal("config.json\nmodel.safetensors\n", (shell.run("ls " .. folder)))
  end)

  it("leaves an earlier save whole when a shard cannot be written", function()
    local model, sharded = small_llama(), { max_shard_size = 60000 }
    local folder = saved(model, sharded)
    local wanted, files = model(ids), shell.run("ls " .. folder)
    shell.run(("mkdir %s/model.safetensors.index.json.new"):format(folder))
    model.lm_head.weight:detach():add_(1)
    assert.is_false(pcall(model.save_pretrained, model, folder, sharded))
    expect.close(wanted, from_pretrained(folder)(ids), 0)
    assert.equal(files, (shell.run("ls " .. folder)))
  end)

  it("writes nothing that would not load again", function()
    local folder = shell.folder()
    local model, tied = small_llama(), small_llama({ tie_word_embeddings = true })
    model.lm_head, tied.lm_head = ty.nn.Linear(32, 5, false), ty.nn.Linear(32, 262, false)
    expect.error(function()
      model:save_pretrained(folder)
    end, "lm_head.weight is float32[5, 32]")
    expect.error(function()
      tied:save_pretrained(folder)
    end, "lm_head.weight is no longer tied")
    assert.equal("", (shell.run("ls " .. folder)))
  end)

  it("saves GPT-2 and ResNet that were made by their own constructors", function()
    local gpt = ty.models.gpt2.GPT2(tiny_gpt2.config)
    expect.close(gpt(ids), from_pretrained(saved(gpt))(ids), 0)
    local net, images = ty.models.resnet.new(18, { in_chans = 1 }):eval(), ty.randn(1, 1, 32, 32)
    net.fc = ty.nn.Linear(512, 3)
    expect.close(net(images), from_pretrained(saved(net))(images), 0)
  end)
end)
