local expect = require("spec.support.expect")
local runtime = require("spec.onnx.runtime")
local shell = require("spec.support.shell")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional
local path = shell.folder() .. "/model.onnx"

local ROWS = { dynamic_axes = { input = { "batch", "length" } } }

local function agrees(model, shapes)
  for _, shape in ipairs(shapes) do
    local x = ty.randn(shape)
    local wanted, imported = { model(x) }, { ty.onnx.load(path)(x) }
    for i, y in ipairs(runtime.run(path, { x })) do
      expect.close(wanted[i], y, 1e-4, table.concat(shape, " x "))
      expect.close(wanted[i], imported[i], 1e-4, "imported")
    end
  end
end

local function shapes_in(list)
  local shapes = {}
  for _, value in ipairs(list) do
    shapes[value.name] = table.concat(value.shape, ", ")
  end
  return shapes
end

describe("an export with several open sizes", function()
  runtime.it("works out sums and products of them", function()
    local function model(x)
      local batch, length = x:size(1), x:size(2)
      local shifted = x:narrow(2, 2, length - 1):sum() / (batch * length)
      return x:reshape(length, batch),
        ty.arange(0, 2 * batch + length),
        shifted + ty.ones(batch * length ^ 2),
        x:roll(1, 2)
    end
    ty.onnx.export(model, { ty.ones(3, 3) }, path, ROWS)
    agrees(model, { { 1, 2 }, { 5, 37 }, { 41, 3 } })
  end)

  runtime.it("follows the sizes that strided layers give", function()
    local conv = nn.Conv2d(1, 2, 3, { stride = 2 })
    local function model(x)
      local y = conv(x)
      local up = F.interpolate(y, { size = { x:size(3), x:size(4) }, mode = "bilinear" })
      return y:flatten(3):softmax(3), up, F.adaptive_avg_pool2d(y, 1)
    end
    ty.onnx.export(model, { ty.ones(1, 1, 8, 8) }, path, { dynamic_axes = { input = { 1, 3, 4 } } })
    agrees(model, { { 1, 1, 3, 4 }, { 3, 1, 37, 10 } })
  end)

  runtime.it("multiplies groups of rows, with empty groups and rows left over", function()
    local weights = ty.randn(4, 3, 2)
    local function model(x)
      local ends = (x:select(2, 1):gt(0):sum() * ty.tensor({ 0, 1, 1, 2 }):long()):floor_divide(2)
      return F.grouped_mm(x, weights, { offs = ends })
    end
    ty.onnx.export(model, { ty.ones(2, 3) }, path)
    agrees(model, { { 1, 3 }, { 37, 3 } })
  end)

  runtime.it("serves attention and recurrent layers at any length", function()
    local layer, lstm = nn.TransformerEncoderLayer(8, 2, 16, { batch_first = true }):eval(), nn.LSTM(8, 4)
    local function model(x)
      return layer(x, { is_causal = true }), (lstm(x))
    end
    ty.onnx.export(model, { ty.ones(2, 4, 8) }, path, ROWS)
    agrees(model, { { 1, 1, 8 }, { 3, 41, 8 } })
  end)

  it("names inputs and outputs after their fields, and states their shapes", function()
    ty.onnx.export(
      function(x, given)
        return { joined = ty.cat({ given.past, x }, 2) * given.mask, total = x:sum(2) }
      end,
      { ty.ones(2, 3), { past = ty.ones(2, 1), mask = ty.ones(2, 4) } },
      path,
      {
        dynamic_axes = {
          input1 = { "batch", "n" },
          past = { "batch", "past" },
          mask = { "batch", "past + n" },
        },
      }
    )
    local loaded = ty.onnx.load(path)
    assert.same(
      { input1 = "batch, n", mask = "batch, past + n", past = "batch, past" },
      shapes_in(loaded.inputs)
    )
    assert.same({ joined = "batch, past + n", total = "batch" }, shapes_in(loaded.outputs))
  end)

  it("refuses a model that any of its sizes sends another way", function()
    for _, is_special in ipairs({
      "length == 1",
      "length == 13",
      "length > 5000",
      "length % 48 == 0",
      "length == batch",
      "batch * length > 1e6",
      "batch > 100 and length > 100",
      "assert(length < 78) and length > 75",
    }) do
      local branches = assert(loadstring("local batch, length = ...; return " .. is_special))
      for _, special in ipairs({ ty.relu, ty.nonzero, ty.lgamma }) do
        expect.error(function()
          ty.onnx.export(function(x)
            return branches(x:size(1), x:size(2)) and special(x) or x:abs()
          end, { ty.ones(2, 4) }, path, ROWS)
        end, "a batch of", "dynamic_axes")
      end
    end
    expect.error(function()
      ty.onnx.export(function(x)
        return x * math.min(x:size(2), 300)
      end, { ty.ones(2, 4) }, path, ROWS)
    end, "a number in its Mul")
  end)

  runtime.it("makes a file that fails outside the ranges that it was given", function()
    local function model(x)
      return x:size(2) > 9 and x:exp() or x:sum()
    end
    ty.onnx.export(
      model,
      { ty.ones(2, 4) },
      path,
      { dynamic_axes = ROWS.dynamic_axes, ranges = { length = { 2, 9 } } }
    )
    agrees(model, { { 1, 2 }, { 50, 9 } })
    for _, length in ipairs({ 1, 10 }) do
      expect.error(function()
        runtime.run(path, { ty.ones(2, length) })
      end, "length must be from 2 to 9")
    end
  end)

  it("lets a model leave out its shortcuts, and squeeze its result", function()
    ty.onnx.export(function(x)
      local is_single = x:size(2) == 1 and not ty.onnx.is_in_onnx_export()
      return (is_single and x or x:sum(2, true)):squeeze()
    end, { ty.ones(2, 4) }, path, ROWS)
    assert.same({ 5, 5, 5 }, ty.onnx.load(path)(ty.ones(3, 5)):totable())
    assert.is_false(ty.onnx.is_in_onnx_export())
  end)

  runtime.it("does not take an id of 0 for the last", function()
    ty.onnx.export(nn.Embedding(5, 2), { ty.ones(2):long() }, path)
    expect.error(function()
      runtime.run(path, { ty.zeros(1):long() })
    end, "out of data bounds")
  end)

  it("says what is wrong with its options", function()
    for reason, options in pairs({
      ["the inputs are input1, input2"] = { dynamic_axes = { ids = { "batch" } } },
      ["must be from 1 to 2"] = { dynamic_axes = { input1 = { [0] = "batch" } } },
      ["but n is 2 elsewhere"] = { dynamic_axes = { input1 = { "n" }, input2 = { false, "n" } } },
      ["of some input by itself"] = { dynamic_axes = { input1 = { "a + b" } } },
      ['no open size is called "length"'] = { ranges = { length = { 1, 9 } } },
      ["the example's batch"] = { ranges = { batch = { 3, 9 } } },
    }) do
      expect.error(function()
        ty.onnx.export(ty.add, { ty.ones(2, 3), ty.ones(2, 3) }, path, options)
      end, reason)
    end
  end)
end)

describe("ty.onnx.export_pretrained", function()
  local function small(model_type, settings)
    local config =
      { model_type = model_type, vocab_size = 50, initializer_range = 0.2, max_position_embeddings = 64 }
    config.hidden_size, config.num_hidden_layers, config.num_attention_heads = 16, 2, 2
    config.intermediate_size = 24
    for name, value in pairs(settings) do
      config[name] = value
    end
    ty.manual_seed(1)
    return ty.models.from_config(config):eval()
  end

  for architecture, model_type in pairs({
    BertForSequenceClassification = "bert",
    BertModel = "bert",
    DistilBertForQuestionAnswering = "distilbert",
    RobertaForTokenClassification = "roberta",
  }) do
    runtime.it("serves " .. architecture .. " at any batch and length", function()
      local model = small(model_type, { architectures = { architecture } })
      ty.onnx.export_pretrained(model, path)
      for _, shape in ipairs({ { 1, 1 }, { 5, 41 } }) do
        local ids, mask = ty.randint(1, 50, shape), ty.ones(shape):long():tril(3)
        local types = model_type ~= "distilbert" and ty.randint(1, 2, shape) or nil
        local got, wanted =
          runtime.run(path, { ids - 1, mask, types and types - 1 }), { model(ids, mask, types) }
        for i, y in ipairs(got) do
          expect.close(wanted[i], y, 1e-4)
        end
      end
    end)
  end

  for model_type, settings in pairs({
    gpt2 = {},
    llama = { num_key_value_heads = 1 },
    qwen3_moe = {
      num_key_value_heads = 1,
      num_experts = 8,
      num_experts_per_tok = 2,
      moe_intermediate_size = 6,
    },
    gemma3_text = { num_key_value_heads = 1, head_dim = 8, sliding_window = 6, sliding_window_pattern = 2 },
  }) do
    runtime.it("decodes a padded batch of " .. model_type .. " from its cache", function()
      local model = small(model_type, settings)
      ty.onnx.export_pretrained(model, path)
      local ids, mask = ty.randint(1, 50, { 3, 14 }), ty.ones(3, 14):long():triu()
      local positions = mask:cumsum(2):clamp(1)
      local wanted, cache, seen = model(ids, { attention_mask = mask, position_ids = positions }), {}, 0
      for _, layer in ipairs(model:new_cache(3, 1)) do
        table.insert(cache, layer.keys:narrow(3, 1, 0))
        table.insert(cache, layer.values:narrow(3, 1, 0))
      end
      for _, length in ipairs({ 4, 1, 8, 1 }) do
        local function part(x)
          return x:narrow(2, seen + 1, length)
        end
        cache = runtime.run(
          path,
          { part(ids) - 1, mask:narrow(2, 1, seen + length), part(positions) - 1, unpack(cache) }
        )
        local real = part(mask):unsqueeze(3)
        expect.close(part(wanted) * real, table.remove(cache, 1) * real, 1e-4)
        seen = seen + length
      end
      assert.equal(
        "batch, past + length",
        shapes_in(ty.onnx.load(path).outputs)["present.1.key"]:gsub(", %d+", "") .. ""
      )
    end)
  end

  runtime.it("writes a bfloat16 model in float32, and leaves it as it was", function()
    local model = small("bert", { dtype = "bfloat16" })
    ty.onnx.export_pretrained(model, path)
    assert.equal("bfloat16", model:parameters()[1].dtype)
    local ids, ones = ty.randint(1, 50, { 2, 5 }), ty.ones(2, 5):long()
    expect.close(model:float()(ids), runtime.run(path, { ids - 1, ones, ones - 1 })[1], 1e-4)
  end)

  runtime.it("leaves the plain export of a decoder with a mask and packed rows to ty.onnx.export", function()
    local model, rows =
      small("mistral", { num_key_value_heads = 1, sliding_window = 6 }), { "batch", "length" }
    local ids, mask = ty.randint(1, 50, { 3, 14 }), ty.ones(3, 14):long():triu()
    local positions = (ty.range(0, 13) % 9 + 1):expand(3, 14)
    local one = ty.ones(1, 2):long()
    local options = { dynamic_axes = { input1 = rows, attention_mask = rows, position_ids = rows } }
    ty.onnx.export(model, { one, { attention_mask = one, position_ids = one } }, path, options)
    expect.close(
      model(ids, { attention_mask = mask, position_ids = positions }),
      runtime.run(path, { ids, mask, positions })[1],
      1e-4
    )
  end)
end)
