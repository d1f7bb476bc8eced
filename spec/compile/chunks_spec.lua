local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ffi = require("ffi")
local ty = require("tycho")

local F = ty.nn.functional

ffi.cdef("int setenv(const char *, const char *, int); int unsetenv(const char *);")

local ROWS, WIDTH, CLASSES = 48, 16, 320

local function in_chunks(fn, ...)
  ffi.C.setenv("TYCHO_CHUNK_KIB", "4", 1)
  local results = { pcall(fn, ...) }
  ffi.C.unsetenv("TYCHO_CHUNK_KIB")
  assert(results[1], results[2])
  return unpack(results, 2)
end

local function new_problem(device, dtype, rows, classes)
  rows, classes = rows or ROWS, classes or CLASSES
  ty.manual_seed(1)
  local function leaf(scale, ...)
    return (ty.randn(...) * scale):to(dtype):to(device):requires_grad_()
  end
  local y = ty.randint(1, classes, { rows })
  y[3], y[rows - 1] = -100, -100
  return {
    h = leaf(1, rows, WIDTH),
    w = leaf(0.5, classes, WIDTH),
    b = leaf(1, classes),
    y = y:to(device),
    shares = (ty.rand(classes) + 0.5):to(device):to(dtype == "float64" and dtype or "float32"),
    teacher = ty.randn(classes, WIDTH):to(dtype):to(device),
  }
end

-- A function that gives the loss, and then the gradients that there are.
local function step_of(loss_of, p)
  return function()
    p.h.grad, p.w.grad, p.b.grad = nil, nil, nil
    local loss = loss_of(p)
    loss:backward()
    return loss:detach()
  end
end

local function outcome(step, p)
  local results = { loss = step() }
  for _, name in ipairs({ "h", "w", "b" }) do
    results[name] = p[name].grad and p[name].grad:clone()
  end
  return results
end

local function distance(wanted, got)
  return ((got:double() - wanted:double()):norm() / wanted:double():norm()):item()
end

local function expect_same(wanted, got, tolerance)
  for _, name in ipairs({ "loss", "h", "w", "b" }) do
    assert.equal(wanted[name] and wanted[name].dtype, got[name] and got[name].dtype, name)
    local apart = wanted[name] and distance(wanted[name], got[name]) or 0
    assert.is_true(apart <= tolerance, ("%s is off by %g"):format(name, apart))
  end
end

local function count_matmuls(compiled)
  return select(2, compiled:explain():gsub("matmul[^\n]*\n", ""))
end

local losses = {}

function losses.plain(p)
  return F.cross_entropy(F.linear(p.h, p.w), p.y)
end

losses["a bias, class weights and smoothing"] = function(p)
  return F.cross_entropy(F.linear(p.h, p.w, p.b), p.y, p.shares, { label_smoothing = 0.1 }) * 3
end

losses["a cast and a soft cap"] = function(p)
  return F.cross_entropy((F.linear(p.h, p.w):float() / 5):tanh() * 5, p.y)
end

losses["logits changed in place"] = function(p)
  return F.cross_entropy(F.linear(p.h, p.w):mul_(0.5), p.y)
end

losses["a frozen weight"] = function(p)
  return F.cross_entropy(F.linear(p.h, p.w:detach()), p.y, { reduction = "sum" })
end

losses["a transposed weight"] = function(p)
  return F.cross_entropy(p.h:mm(p.w:t():contiguous()), p.y)
end

losses["some of the classes"] = function(p)
  return F.cross_entropy(
    F.linear(p.h, p.w):narrow(2, 1, CLASSES - 3):contiguous(),
    p.y:clamp(-100, CLASSES - 3)
  )
end

for _, batch in ipairs({ 1, 6 }) do
  losses[("%d shifted sequences"):format(batch)] = function(p)
    local logits, length = F.linear(p.h:view(batch, -1, WIDTH), p.w), ROWS / batch
    local labels = p.y:view(batch, -1):narrow(2, 2, length - 1)
    return F.cross_entropy(logits:narrow(2, 1, length - 1):reshape(-1, CLASSES), labels:flatten())
  end
end

losses["a penalty on the normaliser"] = function(p)
  local logits = F.linear(p.h, p.w):float()
  return F.cross_entropy(logits, p.y) + logits:logsumexp(2):square():mean() * 0.1
end

losses["a teacher's probabilities"] = function(p)
  return F.cross_entropy(F.linear(p.h, p.w), F.linear(p.h:detach(), p.teacher):softmax(2))
end

losses["a gradient that depends on the whole loss"] = function(p)
  local each = F.cross_entropy(F.linear(p.h, p.w):float(), p.y, { reduction = "none" })
  return (each:view(2, -1):mean(2):diff():sigmoid() + 1):log():sum()
end

losses["an empty slice of the logits"] = function(p)
  local logits = F.linear(p.h, p.w)
  return F.cross_entropy(logits, p.y) + logits:narrow(2, 1, 0):exp():sum()
end

losses["two heads"] = function(p)
  return losses.plain(p) + F.cross_entropy(F.linear(p.h * 2, p.teacher, p.b), p.y)
end

devices.each("a compiled step with wide logits", function(device)
  for name, loss_of in pairs(losses) do
    for dtype, tolerance in pairs({ float32 = 1e-5, bfloat16 = 1e-2 }) do
      it(("takes them in chunks, with %s, in %s"):format(name, dtype), function()
        local p = new_problem(device, dtype)
        local step = step_of(loss_of, p)
        local wanted, compiled = outcome(step, p), ty.compile(step)
        expect_same(wanted, in_chunks(outcome, compiled, p), tolerance)
        expect_same(wanted, outcome(compiled, p), tolerance)
        -- These gradients need whole rows, and so few rows would not pay for a float32 copy of the weight's.
        local stays_whole = dtype == "bfloat16" and (name:find("teacher") or name:find("penalty")) ~= nil
        assert.is_true(
          stays_whole or name:find("empty") ~= nil or count_matmuls(compiled) > 6,
          compiled:explain()
        )
      end)
    end
  end

  it("keeps logits that it returns, or whose input it overwrites", function()
    local p = new_problem(device, "float32")
    local wanted = F.linear(p.h, p.w):detach()
    local function returns()
      local logits = F.linear(p.h, p.w):detach()
      return logits, F.cross_entropy(logits, p.y)
    end
    local function overwrites()
      local h = p.h:detach():clone()
      local logits = F.linear(h, p.w:detach())
      return h:zero_():sum() + F.cross_entropy(logits, p.y)
    end
    expect.close(wanted, (in_chunks(ty.compile(returns))), 1e-4)
    expect.close(F.cross_entropy(wanted, p.y), in_chunks(ty.compile(overwrites)), 1e-4)
  end)

  it("reports a bad label in any chunk", function()
    local p = new_problem(device, "float32")
    p.y[ROWS] = CLASSES + 1
    local compiled = ty.compile(step_of(losses.plain, p))
    expect.error(function()
      in_chunks(compiled):item()
    end, "label")
  end)
end)

-- Each gives F.linear_cross_entropy's options, and may change the problem.
local variants = {
  plain = function()
    return {}
  end,
  ["all options"] = function(p)
    return { linear_bias = p.b, weight = p.shares, label_smoothing = 0.2, ignore_index = 5 },
      p.y:clamp_(5, CLASSES)
  end,
  ["class weights and no reduction"] = function(p)
    return { weight = p.shares, label_smoothing = 0.2, reduction = "none" }
  end,
  ["a frozen weight"] = function(p)
    p.w.requires_grad, p.b.requires_grad = false, false
    return { linear_bias = p.b, reduction = "none" }
  end,
  ["only a bias to train"] = function(p)
    p.w.requires_grad, p.h.requires_grad = false, false
    return { linear_bias = p.b }
  end,
  ["a frozen input"] = function(p)
    p.h.requires_grad = false
    return { reduction = "sum" }
  end,
  ["a quantised weight"] = function(p)
    p.h = p.h:detach():sign():tile({ 1, 2 }):requires_grad_() -- which rounding to int8 does not change
    -- Eighths make logits that bfloat16 holds, wherever the kernels for few rows and for many round them.
    local codes = (p.w:detach():tile({ 1, 2 }):float() * 6):round():clamp(-7, 7)
    codes:select(2, 1):fill_(-8)
    p.w = (codes / 8):to("q4_0")
    return { linear_bias = (p.b:detach() * 8):round() / 8 }
  end,
}

local function weighted(loss)
  return (loss * ty.linspace(0.5, 3, loss:numel(), { device = loss.device, dtype = loss.dtype })):sum()
end

local function fused_and_plain(p, options)
  local rest = {}
  for name, value in pairs(options) do
    rest[name] = name ~= "linear_bias" and value or nil
  end
  return function()
    return weighted(F.linear_cross_entropy(p.h, p.w, p.y, options))
  end, function()
    return weighted(F.cross_entropy(F.linear(p.h, p.w, options.linear_bias), p.y, rest))
  end
end

devices.each("F.linear_cross_entropy in chunks", function(device)
  for name, prepare in pairs(variants) do
    for dtype, tolerance in pairs({ float32 = 1e-5, bfloat16 = 1e-2 }) do
      it(("is cross_entropy of linear: %s, in %s"):format(name, dtype), function()
        for _, rows in ipairs({ ROWS, 45, 8 }) do
          local p = new_problem(device, dtype, rows, 2 * CLASSES + 1)
          local fused, plain = fused_and_plain(p, (prepare(p)))
          local wanted = outcome(step_of(plain, p), p)
          expect_same(wanted, in_chunks(outcome, step_of(fused, p), p), tolerance)
          if rows == ROWS then
            expect_same(wanted, in_chunks(outcome, ty.compile(step_of(fused, p)), p), tolerance)
            expect_same(wanted, in_chunks(outcome, step_of(ty.compile(fused), p), p), tolerance)
          end
        end
      end)
    end
  end

  it("rounds bfloat16 gradients no worse than the whole product does", function()
    local p, exact = new_problem(device, "bfloat16", 64, 1024), new_problem(device, "float64", 64, 1024)
    exact.h.data, exact.w.data = p.h:detach():double(), p.w:detach():double()
    local truth, step = outcome(step_of(losses.plain, exact), exact), step_of(losses.plain, p)
    local whole = outcome(step, p)
    local function fused()
      return F.linear_cross_entropy(p.h, p.w, p.y)
    end
    for _, chunked in ipairs({ ty.compile(step), step_of(fused, p) }) do
      local got = in_chunks(outcome, chunked, p)
      for _, name in ipairs({ "h", "w" }) do
        assert.is_true(distance(truth[name], got[name]) < 1.1 * distance(truth[name], whole[name]), name)
      end
      assert.is_true(distance(whole.w, got.w) < 5e-4) -- rounding each chunk's sum would give 4e-3
    end
  end)

  it("can be differentiated again, and twice over", function()
    local p = new_problem(device, "float64")
    local function derivatives(loss_of)
      local loss = loss_of()
      local first = ty.grad(loss, { p.w }, { retain_graph = true })[1]
      local again = ty.grad(loss, { p.w }, { create_graph = true })[1]
      local second = ty.grad(again:square():sum(), { p.h }, { retain_graph = true })[1]
      return ty.cat({ first, again:detach(), second, ty.grad(loss, { p.w })[1] })
    end
    local fused, plain = fused_and_plain(p, {})
    expect.close(derivatives(plain), in_chunks(derivatives, fused), 1e-10)
  end)

  it("gives no gradient if every label is ignored", function()
    local p = new_problem(device, "float32")
    p.y:fill_(-100)
    local got = in_chunks(outcome, step_of(fused_and_plain(p, {}), p), p)
    assert.same({ 0, 0 }, { got.h:abs():sum():item(), got.w:abs():sum():item() })
  end)

  it("follows autocast, ty.utils.checkpoint, `dtype` and a batch of sequences", function()
    local p = new_problem(device, "float32")
    local function fused(h)
      local each = F.linear_cross_entropy(h:view(2, -1, WIDTH), p.w, p.y:view(2, -1), { reduction = "none" })
      assert.same({ 2, ROWS / 2 }, each.shape)
      return each:sum() / (ROWS - 2)
    end
    local function under_autocast(fn, ...)
      local arguments = { ... }
      return step_of(function()
        return ty.autocast("bfloat16", fn, unpack(arguments))
      end, p)
    end
    local wanted = outcome(under_autocast(losses.plain, p), p)
    expect_same(wanted, in_chunks(outcome, under_autocast(ty.utils.checkpoint, fused, p.h), p), 1e-2)
    local loss =
      in_chunks(F.linear_cross_entropy, p.h:to("bfloat16"), p.w:to("bfloat16"), p.y, { dtype = "float32" })
    expect.close(wanted.loss, loss:detach(), 1e-4)
  end)

  it("refuses what cross_entropy and linear do", function()
    local p = new_problem(device, "float32")
    local function refuses(message, ...)
      local arguments = { ... }
      expect.error(function()
        in_chunks(F.linear_cross_entropy, unpack(arguments)):item()
      end, message)
    end
    refuses("features", p.h:narrow(2, 1, 3), p.w, p.y)
    refuses("needs labels of shape", p.h, p.w, p.y:narrow(1, 1, 5))
    refuses("needs labels of shape", p.h:view(2, -1, WIDTH), p.w, p.y)
    refuses("label", p.h, p.w, p.y + CLASSES)
    refuses("weight", p.h, p.w, p.y, { weight = p.shares:narrow(1, 1, 5) })
    refuses("label_smoothing", p.h, p.w, p.y, { label_smoothing = 2 })
    refuses("float dtype", p.h, p.w, p.y, { dtype = "int64" })
  end)
end)

describe("logits of 64 MiB on the CPU", function()
  it("never exist whole, compiled or through F.linear_cross_entropy", function()
    local p = new_problem("cpu", "float32", 2048, 8192)
    for _, step in ipairs({ ty.compile(step_of(losses.plain, p)), step_of(fused_and_plain(p, {}), p) }) do
      collectgarbage()
      ty.reset_peak_memory_stats("cpu")
      local before = ty.memory_stats("cpu").live
      step()
      assert.is_true(ty.memory_stats("cpu").peak - before < 36 * 2 ^ 20)
    end
  end)
end)
