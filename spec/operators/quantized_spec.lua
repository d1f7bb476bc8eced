local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local native = require("tycho.native")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional
local blocks_of, from_blocks = native.operators.blocks_of, native.operators.from_blocks

local FORMATS = { "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k" }

-- The root mean square of the difference, as a share of that of `wanted`.
local function distance(wanted, got)
  assert.same(wanted.shape, got.shape)
  wanted = wanted:cpu():double()
  return ((got:cpu():double() - wanted):pow(2):sum() / wanted:pow(2):sum()):sqrt():item()
end

-- Short blocks get a row that ends in an odd number of them.
local function width_for(format)
  return format:find("k") and 768 or 608
end

describe("quantised tensors against the gguf package", function()
  if not require("spec.models.transformers").has("gguf") then
    return pending("no gguf package; set TYCHO_PYTHON to an interpreter that has it")
  end
  local CONVERT =
    "import gguf; torch.from_numpy(gguf.quants.%s(x.numpy(), gguf.GGMLQuantizationType.%s).copy())"

  torch.it("convert any bytes to exactly its values", function()
    for _, format in ipairs(FORMATS) do
      local bytes = ty.randint(0, 255, { 5, 11 * native.block_formats[format].bytes }):byte()
      local wanted = torch.eval(CONVERT:format("dequantize", format:upper()), { x = bytes })
      for _, device in ipairs({ "cpu", ty.best_device() }) do
        local got = from_blocks(bytes, format):to(device):float():cpu()
        assert.is_true(
          got:eq(wanted):logical_or(got:isnan():logical_and(wanted:isnan())):all():item(),
          format
        )
      end
    end
  end)

  torch.it("round short blocks as it does, but for ties", function()
    local x = ty.randn(16, 96)
    for _, format in ipairs({ unpack(FORMATS, 1, 5) }) do
      local wanted = torch.eval(CONVERT:format("quantize", format:upper()), { x = x })
      assert.is_true(blocks_of(x:to(format)):ne(wanted):sum():item() <= 2, format)
    end
  end)
end)

devices.each("quantised tensors", function(device)
  local on = { device = device }

  it("keep values as closely as their bits allow", function()
    -- A uniform grid of 2^bits steps over four deviations errs by 4 / 2^bits / sqrt(12).
    for _, format in ipairs(FORMATS) do
      for _, size in ipairs({ 1, 0.01 }) do
        local x = ty.randn({ 4, 512 }, on) * size
        local q = x:to(format)
        assert.same({ format, { 4, 512 }, x.device }, { q.dtype, q.shape, q.device })
        assert.is_true(q:float():cpu():equal(q:cpu():float()), format)
        assert.is_true(
          distance(x, q:float()) < 1.4 * 4 / 2 ^ tonumber(format:sub(2, 2)) / math.sqrt(12),
          format
        )
      end
    end
  end)

  it("keep constant rows, and do not hide a NaN", function()
    for _, format in ipairs(FORMATS) do
      local x = ty.tensor({ { 0 }, { 3 }, { -2 }, { 1 } }, on):expand(4, 256):clone()
      x[4][7] = 0 / 0
      local y = x:to(format):float()
      expect.close(x:narrow(1, 1, 3), y:narrow(1, 1, 3), 2e-3, format)
      assert.is_true(y[4][7]:isnan():item(), format)
      assert.is_true(F.linear(x[4], ty.ones({ 2, 256 }, on):to(format)):isnan():all():item(), format)
    end
  end)

  it("multiply a few rows and many", function()
    for _, format in ipairs(FORMATS) do
      local weight, bias = ty.randn({ 131, width_for(format) }, on):to(format), ty.randn({ 131 }, on)
      for rows, tolerance in pairs({ [1] = 0.01, [3] = 0.01, [13] = 2e-3 }) do
        local x = ty.randn({ 1, rows, weight:size(2) }, on)
        local wanted = F.linear(x:cpu():double(), weight:cpu():double(), bias:cpu():double())
        assert.is_true(distance(wanted, F.linear(x, weight, bias)) < tolerance, format .. " " .. rows)
      end
    end
  end)

  it("multiply exactly what int8 holds", function()
    for _, format in ipairs(FORMATS) do
      local weight = ty.randn({ 9, width_for(format) }, on):to(format)
      local x = ty.randint(-127, 127, { 3, weight:size(2) }):float()
      x:view(-1, 16):select(2, 1):fill_(127)
      assert.is_true(
        distance(F.linear(x:double(), weight:cpu():double()), F.linear(x:to(device), weight)) < 1e-5
      )
    end
  end)

  it("take inputs of every float dtype, and none", function()
    local weight = ty.randn({ 24, 64 }, on):to("q5_1")
    for _, dtype in ipairs({ "bfloat16", "float16", "float64" }) do
      for _, rows in ipairs({ 2, 16 }) do
        local x = ty.randn({ 64, rows }, on):to(dtype):t()
        local y = F.linear(x, weight)
        assert.equal(dtype, y.dtype)
        assert.is_true(distance(F.linear(x:cpu():double(), weight:cpu():double()), y) < 0.015)
      end
    end
    assert.same({ 0, 24 }, F.linear(ty.ones({ 0, 64 }, on), weight).shape)
  end)

  it("look up rows", function()
    local weight, ids = ty.randn({ 7, 256 }, on):to("q6_k"), ty.tensor({ { 7, 1 }, { 3, 3 } }, on):long()
    assert.is_true(F.embedding(ids, weight):equal(F.embedding(ids, weight:float())))
    expect.error(function()
      return F.embedding(ids + 1, weight):sum():item()
    end, "8")
  end)

  it("pass gradients to the input and the bias, eagerly and compiled", function()
    for _, format in ipairs({ "q4_0", "q4_k" }) do
      local weight, g = ty.randn({ 270, width_for(format) }, on):to(format), ty.randn({ 10, 270 }, on)
      local function step(x, bias)
        (F.linear(x, weight, bias) * g):sum():backward()
      end
      for _, run in ipairs({ step, ty.compile(step) }) do
        local x, bias =
          ty.parameter(ty.randn({ 10, weight:size(2) }, on)), ty.parameter(ty.zeros({ 270 }, on))
        run(x, bias)
        assert.is_true(distance(g:cpu():matmul(weight:cpu():float()), x.grad) < 2e-3)
        assert.is_true(distance(g:sum(1), bias.grad) < 1e-5)
      end
    end
  end)

  it("serve groups of rows from a stack, with gradients, eagerly and compiled", function()
    local offs = ty.tensor({ 1, 1, 7, 40 }, on):long() -- an empty group, and rows after the last
    local weight, g = ty.randn({ 4, 40, 256 }, on):to("q4_k"), ty.randn({ 42, 40 }, on)
    local function step(x, stack)
      local y = F.grouped_linear(x, stack, { offs = offs })
      return y:detach(), ty.grad((y * g):sum(), { x })[1]
    end
    local x = ty.randn({ 42, 256 }, on)
    local wanted = { step(x:double():requires_grad_(), weight:double()) }
    for _, run in ipairs({ step, ty.compile(step) }) do
      local y, gradient = run(x:detach():requires_grad_(), weight)
      assert.is_true(distance(wanted[1], y) < 0.01 and distance(wanted[2], gradient) < 2e-3)
      assert.equal(0, y:narrow(1, 41, 2):abs():sum():item())
    end
    assert.is_true(distance(wanted[1], F.grouped_linear(x:bfloat16(), weight, { offs = offs })) < 0.015)
    expect.error(function()
      return F.grouped_linear(x, weight, { offs = offs + 3 }):sum():item()
    end, "43")
  end)

  it("serve as arguments of a compiled function", function()
    local ids = ty.tensor({ 2, 4 }, on):long()
    local function run(weight)
      return F.linear(F.embedding(ids, weight):tanh(), weight):relu()
    end
    local compiled = ty.compile(run)
    for _ = 1, 4 do
      local weight = ty.randn({ 5, 64 }, on):to("q8_0")
      expect.close(run(weight), compiled(weight), 1e-3)
    end
  end)

  it("move, copy, print, save and load", function()
    local q, path = ty.randn(3, 256):to("q5_k"), shell.folder() .. "/q.safetensors"
    ty.save(path, { layer = { weight = q:to(device) }, step = 3 })
    local loaded = ty.load(path, on).layer.weight
    for _, copy in ipairs({ loaded, loaded:clone(), ty.zeros({ 3, 256 }, on):to("q5_k"):copy_(q) }) do
      assert.equal("q5_k", copy.dtype)
      assert.is_true(blocks_of(copy:cpu()):equal(blocks_of(q)))
    end
    assert.matches("q5_k[3, 256]", tostring(loaded), 1, true)
    assert.equal(3 * 176, q:numel() * q:element_size())
  end)

  it("give the model's dtype from an embedding that is tied to a layer", function()
    local function tied()
      local model = nn.Sequential(nn.Embedding(3, 32), nn.Linear(32, 3)):to(device)
      model[2].weight = nn.init.constant_(model[1].weight, 127 / 128)
      nn.init.zeros_(model[2].bias)
      return model
    end
    for _, model in ipairs({ ty.quantize(tied():bfloat16(), "q8_0"), ty.quantize(tied(), "q8_0"):bfloat16() }) do
      local y = model(ty.ones({ 1 }, on):long())
      assert.same({ "bfloat16", 31.5 }, { y.dtype, y[1][1]:item() })
    end
  end)

  it("train LoRA adapters over a quantised module", function()
    local model = nn.Sequential(nn.Linear(256, 64), nn.Tanh(), nn.Linear(64, 6), nn.Linear(6, 2)):to(device)
    nn.lora.add(model, { r = 32, target_modules = "all-linear" })
    assert.equal(model, ty.quantize(model, "q4_k"))
    local dtypes = {}
    for _, weight in ipairs(model:clone():parameters()) do
      dtypes[#dtypes + 1] = not weight.requires_grad and weight:dim() == 2 and weight.dtype or nil
    end
    assert.same({ "q4_k", "q5_0", "float32" }, dtypes)
    local x, y = ty.randn({ 12, 256 }, on), ty.randn({ 12, 2 }, on)
    local optimizer, losses = ty.optim.Adam(model:parameters(), { lr = 0.02 }), {}
    for i = 1, 12 do
      optimizer:zero_grad()
      local loss = F.mse_loss(model(x), y)
      loss:backward()
      nn.utils.clip_grad_value_(model:parameters(), 10)
      nn.utils.clip_grad_norm_(model:parameters(), 10)
      optimizer:step()
      losses[i] = loss:item()
    end
    assert.is_true(losses[12] < losses[1] / 2)
    model:load_state_dict(model:clone():state_dict())
  end)
end)

devices.gpu("a quantised weight on a GPU", function()
  local is_real = require("spec.support.gpu_process").is_real

  it("multiplies any number of rows without rounding them", function()
    local tolerances = { float32 = 1e-5, float16 = 4e-4, bfloat16 = 3e-3 }
    local dtypes, counts = { "bfloat16", "float32", "float16" }, { 1, 2, 3, 4, 7, 16, 37 }
    for i = 1, is_real and 24 or 8 do
      local format, dtype, rows = FORMATS[i % 8 + 1], dtypes[i % 3 + 1], counts[i % 7 + 1]
      local width = width_for(format) + (i % 5 < 2 and 4096 or 0)
      local weight, x =
        ty.randn({ is_real and 4500 or 35, width }, { device = "cuda" }):to(format),
        ty.randn(rows * width + 1)
      x = x:to("cuda"):to(dtype):narrow(1, i % 2 + 1, rows * width):view(rows, width)
      local off = distance(F.linear(x:double(), weight:double()), F.linear(x, weight))
      assert.is_true(off < tolerances[dtype], ("%s, %d rows of %s: %g"):format(format, rows, dtype, off))
    end
  end)

  it("gives the whole product and gradient when it is unpacked in pieces", function()
    if not is_real then
      return pending("too large to emulate")
    end
    local on = { device = "cuda" }
    local weight, x = ty.randn({ 8300, 8448 }, on):to("q4_0"), ty.parameter(ty.randn({ 70, 8448 }, on))
    local y, g = F.linear(x, weight), ty.randn({ 70, 8300 }, on)
    y:backward(g)
    assert.is_true(distance(F.linear(x:detach(), weight:float()), y:detach()) < 2e-3)
    assert.is_true(distance(g:matmul(weight:float()), x.grad) < 2e-3)
  end)
end)

describe("quantised tensors", function()
  it("keep no converted copy for the backward pass", function()
    local weight, x = ty.randn(512, 1024):to("q4_0"), ty.parameter(ty.randn(10, 1024))
    collectgarbage()
    local before = ty.memory_stats("cpu").live
    local y = F.linear(x, weight)
    assert.is_true(ty.memory_stats("cpu").live - before < 3 * 4 * y:numel())
  end)

  it("give the same results on any number of threads", function()
    local values, threads = ty.randn(1100, 1280), ty.get_num_threads()
    finally(function()
      ty.set_num_threads(threads)
    end)
    for _, rows in ipairs({ 2, 150 }) do
      local x, results = ty.parameter(ty.randn(rows, 1280)), {}
      for i, count in ipairs({ 1, 5 }) do
        ty.set_num_threads(count)
        local y = F.linear(x, values:to("q4_1"))
        results[i] = ty.cat({ y:detach(), ty.grad(y:pow(2):sum(), { x })[1] }, 2)
      end
      assert.is_true(distance(results[1], results[2]) < 1e-5)
    end
  end)

  it("are refused with the remedy by what cannot take them", function()
    local q = ty.randn(32, 32):to("q8_0")
    for _, misuse in ipairs({
      q.t,
      q.sum,
      q.exp,
      q.totable,
      q.zero_,
      q.data_ptr,
      ty.to_dlpack,
      ty.zeros_like,
      function()
        return q + q
      end,
      function()
        return q[1]
      end,
      function()
        q[1] = 0
      end,
      function()
        return ty.cat({ q, q })
      end,
      function()
        return F.linear(q, q:float())
      end,
    }) do
      expect.error(function()
        misuse(q)
      end, "quantised", ":float()")
    end
    expect.error(function()
      ty.zeros({ 32 }, { dtype = "q8_0" })
    end, ':to("q8_0")')
    expect.error(function()
      ty.ones(2, 48):to("q4_0")
    end, "multiple of 32")
    expect.error(function()
      ty.quantize(nn.Linear(5, 5), "q4_0")
    end, "multiple of 32")
  end)

  it("open from a file of version 3", function()
    local q = ty.load("spec/files/saved/quantized-3.safetensors").weight
    assert.equal("q4_1", q.dtype)
    assert.is_true(q:float():equal(ty.arange(0, 64):float():view(2, 32) % 16))
  end)
end)
