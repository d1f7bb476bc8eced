-- Embedders and rerankers against sentence-transformers, on a small random BERT.
local cjson = require("cjson")
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_encoders")
local torch = require("spec.support.torch")
local transformers = require("spec.models.transformers")
local ty = require("tycho")

local with_reference = transformers.has("sentence_transformers") and it or pending
local texts = { "the cat", "A dog barks the good day É", "", ("bird sings "):rep(40), "bad" }

-- A folder as older versions wrote them. Each module is its kind and its settings.
local function write(modules, files)
  local folder, list = tiny.bert(shell.folder()), {}
  for i, module in ipairs({ { "Transformer" }, unpack(modules) }) do
    local path = i == 1 and "" or ("%d_%s"):format(i - 1, module[1])
    list[i] = {
      idx = i - 1,
      name = tostring(i - 1),
      path = path,
      type = "sentence_transformers.models." .. module[1],
    }
    if module[2] then
      shell.run(("mkdir %s/%s"):format(folder, path))
      shell.write(("%s/%s/config.json"):format(folder, path), cjson.encode(module[2]))
    end
    if module[1] == "Dense" then
      local sizes = module[2]
      local layer = ty.nn.Linear(sizes.in_features, sizes.out_features, sizes.bias)
      ty.save(
        ("%s/%s/model.safetensors"):format(folder, path),
        { ["linear.weight"] = layer.weight, ["linear.bias"] = layer.bias }
      )
    end
  end
  shell.write(folder .. "/modules.json", cjson.encode(list))
  for name, content in pairs(files or {}) do
    shell.write(folder .. "/" .. name .. ".json", cjson.encode(content))
  end
  return folder
end

local function pooling(settings)
  settings.word_embedding_dimension = 16
  return { "Pooling", settings }
end

local every_mode = { "lasttoken", "cls", "weightedmean", "max", "mean_sqrt_len_tokens", "mean" }
local cases = {
  ["a plain encoder with a head"] = {
    tiny.bert(shell.folder(), { architectures = { "BertForMaskedLM" } }),
    {},
  },
  ["flags of pooling, Dense and Normalize"] = {
    write({
      pooling({
        pooling_mode_mean_tokens = true,
        pooling_mode_cls_token = true,
        pooling_mode_max_tokens = false,
      }),
      { "Dense", { in_features = 32, out_features = 9, bias = true } },
      {
        "Dense",
        {
          in_features = 9,
          out_features = 7,
          bias = false,
          activation_function = "torch.nn.modules.linear.Identity",
        },
      },
      { "Normalize" },
    }, { sentence_bert_config = { max_seq_length = 9, do_lower_case = true } }),
    { batch_size = 2 },
  },
  ["every mode, without the default prompt"] = {
    write({ pooling({ pooling_mode = every_mode, include_prompt = false }) }, {
      config_sentence_transformers = {
        prompts = { query = "query : " },
        default_prompt_name = "query",
        similarity_fn_name = "dot",
      },
    }),
    {},
  },
  ["a named prompt and fewer dimensions"] = {
    write({ pooling({ pooling_mode = "max" }) }, {
      config_sentence_transformers = {
        prompts = { query = "query : " },
        truncate_dim = 5,
        similarity_fn_name = "manhattan",
      },
    }),
    { prompt_name = "query", normalize_embeddings = true },
  },
}

local function reranker_folder(changes)
  changes.architectures = { "BertForSequenceClassification" }
  return tiny.bert(shell.folder(), changes)
end

local rerankers = {
  reranker_folder({ num_labels = 1 }),
  reranker_folder({
    num_labels = 1,
    sbert_ce_default_activation_function = "torch.nn.modules.linear.Identity",
  }),
  reranker_folder({ num_labels = 3 }),
}

local with_types = ty.hub.read_json(rerankers[1], "tokenizer_config.json")
with_types.model_input_names = { "input_ids", "token_type_ids", "attention_mask" }
shell.write(rerankers[1] .. "/tokenizer_config.json", cjson.encode(with_types))

devices.each("sentences", function(device)
  for name, case in pairs(cases) do
    with_reference("are embedded as by sentence-transformers, for " .. name, function()
      local copy, ours = shell.folder(), shell.folder()
      ty.models.embedder(case[1]):save_pretrained(ours)
      local wanted, likeness = torch.eval(
        [[
        import sentence_transformers, transformers
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        model = sentence_transformers.SentenceTransformer(folder, device="cpu")
        model.save(copy, create_model_card=False)
        vectors = model.encode(texts, convert_to_tensor=True, **dict(options))
        reopened = sentence_transformers.SentenceTransformer(ours, device="cpu")
        assert torch.equal(vectors, reopened.encode(texts, convert_to_tensor=True, **dict(options)))
        vectors, model.similarity(vectors[:2], vectors)
        ]],
        { folder = case[1], copy = copy, ours = ours, texts = texts, options = case[2] }
      )
      for _, folder in ipairs({ case[1], copy, ours }) do
        local embedder = ty.models.embedder(folder, { device = device })
        local vectors = embedder:encode(texts, case[2])
        expect.close(wanted, vectors)
        expect.close(wanted[2], embedder:encode(texts[2], case[2]))
        expect.close(likeness, embedder:similarity(vectors:narrow(1, 1, 2), vectors), 1e-4)
        assert.same({ { 0, wanted:size(2) }, device }, { embedder:encode({}).shape, vectors.device })
      end
    end)
  end

  with_reference("are scored in pairs as by its CrossEncoder", function()
    local list = {}
    for i, text in ipairs(texts) do
      list[i] = { "the dog", text }
    end
    for _, folder in ipairs(rerankers) do
      local wanted = torch.eval(
        "import sentence_transformers as s\n"
          .. "s.CrossEncoder(folder, device='cpu').predict(pairs, convert_to_tensor=True)",
        { folder = folder, pairs = list }
      )
      local reranker = ty.models.reranker(folder, { device = device })
      expect.close(wanted, reranker:predict(list))
      local saved = shell.folder()
      reranker.model:save_pretrained(saved)
      reranker.tokenizer:save_pretrained(saved)
      assert.equal(reranker.uses_token_types, ty.models.reranker(saved).uses_token_types)
      if wanted:dim() == 1 then
        local ranked, best = reranker:rank("the dog", texts, 2), wanted:argsort(1, true):totable()
        assert.same({ 2, best[1], texts[best[2]] }, { #ranked, ranked[1].corpus_id, ranked[2].text })
        assert.near(wanted:max():item(), ranked[1].score, 1e-5)
        assert.same({}, reranker:rank("the dog", {}))
      end
    end
  end)

  it("have gradients through the pooling, and float32 vectors in half precision", function()
    local folder = cases["flags of pooling, Dense and Normalize"][1]
    local embedder = ty.models.embedder(folder, { device = device })
    local vectors = embedder(embedder.tokenizer:batch({ "the cat", "bad" }, { device = device }))
    expect.close(embedder:encode({ "the cat", "bad" }), vectors)
    vectors[1]:dot(vectors[2]):backward()
    assert.is_true(embedder.model.embeddings.word_embeddings.weight.grad:norm():item() > 0)
    local halves =
      ty.models.embedder(folder, { device = device, dtype = "float16" }):encode({ "the cat", "bad" })
    expect.close(vectors, halves, 0.01)
    assert.equal("float32", halves.dtype)
  end)
end)

describe("an embedder", function()
  it("refuses by name what it does not support", function()
    local mean, custom =
      pooling({}), { in_features = 16, out_features = 2, activation_function = "mine.Swish" }
    for cause, folder in pairs({
      ["sentence_transformers.models.LSTM"] = write({ mean, { "LSTM" } }),
      ["median"] = write({ pooling({ pooling_mode = "median" }) }),
      ["mine.Swish"] = write({ mean, { "Dense", custom } }),
      ["modality message"] = write(
        { mean },
        { sentence_bert_config = { modality_config = { message = {} } } }
      ),
      ["one Pooling"] = write({ { "Normalize" } }),
      ["query_length"] = write({ mean }, { sentence_bert_config = { query_length = 8 } }),
    }) do
      expect.error(function()
        ty.models.embedder(folder)
      end, cause)
    end
    local plain = write({ mean })
    expect.error(function()
      ty.models.embedder(plain):encode({ "a" }, { prompt_name = "qeury" })
    end, "one of the model's prompts")
    expect.error(function()
      ty.models.embedder(plain):encode({ "a", 7 })
    end, "text 2 must be a string")
    expect.error(function()
      ty.models.reranker(tiny.bert(shell.folder()))
    end, "for sequence classification")
  end)
end)
