local expect = require("spec.support.expect")
local json = require("cjson")
local samples = require("spec.tokenizers.samples")
local shell = require("spec.support.shell")
local ty = require("tycho")

local root, count = shell.folder(), 0

local function folder_of(files)
  count = count + 1
  local folder = root .. "/" .. count
  for name, content in pairs(files) do
    require("tycho.files.output").make_folder((folder .. "/" .. name):match("^(.*)/"))
    shell.write(folder .. "/" .. name, type(content) == "table" and json.encode(content) or content)
  end
  return folder
end

local function open(files, options)
  return ty.tokenizers.from_pretrained(folder_of(files), options)
end

describe("a folder", function()
  it("with only vocab.txt is BERT's, whatever its line ends", function()
    for _, ending in ipairs({ "\n", "\r\n", "\r" }) do
      local tokenizer = open({ ["vocab.txt"] = "\239\187\191" .. table.concat(samples.WORDS, ending) })
      assert.same({ 3, 9, 10, 11, 4 }, tokenizer:encode("Undo."))
      assert.same({ 1, 11 }, { tokenizer.pad_token_id, tokenizer:size() })
    end
  end)

  it("with only vocab.json and merges.txt is GPT-2's, with the tokens that older files add", function()
    local tokenizer = open({
      ["vocab.json"] = samples.byte_level().model.vocab,
      ["merges.txt"] = "#version: 0.2\rh e \r\n\nl l",
      ["added_tokens.json"] = { ["<pad>"] = 260, ["<x> é"] = 261 },
      ["special_tokens_map.json"] = { pad_token = { content = "<pad>" } },
      ["tokenizer_config.json"] = { add_bos_token = true },
    })
    local ids = tokenizer:encode("hell<x> é<pad>")
    assert.same({ 263, 257, 260, 262, 261 }, ids)
    assert.equal("hell<x> é", tokenizer:decode(ids, { skip_special_tokens = true }))
  end)

  it("without a tokenizer gives nil or an error", function()
    assert.is_nil(open({ ["config.json"] = "{}" }, { optional = true }))
    for name, wanted in pairs({
      ["config.json"] = "has no tokenizer.json",
      ["tokenizer.model"] = "SentencePiece",
      ["vocab.json"] = "no merges.txt",
    }) do
      expect.error(function()
        open({ [name] = "{}" })
      end, wanted)
    end
  end)

  it("follows its class's settings, or tokenizer.json's on request or when it has none", function()
    local files = {
      ["tokenizer.json"] = samples.byte_level({
        pre_tokenizer = { type = "ByteLevel", add_prefix_space = true },
      }),
      ["config.json"] = { model_type = "gpt2" },
    }
    assert.same({ 259 }, open(files):encode("the"))
    files["tokenizer_config.json"] = "{}"
    assert.same({ 117, 257 }, open(files):encode("the"))
    assert.same({ 259 }, open(files, { tokenizer_class = "PreTrainedTokenizerFast" }):encode("the"))
  end)

  it("may name Whisper's language in English", function()
    local added = {}
    for i, name in ipairs({ "endoftext", "startoftranscript", "fr", "notimestamps", "0.50" }) do
      added[i] = { id = 259 + i, content = ("<|%s|>"):format(name) }
    end
    local config = { tokenizer_class = "WhisperTokenizer", language = "French" }
    local tokenizer = ty.tokenizers.new(samples.byte_level({ added_tokens = added }), config)
    assert.same({ 262, 263, 264, 98, 261 }, tokenizer:encode("a"))
    assert.equal("a", tokenizer:decode({ 265, 98 }))
  end)

  it("of wav2vec 2.0 spells letter by letter, and decodes frames", function()
    local vocab = { ["<pad>"] = 0, ["<s>"] = 1, ["</s>"] = 2, ["<unk>"] = 3, ["|"] = 4, A = 5, B = 6 }
    local tokenizer = open({ ["vocab.json"] = vocab, ["config.json"] = { model_type = "wav2vec2" } })
    assert.same({ 6, 7, 5, 4 }, tokenizer:encode("AB c"))
    assert.equal("AA B", tokenizer:decode({ 5, 6, 6, 1, 6, 5, 7, 5 }))
  end)

  it("has its chat templates in files or in its settings", function()
    local files =
      { ["tokenizer.json"] = samples.unigram(), ["tokenizer_config.json"] = { chat_template = "old" } }
    assert.equal("old", open(files).chat_template)
    files["tokenizer_config.json"].chat_template = { { name = "default", template = "listed" } }
    assert.same({ default = "listed" }, open(files).chat_template)
    files["chat_template.jinja"] = "new"
    assert.equal("new", open(files).chat_template)
    files["additional_chat_templates/rag.jinja"] = "other"
    assert.same({ default = "new", rag = "other" }, open(files).chat_template)
  end)

  it("that was saved has what was changed", function()
    local config = { tokenizer_class = "GPT2Tokenizer", model_max_length = 1e30 }
    local tokenizer, path = ty.tokenizers.new(samples.byte_level(), config), root .. "/new/folder"
    tokenizer:add_tokens({ { content = '<"\\\0/>', lstrip = true } })
    tokenizer.pad_token, tokenizer.bos_token, tokenizer.padding_side = "he", nil, "left"
    tokenizer.chat_template = { default = "a", tool_use = "b" }
    tokenizer:save_pretrained(path)
    local saved = ty.tokenizers.from_pretrained(path)
    assert.same({ 260, 262 }, saved:encode('ll <"\\\0/>'))
    for _, name in ipairs({ "special_tokens_map", "padding_side", "chat_template", "model_max_length" }) do
      assert.same(tokenizer[name], saved[name])
    end
  end)
end)

describe("the JSON of a vocabulary", function()
  it("may have escapes, any spacing, and its merges first", function()
    local tokenizer = ty.tokenizers.new(
      [[ {"note": {"model": "}", "vocab": [1]}, "model": {"merges": [ ["\"", "]"],
      "\ud83c\udf89 \u00e9" ], "vocab": {"\"" : 0, "]":1 , "\"]": 2.0, "🎉": 3, "é": 4, "🎉é": 5e0, "\\\/\n": 6}}}]]
    )
    assert.same({ 3, 6 }, tokenizer:encode('"]🎉é'))
    assert.equal("\\/\n", tokenizer:convert_ids_to_tokens(7))
  end)

  it("stays out of Lua's heap", function()
    local entries = {}
    for i = 1, 50000 do
      entries[i] = ('["%x", -1.5]'):format(i)
    end
    local text = ('{"model": {"type": "Unigram", "vocab": [%s]}}'):format(table.concat(entries, ","))
    collectgarbage()
    local before = collectgarbage("count")
    local tokenizer = ty.tokenizers.new(text)
    collectgarbage()
    assert.is_true(collectgarbage("count") - before < 200)
    assert.same({ 0xc350 }, tokenizer:encode("c350"))
    assert.equal(50000, #entries)
  end)
end)

describe("tokenizer.json is refused, by name and cause, for", function()
  local function sequence(part, length)
    local parts = {}
    for i = 1, length do
      parts[i] = part
    end
    return { type = "Sequence", normalizers = parts, decoders = parts }
  end
  local function splitting(pattern)
    return { pre_tokenizer = { type = "Split", pattern = { Regex = pattern }, behavior = "Isolated" } }
  end
  local doubling = { type = "Replace", pattern = { String = "a" }, content = "aa" }

  for cause, content in pairs({
    ['the normalizer "Rot13"'] = { normalizer = sequence({ type = "Rot13" }, 1) },
    ['the pre_tokenizer "UnicodeScripts"'] = { pre_tokenizer = { type = "UnicodeScripts" } },
    ['the post_processor "Other"'] = { post_processor = { type = "Other" } },
    ['the decoder "Other"'] = { decoder = { type = "Other" } },
    ['the model "Other"'] = { model = { type = "Other" } },
    dropout = { model = { type = "BPE", dropout = 0.1 } },
    ["lstrip must be a boolean"] = { added_tokens = { { id = 1, content = "a", lstrip = "no" } } },
    ["cannot read the pattern"] = splitting("(a"),
    ["&& between brackets"] = splitting("[a-z&&b]"),
    ["precompiled_charsmap is damaged"] = {
      normalizer = { type = "Precompiled", precompiled_charsmap = "/////wAA" },
    },
    ["the limit is 64"] = { normalizer = sequence(doubling, 65) },
    ["times as long"] = { decoder = sequence(doubling, 16) },
    ["unk_id"] = { model = { type = "Unigram", unk_id = 1, vocab = { { "a", 0 } } } },
    ["an integer from 0 to"] = '{"model": {"vocab": {"a": 4000000000}}}',
    ["a token has 5000 bytes"] = ('{"model": {"vocab": {"%s": 0}}}'):format(("a"):rep(5000)),
    ["a token is not UTF-8"] = [[{"model": {"vocab": {"\ud800": 0}}}]],
    ["entry 2 of the vocabulary"] = '{"model": {"vocab": {"a": 0, "b": null}}}',
    ["the vocabulary lacks"] = '{"model": {"vocab": {"a": 0}, "merges": ["a a"]}}',
    ["entry 1 of the merges"] = '{"model": {"vocab": {"a": 0}, "merges": ["a"]}}',
    ["not a JSON object"] = '{"model": {"vocab": {"a": 0}, "merges": ["a',
    ["model is missing"] = "{}",
  }) do
    it(cause, function()
      local file = type(content) == "table" and samples.unigram(content) or content
      expect.error(function()
        open({ ["tokenizer.json"] = file })
      end, "/tokenizer.json", cause)
    end)
  end

  it("a text that its steps blow up, or its pattern cannot finish", function()
    expect.error(function()
      ty.tokenizers.new(samples.unigram({ normalizer = sequence(doubling, 60) })):encode("a")
    end, "too long")
    expect.error(function()
      ty.tokenizers.new(samples.unigram(splitting("(a|aa)+$"))):encode(("a"):rep(80) .. "b")
    end, "too costly")
  end)
end)
