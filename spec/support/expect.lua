-- Assertions on tensors and errors.
local assert = require("luassert")
local ty = require("tycho")

local expect = {}

local function flatten(value, list)
  if type(value) == "table" then
    for _, item in ipairs(value) do
      flatten(item, list)
    end
  else
    list[#list + 1] = value == true and 1 or value == false and 0 or tonumber(value)
  end
  return list
end

local function shape_of(value)
  if ty.is_tensor(value) then
    return value.shape
  end
  local shape = {}
  while type(value) == "table" do
    shape[#shape + 1], value = #value, value[1]
  end
  return shape
end

local function numbers(value)
  if ty.is_tensor(value) then
    value = (value:is_complex() and value:view_as_real() or value):totable()
  end
  return flatten(value, {})
end

-- Equal shapes, NaNs and infinities, and other elements within tolerance * (1 + |wanted|). Each side is a
-- tensor, nested lists or a number.
function expect.close(wanted, got, tolerance, what)
  tolerance, what = tolerance or 1e-5, what and what .. ": " or ""
  assert.same(shape_of(wanted), shape_of(got), what .. "shapes differ")
  local a, b = numbers(wanted), numbers(got)
  for i, x in ipairs(a) do
    local y = b[i]
    local near = math.abs(x) < math.huge and math.abs(x - y) <= tolerance * (1 + math.abs(x))
    if not (near or x == y or (x ~= x and y ~= y)) then
      error(("%selement %d of %d is %.10g, expected %.10g"):format(what, i, #a, y, x), 2)
    end
  end
end

-- `fn` raises an error that holds each of the plain texts. Returns the message.
function expect.error(fn, ...)
  local ok, message = pcall(fn)
  assert.is_false(ok, "expected an error")
  for _, text in ipairs({ ... }) do
    assert.is_truthy(
      tostring(message):find(text, 1, true),
      ("%q is not in: %s"):format(text, tostring(message))
    )
  end
  return message
end

-- Compiled, `fn` gives the same list of tensors when it is recorded, captured and replayed. `arguments(turn)` makes its
-- arguments, and `compare` is called as `close` is, less the tolerance.
function expect.same_compiled(fn, arguments, compare)
  local compiled = ty.compile(fn)
  for turn = 1, 3 do
    local wanted = fn(arguments(turn))
    for i, got in ipairs(compiled(arguments(turn))) do
      compare(wanted[i], got, "result " .. i)
    end
  end
end

-- The gradients of `fn(inputs...)`, a tensor, agree with central differences. Inputs are float64 tensors.
function expect.gradients(fn, inputs, tolerance)
  local leaves, weights = {}, nil
  for i, x in ipairs(inputs) do
    leaves[i] = x:detach():requires_grad_()
  end
  local function loss(args)
    local y = fn(unpack(args))
    weights = weights
      or ty.arange(0, y:numel(), { device = y.device }):to(y.dtype):add(1):sin():reshape(y.shape)
    return (y * weights):sum()
  end
  local grads = ty.grad(loss(leaves), leaves, { allow_unused = true })
  for i, x in ipairs(inputs) do
    local values, derivatives, step = numbers(x), {}, 1e-6
    local function loss_with(k, value)
      local args, original = { unpack(leaves) }, values[k]
      values[k] = value
      args[i] = ty.tensor(values, { dtype = x.dtype, device = x.device }):reshape(x.shape):requires_grad_()
      values[k] = original
      return loss(args):item()
    end
    for k, value in ipairs(values) do
      derivatives[k] = (loss_with(k, value + step) - loss_with(k, value - step)) / (2 * step)
    end
    local got = grads[i] or ty.zeros_like(x)
    assert.same(x.shape, got.shape)
    expect.close(derivatives, got:reshape(#derivatives), tolerance or 1e-6, "gradient of input " .. i)
  end
end

return expect
