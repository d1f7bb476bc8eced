local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local small_llama = require("spec.models.small_llama")
local tokenizers = require("tycho.tokenizers.gguf")
local torch = require("spec.support.torch")
local transformers = require("spec.models.transformers")
local ty = require("tycho")

ty.manual_seed(1)
local ids, folder = ty.randint(1, 96, { 2, 12 }), shell.folder()
local path = folder .. "/model.gguf"

describe("GGUF files of the gguf package", function()
  if not (transformers.has("transformers") and transformers.has("gguf")) then
    return pending("no gguf package; set TYCHO_PYTHON to an interpreter that has it and transformers")
  end
  transformers.import("gguf_reference")
  local function write_model(model_type, most_tensors)
    local given = { name = model_type, path = path, ids = ids, most = most_tensors or 0 }
    return torch.eval("kept['gguf_reference'].write_model(name, path, ids, int(most))", given)
  end

  devices.each("as models", function(device)
    for _, model_type in ipairs({ "llama", "qwen2", "qwen3", "gemma3_text" }) do
      it("give the logits of transformers for " .. model_type, function()
        local wanted, model = write_model(model_type), ty.models.from_pretrained(path, { device = device })
        assert.equal("q5_1", model.model.layers[1].self_attn.q_proj.weight.dtype)
        expect.close(wanted, model(ids:to(device)), 1e-4)
        assert.equal(3, #model:bfloat16():generate({ 1, 2 }, { max_new_tokens = 3 }))
      end)
    end
  end)

  it("open from several parts, and name one that is missing", function()
    local wanted, first = write_model("llama", 8), folder .. "/model-00001-of-00003.gguf"
    expect.close(wanted, ty.models.from_pretrained(first)(ids), 1e-4)
    expect.close(wanted, ty.models.from_pretrained(folder, { file = "model-00002-of-00003.gguf" })(ids), 1e-4)
    assert.same({ 64, 96 }, ty.load(first, { mmap = true })["blk.1.ffn_down.weight"].shape)
    os.remove(folder .. "/model-00003-of-00003.gguf")
    expect.error(function()
      ty.load(first)
    end, "00003-of-00003.gguf is missing")
  end)

  it("give tensors and metadata, and are refused by the name of another block type", function()
    torch.eval("kept['gguf_reference'].write_plain(path, 'Q6_K')", { path = path })
    local tensors, metadata = ty.load(path)
    assert.same({ { 0, 1, 2 }, { 3, 4, 5 } }, tensors.halves:totable())
    assert.same({ "q6_k", { 3, 256 } }, { tensors.blocks.dtype, tensors.blocks.shape })
    assert.same(
      { -3, "9223372036854775809ULL", 0.1, false, { { "a", "é" }, { "b" } } },
      { metadata.small, tostring(metadata.large), metadata.real, metadata.flag, metadata.nested }
    )
    torch.eval("kept['gguf_reference'].write_plain(path, 'IQ4_XS')", { path = path })
    expect.error(function()
      ty.load(path)
    end, "IQ4_XS", '"blocks"')
  end)

  it("and the package reads Tycho's", function()
    local model = ty.quantize(small_llama({ intermediate_size = 256 }), "q4_k")
    model:save_pretrained(path)
    local read = torch.eval("kept['gguf_reference'].read_tensor(path, 'blk.1.ffn_down.weight')", { path = path })
    assert.is_true(read:equal(model.model.layers[2].mlp.down_proj.weight:float()))
  end)
end)

describe("a model saved as GGUF", function()
  local llama3 = { rope_type = "llama3", factor = 8, low_freq_factor = 0.5, high_freq_factor = 2 }
  for name, changes in pairs({
    ["Llama 3"] = { rope_scaling = llama3, original_max_position_embeddings = 16, tie_word_embeddings = true },
    ["Llama with biases"] = { attention_bias = true, mlp_bias = true },
    Mistral = { model_type = "mistral", sliding_window = 4 },
    ["Qwen2 with YaRN"] = { model_type = "qwen2", rope_scaling = { type = "yarn", factor = 4 } },
    ["Qwen3 with experts"] = {
      model_type = "qwen3_moe",
      num_experts = 3,
      num_experts_per_tok = 2,
      moe_intermediate_size = 32,
      norm_topk_prob = true,
    },
    ["Gemma 3"] = {
model_type = "gemma3_text", head_dim = 8, query_pre_attn_scalar = 8, sliding_window = 3, sliding_window_pattern = 2 },
    ["GPT-2"] = { model_type = "gpt2" },
  }) do
    it("opens again with the same logits: " .. name, function()
      local model = ty.quantize(small_llama(changes), "q8_0")
      model:save_pretrained(path)
      ty.models.from_pretrained(path):save_pretrained(path)
      expect.close(model(ids), ty.models.from_pretrained(path)(ids), 1e-4)
    end)
  end

  it("keeps experts quantised, and their router in floats", function()
    local model = small_llama({
      model_type = "qwen3_moe",
      num_experts = 3,
      num_experts_per_tok = 3,
      moe_intermediate_size = 32,
      norm_topk_prob = true,
    })
    local plain = model:clone()
    ty.quantize(model, "q5_0"):save_pretrained(path)
    for name, weight in pairs(plain:state_dict()) do
      weight:detach():copy_(model:state_dict()[name])
    end
    local opened = ty.models.from_pretrained(path)
    local mixture = opened.model.layers[2].mlp
    assert.same(
      { "q5_0", "q5_0", "float32" },
      { mixture.experts.gate_up_proj.dtype, mixture.experts.down_proj.dtype, mixture.gate.weight.dtype }
    )
    expect.close(plain(ids), opened(ids), 1e-4)
    assert.same({ 3, 32, model.config.hidden_size }, ty.load(path)["blk.0.ffn_up_exps.weight"].shape)
  end)

  it("is refused if the format cannot state its settings, as a quantised one is in a folder", function()
    expect.error(function()
      small_llama({ hidden_act = "relu" }):save_pretrained(path)
    end, "hidden_act")
    small_llama():save_pretrained(folder .. "/plain")
    expect.error(function()
      ty.models.from_pretrained(folder .. "/plain", { quantize = "q4_0" }):save_pretrained(folder .. "/plain")
    end, ".gguf")
  end)

  it("is refused once it is cut short or states absurd counts", function()
    small_llama():save_pretrained(path)
    local whole, huge = shell.read(path), ("\255"):rep(7) .. "\0"
    for content, reason in pairs({
      [whole:sub(1, 200)] = "truncated",
      [whole:sub(1, -40)] = "truncated",
      [whole:sub(1, 8) .. huge .. whole:sub(17)] = "truncated",
      [whole:sub(1, 16) .. huge .. whole:sub(25)] = "truncated",
      [whole:sub(1, 24) .. huge .. whole:sub(33)] = "truncated",
      ["GGUF\0\0\0\3" .. whole:sub(9)] = "big-endian",
      [whole:gsub("(attn_k%.weight\2%z%z%z) ", "%1\8", 1)] = "damaged",
    }) do
      shell.write(path, content)
      expect.error(function()
        ty.models.from_pretrained(path)
      end, path, reason)
    end
  end)
end)

describe("the tokenizer of a GGUF file", function()
  local function read(fields)
    local metadata = { ["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}" }
    for key, value in pairs(fields) do
      metadata["tokenizer.ggml." .. key] = value
    end
    return tokenizers.read(metadata)
  end

  local function saved_and_read(tokenizer)
    local model = small_llama()
    model.sessions.tokenizer = tokenizer
    model:save_pretrained(path)
    return select(2, ty.models.from_pretrained(path))
  end

  it("joins SentencePiece's pieces by their scores, and falls back to bytes", function()
    local first = read({
      model = "llama",
      tokens = { "<unk>", "<s>", "<0x21>", "▁", "a", "b", "▁a", "ab" },
      scores = { 0, 0, 0, -5, -5, -5, -2, -1 },
      token_type = { 2, 3, 6, 1, 1, 1, 1, 1 },
      bos_token_id = 1,
      unknown_token_id = 0,
    })
    for _, tokenizer in ipairs({ first, saved_and_read(first) }) do
      assert.same({ 2, 4, 8, 7, 3 }, tokenizer:encode("ab a!"))
      assert.equal("ab a!", tokenizer:decode({ 4, 8, 7, 3 }))
      assert.equal("<s>b", tokenizer:apply_chat_template({ { role = "user", content = "b" } }))
    end
  end)

  it("splits as its pre-tokenizer's name says, and refuses a name that it does not know", function()
    local fields = { model = "gpt2", tokens = { "1", "2", "3", "4", "12", "34" }, merges = { "1 2", "3 4" } }
    for name, wanted in pairs({ ["gpt-2"] = { 5, 6 }, dbrx = { 5, 3, 4 }, qwen2 = { 1, 2, 3, 4 } }) do
      fields.pre = name
      assert.same(wanted, read(fields):encode("1234"))
      assert.same(wanted, saved_and_read(read(fields)):encode("1234"))
    end
    fields.pre = "unheard-of"
    expect.error(function()
      read(fields)
    end, "unheard-of")
  end)
end)
