local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_gpt2")
local torch = require("spec.support.torch")
local ty = require("tycho")

local gpt2 = ty.models.gpt2

local reference = [=[
def norm(x, name): return F.layer_norm(x, x.shape[-1:], w[name + ".weight"], w[name + ".bias"])
def project(x, name): return x @ w[name + ".weight"] + w[name + ".bias"]
x = w["wte.weight"][ids - 1] + w["wpe.weight"][: ids.shape[1]]
for h in ("h.0.", "h.1."):
    packed = project(norm(x, h + "ln_1"), h + "attn.c_attn")
    q, k, v = (t.unflatten(2, (2, 16)).transpose(1, 2) for t in packed.chunk(3, 2))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + project(y.transpose(1, 2).flatten(2), h + "attn.c_proj")
    x = x + project(F.gelu(project(norm(x, h + "ln_2"), h + "mlp.c_fc"), approximate="tanh"), h + "mlp.c_proj")
norm(x, "ln_f") @ w["wte.weight"].T
]=]

devices.each("GPT-2", function(device)
  local folder = shell.folder()
  local saved = tiny.write(folder)
  local model = gpt2.from_pretrained(folder):to(device)

  local function likeliest_after(tokens)
    return model(ty.tensor({ tokens }, { dtype = "int64", device = device }))[{ 1, -1 }]:argmax():item()
  end

  torch.it("loads a folder and computes what its equations say", function()
    local ids = ty.randint(1, 262, { 2, 9 })
    assert.is_false(model.training)
    expect.close(torch.eval(reference, { w = saved:state_dict(), ids = ids }), model(ids:to(device)), 1e-4)
  end)

  for _, compile in ipairs({ false, true }) do
    it("generates from its cache as it does without one" .. (compile and ", compiled" or ""), function()
      local tokens = { 7, 200, 31 }
      local fresh = model:generate(tokens, { max_new_tokens = 13, temperature = 0, compile = compile })
      assert.equal(13, #fresh)
      for _, id in ipairs(fresh) do
        assert.equal(likeliest_after(tokens), id)
        tokens[#tokens + 1] = id
      end
    end)
  end

  it("goes on from the end of a text that outgrows its positions", function()
    local long = ty.range(1, 40):totable()
    local fresh = model:generate(long, { max_new_tokens = 30, temperature = 0 })
    assert.equal(30, #fresh)
    assert.equal(likeliest_after({ unpack(long, 25) }), fresh[1])
    assert.equal(likeliest_after({ 34, 35, 36, 37, 38, 39, 40, fresh[1] }), fresh[2])
  end)

  it("streams, stops when told to, and leaves the training mode as it was", function()
    local first, seen = likeliest_after({ 5 }), {}
    assert.same({}, model:generate({ 5 }, { temperature = 0, stop = first }))
    local fresh = model:train():generate({ 5 }, {
      on_token = function(id)
        seen[#seen + 1] = id
        return #seen < 3
      end,
    })
    assert.is_true(model.training)
    model:eval()
    assert.same({ 3, seen }, { #fresh, fresh })
  end)

  it("draws by temperature, top-k and top-p", function()
    local logits = ty.tensor({ { 0.1, 0.4, 0.2, 0.3 } }, { device = device }):log():expand(4000, 4)
    for options, wanted in pairs({
      [{}] = { 0.1, 0.4, 0.2, 0.3 },
      [{ temperature = 0.5 }] = { 1 / 30, 16 / 30, 4 / 30, 9 / 30 },
      [{ temperature = 0 }] = { 0, 1, 0, 0 },
      [{ top_k = 2 }] = { 0, 4 / 7, 0, 3 / 7 },
      [{ top_p = 0.75 }] = { 0, 4 / 9, 2 / 9, 3 / 9 },
      [{ top_k = 9, top_p = 0.01 }] = { 0, 1, 0, 0 },
    }) do
      ty.manual_seed(1)
      local ids = ty.models.sampler(options)(logits)
      expect.close(wanted, ids:eq(ty.range(1, 4, { device = device })):to("float32"):mean(1), 0.025)
    end
  end)
end)

describe("a GPT-2 folder", function()
  local folder = shell.folder()

  local function fails_with(file, text, ...)
    tiny.write(folder)
    shell.write(folder .. "/" .. file, text)
    expect.error(function()
      gpt2.from_pretrained(folder)
    end, ...)
  end

  it("is refused when its weights have another shape", function()
    local config = '{"vocab_size": 262, "n_positions": 8, "n_embd": 32, "n_layer": 2, "n_head": 2}'
    fails_with("config.json", config, "does not fit its config.json", "wpe.weight", "16, 32")
    fails_with("config.json", '{"n_layer": 1000000000}', "n_layer must be a whole number from 1 to 1024")
  end)

  it("is refused when it is of another kind, or damaged", function()
    fails_with("config.json", '{"model_type": "bert"}', "model_type", "bert")
    fails_with("merges.txt", "", "merges.txt", "empty")
    fails_with("vocab.json", '{"a": ', "vocab.json", "not a JSON object")
  end)
end)

describe("GPT-2's tokenizer", function()
  local folder = shell.folder()
  tiny.write(folder)
  local tokenizer = gpt2.tokenizer(folder)

  it("merges by rank, within words", function()
    assert.same({ 257, 260, 112, 259, 261, 258, 262, 117 }, tokenizer:encode("hello the   t<|endoftext|>t"))
    assert.same({ 109, 40, 109 }, tokenizer:encode("l'l"))
    assert.same({}, tokenizer:encode(""))
    assert.same({ 260, 260, 109, 257 }, tokenizer:encode("lllllhe"))
    assert.equal(100000, #tokenizer:encode(("hell"):rep(50000)))
  end)

  it("gives back every text, and streams whole characters", function()
    local text = "na\195\175ve \0\t\r\n \240\159\142\137 \230\151\165"
    assert.equal(text, tokenizer:decode(tokenizer:encode(text)))
    local text_of, pieces = tokenizer:stream(), {}
    for i, id in ipairs(tokenizer:encode("\240\159\142\137a")) do
      pieces[i] = text_of(id)
    end
    assert.same({ "", "", "", "\240\159\142\137", "a" }, pieces)
  end)

  it("reads merges with stray spaces and any line ending", function()
    shell.write(folder .. "/merges.txt", "#version: 0.2\r" .. table.concat(tiny.merges, " \r"))
    assert.same(tokenizer:encode("hello the  "), gpt2.tokenizer(folder):encode("hello the  "))
  end)

  describe("with tokens that were added", function()
    local own = shell.folder()
    tiny.write(own)
    local text = "he<pad>the<pad> \195\169<pad>s<|endoftext|>"

    it("takes the longest that matches, and gives it back", function()
      shell.write(own .. "/added_tokens.json", '{"<pad>": 262, "<pad> \195\169": 263}')
      local added = gpt2.tokenizer(own)
      assert.same({ 257, 263, 117, 257, 264, 263, 116, 262 }, added:encode(text))
      assert.equal(text, added:decode(added:encode(text)))
    end)

    torch.it("agrees with the tokenizers library, and refuses what it would cut otherwise", function()
      local code = [[
from tokenizers import ByteLevelBPETokenizer
t = ByteLevelBPETokenizer(own + "/vocab.json", own + "/merges.txt", add_prefix_space=True)
t.add_special_tokens(["<|endoftext|>", "<pad>"])
t.save(own + "/tokenizer.json")
[i + 1 for i in t.encode(text).ids]
]]
      if not torch.eval("import importlib.util; importlib.util.find_spec('tokenizers') is not None") then
        return pending("no tokenizers library")
      end
      local wanted = torch.eval(code, { own = own, text = text })
      assert.same(wanted, gpt2.tokenizer(own):encode(text))
      for _, field in ipairs({ "pre_tokenizer", "normalizer" }) do
        shell.write(own .. "/tokenizer.json", ('{"%s": {"type": "Other"}}'):format(field))
        expect.error(function()
          gpt2.tokenizer(own)
        end, field, "not supported")
      end
    end)
  end)

  it("names a bad byte or id", function()
    expect.error(function()
      tokenizer:encode("caf\233 au lait")
    end, "not UTF-8 at byte 4")
    expect.error(function()
      tokenizer:decode({ 0 })
    end, "0 is not an id from 1 to 262")
  end)
end)

describe("ty.models.Characters", function()
  local path = shell.folder() .. "/text"

  it("reads more than 256 symbols", function()
    local symbols = {}
    for i = 0, 299 do
      symbols[i + 1] = string.char(228, 184 + math.floor(i / 64), 128 + i % 64)
    end
    local tokenizer, ids = ty.models.Characters.read(shell.write(path, table.concat(symbols):rep(1200)))
    assert.same(symbols, tokenizer.symbols)
    assert.is_true(ids:long():equal(ty.range(1, 300):tile({ 1200 })))
  end)

  it("reads a long text into a tensor, and never into Lua's heap", function()
    local output = shell.lua(
      ([[
      local Characters = require("tycho").models.Characters
      collectgarbage("stop")
      local before = collectgarbage("count")
      local _, ids = Characters.read(%q)
      print(#ids, ids[-1]:item(), collectgarbage("count") - before < 1024)]]):format(
        shell.write(path, ("abc\n"):rep(2 ^ 22))
      )
    )
    assert.equal(2 ^ 24 .. "\t4\ttrue\n", output)
  end)

  it(
    "reads one text from any encoding and line end, and asks for an encoding that is not declared",
    function()
      local function read(content, options)
        local tokenizer, ids = ty.models.Characters.read(shell.write(path, content), options)
        return tokenizer:decode(ids:totable())
      end
      assert.equal("й\n\nb\n", read("\239\187\191й\r\r\nb\r"))
      assert.equal("й\nb", read("\255\254\57\4\n\0b\0"))
      assert.equal("й\nb", read("\0\0\254\255\0\0\4\57\0\0\0\n\0\0\0b"))
      assert.equal("й\nb", read("\233\nb", { encoding = "windows-1251" }))
      assert.matches("byte 1 is not UTF%-8.*`encoding`", select(2, pcall(read, "\233\nb")))
    end
  )
end)
