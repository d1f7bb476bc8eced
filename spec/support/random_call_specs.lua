-- Compares seeded random calls with PyTorch in float64: random shapes, options, dtypes and memory layouts, values
-- and gradients. TYCHO_TEST_CALLS=200 tries more of each operator, and TYCHO_TEST_SEED=2 others.
local Case = require("spec.support.case")
local devices = require("spec.support.devices")
local makers = require("spec.support.random_calls")
local torch = require("spec.support.torch")
local ty = require("tycho")

-- Of the largest expected value, or of 1.
local tolerances = { float64 = 1e-10, float32 = 3e-5, float16 = 4e-3, bfloat16 = 3e-2 }

-- One call in four holds a NaN or an infinity, but not of these, where PyTorch's own kernels make or lose a NaN.
local erratic =
  { binary_cross_entropy_with_logits = true, interpolate = true, scaled_dot_product_attention = true }

local gives_views = { chunk = true, diagonal = true, einsum = true, unfold = true }

local function make(input, dtype, spoiler)
  if input.count then
    return ty.randint(1, input.count, input.shape)
  elseif input.dtype == "bool" then
    return ty.rand(input.shape):lt(0.7)
  end
  local x = ty.empty(input.shape, { dtype = "float64" }):uniform_(input.low, input.high)
  if spoiler and x:numel() > 0 then
    x:view(-1)[math.random(x:numel())] = spoiler
  end
  return x:to(dtype)
end

-- The same values on the device, with the dimensions in a random order in memory and perhaps gaps between rows.
local function scrambled(x, device)
  local order, stride, length = ty.randperm(x:dim()):totable(), {}, 1
  if x:numel() == 0 or math.random(3) == 1 then
    return x:clone():to(device)
  end
  for _, d in ipairs(order) do
    stride[d], length = length, length * x:size(d) + math.max(math.random(-3, 1), 0)
  end
  local offset = math.random(0, 1)
  local buffer = ty.full({ length + 1 }, 1, { dtype = x.dtype })
  buffer:as_strided(x.shape, stride, offset):copy_(x)
  return buffer:to(device):as_strided(x.shape, stride, offset)
end

local function show(value)
  if ty.is_tensor(value) then
    return ("%s%s strides %s"):format(value.dtype, show(value.shape), show(value:stride()))
  elseif type(value) ~= "table" then
    return tostring(value)
  end
  local parts = {}
  for key, item in pairs(value) do
    parts[#parts + 1] = (type(key) == "string" and key .. " = " or "") .. show(item)
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

local function compare(wanted, got, dtype, what)
  assert(#wanted == #got, what .. "s differ in number")
  for i, y in ipairs(got) do
    local a, b = wanted[i]:to(y.dtype):double(), y:detach():cpu():double()
    assert(show(a.shape) == show(b.shape), ("%s %d has the shape %s"):format(what, i, show(b.shape)))
    if a:numel() > 0 then
      local scale = math.max(a:nan_to_num(0, 0, 0):abs():amax():item(), 1)
      local allowed = y:is_floating_point() and tolerances[dtype] * scale or 0
      if not ty.allclose(b, a, 0, allowed, true) then
        error(("%s %d is off by %g of %g"):format(what, i, (a - b):abs():amax():item(), scale), 0)
      end
    end
  end
end

-- False if PyTorch refuses the call.
local function agrees(case, tensors, inputs, dtype, device)
  local wide, wanting, weights = {}, {}, {}
  for i, x in ipairs(tensors) do
    wide[i] = x:is_floating_point() and x:double() or x
    wanting[#wanting + 1] = case:takes_gradient(i, x) and inputs[i]:requires_grad_() or nil
  end
  local ok, results = pcall(case.results, case, inputs, device)
  local known, wanted = pcall(case.reference, case, wide)
  if not known then
    return false
  end
  assert(ok, results)
  compare(wanted, results, dtype, "result")
  local outputs, seeds = {}, {}
  for i, y in ipairs(results) do
    local weight = ty.rand(y.shape):to("bfloat16"):to(dtype)
    weights[i] = weight:double()
    if y.requires_grad then
      outputs[#outputs + 1], seeds[#seeds + 1] = y, scrambled(weight, device)
    end
  end
  if outputs[1] and not case.is_spoilt then
    compare(select(2, case:reference(wide, weights)), ty.grad(outputs, wanting, seeds), dtype, "gradient")
  end
  for _, y in ipairs(gives_views[case.name] and {} or results) do
    y:detach():zero_()
    compare({ tensors[1] }, { inputs[1] }, "float64", "after writing to the result, input")
  end
  return true
end

local function try(name, seed, device)
  math.randomseed(seed)
  ty.manual_seed(seed)
  local call = makers[name]()
  local dtypes = call.distinct and { "float64" } or { "float32", "float32", "float64", "float16", "bfloat16" }
  call.distinct = nil
  local case, dtype, tensors, inputs = Case.new(name, { call }, 1), dtypes[math.random(#dtypes)], {}, {}
  local spoiler = not erratic[name] and ({ 0 / 0, math.huge, -math.huge })[math.random(12)] or nil
  case.is_spoilt = spoiler ~= nil
  for i, input in ipairs(case.inputs) do
    tensors[i] = make(input, dtype, i == 1 and spoiler)
    inputs[i] = scrambled(tensors[i], device):detach()
  end
  local ok, outcome = pcall(agrees, case, tensors, inputs, dtype, device)
  if not ok then
    error(("seed %d, %s, holding %s: %s"):format(seed, show({ case:arguments(inputs) }), spoiler, outcome), 0)
  end
  return outcome
end

-- Defines the specs of every `count`-th operator, from the `first`.
return function(first, count)
  local names = {}
  for name in pairs(makers) do
    names[#names + 1] = name
  end
  table.sort(names)
  devices.each("random calls", function(device)
    local calls = tonumber(os.getenv("TYCHO_TEST_CALLS")) or device == "cpu" and 10 or 4
    for i = first, #names, count do
      torch.it("of " .. names[i] .. " agree with PyTorch", function()
        local seed, compared = (tonumber(os.getenv("TYCHO_TEST_SEED")) or 1) * 1e7 + i * 1e4, 0
        for attempt = 1, 20 * calls do
          compared = compared + (try(names[i], seed + attempt, device) and 1 or 0)
          if compared == calls then
            return
          end
        end
        error("PyTorch refused nearly all the calls")
      end)
    end
  end)
end
