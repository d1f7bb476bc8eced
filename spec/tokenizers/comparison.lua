-- Compares a tokenizer with what reference.py saw transformers do.
local assert = require("luassert")
local json = require("cjson")
local torch = require("spec.support.torch")

local comparison = {}

local PRELUDE = "import runpy\nif 'tokenizers' not in kept: kept['tokenizers'] = runpy.run_path(script)\n"

function comparison.available()
  return torch.available()
    and torch.eval("import importlib.util; bool(importlib.util.find_spec('transformers'))")
end

function comparison.call(name, ...)
  local variables = { script = "spec/tokenizers/reference.py", name = name, arguments = { ... } }
  return torch.eval(PRELUDE .. "kept['tokenizers'][name](*arguments)", variables)
end

function comparison.observe(source, random_texts)
  return json.decode(comparison.call("observe", source, random_texts))
end

local function streamed(tokenizer, ids, options)
  local text_of, pieces = tokenizer:stream(options), {}
  for i = 1, #ids + 1 do
    pieces[i] = text_of(ids[i])
    assert(require("tycho.native").is_utf8(pieces[i]), "a piece is no whole characters")
  end
  return table.concat(pieces)
end

local function same(wanted, got, what, given)
  if type(wanted) == "table" then
    wanted, got = table.concat(wanted, " "), table.concat(got, " ")
  end
  if wanted ~= got then
    error(("%s of %s:\nwanted %q\n   got %q"):format(what, json.encode(given), wanted, got), 2)
  end
end

function comparison.check(tokenizer, seen)
  assert.equal(seen.size, tokenizer:size())
  for name, value in pairs(seen.fields) do
    assert.same(value, tokenizer[name])
  end
  for i, text in ipairs(seen.texts) do
    same(seen.ids[i], tokenizer:encode(text), "the ids", text)
    same(seen.bare[i], tokenizer:encode(text, { add_special_tokens = false }), "the bare ids", text)
    same(seen.split[i], tokenizer:encode(text, { split_special_tokens = true }), "the split ids", text)
  end
  local falls_back = tokenizer:convert_tokens_to_ids("<0xFF>")
  for i, ids in ipairs(seen.lists) do
    for name, options in pairs({ decoded = {}, skipped = { skip_special_tokens = true } }) do
      same(seen[name][i], tokenizer:decode(ids, options), name .. " text", ids)
      if i <= #seen.texts or not falls_back then -- a stream has given the start of a run of bytes that then breaks
        same(seen[name][i], streamed(tokenizer, ids, options), name .. " stream", ids)
      end
    end
  end
  for _, batch in ipairs(seen.batches) do
    local ids, mask, types = tokenizer:batch({ unpack(seen.texts, 3, 14) }, batch.options)
    assert.same({ batch.ids, batch.mask, batch.types }, { ids:totable(), mask:totable(), types:totable() })
  end
end

return comparison
