local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local json = require("cjson")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local nn, lora = ty.nn, ty.nn.lora

local LLAMA =
  { model_type = "llama", vocab_size = 50, hidden_size = 16, intermediate_size = 24, num_hidden_layers = 2 }
LLAMA.num_attention_heads, LLAMA.tie_word_embeddings, LLAMA.initializer_range, LLAMA.attention_bias =
  2, true, 0.2, true
local GPT2 = { model_type = "gpt2", vocab_size = 50, n_embd = 16, n_layer = 2, n_head = 2, n_positions = 16 }
GPT2.embd_pdrop, GPT2.attn_pdrop, GPT2.resid_pdrop, GPT2.initializer_range = 0, 0, 0, 0.2
local GEMMA =
  { model_type = "gemma3_text", vocab_size = 50, hidden_size = 16, intermediate_size = 24, head_dim = 8 }
GEMMA.num_hidden_layers, GEMMA.initializer_range = 2, 0.2

ty.manual_seed(1)
local ids = ty.randint(1, 50, { 3, 10 })

local function train(model, steps, compiles)
  local optimizer, losses = ty.optim.AdamW(model:parameters(), { lr = 0.01 }), {}
  local x = ids:to(model:parameters()[1].device)
  local function step()
    optimizer:zero_grad()
    local loss = model:loss(x)
    loss:backward()
    optimizer:step()
    return loss:detach()
  end
  step = compiles and ty.compile(step) or step
  for i = 1, steps do
    losses[i] = step():item()
  end
  return losses
end

-- Trains in peft from the adapter `ours`, saves the result as `theirs`, and runs our own result, `trained`.
local PEFT = [[
import peft, transformers, warnings
warnings.simplefilter("ignore")
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
def opened(adapter):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder + "/base")
    return peft.PeftModel.from_pretrained(base, f"{folder}/{adapter}", is_trainable=True)
x, model, losses = ids - 1, opened("ours").train(), []
trainable = [p for p in model.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(trainable, lr=0.01)
for _ in range(20):
    optimizer.zero_grad()
    loss = model(input_ids=x, labels=x).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
model.save_pretrained(folder + "/theirs")
losses, sum(p.numel() for p in trainable), model(input_ids=x).logits, opened("trained")(input_ids=x).logits
]]

local has_peft = torch.available()
  and torch.eval("import importlib.util; bool(importlib.util.find_spec('peft'))")

devices.each("nn.lora", function(device)
  local with_peft = has_peft and it or pending

  for title, case in pairs({
    ["its defaults"] = { LLAMA, {} },
    ["every linear layer"] = {
      LLAMA,
      { r = 4, lora_alpha = 16, target_modules = "all-linear", bias = "lora_only" },
    },
    ["transposed weights and positions"] = {
      GPT2,
      { r = 2, target_modules = { "c_attn", "mlp.c_proj", "wpe" } },
    },
    ["tied embeddings"] = {
      LLAMA,
      { target_modules = { "embed_tokens", "lm_head", "up_proj" }, use_rslora = true },
    },
    ["modules trained whole"] = {
      LLAMA,
      { modules_to_save = { "lm_head", "norm" }, init_lora_weights = "gaussian" },
    },
    ["scaled embeddings"] = { GEMMA, { target_modules = { "embed_tokens", "o_proj" } } },
    ["chosen layers"] = { LLAMA, { layers_to_transform = { 2 }, layers_pattern = "layers", bias = "all" } },
    ["patterns"] = {
      LLAMA,
      {
        target_modules = [[.*\.\d\.mlp\.(?:up|down)_proj]],
        exclude_modules = { "0.mlp.up_proj" },
        rank_pattern = { down_proj = 3 },
        alpha_pattern = { ["1.mlp.up_.*"] = 1 },
      },
    },
  }) do
    with_peft("trains, saves, loads and merges as peft does, with " .. title, function()
      local folder, x = shell.folder(), ids:to(device)
      ty.manual_seed(2)
      ty.models.from_config(case[1]):save_pretrained(folder .. "/base")
      local function base()
        return (ty.models.from_pretrained(folder .. "/base", { device = device }))
      end
      local model, trainable = lora.add(base(), case[2]):train(), 0
      expect.close(base()(x), model(x), 1e-5)
      for _, parameter in ipairs(model:parameters()) do
        trainable = trainable + (parameter.requires_grad and parameter:numel() or 0)
      end
      lora.save(model, folder .. "/ours")
      local losses = train(model, 20)
      lora.save(model, folder .. "/trained")
      local wanted, count, their_logits, our_logits = torch.eval(PEFT, { folder = folder, ids = ids })
      assert.equal(count, trainable)
      assert.is_true(losses[20] < losses[1] - 0.05)
      expect.close(wanted, losses, 1e-4, "losses")
      expect.close(our_logits, model(x), 1e-4, "our adapter in peft")
      expect.close(their_logits, lora.load(base(), folder .. "/theirs")(x), 1e-4, "peft's adapter")
      lora.merge(model):save_pretrained(folder .. "/merged")
      expect.close(our_logits, ty.models.from_pretrained(folder .. "/merged")(ids), 1e-4, "merged")
    end)
  end

  with_peft("trains a classifier's head too, which peft then has", function()
    local folder, config =
      shell.folder(), { model_type = "bert", vocab_size = 50, hidden_size = 24, num_hidden_layers = 1 }
    config.architectures, config.intermediate_size = { "BertForSequenceClassification" }, 24
    ty.models.from_config(config):save_pretrained(folder .. "/base")
    local model =
      lora.add(ty.models.from_pretrained(folder .. "/base", { device = device }), { task_type = "SEQ_CLS" })
    model(ids:to(device)):sum():backward()
    ty.optim.SGD(model:parameters(), { lr = 0.5 }):step()
    lora.save(model, folder .. "/ours")
    local code = [[
import peft
model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder + "/ours")
model.save_pretrained(folder + "/theirs")
model(input_ids=ids - 1).logits]]
    local wanted = torch.eval(code, { folder = folder, ids = ids })
    expect.close(wanted, model(ids:to(device)), 1e-4)
    expect.close(
      wanted,
      lora.load(ty.models.from_pretrained(folder .. "/base"), folder .. "/theirs")(ids),
      1e-4
    )
    expect.close({ -1.5, -1.5 }, model.classifier.bias)
  end)

  local function adapted(options, dtype)
    ty.manual_seed(3)
    return lora.add(ty.models.from_config(LLAMA, { device = device, dtype = dtype }), options)
  end

  it("trains the same when compiled", function()
    expect.close(train(adapted(), 4), train(adapted(), 4, true), 1e-4)
  end)

  it("keeps float32 adapters on a half-precision model, which it leaves as it was", function()
    local model = adapted({ target_modules = "all-linear" }, "bfloat16")
    local layer = model.model.layers[1].mlp.up_proj
    local weight, losses = layer.weight:clone(), train(model, 10)
    assert.same({ "float32", "bfloat16" }, { layer.lora_A.weight.dtype, model(ids:to(device)).dtype })
    assert.is_true(losses[10] < losses[1] - 0.5)
    expect.close(weight, layer.weight, 0)
    local sum = weight:float() + layer.lora_B.weight:matmul(layer.lora_A.weight)
    expect.close(sum:bfloat16(), lora.merge(model).model.layers[1].mlp.up_proj.weight, 0)
  end)

  it("drops the adapter's inputs only in training", function()
    local model = nn.Sequential(nn.Linear(8, 8)):to(device):eval()
    local x = ty.ones({ 2, 8 }, { device = device })
    local plain = model(x)
    lora.add(model, { target_modules = "all-linear", lora_dropout = 1, init_lora_weights = false })
    expect.close(plain + x:matmul(model[1].lora_B.weight:matmul(model[1].lora_A.weight):t()), model(x))
    expect.close(plain, model:train()(x))
  end)

  it("reaches a generate that was compiled before", function()
    local folder, tuned =
      shell.folder(), adapted({ target_modules = "all-linear", init_lora_weights = false }):eval()
    lora.save(tuned, folder)
    ty.manual_seed(3)
    local model = ty.models.from_config(LLAMA, { device = device }):eval()
    local function text(of)
      return of:generate({ 1, 2, 3 }, { max_new_tokens = 8 })
    end
    assert.are_not.same(text(tuned), text(model))
    assert.same(text(tuned), text(lora.load(model, folder)))
    assert.same(text(tuned), text(lora.merge(model)))
  end)
end)

describe("nn.lora", function()
  local function network(width)
    return nn.Sequential(nn.Linear(4, width or 4), nn.LayerNorm(width or 4))
  end

  local function saved(changes)
    local folder = shell.folder()
    local model = lora.add(network(), { r = 2, target_modules = { "0" }, init_lora_weights = false })
    lora.save(model, folder)
    local config = ty.hub.read_json(folder, "adapter_config.json")
    for name, value in pairs(changes or {}) do
      config[name] = value
    end
    shell.write(folder .. "/adapter_config.json", json.encode(config))
    return folder, model
  end

  it("saves the statistics that batch norm gathered in training", function()
    local folder, base = shell.folder(), nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1))
    local model = lora.add(base:clone(), { target_modules = "all-linear" })
    model(ty.tensor({ { 10 }, { 30 } }))
    lora.save(model, folder)
    expect.close(ty.tensor({ 2 }), lora.load(base, folder)[1].running_mean)
  end)

  it("trains a head in floats, whether the model is quantised before or after", function()
    local options = { target_modules = { "0" }, modules_to_save = { "1" } }
    for _, dtype in ipairs({ "float32", "bfloat16" }) do
      local base = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 2)):to(dtype)
      for _, model in ipairs({
        lora.add(ty.quantize(base:clone(), "q8_0"), options),
        ty.quantize(lora.add(base:clone(), options), "q8_0"),
      }) do
        local x = ty.ones(32):to(dtype)
        model(x):sum():backward()
        assert.same({ "q8_0", dtype }, { model[1].weight.dtype, model[2].weight.dtype })
        expect.close(base[2].weight:float(), model[2].weight:float(), 0.01)
        expect.close(model[1](x), model[2].weight.grad[1], 0)
      end
    end
  end)

  it("does not merge into a weight that the next call would overwrite", function()
    local model =
      lora.add(nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4))), { target_modules = "all-linear" })
    expect.error(function()
      lora.merge(model)
    end, "remove the weight norm")
    nn.utils.remove_weight_norm(model[1].base_layer)
    assert.equal("Linear", lora.merge(model)[1].class_name)
  end)

  it("loads into the adapters that an optimiser already holds", function()
    local folder, source = saved()
    local model = lora.add(network(), { r = 2, target_modules = "all-linear" })
    local held = model[1].lora_B.weight
    lora.load(model, folder)
    expect.close(source[1].lora_B.weight, held, 0)
    expect.error(function()
      lora.load(model, (saved({ lora_alpha = 3 })))
    end, "scales 0 by 1.5")
  end)

  it("saves other parameters that are trained, also after loading them", function()
    local folder, model = saved()
    model[2].weight:requires_grad_():detach():fill_(5)
    lora.save(model, folder)
    lora.save(lora.load(network(), folder), folder)
    expect.close({ 5, 5, 5, 5 }, lora.load(network(), folder)[2].weight)
  end)

  it("refuses an adapter by cause, and leaves the model as it was", function()
    for reason, changes in pairs({
      ["not supported: use_dora"] = { use_dora = true },
      ["not supported: from_the_future"] = { from_the_future = { 1 }, left_off = false },
      ['init_lora_weights = "pissa"'] = { init_lora_weights = "pissa" },
      ['peft_type must be "LORA"'] = { peft_type = "IA3" },
      ["0.lora_A.weight is float32[2, 4], but the model needs float32[3, 4]"] = { r = 3 },
      ["r must be the rank"] = { r = 1e9 },
      ["1.bias is missing"] = { modules_to_save = { "1" } },
      ["chooses no layer"] = { target_modules = { "q_proj" } },
    }) do
      local model = network()
      expect.error(function()
        lora.load(model, (saved(changes)))
      end, reason)
      assert.equal(tostring(network()), tostring(model))
      assert.is_true(model[1].weight.requires_grad)
    end
  end)

  it("says what is wrong with its arguments", function()
    for reason, options in pairs({
      ["name the layers"] = {},
      ["1 is a LayerNorm"] = { target_modules = { "0", "1" } },
      ["r must be a positive integer"] = { r = 0 },
      ["is not a regular expression"] = { target_modules = "(" },
      ['unknown option "use_dora"'] = { use_dora = true },
    }) do
      expect.error(function()
        lora.add(network(), options)
      end, reason)
    end
    expect.error(function()
      lora.merge(network())
    end, "has no adapters")
    expect.error(function()
      lora.add(select(2, saved()), { target_modules = "all-linear" })
    end, "has adapters already")
  end)
end)
