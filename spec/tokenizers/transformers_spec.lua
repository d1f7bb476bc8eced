-- Small tokenizers in the styles of published ones, and those that TYCHO_TEST_MODELS names, against transformers.
local comparison = require("spec.tokenizers.comparison")
local shell = require("spec.support.shell")
local ty = require("tycho")

if not comparison.available() then
  return pending("tokenizers: set TYCHO_PYTHON to an interpreter that has transformers")
end

local function it_agrees(title, source)
  local folder = shell.folder()
  it(title .. " has the ids and text of transformers, also once it is saved", function()
    local tokenizer, seen = ty.tokenizers.from_pretrained(source), comparison.observe(source, 25)
    comparison.check(tokenizer, seen)
    tokenizer:save_pretrained(folder)
    comparison.check(ty.tokenizers.from_pretrained(folder), seen)
    local reopened = comparison.observe(folder, 0)
    comparison.check(tokenizer, reopened)
    assert.same(seen.inputs, reopened.inputs)
    assert.same(seen.inputs, tokenizer.model_input_names)
  end)
end

describe("the style", function()
  local root = shell.folder()
  for _, name in ipairs(comparison.call("write_styles", root)) do
    it_agrees(name, root .. "/" .. name)
  end
end)

describe("the published tokenizer of", function()
  for name in (os.getenv("TYCHO_TEST_MODELS") or ""):gmatch("[^,]+") do
    if ty.tokenizers.from_pretrained(name, { optional = true }) then
      it_agrees(name, name)
    end
  end
end)
