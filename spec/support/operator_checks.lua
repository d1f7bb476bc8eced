-- The checks that every operator's sample goes through. Each takes a Case and a device.
local Case = require("spec.support.case")
local T = require("spec.support.sample")
local assert = require("luassert")
local expect = require("spec.support.expect")
local ty = require("tycho")

local checks = {}

local tolerances = { float64 = 1e-9, float32 = 2e-5, float16 = 4e-3, bfloat16 = 3e-2 }

local function map(list, fn, ...)
  local result = {}
  for i, item in ipairs(list) do
    result[i] = fn(item, i, ...)
  end
  return result
end

local function is_float(dtype)
  return tolerances[dtype] ~= nil
end

-- ---- Placing inputs on the device ----

local function dense(x, device)
  return x:clone():to(device)
end

-- The same values in column-major order, at an offset and with junk between them.
local function strided(x, device)
  local stride, length = {}, 2
  for d, size in ipairs(x.shape) do
    stride[d], length = length, length * size
  end
  local buffer = ty.full({ length + 1 }, 77, { dtype = x.dtype })
  buffer:as_strided(x.shape, stride, 1):copy_(x)
  return buffer:to(device):as_strided(x.shape, stride, 1)
end

local function channels_last(x, device)
  return x:dim() == 4 and dense(x:permute(1, 3, 4, 2):contiguous(), device):permute(1, 4, 2, 3)
    or dense(x, device)
end

-- The first slice, repeated with stride 0.
local function expanded(x, device)
  return x:dim() > 0 and dense(x:narrow(1, 1, 1), device):expand(x.shape) or dense(x, device)
end

local function leaves(case, tensors, device, place)
  local wanting = {}
  local inputs = map(tensors, function(x, i)
    local leaf = (place or dense)(x, device, i):detach()
    if case:takes_gradient(i, x) then
      wanting[#wanting + 1] = leaf:requires_grad_()
    end
    return leaf
  end)
  return inputs, wanting
end

-- ---- Running ----

-- The weighted sum of the results. `curved` adds their squares, so that upstream gradients vary too.
local function loss_of(results, curved)
  local loss
  for i, y in ipairs(results) do
    if y.requires_grad then
      local term = ((curved and y + y * y / 8 or y) * Case.weights(y, i)):sum()
      loss = loss and loss + term or term
    end
  end
  return loss
end

local function gradients(loss, inputs, create_graph)
  local grads = loss
    and #inputs > 0
    and ty.grad(loss, inputs, { allow_unused = true, create_graph = create_graph })
  return map(inputs, function(x, i)
    return grads and grads[i] or ty.zeros_like(x)
  end)
end

local function evaluate(case, tensors, device, place)
  local inputs, wanting = leaves(case, tensors, device, place)
  local results = case:results(inputs, device)
  return results, gradients(loss_of(results), wanting)
end

local function values(case, tensors, device, place)
  return (evaluate(case:with({ grad = false }), tensors, device, place))
end

local function compare(wanted, got, tolerance, what)
  assert.equal(#wanted, #got, what .. ": their number differs")
  for i, y in ipairs(got) do
    local allowed = is_float(y.dtype) and math.max(tolerances[y.dtype], tolerances[tolerance.dtype] or 0) or 0
    expect.close(wanted[i], y, allowed * tolerance.factor, ("%s %d"):format(what, i))
  end
end

local function within(case, dtype)
  return { dtype = dtype, factor = case.tolerance }
end

local function kinds(tensors)
  return map(tensors, function(x)
    return { x.dtype, x.shape }
  end)
end

local function same_run(case, dtype, what, wanted, got)
  compare(wanted[1], got[1], within(case, dtype), what .. " result")
  compare(wanted[2], got[2], within(case, dtype), what .. " gradient")
end

-- ---- The checks ----

-- A narrow dtype gives what the widest of its kind gives on the CPU, and leaves its inputs alone.
function checks.dtype(case, device, dtype)
  local tensors = case:tensors(dtype)
  local inputs = leaves(case:with({ grad = false }), tensors, device)
  local results = case:results(inputs, device)
  assert.is_true(#results > 0)
  for i, x in ipairs(inputs) do
    if not (case:writes() and i == 1) and not case.inputs[i].constant then
      expect.close(tensors[i], x, 0, dtype .. " input " .. i)
    end
  end
  if case.random then
    local on_cpu = values(case, tensors, "cpu")
    return compare(on_cpu, results, within(case, dtype), dtype .. " draw")
  end
  local wide = map(tensors, function(x, i)
    local stays = case.inputs[i].dtype or dtype == "bool"
    return stays and x or x:to(is_float(dtype) and "float64" or "int64")
  end)
  local wanted = map(values(case, wide, "cpu"), function(y, i)
    return y:to(results[i].dtype)
  end)
  compare(wanted, results, within(case, dtype), dtype .. " result")
end

function checks.layouts(case, device, dtype)
  local tensors = case:tensors(dtype)
  local wanted = { evaluate(case, tensors, "cpu") }
  same_run(case, dtype, "strided", wanted, { evaluate(case, tensors, device, strided) })
  if tensors[1]:dim() == 4 then
    same_run(case, dtype, "channels-last", wanted, { evaluate(case, tensors, device, channels_last) })
  end
  local function repeating(x, on, i)
    local input = case.inputs[i]
    return ((input.dtype or input.constant or (case:writes() and i == 1)) and dense or expanded)(x, on)
  end
  local repeated = map(tensors, function(x, i)
    return repeating(x, "cpu", i):contiguous()
  end)
  local got = values(case, tensors, device, repeating)
  compare(values(case, repeated, "cpu"), got, within(case, dtype), "expanded result")
end

-- The first input that can be is spread over `buffer`, so that its last slice lies over 2^31 elements in.
function checks.far_apart(case, buffer)
  local tensors, spread = case:tensors(buffer.dtype), false
  local function place(x, device)
    if spread or x.dtype ~= buffer.dtype or x:dim() == 0 or #x < 2 then
      return dense(x, device)
    end
    local stride = x:contiguous():stride()
    spread, stride[1] = true, math.ceil(2 ^ 31 / (#x - 1) / 8) * 8
    return buffer:as_strided(x.shape, stride):copy_(x)
  end
  local got = values(case, tensors, buffer.device, place)
  compare(values(case, tensors, "cpu"), got, within(case, buffer.dtype), "result")
end

-- An operand of an element-wise operator acts as if expanded, and its gradient is the sum over the repeats.
function checks.broadcasting(case, device, dtype)
  local tensors = case:tensors(dtype, function(_, i)
    return ({ { 3, 1 }, { 4 }, { 2, 1, 1 } })[(i - 1) % 3 + 1]
  end)
  local shape = #tensors > 2 and { 2, 3, 4 } or { 3, 4 }
  local inputs, wanting = leaves(case, tensors, "cpu")
  local results = case:results(map(inputs, function(x)
    return x:expand(shape):contiguous()
  end))
  local wanted = { results, gradients(loss_of(results), wanting) }
  same_run(case, dtype, "broadcast", wanted, { evaluate(case, tensors, device) })
end

-- The gradients of `objective(inputs, wanting)` agree with central differences along a random direction.
local function check_derivatives(case, device, objective, what)
  local tensors, step = case:tensors("float64"), 1e-6
  local inputs, wanting = leaves(case, tensors, device)
  local total = objective(inputs, wanting)
  local grads, k = gradients(total, wanting), 0
  for i, x in ipairs(tensors) do
    if total and inputs[i].requires_grad then
      local direction = Case.make(T(), "float64", 2000 + i, x.shape)
      local function moved(distance)
        local shifted = { unpack(tensors) }
        shifted[i] = x + direction * distance
        return objective(leaves(case, shifted, device)):item()
      end
      k = k + 1
      local derivative = (grads[k]:to("cpu") * direction):sum():item()
      expect.close((moved(step) - moved(-step)) / (2 * step), derivative, 2e-6 * case.tolerance, what .. i)
    end
  end
end

function checks.first_derivative(case, device)
  check_derivatives(case, device, function(inputs, wanting)
    local results = case:results(inputs, device)
    local loss = loss_of(results)
    assert(
      loss or #wanting == 0 or not is_float(results[1].dtype),
      "no gradient, but the sample does not say so"
    )
    return loss
  end, "gradient of input ")
end

function checks.second_derivative(case, device)
  local function of_gradients(inputs, wanting)
    local loss = loss_of(case:results(inputs, device), true)
    return loss and loss_of(gradients(loss, wanting, true))
  end
  local function check_in_float64()
    check_derivatives(case, device, of_gradients, "second derivative for input ")
  end
  if case.grad ~= 1 then
    return check_in_float64()
  end
  local twice, refusal = pcall(check_in_float64)
  if not twice then
    return assert.matches("cannot be differentiated twice", tostring(refusal))
  end
  local function curvature(dtype)
    local inputs, wanting = leaves(case, case:tensors(dtype), device)
    return gradients(of_gradients(inputs, wanting), wanting)
  end
  local ok, got = pcall(curvature, "float32")
  if ok then
    compare(
      curvature("float64"),
      got,
      { dtype = "float32", factor = 20 * case.tolerance },
      "second derivative"
    )
  else
    assert.matches("twice", got)
  end
end

function checks.in_place(case, device, dtype)
  local tensors = case:tensors(dtype)
  local wanted = { evaluate(case, tensors, "cpu") }
  local result, in_place = wanted[1][1], case:with({ name = case.name .. "_" })
  if not ty.is_tensor(case:arguments(tensors)[1]) then
    return
  elseif table.concat(result.shape, " ") ~= table.concat(tensors[1].shape, " ") then
    return expect.error(function()
      values(in_place, tensors, device)
    end, in_place.name)
  end
  local inputs = leaves(case:with({ grad = false }), tensors, device, strided)
  local returned = in_place:results(inputs, device)
  compare({ result, result }, { inputs[1], returned[1] }, within(case, dtype), "in-place result")
  if result.requires_grad then
    same_run(case, dtype, "in-place", wanted, { evaluate(in_place, tensors, device) })
  end
end

-- Overwriting an input or a result before backward gives an error, or else the gradients of the old values.
function checks.overwriting(case, device, dtype)
  local tensors = case:tensors(dtype)
  local results, wanted = evaluate(case, tensors, device)
  for target = 1, #tensors + #results do
    local inputs, wanting = leaves(case, case:tensors(dtype), device)
    local made = case:results(inputs, device)
    local loss, victim = loss_of(made), (inputs[target] or made[target - #inputs]):detach()
    local ok, got = pcall(victim.fill_, victim, 1)
    if ok then
      ok, got = pcall(gradients, loss, wanting)
      assert(ok or got:find("changed in place"), got)
    end
    if ok then
      compare(wanted, got, within(case, dtype), ("after writing to tensor %d, gradient"):format(target))
    end
  end
end

local function agree_with_torch(case, results, grads, tensors, dtype)
  local wanted, wanted_grads = case:reference(tensors, grads and map(results, Case.weights))
  assert.same(kinds(wanted), kinds(results), dtype .. " results differ from PyTorch's in dtype or shape")
  if not case.random then
    compare(wanted, results, within(case, dtype), dtype .. " result")
  end
  if #wanted_grads > 0 and not case.random then
    compare(wanted_grads, grads, within(case, dtype), dtype .. " gradient")
  end
end

function checks.torch(case, device, dtype)
  local tensors = case:tensors(dtype)
  local results, grads = evaluate(case, tensors, device)
  agree_with_torch(case, results, grads, tensors, dtype)
end

-- Where PyTorch has no kernel for a dtype, `checks.dtype` alone speaks for it.
function checks.torch_dtype(case, device, dtype)
  local tensors = case:tensors(dtype)
  if pcall(case.reference, case, tensors) then
    agree_with_torch(case, values(case, tensors, device), nil, tensors, dtype)
  end
end

-- `case` has complex inputs. Where PyTorch refuses them and Tycho does not, finite differences speak alone.
function checks.complex(case, device)
  local tensors = case:tensors("float64")
  local ok, results, grads = pcall(evaluate, case, tensors, device)
  if not ok then
    return assert(tostring(results):find("complex"), results)
  elseif case.torch ~= false and pcall(case.reference, case, tensors, map(results, Case.weights)) then
    agree_with_torch(case, results, grads, tensors, "float64")
  elseif case.grad ~= false and case.gradcheck ~= false then
    checks.first_derivative(case, device)
  end
  if case.index == 1 and case.strided ~= false and not case.random then
    checks.compiled(case, device, "float32")
  end
end

-- With the inputs that take gradients far out, or all zero, whatever is finite in PyTorch is finite.
function checks.finite(case, device)
  for _, factor in ipairs({ 1000, 0 }) do
    local tensors = map(case:tensors("float32"), function(x, i)
      return case:takes_gradient(i, x) and x * factor or x
    end)
    local known, wanted = pcall(case.reference, case, tensors)
    if known then
      local results, grads = evaluate(case, tensors, device)
      local wanted_grads = select(2, case:reference(tensors, map(results, Case.weights)))
      for what, pair in pairs({ result = { wanted, results }, gradient = { wanted_grads, grads } }) do
        for i, y in ipairs(pair[1]) do
          local lost = y:isfinite():gt(pair[2][i]:isfinite():cpu()):any():item()
          assert(not lost, ("%s %d is not finite for inputs times %d"):format(what, i, factor))
        end
      end
    end
  end
end

-- Every first size that equals the first input's becomes 0. What PyTorch takes, Tycho takes, to the same end.
function checks.empty(case, device, dtype)
  local size = case.inputs[1].shape[1]
  local tensors = case:tensors(dtype, function(shape)
    shape[1] = shape[1] == size and 0 or shape[1]
    return shape
  end)
  local ok, results, grads = pcall(function()
    local made, derivatives = evaluate(case, tensors, device)
    ty.synchronize(device) -- a GPU reports a bad position only now
    return made, derivatives
  end)
  if case.empty ~= false and pcall(case.reference, case, tensors) then
    assert(ok, results)
    -- Some of PyTorch's own backward passes fail on empty tensors.
    local differentiable = pcall(case.reference, case, tensors, map(results, Case.weights))
    agree_with_torch(case, results, differentiable and grads or nil, tensors, dtype)
  elseif not ok and not Case.rows[case.name][1].internal then
    assert.matches(case.name, results, 1, true)
  end
end

-- In some of their forms, these bring values to the host: for a shape, a Lua value or a copy.
local reads_values = {}
for name in
  ([[allclose argwhere bincount cpu equal index index_put masked_select nonzero one_hot repeat_interleave
  tensor_split unique unique_consecutive]]):gmatch("%S+")
do
  reads_values[name] = true
end

-- Recorded and then replayed, with its gradient. An operator that must read values says so instead.
function checks.compiled(case, device, dtype)
  local tensors = case:tensors(dtype)
  local step = ty.compile(function(inputs)
    local results, grads = evaluate(case, inputs, device)
    return { results, grads }
  end)
  for _ = 1, 2 do
    ty.manual_seed(case.index)
    local ok, got = pcall(
      step,
      map(tensors, function(x)
        return dense(x, device)
      end)
    )
    if not ok then
      return assert.truthy(reads_values[case.name] and got:find("inside a compiled function", 1, true), got)
    end
    same_run(case, dtype, "compiled", { evaluate(case, tensors, device) }, got)
  end
end

-- ---- Under ty.func ----

local SAMPLES = 3

-- `fn` of each sample's inputs, stacked: what vmap must give.
local function looped(fn, inputs, dims)
  local rows = {}
  for sample = 1, SAMPLES do
    rows[sample] = fn(map(inputs, function(x, i)
      return dims[i] and x[sample] or x
    end))
  end
  return map(rows[1], function(_, i)
    return ty.stack(map(rows, function(row)
      return row[i]
    end))
  end)
end

local function mapped(fn, inputs, dims)
  return ty.func.vmap(fn, { in_dims = { dims, 1 }, randomness = "same" })(inputs, ty.zeros(SAMPLES))
end

-- With the inputs that `dims` names mapped: the results, each sample's gradients, and a backward pass through it all.
local function check_mapping(case, device, dtype, dims)
  local tensors = map(case:tensors(dtype), function(x, i)
    return not dims[i] and x
      or ty.stack(map({ 0, 100, 200 }, function(shift)
        return case:with({ index = case.index + shift }):tensors(dtype)[i]
      end))
  end)
  local function each_sample(inputs)
    local results, grads = evaluate(case, inputs, device)
    for _, y in ipairs(results) do
      grads[#grads + 1] = y:detach()
    end
    return grads
  end
  local function through(batch)
    local inputs, wanting = leaves(case, tensors, device)
    local results = batch(function(sample)
      return case:results(
        map(sample, function(x)
          return x:clone()
        end),
        device
      )
    end, inputs, dims)
    return gradients(loss_of(results, true), wanting)
  end
  local ok, got = pcall(mapped, each_sample, tensors, dims)
  if not ok then
    return assert.truthy(reads_values[case.name] and got:find("under vmap", 1, true), got)
  end
  compare(looped(each_sample, tensors, dims), got, within(case, dtype), "mapped result or gradient")
  compare(through(looped), through(mapped), within(case, dtype), "gradient through vmap")
end

-- All inputs are mapped; then, with `each_alone`, one at a time.
function checks.batched(case, device, dtype, each_alone)
  for alone = 0, each_alone and #case.inputs > 1 and #case.inputs or 0 do
    check_mapping(
      case,
      device,
      dtype,
      map(case.inputs, function(_, i)
        return (alone == 0 or alone == i) and 1
      end)
    )
  end
end

-- Forward mode is the transpose of reverse mode, and a backward pass can be mapped on its own.
function checks.transposed(case, device, dtype)
  local inputs, wanting = leaves(case, case:tensors(dtype), device)
  local function fn(variables)
    local count = 0
    return case:results(
      map(inputs, function(x)
        count = count + (x.requires_grad and 1 or 0)
        return x.requires_grad and variables[count] or x:clone()
      end),
      device
    )
  end
  local function dot(a, b)
    local sum = 0
    for i, x in ipairs(a) do
      sum = sum + (x:double() * b[i]:double()):sum():item()
    end
    return sum
  end
  local results, pull_back = ty.func.vjp(fn, wanting)
  local cotangents, tangents = map(results, Case.weights), map(wanting, Case.weights)
  local ok, refusal, pushed = pcall(ty.func.jvp, fn, { wanting }, { tangents })
  assert(ok or case.grad == 1 and refusal:find("cannot be differentiated twice"), refusal)
  ty.no_grad(function()
    if ok then
      local tolerance = 50 * tolerances[dtype] * case.tolerance
      expect.close(dot(pull_back(cotangents), tangents), dot(pushed, cotangents), tolerance)
    end
    local stacked = map(cotangents, function(y)
      return ty.stack({ y, y * y, y + y })
    end)
    local dims = map(stacked, function()
      return 1
    end)
    compare(
      looped(pull_back, stacked, dims),
      mapped(function(sample)
        return pull_back(sample)
      end, stacked, dims),
      within(case, dtype),
      "mapped backward pass"
    )
  end)
end

return checks
