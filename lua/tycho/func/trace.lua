---Runs a function once, and keeps its tape, from which all the derivatives follow.
local backward_pass = require("tycho.support.backward_pass")
local check = require("tycho.check")
local modes = require("tycho.support.modes")
local native = require("tycho.native")
local nests = require("tycho.func.nests")
local pack = require("tycho.support.pack")
local ty = require("tycho")

---@class tycho.func.Trace
---@field name string Of the transform, for messages.
---@field inputs tycho.Tensor[]
---@field outputs tycho.Tensor[]
---@field nest_inputs fun(list: any[]): any
---@field nest_outputs fun(list: any[]): any
---@field aux any
local Trace = {}
Trace.__index = Trace

---What a transform is asked for.
---@class tycho.func.Request
---@field name string
---@field func function
---@field argnums integer|integer[]
---@field has_aux? boolean
---@field order integer 2 if the backward pass will itself be batched or differentiated.
---@field chunk_size? integer

---Checks the arguments that the transforms share.
---@param name string
---@param order integer
---@param args table
---@return tycho.func.Request
function Trace.request(name, order, args)
  check.callable(name .. ": func", args.func)
  check.type(name .. ": has_aux", args.has_aux or false, "boolean")
  local numbers, seen = type(args.argnums) == "table" and args.argnums or { args.argnums }, {}
  check.list(name .. ": argnums", numbers)
  check.that(#numbers > 0, name .. ": argnums", "a position or a list of them", args.argnums)
  for _, number in ipairs(numbers) do
    check.positive_integer(name .. ": argnums", number)
    check.that(not seen[number], name .. ": argnums", "different positions", number)
    seen[number] = true
  end
  if args.chunk_size ~= nil then
    check.positive_integer(name .. ": chunk_size", args.chunk_size)
  end
  args.name, args.order = name, order
  return args
end

---@param request tycho.func.Request
---@param ... any The function's arguments.
---@return tycho.func.Trace
function Trace.run(request, ...)
  local name, args = request.name, pack(...)
  local self = setmetatable({ name = name }, Trace)
  local chosen = nests.map(function(number)
    if args[number] == nil then
      check.fail("%s: argnums has %d, but there is no such argument", name, number)
    end
    return args[number]
  end, request.argnums)
  self.inputs, self.nest_inputs = nests.flatten(chosen, name .. ": an argument to differentiate by")
  for i, x in ipairs(self.inputs) do
    check.that(check.is_inexact(x), name .. ": an argument to differentiate by", "of floats", x)
    self.inputs[i] = native.new_variable(x)
  end
  nests.map(function(number, variables)
    args[number] = variables
  end, request.argnums, self.nest_inputs(self.inputs))

  local order = (modes.current(modes.ORDER) or 0) + request.order
  local results =
    pack(modes.with(name, modes.ORDER, order, ty.enable_grad, request.func, unpack(args, 1, args.n)))
  for _, variable in ipairs(self.inputs) do
    if not native.close_variable(variable) then
      check.fail(
        "%s: the function changed its argument %s in place; clone() it",
        name,
        check.describe(variable)
      )
    end
  end
  if request.has_aux and results.n ~= 2 then
    check.fail("%s: with has_aux the function must return two values, not %d", name, results.n)
  end
  local output = (request.has_aux or results.n <= 1) and results[1]
    or results.n > 1 and { unpack(results) }
    or nil
  self.outputs, self.nest_outputs = nests.flatten(output, name .. ": the function's result")
  self.aux = request.has_aux and nests.map(Trace.settled, results[2]) or nil
  return self
end

---A value as the transform's caller gets it: off the tape, unless that leads to something of the caller's.
---@param x any
---@return any
function Trace.settled(x)
  return check.is_tensor(x) and x.requires_grad and not native.is_differentiated({ x }) and x:detach() or x
end

---The function's result.
---@return any
function Trace:value()
  return nests.map(Trace.settled, self.nest_outputs(self.outputs))
end

---The gradient for each input.
---@param cotangents table<integer, tycho.Tensor> For each output; one that has none counts for nothing.
---@param is_last? boolean Whether the tape may be freed.
---@return tycho.Tensor[]
function Trace:pull_back(cotangents, is_last)
  local outputs, seeds, all = {}, {}, {}
  for i, y in ipairs(self.outputs) do
    if y.requires_grad and cotangents[i] then
      outputs[#outputs + 1], seeds[#seeds + 1] = y, cotangents[i]
      all[#all + 1], all[#all + 2] = y, cotangents[i]
    end
  end
  local create_graph = native.is_differentiated(all)
  local grads = native.backward(outputs, seeds, self.inputs, create_graph or not is_last, create_graph)
  for i, x in ipairs(self.inputs) do
    grads[i] = grads[i] or ty.zeros_like(x)
  end
  return grads
end

---The trace of `pull_back` as a function of the cotangents. That is linear, so pulling back through it pushes
---tangents forward through this one, wherever the cotangents were.
---@return tycho.func.Trace
function Trace:transposed()
  local ones = {}
  for i, y in ipairs(self.outputs) do
    ones[i] = ty.ones_like(y, { dtype = not check.is_inexact(y) and "float32" or nil })
  end
  local request = { name = self.name, argnums = 1, order = 1 }
  function request.func(cotangents)
    return modes.with(self.name, backward_pass.TRANSPOSED, true, self.pull_back, self, cotangents)
  end
  local transposed = Trace.run(request, ones)
  -- Tables give their items in no fixed order.
  transposed.inputs = transposed.nest_inputs(transposed.inputs)
  transposed.outputs = transposed.nest_outputs(transposed.outputs)
  return transposed
end

---The transform's results, and then what the function had to add.
---@param request tycho.func.Request
---@param ... any
---@return any ...
function Trace:results(request, ...)
  local results = pack(...)
  results[results.n + 1] = self.aux
  return unpack(results, 1, results.n + (request.has_aux and 1 or 0))
end

return Trace
