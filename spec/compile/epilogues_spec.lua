-- What matmuls take in under ty.compile, against float64, which is on the CPU unless they are large.
local devices = require("spec.support.devices")
local fused = require("spec.cuda.fused_matmuls")
local support = require("spec.sequence.support")
local ty = require("tycho")

local F = ty.nn.functional

local tolerances = { float64 = 1e-12, float32 = 2e-5, float16 = 2e-3, bfloat16 = 1.6e-2 }

local function count_kernels(step)
  return tonumber(step:explain():match("(%d+) kernels? from"))
end

local function check(case, device)
  ty.manual_seed(1)
  local precise, there = {}, {}
  for i, x in ipairs(fused.inputs_of(case)) do
    precise[i], there[i] = x:to("float64"), x:to(device)
    precise[i] = case.is_large and precise[i]:to(device) or precise[i]
  end
  local step = fused.compile(case)
  ty.manual_seed(2)
  local got = { select(2, step(unpack(there))) }
  ty.manual_seed(2)
  for i, wanted in ipairs({ case.fn(unpack(case.is_random and there or precise)) }) do
    support.near(wanted, got[i], tolerances[case.dtype], "result " .. i)
  end
  return count_kernels(step) - 3
end

devices.gpu("a matmul", function(device)
  local is_emulated = os.getenv("TYCHO_EMULATED")
  for _, case in ipairs(fused.cases) do
    if not (case.is_large and is_emulated) then
      it("takes in " .. case.name, function()
        local kernels = check(case, device)
        if case.kernels and (is_emulated or ty.device_info(device).name:find("H[12]00")) then
          assert.equal(case.kernels, kernels)
        end
      end)
    end
  end
end)

describe("a matmul on the CPU", function()
  for _, case in ipairs(fused.cases) do
    if not case.is_large and not case.formats then
      it("takes in " .. case.name, function()
        check(setmetatable({ dtype = "float32" }, { __index = case }), "cpu")
      end)
    end
  end

  it("finishes each part once, however threads and caches divide it", function()
    for _, size in ipairs({
      { 1, 40, 5000 },
      { 7, 300, 1100 },
      { 100, 600, 700 },
      { 900, 20, 1 },
      { 530, 70, 1300 },
    }) do
      local m, k, n = unpack(size)
      for _, is_linear in ipairs({ true, false }) do
        check({
          dtype = "float32",
          shapes = { { m, k }, is_linear and { n, k } or { k, n }, { m, 1 }, { n }, { m, n } },
          fn = function(x, weight, of_rows, of_columns, skipped)
            return F.silu(x:matmul(is_linear and weight:t() or weight) + of_rows) * of_columns + skipped
          end,
        }, "cpu")
      end
    end
  end)
end)

devices.each("a matmul", function(device)
  local function agrees(fn, ...)
    local inputs, copies = {}, {}
    for i, shape in ipairs({ ... }) do
      inputs[i] = ty.randn(shape, { device = device })
      copies[i] = inputs[i]:clone()
    end
    local got = { ty.compile(fn)(unpack(copies)) }
    for i, wanted in ipairs({ fn(unpack(inputs)) }) do
      support.near(wanted, got[i], tolerances.float32, "result " .. i)
    end
  end

  for _, rows in ipairs({ 2, 40 }) do
    it(
      ("of %d rows leaves alone a loop that overwrites its input, or reads its result out of step"):format(
        rows
      ),
      function()
        agrees(function(x, weight)
          x:sub_(F.linear(x, weight):tanh())
          local y = F.linear(x, weight)
          return x * 1, y:narrow(2, 2, 39) * y:narrow(2, 1, 39), y * y[1], y:narrow(2, 1, 20):sin()
        end, { rows, 40 }, { 40, 40 })
      end
    )

    it(("of %d rows sees a write between it and its sibling or its norm"):format(rows), function()
      agrees(function(x, first, second)
        local normed, before = F.rms_norm(x, { 40 }), F.linear(x, first)
        x:mul_(2)
        return before, F.linear(x, second), F.linear(normed, first)
      end, { rows, 40 }, { 8, 40 }, { 8, 40 })
    end)
  end

  it("takes rows that vary in number", function()
    local weight, bias = ty.randn({ 36, 40 }, { device = device }), ty.randn({ 36 }, { device = device })
    local function layer(x)
      local own = { weight:detach():requires_grad_(), bias:detach():requires_grad_() }
      local y = F.silu(F.linear(x, own[1], own[2]))
      return y:detach(), unpack(ty.grad(y:sin():sum(), own))
    end
    local step = ty.compile(layer)
    for _, rows in ipairs({ 32, 33, 7, 150, 700, 2, 1 }) do
      local x = ty.randn({ rows, 40 }, { device = device }) / 4
      local got = { step(x) }
      for i, wanted in ipairs({ layer(x) }) do
        support.near(wanted, got[i], tolerances.float32, ("result %d for %d rows"):format(i, rows))
      end
    end
  end)

  it("keeps NaN through a ReLU", function()
    local x = ty.ones({ 8, 8 }, { device = device })
    x[3][3] = 0 / 0
    local y = ty.compile(function(weight)
      return F.linear(x, weight):relu()
    end)(ty.ones({ 8, 8 }, { device = device }))
    assert.equal(8, y:isnan():sum():item())
  end)
end)
