---Averages of a model's weights over training.
local check = require("tycho.check")
local Module = require("tycho.nn.module")
local native = require("tycho.native")
local ty = require("tycho")

---A copy of a model whose weights follow the average of the original's. With `decay` the average is an
---exponential moving one; without, all updates count equally.
---
---    local average = optim.swa_utils.AveragedModel(model, { decay = 0.999 })
---    average:update_parameters(model) -- after each step
---@class tycho.optim.AveragedModel: tycho.nn.Module
---@field module tycho.nn.Module The averaged copy.
---@field n_averaged tycho.Tensor
---@field decay? number
---@field use_buffers boolean Whether float buffers are averaged too, rather than copied.
local AveragedModel = Module:extend("AveragedModel")

local read = check.signature("AveragedModel", "model * decay? use_buffers?", { use_buffers = false })

---@param ... any model, options
function AveragedModel:init(...)
  local args = read(...)
  check.that(Module.is_module(args.model), "AveragedModel: model", "a module", args.model)
  check.range("AveragedModel: decay", args.decay or 0, 0, 1)
  local first = args.model:parameters()[1]
  self.decay, self.use_buffers = args.decay, args.use_buffers
  self.n_averaged = ty.buffer(ty.zeros({}, { dtype = "int64", device = first and first.device }))
  self.module = args.model:clone():requires_grad_(false)
end

---@param ... any
---@return any ...
function AveragedModel:forward(...)
  return self.module(...)
end

local COPY = "copy_buffers|average value|average|average = value"
local MOVING = "moving_average|average value seen intake|average|"
  .. "average = where(seen == 0, value, average + intake * (value - average))"
local EQUAL = "equal_average|average value seen intake|average|"
  .. "average = where(seen == 0, value, average + (value - average) / (seen + 1))"

local function run(rule, pairs_of_tensors, ...)
  local columns, rows = {}, #pairs_of_tensors
  for i, pair in ipairs(pairs_of_tensors) do
    columns[i], columns[rows + i] = pair[1], pair[2]
  end
  if rows > 0 then
    native.operators.update_each(rule, columns, rows, ...)
  end
end

---Takes the model's present weights into the average, in one kernel. The first call copies them.
---@param model tycho.nn.Module
function AveragedModel:update_parameters(model)
  check.that(Module.is_module(model), "update_parameters: model", "a module", model)
  local averaged, copied = {}, {}
  for _, kind in ipairs({ "parameters", "buffers" }) do
    local own, theirs = self.module[kind](self.module), model[kind](model)
    if #own ~= #theirs then
      check.fail("update_parameters: the model has %d %s, but its average has %d", #theirs, kind, #own)
    end
    for i, x in ipairs(own) do
      local averages = kind == "parameters" or self.use_buffers and x.dtype:find("float")
      table.insert(averages and averaged or copied, { x, theirs[i] })
    end
  end
  run(self.decay and MOVING or EQUAL, averaged, { self.n_averaged }, { 1 - (self.decay or 0) })
  run(COPY, copied)
  self.n_averaged:add_(1)
end

---@class tycho.optim.swa_utils
local swa_utils = { AveragedModel = AveragedModel }

return swa_utils
