-- Every element-wise operator against PyTorch at the values that samples avoid: zeros of both signs, ties, kinks,
-- the ends of a dtype's range, infinities and NaN.
local Case = require("spec.support.case")
local devices = require("spec.support.devices")
local samples = require("spec.support.operator_specs").samples()
local torch = require("spec.support.torch")
local ty = require("tycho")

local reals =
  { 0, -0.0, 0.5, -0.5, 1, -1, 2, -2.5, 3, -3, 6, 1e-20, -1e-20, 1e-5, 50, -50, 200, -200, 1e30, -1e30 }
local floats = { math.huge, -math.huge, 0 / 0, unpack(reals) }
local integers = { 1, -1, 2, 3, -7, 31, 100, 127, -128 }

-- Each combination of `values` in the case's inputs of the dtype under test, and samples in the others.
local function grid(case, values, dtype)
  local axes = {}
  for i, input in ipairs(case.inputs) do
    axes[i] = input.dtype and ty.tensor({ 0, 1 }):to(input.dtype)
      or ty.tensor(values, { dtype = "float64" }):to(dtype)
  end
  local tensors = { ty.meshgrid(axes) }
  for i, x in ipairs(tensors) do
    tensors[i] = x:flatten():clone()
  end
  return tensors
end

local function differences(tensors, wanted, got, counts)
  local a, b = wanted:to(got.dtype):double():totable(), got:double():totable()
  local faults = {}
  for k, x in ipairs(a) do
    local y = b[k]
    local near = math.abs(x) < math.huge and math.abs(x - y) <= 2e-5 * math.abs(x) + 1e-6
    if counts(x, k) and not (near or x == y or (x ~= x and y ~= y)) then
      local at = {}
      for i, input in ipairs(tensors) do
        at[i] = ("%g"):format(input[k]:double():item())
      end
      faults[#faults + 1] = ("at %s: %.8g, expected %.8g"):format(table.concat(at, ", "), y, x)
    end
  end
  return faults[1] and ("%d differ; %s"):format(#faults, table.concat(faults, "; ", 1, math.min(#faults, 5)))
end

-- Where PyTorch's gradient is NaN or infinite, it is often an accident of its formula.
local function is_finite(x)
  return math.abs(x) < math.huge
end

local function quotient_overflows(x, other)
  return math.abs(x / other) > 1e38 and is_finite(x / other)
end

local function has_nan(x, other)
  return x ~= x or other ~= other -- PyTorch's limits at 0 and infinity overlook it
end

-- PyTorch's own float32 gradients of these lose most of their digits somewhere.
local in_float64 = { sinc = true, ["special.erfcx"] = true, ["special.log_ndtr"] = true }

local exceptions = {
  igamma = has_nan,
  igammac = has_nan,
  digamma = function(x)
    return x < 0 and x % 1 == 0 -- PyTorch's gradient at a pole is a large number
  end,
  ["special.zeta"] = function(x, other)
    return has_nan(x, other) or x >= 1e30 or other == math.huge
  end,
  fmod = quotient_overflows, -- PyTorch's vector kernels give NaN there, and Tycho the remainder
  remainder = quotient_overflows,
  gelu = function(x)
    return x == math.huge -- some of PyTorch's kernels give NaN
  end,
  signbit = has_nan,
  gcd = function(x, other)
    return x == -128 or other == -128 -- PyTorch's absolute value of it wraps
  end,
  copysign = function(_, other)
    return other ~= other -- a NaN's sign means nothing
  end,
}

local function compare(case, device, values, dtype, with_gradients)
  local tensors, inputs, wanting = grid(case, values, dtype), {}, {}
  for i, x in ipairs(tensors) do
    inputs[i] = x:to(device):detach():requires_grad_(with_gradients and case:takes_gradient(i, x))
    wanting[#wanting + 1] = inputs[i].requires_grad and inputs[i] or nil
  end
  local y = case:results(inputs, device)[1]
  if with_gradients and in_float64[case.name] then
    tensors[1] = tensors[1]:double()
  end
  local ok, wanted, grads =
    pcall(case.reference, case, tensors, y.requires_grad and { ty.ones_like(y) } or nil)
  if not ok then
    return assert(dtype ~= "float32", wanted) -- PyTorch lacks many integer kernels
  end
  local function is_promised(_, k)
    local exception = exceptions[case.name]
    return not (exception and exception(tensors[1][k]:item(), tensors[#tensors][k]:item()))
  end
  local function has_promised_gradient(x, k)
    return is_finite(x) and (case.name ~= "digamma" or is_promised(x, k))
  end
  assert.is_nil(differences(tensors, wanted[1], y, is_promised), dtype .. " result")
  for i, grad in ipairs(y.requires_grad and ty.grad(y:sum(), wanting, { allow_unused = true }) or {}) do
    assert.is_nil(differences(tensors, grads[i], grad, has_promised_gradient), "gradient " .. i)
  end
end

local function compare_curvature(case, device)
  local x = ty.tensor({ 0.25, -0.25, 50.5, -50.5, 200.5, -200.5, 9999.5, -9999.5 }, { requires_grad = true })
  if case.name == "special.log_ndtr" then
    x = x:detach():clamp_min(-300):requires_grad_() -- further out, PyTorch has no digits left in float64 either
  end
  local args, options =
    case:arguments({ in_float64[case.name] and x:detach():double():requires_grad_() or x })
  if not case:results({ x }, "cpu")[1].requires_grad or case.name == "hardsigmoid" then
    return -- PyTorch has no second derivative of that one
  end
  local wanted = torch.eval(
    [[
    options = dict(options)
    if code:
        y = eval(code, {**globals(), **dict(zip("abcdefgh", args))})
    elif "." in name:
        y = eval("torch." + name)(*args, **options)
    else:
        y = getattr(F if hasattr(F, name) else torch, name)(*args, **options)
    first = torch.autograd.grad(y.sum(), args[0], create_graph=True)[0]
    torch.autograd.grad(first.sum() + 0 * args[0].sum(), args[0])[0] ]],
    { name = case.name, code = case.torch or false, args = args, options = options }
  )
  local input = x:to(device):detach():requires_grad_()
  local first = ty.grad(case:results({ input }, device)[1]:sum(), { input }, { create_graph = true })[1]
  local got = ty.grad(first:sum() + 0 * input:sum(), { input })[1]
  assert.is_nil(differences({ x }, wanted, got, is_finite), "second derivative")
end

local names = {}
for name in pairs(samples) do
  names[#names + 1] = Case.rows[name] and Case.rows[name][1].elementwise and name or nil
end
for name in
  ("ceil clamp erfinv floor floor_divide fmod gelu isclose nan_to_num pow remainder round trunc"):gmatch(
    "%S+"
  )
do
  names[#names + 1] = name
end
table.sort(names)

devices.each("at extreme values", function(device)
  for _, name in ipairs(names) do
    local case = Case.new(name, samples[name], 1)
    if case.torch ~= false then
      torch.it(name .. " agrees with PyTorch", function()
        local takes_floats = not (name:find("^bitwise") or name == "gcd" or name == "lcm")
        if takes_floats then
          compare(case, device, floats, "float32", false)
          compare(case, device, reals, "float32", true)
        end
        if #case.inputs == 1 and takes_floats then
          compare_curvature(case, device)
        end
        if case.dtypes and case.dtypes ~= "floats" and name ~= "pow" then
          compare(case, device, integers, "int8", false)
        end
      end)
    end
  end
end)
