---Backward passes, hooks on gradients, and operators whose gradient is written in Lua.
local backward_pass = require("tycho.support.backward_pass")
local check = require("tycho.check")
local current_mode = require("tycho.support.modes").current
local errors = require("tycho.support.errors")
local modes = require("tycho.modes")
local native = require("tycho.native")
local pack = require("tycho.support.pack")
local recording = require("tycho.recording")
local running_layer = require("tycho.support.running_layer")

---@class tycho.Tensor
local methods = native.tensor_methods
local ty = {}

---@param name string
---@param value any A tensor or a list of them.
---@param has_gaps? boolean
---@return table
local function as_list(name, value, has_gaps)
  local list = check.is_tensor(value) and { value } or value
  check.that(type(list) == "table" and (has_gaps or list[1]), name, "a tensor or a list of tensors", value)
  if not has_gaps then
    check.list(name, list)
  end
  for key, item in pairs(list) do
    if has_gaps then
      check.positive_integer(name .. ": a position", key)
    end
    check.that(
      key == "n" or check.is_tensor(item) or (has_gaps and not item),
      name,
      "a list of tensors",
      item
    )
  end
  return list
end

---@param args table
---@return boolean retain_graph
---@return boolean create_graph
local function graph_options(args)
  check.type("create_graph", args.create_graph or false, "boolean")
  check.type("retain_graph", args.retain_graph or false, "boolean")
  local create_graph = args.create_graph == true
  return args.retain_graph or (args.retain_graph == nil and create_graph), create_graph
end

local read_backward = check.signature("backward", "gradient? retain_graph? create_graph?")

---Adds this tensor's gradient to the `grad` of every leaf that it came from.
---
---    local w = ty.tensor(3, { requires_grad = true })
---    w:square():backward() -- w.grad is now 6
---@param ... any `gradient`, needed unless the tensor has one element; `retain_graph`; `create_graph`.
function methods:backward(...)
  check.colon(check.is_tensor(self), "loss:backward()")
  local args = read_backward(...)
  if args.gradient ~= nil then
    check.tensor("backward: gradient", args.gradient)
  end
  backward_pass.run(native.backward, { self }, { args.gradient }, nil, graph_options(args))
end

local read_grad =
  check.signature("grad", "outputs inputs grad_outputs? retain_graph? create_graph? * allow_unused?")

---The gradients of the outputs' sum with respect to each input, as a list. No `grad` field changes.
---
---    local x = ty.tensor(3, { requires_grad = true }); print(ty.grad(x * x, { x })[1])
---@param ... any `outputs`, `inputs`, `grad_outputs`, `retain_graph`, `create_graph`, and by name `allow_unused`.
---@return tycho.Tensor[]
function ty.grad(...)
  local args = read_grad(...)
  local outputs, inputs = as_list("grad: outputs", args.outputs), as_list("grad: inputs", args.inputs)
  local seeds = as_list("grad: grad_outputs", args.grad_outputs or {}, true)
  if table.maxn(seeds) > #outputs then
    check.fail("grad: got %d grad_outputs for %d outputs", table.maxn(seeds), #outputs)
  end
  local grads = native.backward(outputs, seeds, inputs, graph_options(args))
  for i = 1, args.allow_unused and 0 or #inputs do
    if not grads[i] then
      check.fail(
        "grad: the outputs do not depend on input %d; pass { allow_unused = true } to get nil for it",
        i
      )
    end
  end
  return grads
end

---Sets whether gradients are recorded for this leaf.
---
---    ty.randn(3):requires_grad_()
---@param required? boolean True by default.
---@return tycho.Tensor self
function methods:requires_grad_(required, ...)
  check.colon(check.is_tensor(self), "x:requires_grad_()")
  check.no_more("requires_grad_", ...)
  self.requires_grad = required == nil or required
  return self
end

---Makes `backward` fill in `grad` although this tensor is no leaf.
---
---    model(ty.randn(2)):retain_grad()
function methods:retain_grad(...)
  check.no_more("retain_grad", ...)
  native.retain_grad(self)
end

---Calls `fn` in the modes of a backward pass.
local function in_backward(create_graph, fn, ...)
  return errors.carry(modes.autocast, false, create_graph and modes.enable_grad or modes.no_grad, fn, ...)
end

---@param x tycho.Tensor
---@param hook function?
---@param after_accumulation boolean
---@return { remove: fun() }
local function add_hook(x, hook, after_accumulation)
  check.type("hook", hook, "function")
  local leaf = after_accumulation and x
  local number = native.add_hook(x, function(create_graph, grad)
    if leaf then
      grad:free() -- or this handle would hold the gradient until the next collection
    end
    local changed = hook and in_backward(create_graph, hook, leaf or grad)
    check.that(leaf or not changed or check.is_tensor(changed), "a hook's result", "a tensor or nil", changed)
    return changed
  end, after_accumulation)
  local key, listed =
    setmetatable({ x }, { __mode = "v" }), recording.gradient_hooks[x] or setmetatable({}, { __mode = "v" })
  listed[key], recording.gradient_hooks[x] = hook, x.is_leaf and listed or nil
  return {
    remove = function()
      hook, listed[key] = nil, nil
      local owner = key[1]
      if owner and not native.is_freed(owner) then
        native.remove_hook(owner, number)
      end
    end,
  }
end

---Calls `hook` with this tensor's gradient in each backward pass; a tensor that it returns replaces the gradient.
---
---    local handle = model.weight:register_hook(function(grad) return grad:clamp(-1, 1) end)
---    handle:remove()
---@param hook fun(grad: tycho.Tensor): tycho.Tensor?
---@return { remove: fun() } handle
function methods:register_hook(hook, ...)
  check.colon(check.is_tensor(self), "x:register_hook(hook)")
  check.no_more("register_hook", ...)
  return add_hook(self, hook, false)
end

---Calls `hook` with this leaf each time a backward pass has added to its `grad`.
---
---    model.weight:register_post_accumulate_grad_hook(function(weight) weight.grad:clamp_(-1, 1) end)
---@param hook fun(x: tycho.Tensor)
---@return { remove: fun() } handle
function methods:register_post_accumulate_grad_hook(hook, ...)
  check.colon(check.is_tensor(self), "x:register_post_accumulate_grad_hook(hook)")
  check.no_more("register_post_accumulate_grad_hook", ...)
  return add_hook(self, hook, true)
end

---What a custom operator's `forward` leaves for its `backward`. Any other field may be set on it too.
---@class tycho.CustomContext
---@field needs_input_grad boolean[]
---@field saved_tensors tycho.Tensor[] In `backward`: what `save_for_backward` got.
local Context = require("tycho.support.methods").of("context")
Context.__index = Context

---Keeps tensors for `backward`, which fails if one is changed in place meanwhile.
---@param ... tycho.Tensor?
function Context:save_for_backward(...)
  self.saved_tensors = pack(...)
  for i = 1, select("#", ...) do
    check.that(
      not self.saved_tensors[i] or check.is_tensor(self.saved_tensors[i]),
      "save_for_backward: each argument",
      "a tensor",
      self.saved_tensors[i]
    )
  end
end

---@param name string
---@param backward function
---@param context tycho.CustomContext
---@param shapes table<integer, string> Of the inputs that need a gradient.
local function checked_backward(name, backward, context, shapes)
  return function(create_graph, saved, grads)
    context.saved_tensors = saved
    local results = { in_backward(create_graph, backward, context, unpack(grads)) }
    context.saved_tensors = nil
    local is_transposed = create_graph and current_mode(backward_pass.TRANSPOSED)
    for _, grad in ipairs(grads) do
      is_transposed = is_transposed and grad.requires_grad
    end
    for i, shape in pairs(shapes) do
      local d = results[i]
      if d and not (check.is_tensor(d) and table.concat(d.shape, ", ") == shape) then
        check.fail(
          "%s: backward gave %s as the gradient of input %d, which has shape [%s]",
          name,
          check.describe(d),
          i,
          shape
        )
      elseif d and is_transposed and not d.requires_grad then
        check.fail(
          "%s: forward mode needs a backward that is made of differentiable operators, or gives nil for zero",
          name
        )
      end
    end
    return results
  end
end

local function apply(definition, ...)
  local inputs, shapes = pack(...), {}
  local context = setmetatable({ needs_input_grad = {} }, Context)
  for i = 1, inputs.n do
    local needed = modes.is_grad_enabled() and check.is_tensor(inputs[i]) and inputs[i].requires_grad
    context.needs_input_grad[i], shapes[i] = needed, needed and table.concat(inputs[i].shape, ", ") or nil
  end
  local results = pack(modes.no_grad(definition.forward, context, ...))
  if not next(shapes) then
    return unpack(results, 1, results.n)
  end
  for i = 1, math.max(results.n, 1) do
    check.tensor(definition.name .. ": each result of forward", results[i])
  end
  local saved = context.saved_tensors or pack()
  context.saved_tensors = nil
  for _, value in pairs(context) do
    if check.is_tensor(value) then
      modes.keep(value)
    end
  end
  local layer = running_layer.find()
  local name = layer and ("in %s: %s"):format(layer:title(), definition.name) or definition.name
  local backward = checked_backward(name, definition.backward, context, shapes)
  return native.record_custom(definition.name, inputs, inputs.n, results, saved, table.maxn(saved), backward)
end

local read_definition = check.signature("custom_op", "* forward backward name?")

---Makes an operator from `forward(ctx, ...)`, which returns tensors, and `backward(ctx, ...)`, which takes their
---gradients and returns one for each input, or nil.
---
---    local reverse = ty.custom_op({ forward = function(_, x) return x end, backward = function(_, g) return -g end })
---@param definition { forward: function, backward: function, name?: string }
---@return function
function ty.custom_op(definition, ...)
  local args = read_definition(definition, ...)
  check.type("custom_op: forward", args.forward, "function")
  check.type("custom_op: backward", args.backward, "function")
  local source = debug.getinfo(args.backward, "S")
  args.name = args.name or ("the custom_op of %s:%d"):format(source.short_src, source.linedefined)
  check.type("custom_op: name", args.name, "string")
  return recording.watching(args, args.name, function(...)
    return apply(args, ...)
  end)
end

return ty
