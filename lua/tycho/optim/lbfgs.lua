---L-BFGS. The history is two matrices, and the inner products between their rows stay on the host. So a direction
---costs a few matrix-vector products, however long the history is.
local check = require("tycho.check")
local compensation = require("tycho.support.compensation")
local errors = require("tycho.support.errors")
local Group = require("tycho.optim.group")
local Optimizer = require("tycho.optim.optimizer")
local native = require("tycho.native")
local recording = require("tycho.recording")
local search_line = require("tycho.optim.line_search")
local ty = require("tycho")

-- ---- The parameters as one real vector ----

local function as_real(x)
  return x:is_complex() and x:detach():view_as_real() or x:detach()
end

---@return integer length
---@return table options Of such a vector.
local function measure(params)
  local length, dtype = 0, "float32"
  for _, p in ipairs(params) do
    length, dtype = length + as_real(p):numel(), as_real(p).dtype == "float64" and "float64" or dtype
  end
  return length, { dtype = dtype, device = params[1].device }
end

local function flat_gradient(params, dtype)
  local parts = {}
  for i, p in ipairs(params) do
    parts[i] = as_real(p.grad or ty.zeros_like(p:detach())):reshape(-1):to(dtype)
  end
  return ty.cat(parts)
end

---Runs a formula that sets `p` and `flat`, the parameter's part of the vector. Half precision is compensated.
local function exchange(optimizer, vector, name, body)
  local first, batches = 1, {}
  for _, p in ipairs(optimizer.groups[1].params) do
    local x, is_half = as_real(p), compensation.is_half(p.dtype)
    local state = optimizer.state[p] or {}
    local kept = is_half
      and (state.compensation or ty.zeros_like(x, { dtype = compensation.DTYPE })):to(p.device)
    state.compensation = kept or nil
    optimizer.state[p] = next(state) and state or optimizer.state[p]
    batches[x.dtype] = batches[x.dtype] or {}
    table.insert(batches[x.dtype], { x, vector:narrow(1, first, x:numel()):view(x.shape), kept or nil })
    first = first + x:numel()
  end
  for dtype, rows in pairs(batches) do
    local columns, is_half = {}, compensation.is_half(dtype)
    for column = 1, #rows[1] do
      for _, row in ipairs(rows) do
        columns[#columns + 1] = row[column]
      end
    end
    local names = is_half and "p flat compensation" or "p flat"
    local text =
      table.concat({ name, names, names, is_half and compensation.around(body, "p", dtype) or body }, "|")
    native.operators.update_each(text, columns, #rows)
  end
  return vector
end

-- ---- The direction ----

local function appended(rows, row, most)
  local kept = math.min(#rows, most - 1)
  return ty.cat({ rows:narrow(1, #rows - kept + 1, kept), row:unsqueeze(1) })
end

---Takes in the last step s, and the change y that it made to the gradient. `products[j][i]` is s_i . y_j, for i <= j.
local function remember(state, s, y, most)
  local curvature, y_squared = unpack(ty.stack({ y:dot(s), y:dot(y) }):totable())
  if curvature > 1e-10 then
    state.old_stps, state.old_dirs = appended(state.old_stps, s, most), appended(state.old_dirs, y, most)
    local count, old = #state.old_stps, state.products
    local first = #old - count + 2
    state.products = old:narrow(1, first, count - 1):narrow(2, first, count - 1):pad({ 0, 1, 0, 1 })
    state.products[count] = state.old_stps:mv(y):cpu()
    state.products[count][count] = curvature
    state.H_diag = curvature / y_squared
  end
end

---The two-loop recursion, with each loop's vector kept as its coefficients.
local function descent(state, gradient)
  local S, Y, count = state.old_stps, state.old_dirs, #state.old_stps
  if count == 0 then
    return gradient * -state.H_diag
  end
  local like, products = { dtype = S.dtype, device = S.device }, state.products:data_ptr()
  local function product(i, j)
    return products[(j - 1) * count + i - 1]
  end
  local alphas = S:mv(gradient):totable()
  for i = count, 1, -1 do
    local sum = -alphas[i]
    for j = i + 1, count do
      sum = sum - alphas[j] * product(i, j)
    end
    alphas[i] = sum / product(i, i)
  end
  local direction = gradient:addmv(Y.T, ty.tensor(alphas, like)):mul_(-state.H_diag)
  local shares = Y:mv(direction):totable()
  for j = 1, count do
    local sum = shares[j]
    for i = 1, j - 1 do
      sum = sum + shares[i] * product(i, j)
    end
    shares[j] = alphas[j] - sum / product(j, j)
  end
  return direction:addmv(S.T, ty.tensor(shares, like))
end

-- ---- The state, which is the first parameter's ----

local NUMBERS = { n_iter = 0, func_evals = 0, H_diag = 1 }

---The shape of each of its tensors, for a history of `count` steps.
local function shapes_of(length, count)
  return {
    last_step = { length },
    prev_flat_grad = { length },
    old_stps = { count, length },
    old_dirs = { count, length },
    products = { count, count },
  }
end

---Makes the state, or brings it to the parameters' device and dtype.
local function place_state(optimizer, length, like)
  local first = optimizer.groups[1].params[1]
  local state = optimizer.state[first] or {}
  optimizer.state[first] = state
  for name, start in pairs(NUMBERS) do
    state[name] = state[name] or start
  end
  for name, shape in pairs(shapes_of(length, 0)) do
    local options = name == "products" and { dtype = "float64", device = "cpu" } or like
    state[name] = (state[name] or ty.zeros(shape, options)):to(options.device):to(options.dtype)
  end
  return state
end

local function restore(saved, p, params)
  local is_first = rawequal(p, params[1]) and next(saved) ~= nil
  local count = check.is_tensor(saved.products) and saved.products:dim() > 0 and #saved.products or 0
  local shapes, state = is_first and shapes_of((measure(params)), count) or {}, {}
  for name in pairs(is_first and NUMBERS or {}) do
    shapes[name] = {}
  end
  shapes.compensation = saved.compensation and p.shape
  for name, shape in pairs(shapes) do
    local x = saved[name]
    if not check.is_tensor(x) or table.concat(x.shape, " ") ~= table.concat(shape, " ") then
      return nil
    end
    state[name] = NUMBERS[name] and x:item() or x:detach():clone():contiguous()
  end
  return state
end

-- ---- A step ----

local function iterate(optimizer, closure)
  local params, options = optimizer.groups[1].params, optimizer.groups[1].options
  local length, like = measure(params)
  local sign, evaluations, first_loss = options.maximize and -1 or 1, 0, nil
  local budget = options.max_eval or math.floor(options.max_iter * 5 / 4)
  local state = place_state(optimizer, length, like)
  local function evaluate()
    local loss = ty.enable_grad(closure)
    local number = check.is_tensor(loss) and loss:numel() == 1 and loss:item() or loss
    check.that(type(number) == "number", "optim.LBFGS: what the closure returns", "the loss", loss)
    first_loss, evaluations, state.func_evals = first_loss or loss, evaluations + 1, state.func_evals + 1
    return { t = 0, loss = sign * number, gradient = flat_gradient(params, like.dtype):mul_(sign) }
  end
  local function largest(x)
    return x:norm(math.huge):item()
  end

  local here = evaluate()
  for iteration = 1, options.max_iter do
    if largest(here.gradient) <= options.tolerance_grad then
      break
    end
    local is_first = state.n_iter == 0
    local direction = ty.autocast(false, function()
      if not is_first then
        remember(state, state.last_step, here.gradient - state.prev_flat_grad, options.history_size)
      end
      return descent(state, here.gradient)
    end)
    local t = is_first and math.min(1, 1 / here.gradient:norm(1):item()) * options.lr or options.lr
    state.n_iter, state.prev_flat_grad, state.last_step = state.n_iter + 1, here.gradient, direction * t
    here.t, here.slope = 0, here.gradient:dot(direction):item()
    if here.slope > -options.tolerance_change then
      break
    end

    local start, there = exchange(optimizer, ty.empty({ length }, like), "lbfgs_read", "flat = p"), nil
    local function go(distance)
      exchange(optimizer, start:add(direction, { alpha = distance }), "lbfgs_write", "p = flat")
    end
    if options.line_search_fn then
      local ok, found = errors.catch(search_line, function(distance)
        go(distance)
        local point = evaluate()
        point.t, point.slope = distance, point.gradient:dot(direction):item()
        return point
      end, here, t, largest(direction), budget - evaluations)
      if not ok then -- as when a trial step makes a matrix indefinite
        go(0)
        errors.rethrow(found)
      end
      there, t, state.last_step = found, found.t, direction * found.t
    end
    go(t)
    if iteration == options.max_iter then
      break
    end
    there = there or evaluate()
    local change = math.abs(there.loss - here.loss)
    if
      evaluations >= budget
      or largest(state.last_step) <= options.tolerance_change
      or change < options.tolerance_change
    then
      break
    end
    here = there
  end
  return first_loss
end

local function step(optimizer, closure)
  if recording.active() then
    check.fail(
      "optim.LBFGS decides on the host how often to call its closure; compile the closure, not the step"
    )
  end
  local group = optimizer.groups[1]
  check.that(group.params[1], "optim.LBFGS: params", "a list of one or more", group.params)
  for i, p in ipairs(group.params) do
    Group.check_parameter(optimizer.algorithm, p, i)
    check.that(p.device == group.params[1].device, "optim.LBFGS: every parameter", "on one device", p)
  end
  return recording.outside(iterate, optimizer, closure) -- the state outlives any ty.scope
end

---A quasi-Newton method for smooth losses of the whole data. `opt:step(closure)` takes up to `max_iter` steps, and
---the closure clears the gradients, computes them and returns the loss. `line_search_fn` may be "strong_wolfe".
---
---    local opt = optim.LBFGS(model:parameters(), { line_search_fn = "strong_wolfe" })
local LBFGS = Optimizer.define({
  name = "LBFGS",
  signature = "lr? max_iter? max_eval? tolerance_grad? tolerance_change? history_size? line_search_fn?",
  defaults = {
    lr = 1,
    max_iter = 20,
    max_eval = false,
    tolerance_grad = 1e-7,
    tolerance_change = 1e-9,
    history_size = 100,
    line_search_fn = false,
  },
  checks = {
    max_iter = check.positive_integer,
    history_size = check.positive_integer,
    max_eval = function(name, value)
      check.positive_integer(name, value or 1)
    end,
    line_search_fn = function(name, value)
      check.one_of(name, value or "strong_wolfe", { "strong_wolfe" })
    end,
  },
  check_parameter = function() end,
  step = step,
  restore = restore,
})

return LBFGS
