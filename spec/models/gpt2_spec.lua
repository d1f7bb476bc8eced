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
  shell.write(folder .. "/added_tokens.json", '{"café": 262}')
  local tokenizer = gpt2.tokenizer(folder)

  it("knows the end of a text", function()
    assert.same({ 257, 260, 112, 259, 261, 258, 262, 117 }, tokenizer:encode("hello the   t<|endoftext|>t"))
    assert.equal(262, tokenizer.end_of_text)
  end)

  it("decodes to the very bytes, even of part of a character", function()
    local text, pieces = "naïve \0\t\r\n 🎉 café", {}
    for i, id in ipairs(tokenizer:encode(text)) do
      pieces[i] = tokenizer:decode({ id })
    end
    assert.equal(text, table.concat(pieces))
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
