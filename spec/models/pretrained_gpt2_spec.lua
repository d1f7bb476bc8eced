-- Published models against transformers. TYCHO_TEST_MODELS lists their names, since they must be downloaded.
local devices = require("spec.support.devices")
local torch = require("spec.support.torch")
local ty = require("tycho")

local texts = {
  "Hello, world! It's 2 o'clock; we'll see what they'd've DON'T done.",
  "Cr\195\168me br\195\187l\195\169e, nai\204\136ve \195\159",
  " \230\151\165\230\156\172\232\170\158 \217\163\194\178\194\189",
  "\240\159\145\169\226\128\141\240\159\146\187 ok \240\159\142\137\240\159\142\137<|endoftext|> next",
  "  two  spaces\t\ttabs \n\n\r\n end   \194\160x\226\128\131 y\194\133 \225\160\142z \28 \227\128\128 ",
  ("thequickbrownfoxaaaaaaaaa"):rep(4) .. ("="):rep(77) .. ("0123456789"):rep(3) .. ("\n"):rep(5),
}

local names = os.getenv("TYCHO_TEST_MODELS") or ""
if not names:find("gpt2") then
  return pending("pretrained GPT-2: set TYCHO_TEST_MODELS, as to distilbert/distilgpt2")
end

for name in names:gmatch("[^,]*gpt2[^,]*") do
  local model, tokenizer = ty.models.gpt2.from_pretrained(name)

  torch.it(name .. " has the ids of transformers, plus one", function()
    local wanted = torch.eval(
      "import transformers\nencode = transformers.AutoTokenizer.from_pretrained(name).encode\n"
        .. "[[i + 1 for i in encode(text)] for text in texts]",
      { name = name, texts = texts }
    )
    for i, text in ipairs(texts) do
      assert.same(wanted[i], tokenizer:encode(text))
      assert.equal(text, tokenizer:decode(wanted[i]))
    end
  end)

  devices.each(name, function(device)
    torch.it("has the logits of transformers", function()
      local ids = ty.tensor({ tokenizer:encode(table.concat(texts)) }, { dtype = "int64" })
      local wanted = torch.eval(
        "import transformers\ntransformers.AutoModelForCausalLM.from_pretrained(name)(ids - 1).logits",
        { name = name, ids = ids }
      )
      local got = ty.no_grad(function()
        return model:to(device)(ids:to(device)):to("cpu")
      end)
      assert.near(0, (got - wanted):abs():amax():item(), 1e-3)
    end)
  end)
end
