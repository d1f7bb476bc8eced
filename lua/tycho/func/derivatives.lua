---Gradients, and the products of a Jacobian with a vector.
local Trace = require("tycho.func.trace")
local check = require("tycho.check")
local nests = require("tycho.func.nests")
local pack = require("tycho.support.pack")
local recording = require("tycho.recording")
local ty = require("tycho")

---@class tycho.func
local func = {}

---@param request tycho.func.Request
---@return tycho.func.Trace
---@return any gradients
local function gradients(request, ...)
  local trace = Trace.run(request, ...)
  local y = trace.nest_outputs(trace.outputs)
  if not (check.is_tensor(y) and y:numel() == 1 and y:is_floating_point()) then
    check.fail(
      "%s: the function must return one real number as a tensor, got %s; reduce it, use has_aux or take jacrev",
      request.name,
      check.describe(y)
    )
  end
  return trace, trace.nest_inputs(trace:pull_back({ ty.ones_like(y) }, true))
end

local read_grad = check.signature("func.grad", "func argnums? has_aux?", { argnums = 1, has_aux = false })

---Turns a function with a single number as its result into its gradient by the argument `argnums`, which may be a
---table of tensors. For a list of `argnums` it gives a list. With `has_aux`, a second result is passed on.
---
---    ty.func.grad(ty.func.grad(ty.sin))(ty.tensor(1))
---@param ... any `func`, `argnums`, `has_aux`.
---@return function
function func.grad(...)
  local request = Trace.request("func.grad", 1, read_grad(...))
  return recording.watching(request, request.name, function(...)
    local trace, grads = gradients(request, ...)
    return trace:results(request, grads)
  end)
end

local read_grad_and_value =
  check.signature("grad_and_value", "func argnums? has_aux?", { argnums = 1, has_aux = false })

---As `grad`, but the function that it makes returns the gradient and then the value.
---
---    local slope, value = ty.func.grad_and_value(ty.sin)(ty.tensor(1))
---@param ... any `func`, `argnums`, `has_aux`.
---@return function
function func.grad_and_value(...)
  local request = Trace.request("grad_and_value", 1, read_grad_and_value(...))
  return recording.watching(request, request.name, function(...)
    local trace, grads = gradients(request, ...)
    return trace:results(request, grads, trace:value())
  end)
end

---@param count integer
---@return integer[]
local function positions(count)
  local list = {}
  for i = 1, count do
    list[i] = i
  end
  return list
end

---Calls `fn` on the arguments. Gives its result, and a function from a cotangent, shaped like that, to a gradient for
---each argument. A last argument `{ has_aux = true }` passes a second result of `fn` on.
---
---    local y, pull_back = ty.func.vjp(ty.sin, ty.randn(3))
---    pull_back(ty.ones(3))
---@param fn function
---@param ... any
---@return any result
---@return function pull_back
---@return any aux
function func.vjp(fn, ...)
  local primals = pack(...)
  local last = primals[primals.n]
  local has_options = check.is_plain_table(last) and last.has_aux ~= nil
  local count = primals.n - (has_options and 1 or 0)
  check.that(count > 0, "vjp: the second argument", "a tensor or a table of tensors", nil)
  local request =
    Trace.request("vjp", 1, { func = fn, argnums = positions(count), has_aux = has_options and last.has_aux })
  local trace = Trace.run(request, unpack(primals, 1, count))
  return trace:results(request, trace:value(), function(cotangent, ...)
    cotangent = select("#", ...) > 0 and { cotangent, ... } or cotangent
    local cotangents = nests.match(trace.outputs, trace.nest_outputs, cotangent, "vjp: the cotangents")
    return unpack(trace.nest_inputs(trace:pull_back(cotangents)))
  end)
end

local read_jvp = check.signature("jvp", "func primals tangents * has_aux?", { has_aux = false })

---Calls `func` on the list `primals`. Gives its result, and the derivative of that in the direction of `tangents`.
---
---    local y, slope = ty.func.jvp(ty.sin, { ty.randn(3) }, { ty.ones(3) })
---@param ... any `func`, `primals`, `tangents`, and by name `has_aux`.
---@return any result
---@return any derivative
---@return any aux
function func.jvp(...)
  local args = read_jvp(...)
  for _, name in ipairs({ "primals", "tangents" }) do
    args[name] = check.is_tensor(args[name]) and { args[name] } or args[name]
    local is_list = check.is_plain_table(args[name]) and args[name][1] ~= nil
    check.that(is_list, "jvp: " .. name, "a list with one for each argument", args[name])
    check.list("jvp: " .. name, args[name])
  end
  args.argnums = positions(#args.primals)
  local request = Trace.request("jvp", 2, args)
  local trace = Trace.run(request, unpack(args.primals))
  local tangents = nests.match(trace.inputs, trace.nest_inputs, args.tangents, "jvp: the tangents")
  return trace:results(request, trace:value(), trace.nest_outputs(trace:transposed():pull_back(tangents)))
end

return func
