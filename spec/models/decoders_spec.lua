-- Each family and setting against transformers, on small random models that it saved.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

if
  not (
    torch.available() and torch.eval("import importlib.util; bool(importlib.util.find_spec('transformers'))")
  )
then
  return pending("the decoders: no transformers; set TYCHO_PYTHON to an interpreter that has it")
end

local names = torch.eval([[
import runpy, types
kept["small"] = types.SimpleNamespace(**runpy.run_path("spec/models/small_decoders.py"))
list(kept["small"].CONFIGS)
]])

ty.manual_seed(1)
local ids, mask = ty.randint(1, 96, { 3, 20 }), ty.ones(3, 20):bool()
mask[1]:narrow(1, 1, 6):zero_()
mask[2]:narrow(1, 16, 5):zero_()
mask[3]:index_fill_(1, ty.tensor({ 3, 4, 9, 15 }):long(), false)
local positions = ty.stack({ ty.range(0, 19) % 7 + 1, ty.range(1, 20), ty.range(0, 19) % 19 + 1 })

local function sorted_keys(fields)
  local keys = {}
  for key in pairs(fields) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

for _, name in ipairs(names) do
  local folder, wanted = shell.folder(), nil
  local function reference()
    wanted = wanted
      or torch.eval(
        'kept["small"].results(kept["small"].write(name, folder), ids, mask, positions)',
        { name = name, folder = folder, ids = ids, mask = mask, positions = positions }
      )
    return wanted
  end

  devices.each(name, function(device)
    local model, x
    lazy_setup(function()
      reference()
      model, x = ty.models.from_pretrained(folder, { device = device }), ids:to(device)
    end)

    it("has the keys and logits of transformers, on plain, padded and packed batches", function()
      assert.same(wanted.keys, sorted_keys(model:state_dict()))
      expect.close(wanted.logits, model(x), 1e-4)
      expect.close(wanted.packed, model(x, { position_ids = positions:to(device) }), 1e-4)
      expect.close(wanted.padded, model(x, { attention_mask = mask:to(device) }), 1e-4)
    end)

    it("has its loss and gradient", function()
      local loss = model:loss(x, { attention_mask = mask:to(device) })
      loss:backward()
      expect.close(wanted.loss, loss, 1e-5)
      expect.close(wanted.grad, model:parameters()[1].grad, 1e-4)
    end)

    if name == "qwen3_moe" then
      it("has them compiled too, whichever experts are chosen", function()
        local first = model:parameters()[1]
        local step = ty.compile(function(tokens, real)
          local loss = model:loss(tokens, { attention_mask = real })
          return loss:detach(), ty.grad(loss, { first })[1]
        end)
        step(x:flip(2), mask:to(device))
        local loss, grad = step(x, mask:to(device))
        expect.close(wanted.loss, loss, 1e-5)
        expect.close(wanted.grad, grad, 1e-4)
        assert.equal(1, step:recording_count())
      end)
    end

    it("writes its greedy text, alone and in a batch", function()
      local prompt, greedy = ids[1]:narrow(1, 1, 5):totable(), { max_new_tokens = 14 }
      assert.same(wanted.greedy, model:generate(prompt, greedy))
      assert.same(wanted.greedy, model:generate({ { 7, 8 }, prompt }, greedy)[2])
    end)
  end)

  describe(name, function()
    it("opens in transformers after save_pretrained, from either spelling of its settings", function()
      local logits = reference().logits
      for _, config in ipairs({ "config.json", "older.json" }) do
        local copy = shell.folder()
        shell.write(folder .. "/config.json", shell.read(folder .. "/" .. config))
        local model = ty.models.from_pretrained(folder)
        expect.close(logits, model(ids), 1e-4)
        model:save_pretrained(copy, { max_shard_size = config == "older.json" and 3e4 or nil })
        expect.close(
          logits,
          torch.eval('kept["small"].reopened_logits(copy, ids)', { copy = copy, ids = ids }),
          1e-5
        )
      end
    end)
  end)
end

describe("a Gemma 3 that also reads images", function()
  it("opens and is saved as its text model", function()
    local folder, copy = shell.folder(), shell.folder()
    local logits =
      torch.eval('kept["small"].write_gemma_with_images(folder, ids)', { folder = folder, ids = ids })
    local model = ty.models.from_pretrained(folder)
    expect.close(logits, model(ids), 1e-4)
    model:save_pretrained(copy)
    expect.close(
      logits,
      torch.eval('kept["small"].reopened_logits(copy, ids)', { copy = copy, ids = ids }),
      1e-5
    )
  end)
end)

describe("a folder in PyTorch's format", function()
  it("opens, with both names of a tied weight in it", function()
    local folder = shell.folder()
    local code = [[
model = kept["small"].write("llama with biases, tied", folder)
torch.save(model.state_dict(), folder + "/pytorch_model.bin")
model(ids - 1).logits
]]
    local logits = torch.eval(code, { folder = folder, ids = ids })
    assert(os.remove(folder .. "/model.safetensors"))
    expect.close(logits, ty.models.from_pretrained(folder)(ids), 1e-4)
  end)
end)
