-- Published decoders against transformers. TYCHO_TEST_MODELS lists their names, since they must be downloaded.
local devices = require("spec.support.devices")
local torch = require("spec.support.torch")
local ty = require("tycho")

local names = {}
for name in (os.getenv("TYCHO_TEST_MODELS") or ""):gmatch("[^,]+") do
  names[#names + 1] = (name:find("gpt2") or name:find("SmolLM") or name:find("Qwen")) and name or nil
end
if #names == 0 then
  return pending("pretrained decoders: set TYCHO_TEST_MODELS, as to HuggingFaceTB/SmolLM2-135M-Instruct")
end

local reference = [[
import transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
more = model.generate(ids - 1, do_sample=False, max_new_tokens=24, min_new_tokens=24)[0, ids.shape[1] :] + 1
model(ids - 1).logits, more.tolist()
]]

for _, name in ipairs(names) do
  devices.each(name, function(device)
    torch.it("has the logits and the greedy text of transformers", function()
      local model, tokenizer = ty.models.from_pretrained(name, { dtype = "float32", device = device })
      local prompt =
        tokenizer:encode('In 1815 the keeper of the lighthouse at Cr\195\168ve-C\197\147ur wrote:\n\n  "The')
      local ids = ty.tensor({ prompt }, { dtype = "int64" })
      local logits, greedy = torch.eval(reference, { name = name, ids = ids })
      assert.near(0, (ty.no_grad(model, ids:to(device)):cpu() - logits):abs():max():item(), 1e-3)
      assert.same(
        greedy,
        model:generate(prompt, { do_sample = false, max_new_tokens = 24, min_new_tokens = 24 })
      )
    end)
  end)
end
