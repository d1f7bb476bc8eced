---Jacobians and Hessians: the function runs once, and its backward pass is mapped over the unit vectors.
local Trace = require("tycho.func.trace")
local check = require("tycho.check")
local recording = require("tycho.recording")
local ty = require("tycho")
local vmap = require("tycho.func.batching").vmap

---@class tycho.func
local func = {}

local function joined(first, second)
  local shape = { unpack(first) }
  for _, size in ipairs(second) do
    shape[#shape + 1] = size
  end
  return shape
end

---For each input, its gradients for every element of one output: [elements, ...].
---@param trace tycho.func.Trace
---@param index integer
---@param chunk_size? integer
---@return tycho.Tensor[]
local function rows_of(trace, index, chunk_size)
  local y = trace.outputs[index]
  local places = ty.arange(0, y:numel(), { dtype = "int64", device = y.device })
  return vmap(function(place)
    return trace:pull_back({ [index] = places:eq(place):to(y.dtype):reshape(y.shape) })
  end, { chunk_size = chunk_size })(places)
end

---@param request tycho.func.Request
---@param is_forward boolean
---@return function
local function jacobian(request, is_forward)
  return recording.watching(request, request.name, function(...)
    local trace = Trace.run(request, ...)
    for _, x in ipairs(joined(trace.inputs, trace.outputs)) do
      check.that(
        not x:is_complex(),
        request.name .. ": each argument and result",
        "real; use view_as_real",
        x
      )
    end
    local source, rows, blocks = is_forward and trace:transposed() or trace, {}, {}
    for i in ipairs(source.outputs) do
      rows[i] = rows_of(source, i, request.chunk_size)
    end
    for i, y in ipairs(trace.outputs) do
      local row = {}
      for k, x in ipairs(trace.inputs) do
        row[k] = (is_forward and rows[k][i]:movedim(1, -1) or rows[i][k]):reshape(joined(y.shape, x.shape))
      end
      blocks[i] = trace.nest_inputs(row)
    end
    return trace:results(request, trace.nest_outputs(blocks))
  end)
end

local SIGNATURE, DEFAULTS = "func argnums? has_aux? * chunk_size?", { argnums = 1, has_aux = false }
local read_jacrev = check.signature("jacrev", SIGNATURE, DEFAULTS)

---Turns a function into its Jacobian by the argument `argnums`, whose shape is the result's and then the argument's.
---Its cost grows with the size of the result. `chunk_size` limits the rows that are computed at once.
---
---    ty.func.jacrev(ty.sin)(ty.randn(3))
---@param ... any `func`, `argnums`, `has_aux`, and by name `chunk_size`.
---@return function
function func.jacrev(...)
  return jacobian(Trace.request("jacrev", 2, read_jacrev(...)), false)
end

local read_jacfwd = check.signature("jacfwd", SIGNATURE, DEFAULTS)

---The same Jacobian as `jacrev`, column by column: its cost grows with the size of the argument.
---
---    ty.func.jacfwd(function(t) return ty.sin(t * ty.range(1, 100)) end)(ty.tensor(2))
---@param ... any `func`, `argnums`, `has_aux`, and by name `chunk_size`.
---@return function
function func.jacfwd(...)
  return jacobian(Trace.request("jacfwd", 2, read_jacfwd(...)), true)
end

local read_hessian = check.signature("hessian", "func argnums? * chunk_size?", { argnums = 1 })

---Turns a function into its second derivatives by the argument `argnums`.
---
---    ty.func.hessian(function(x) return x:sin():sum() end)(ty.randn(3))
---@param ... any `func`, `argnums`, and by name `chunk_size`.
---@return function
function func.hessian(...)
  local request = Trace.request("hessian", 2, read_hessian(...))
  local first = jacobian(request, false)
  return jacobian(
    Trace.request("hessian", 2, { func = first, argnums = request.argnums, chunk_size = request.chunk_size }),
    false
  )
end

return func
