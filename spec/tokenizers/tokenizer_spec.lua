local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local samples = require("spec.tokenizers.samples")
local ty = require("tycho")

local new = ty.tokenizers.new
local BROKEN = "\239\191\189"

local function pieces_of(tokenizer, ids, options)
  local text_of, pieces = tokenizer:stream(options), {}
  for i = 1, #ids + 1 do
    pieces[i] = text_of(ids[i])
  end
  return pieces
end

describe("encode", function()
  it("merges by rank, within words", function()
    local tokenizer = new(samples.byte_level())
    assert.same({ 257, 260, 112, 259 }, tokenizer:encode("hello the"))
    assert.same({ 260, 260, 109, 257 }, tokenizer:encode("lllllhe"))
    assert.same({}, tokenizer:encode(""))
  end)

  it("takes the longest pieces, or else the whole word as unknown", function()
    assert.same({ 3, 9, 10, 11, 2, 6, 4 }, new(samples.word_piece()):encode("ÚNDO. undone a"))
  end)

  it("finds the path with the best score, and joins unknown characters", function()
    assert.same({ 2, 6, 1, 5 }, new(samples.unigram()):encode("abcxyａb"))
  end)

  it("keeps every character through NFC, and orders a long run of marks", function()
    local tokenizer = new(samples.byte_level({ normalizer = { type = "NFC" } }))
    local function normal(text)
      return tokenizer:decode(tokenizer:encode(text))
    end
    assert.equal("가\u{11A7}é", normal("\u{1100}\u{1161}\u{11A7}e\u{301}"))
    assert.equal(
      "x" .. ("\u{316}"):rep(50000) .. ("\u{301}"):rep(50000),
      normal("x" .. ("\u{301}\u{316}"):rep(50000))
    )
  end)

  it("takes a megabyte of one letter, of spaces, or with no spaces", function()
    local tokenizer = new(samples.byte_level())
    assert.equal(500000, #tokenizer:encode(("l"):rep(1e6)))
    assert.equal(1e6, #tokenizer:encode((" "):rep(1e6)))
    assert.equal(500000, #tokenizer:encode(("hell"):rep(250000)))
    assert.equal(500000, #new(samples.unigram()):encode(("ab"):rep(500000)))
  end)

  it("matches a repeated group longer than the stack of PCRE2's compiled code", function()
    local cutter = { type = "Split", pattern = { Regex = "(?:a|b)+" }, behavior = "Removed" }
    assert.same({ 4 }, new(samples.unigram({ pre_tokenizer = cutter })):encode(("ab"):rep(20000) .. "c"))
  end)

  it("names the first byte that is not UTF-8", function()
    for _, text in ipairs({ "caf\233 au lait", "caf\237\160\128", "caf\192\128", "caf\240\159" }) do
      expect.error(function()
        new(samples.word_piece()):encode(text)
      end, "not UTF-8 at byte 4")
    end
  end)

  it("cuts at max_length, from either side, or at the model's limit", function()
    local tokenizer = new(samples.word_piece(), { model_max_length = 3 })
    assert.same({ 3, 6, 7, 8, 4 }, tokenizer:encode("a b c"))
    assert.same({ 3, 6, 4 }, tokenizer:encode("a b c", { truncation = true }))
    assert.same({ 3, 7, 8, 4 }, tokenizer:encode("a b c", { max_length = 4, truncation_side = "left" }))
    local options = { text_pair = "c b a", max_length = 6, truncation = "only_second" }
    assert.same({ 3, 6, 7, 4, 8, 4 }, tokenizer:encode("a b", options))
    expect.error(function()
      tokenizer:encode("a b c", options)
    end, "only_second", "too long")
    expect.error(function()
      tokenizer:encode("a", { max_length = 1 })
    end, "at least 2")
  end)

  it("names a wrong argument", function()
    local tokenizer = new(samples.word_piece())
    for wanted, call in pairs({
      ["text must be a string"] = { tokenizer.encode, tokenizer, { "a" } },
      ['did you mean "max_length"'] = { tokenizer.encode, tokenizer, "a", { max_len = 3 } },
      ["needs a colon"] = { tokenizer.encode, "a" },
      ["0 is not an id from 1 to 11"] = { tokenizer.decode, tokenizer, { 0 } },
      ["one dimension"] = { tokenizer.decode, tokenizer, ty.ones(2, 2) },
      ["as long as the texts"] = { tokenizer.batch, tokenizer, { "a" }, { text_pair = {} } },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, wanted)
    end
  end)
end)

describe("an added token", function()
  local function ids_with(flags, text, options)
    flags.id, flags.content = 260, flags.content or "<m>"
    local description = samples.byte_level({ added_tokens = { flags }, normalizer = { type = "Lowercase" } })
    return new(description):encode(text, options)
  end

  it("takes the white space that its flags say", function()
    assert.same({ 98, 33, 261, 33, 99 }, ids_with({}, "a <m> b"))
    assert.same({ 98, 261, 33, 99 }, ids_with({ lstrip = true }, "a \u{A0}\n<m> b"))
    assert.same({ 98, 33, 261, 99 }, ids_with({ rstrip = true }, "a <m>\t b"))
  end)

  it("can ask to be a whole word", function()
    assert.same(
      { 261, 33, 98, 121, 122, 33, 121, 122, 196, 170 },
      ids_with({ content = "xy", single_word = true }, "xy axy xyé")
    )
  end)

  it("is looked for before or after the normaliser", function()
    assert.same({ 261 }, ids_with({ normalized = true }, "<M>"))
    assert.same({ 61, 110, 63 }, ids_with({ normalized = false }, "<M>"))
  end)

  it("is plain text on request, if it is special", function()
    assert.same({ 61, 110, 63 }, ids_with({ special = true }, "<m>", { split_special_tokens = true }))
    assert.same({ 261 }, ids_with({}, "<m>", { split_special_tokens = true }))
  end)

  it("takes the next id, unless the vocabulary leaves a gap for it", function()
    for last, wanted in pairs({ [1] = { 3, 2 }, [9] = { 6, 10 } }) do
      local description = { model = { vocab = { a = 0, b = last }, merges = {} } }
      description.added_tokens = { { id = 5, content = "<m>" } }
      assert.same(wanted, new(description):encode("<m>b"))
    end
  end)

  it("can be added later, all or none", function()
    local tokenizer = new(samples.byte_level())
    expect.error(function()
      tokenizer:add_tokens({ "<a>", "\255" })
    end, "not UTF-8")
    assert.equal(2, tokenizer:add_tokens({ "<pad>", "he", "<pad>s" }, { special_tokens = true }))
    assert.same({ 262, 261, 98 }, tokenizer:encode("<pad>s<pad>a"))
    assert.equal("a", tokenizer:decode({ 262, 257, 98 }, { skip_special_tokens = true }))
    assert.equal(262, tokenizer:size())
  end)
end)

describe("the field of a special token", function()
  it("and that of its id follow each other", function()
    local tokenizer = new(samples.word_piece(), { eos_token = "[SEP]" })
    assert.is_nil(tokenizer.pad_token_id)
    tokenizer.pad_token = tokenizer.eos_token
    assert.equal(4, tokenizer.pad_token_id)
    tokenizer.pad_token_id = 1
    assert.same({ eos_token = "[SEP]", pad_token = "[PAD]" }, tokenizer.special_tokens_map)
  end)
end)

describe("decode and stream", function()
  it("give whole characters as soon as they are complete", function()
    local bytes, fallback = new(samples.byte_level()), new(samples.byte_fallback())
    assert.same({ "", "", "", "🎉", "a", "" }, pieces_of(bytes, bytes:encode("🎉a")))
    assert.same({ "a", "", "é", "", "é", " a", "" }, pieces_of(fallback, fallback:encode("aéé a")))
  end)

  it("mark a broken character, or keep its bytes", function()
    local tokenizer, ids = new(samples.byte_level()), { 0xF0 + 1, 0x9F + 1, 98, 0xFF + 1, 0xC3 + 1 }
    assert.equal(BROKEN .. "a" .. BROKEN .. BROKEN, tokenizer:decode(ids))
    assert.same({ "", "", BROKEN .. "a", BROKEN, "", BROKEN }, pieces_of(tokenizer, ids))
    assert.equal("\240\159a\255\195", tokenizer:decode(ids, { errors = "keep" }))
  end)

  it("agree on any ids", function()
    local random = require("spec.fuzz.mutate").random(1)
    for style, options in pairs({
      byte_level = { clean_up_tokenization_spaces = true },
      byte_fallback = { errors = "keep" },
      word_piece = {},
    }) do
      local tokenizer = new(samples[style]())
      local likely = tokenizer:encode("é日🎉 ' n't a . ' 's")
      for _ = 1, 200 do
        local ids = {}
        for i = 1, random(12) do
          ids[i] = random(4) == 1 and random(tokenizer:size() + 2) or likely[random(#likely)]
        end
        assert.equal(tokenizer:decode(ids, options), table.concat(pieces_of(tokenizer, ids, options)))
      end
    end
  end)

  it("start afresh after the end", function()
    local text_of = new(samples.byte_fallback()):stream()
    assert.same({ "a", " a", "", "a" }, { text_of(259), text_of(259), text_of(), text_of(259) })
  end)

  it("pass over ids that only the model has", function()
    assert.equal("a b", new(samples.word_piece()):decode(ty.tensor({ 6, 99, 7 }, { dtype = "int64" })))
  end)
end)

describe("batch", function()
  local tokenizer = new(samples.word_piece(), { pad_token = "[PAD]" })

  devices.each("pads pairs, and says which text each id is from", function(device)
    local ids, mask, types = tokenizer:batch({ { "a", "b" }, "c" }, { device = device })
    assert.same(
      { "int64", "bool", ty.zeros(1, { device = device }).device },
      { ids.dtype, mask.dtype, types.device }
    )
    assert.same({ { 3, 6, 4, 7, 4 }, { 3, 8, 4, 1, 1 } }, ids:totable())
    assert.same({ true, true, true, false, false }, mask[2]:totable())
    assert.same({ { 1, 1, 1, 2, 2 }, { 1, 1, 1, 1, 1 } }, types:totable())
  end)

  it("pads on the left, to a length, with the end token if there is no other", function()
    local options = { padding_side = "left", padding = "max_length", max_length = 3, pad_to_multiple_of = 2 }
    local ids = new(samples.byte_level(), { eos_token = "<e>" }):batch({ "a", "" }, options)
    assert.same({ { 261, 261, 261, 98 }, { 261, 261, 261, 261 } }, ids:totable())
  end)

  it("takes no texts", function()
    assert.same({ 0, 0 }, tokenizer:batch({}).shape)
  end)

  it("runs in a loader's workers", function()
    local texts = { "a b", "undo", "c", "b" }
    local set = {
      size = function()
        return #texts
      end,
      get = function(_, i)
        return texts[i]
      end,
    }
    local function collate(batch)
      local ids = tokenizer:batch(batch)
      return ids, tokenizer:decode(ids[2])
    end
    local seen = {}
    for ids, text in ty.data.Loader(set, { batch_size = 2, collate = collate, workers = 2 }):iter() do
      seen[#seen + 1] = { ids[1]:totable(), text }
    end
    assert.same({ { { 3, 6, 7, 4 }, "[CLS] undo [SEP]" }, { { 3, 8, 4 }, "[CLS] b [SEP]" } }, seen)
  end)
end)
