-- New heads on pretrained encoders, and what encoders refuse.
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_encoders")
local ty = require("tycho")

describe("an encoder", function()
  local masked = tiny.bert(shell.folder(), { architectures = { "BertForMaskedLM" } })
  local ids = ty.tensor({ { 3, 7, 9, 4 } }):long()

  local function refuses(folder, options, ...)
    expect.error(function()
      ty.models.from_pretrained(folder, options)
    end, ...)
  end

  it("takes a classifier when it is given labels, and keeps its own weights", function()
    local model = ty.models.from_pretrained(masked, { num_labels = 3 })
    assert.same({ "BertForSequenceClassification", { 1, 3 } }, { model.class_name, model(ids).shape })
    expect.close(ty.models.from_pretrained(masked):features(ids), model:features(ids), 0)
    assert.near(0.02, model.bert.pooler.dense.weight:std():item(), 0.005)
    assert.equal(0, model.classifier.bias:abs():max():item())
  end)

  it("has all of its new head in a LoRA adapter's file", function()
    local lora, distilled, adapter = ty.nn.lora, shell.folder(), shell.folder()
    local config =
      { model_type = "distilbert", vocab_size = 16, dim = 8, hidden_dim = 8, n_layers = 1, n_heads = 2 }
    ty.models.from_config(config):save_pretrained(distilled)
    for _, case in ipairs({ { masked, "SEQ_CLS" }, { distilled }, { distilled, "SEQ_CLS" } }) do
      local function opened()
        return (ty.models.from_pretrained(case[1], { num_labels = 3 }))
      end
      local model = lora.add(opened(), { target_modules = "all-linear", task_type = case[2] })
      lora.save(model, adapter)
      expect.close(model(ids), lora.load(opened(), adapter)(ids), 0)
      assert.equal(case[2] ~= nil, (model.pre_classifier or model.classifier).weight.requires_grad)
    end
    for _, name in ipairs(ty.hub.read_json(adapter, "adapter_config.json").target_modules) do
      assert.is_nil(name:find("classifier")) -- peft refuses a layer that is both adapted and trained whole
    end
  end)

  it("keeps the kind of its classifier, and saves the labels' names", function()
    local config, copy = { architectures = { "BertForTokenClassification" } }, shell.folder()
    ty.models
      .from_pretrained(masked, { config = config, id2label = { "other", "name", "place" } })
      :save_pretrained(copy)
    assert.same(
      { ["0"] = "other", ["1"] = "name", ["2"] = "place" },
      ty.hub.read_json(copy, "config.json").id2label
    )
    assert.same({ "other", "name", "place" }, ty.models.from_pretrained(copy).labels)
    assert.same({ 1, 4, 5 }, ty.models.from_pretrained(copy, { num_labels = 5 })(ids).shape)
    refuses(tiny.whisper(shell.folder(), 0), { num_labels = 2 }, "takes no labels")
    refuses(copy, { num_labels = 2, id2label = { "one" } }, "num_labels must be 1, as in id2label")
  end)

  it(
    "refuses weights that are missing or left over, unless they are of a head that it was told to change",
    function()
      local folder = tiny.bert(shell.folder(), { architectures = { "BertForMaskedLM" } })
      local config, path = shell.read(folder .. "/config.json"), folder .. "/model.safetensors"
      shell.write(folder .. "/config.json", (config:gsub("ForMaskedLM", "ForSequenceClassification")))
      refuses(folder, {}, "it lacks", "classifier.weight", "no place for", "cls.predictions.bias")
      local tensors = ty.load(path)
      tensors["bert.embeddings.LayerNorm.bias"] = nil
      ty.save(path, tensors)
      refuses(folder, { num_labels = 2 }, "it lacks bert.embeddings.LayerNorm.bias")
    end
  )

  it("refuses settings that would change its results", function()
    refuses(masked, { config = { position_embedding_type = "relative_key" } }, "position_embedding_type")
    refuses(masked, { config = { is_decoder = true } }, "is_decoder")
    refuses(masked, { config = { num_attention_heads = 3 } }, "a multiple of num_attention_heads")
    refuses(masked, { config = { architectures = { "BertForMultipleChoice" } } }, "BertForMultipleChoice")
  end)

  it("says what is wrong with its input", function()
    local bert, vit =
      ty.models.from_pretrained(masked), ty.models.from_pretrained(tiny.vit(shell.folder(), "{}"))
    for cause, call in pairs({
      ["pass max_length to the tokenizer"] = { bert, ids:tile(1, 9) },
      ["[batch, length]"] = { bert, ids[1] },
      ["attention_mask must be"] = { bert, ids, { attention_mask = ty.ones(1, 3) } },
      ["interpolate_pos_encoding = true"] = { vit, ty.zeros(1, 3, 12, 12) },
      ["as preprocess gives"] = { vit, ty.zeros(1, 3, 8, 8):byte() },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, cause)
    end
  end)

  it("starts with the waves of the original transformer where it is asked to", function()
    local config = {
      model_type = "distilbert",
      dim = 4,
      n_heads = 1,
      n_layers = 1,
      vocab_size = 9,
      sinusoidal_pos_embds = true,
    }
    local waves = ty.models.from_config(config).embeddings.position_embeddings.weight
    expect.close({ math.sin(3), math.cos(3), math.sin(0.03), math.cos(0.03) }, waves[4])
    waves = ty.models.from_pretrained(tiny.whisper(shell.folder(), 0)).model.encoder.embed_positions.weight
    expect.close({ math.sin(3), math.sin(3e-4), math.cos(3) }, waves[4][ty.tensor({ 1, 16, 17 }):long()])
    assert.is_false(waves.requires_grad)
  end)
end)
