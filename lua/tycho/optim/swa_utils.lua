---Averages of a model's weights over training.
local check = require("tycho.check")
local compensation = require("tycho.support.compensation")
local Module = require("tycho.nn.module")
local native = require("tycho.native")
local recording = require("tycho.recording")
local shards = require("tycho.support.shards")
local tree = require("tycho.nn.tree")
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
---@field _compensation table<integer, tycho.Tensor> For the averages in half precision, by place in `averages`.
local AveragedModel = Module:extend("AveragedModel")

local read = check.signature("AveragedModel", "model * decay? use_buffers?", { use_buffers = false })

---@param ... any model, options
function AveragedModel:init(...)
  local args = read(...)
  tree.checked_module(args.model, "AveragedModel: model")
  check.range("AveragedModel: decay", args.decay or 0, 0, 1)
  local first = args.model:parameters()[1]
  self.decay, self.use_buffers = args.decay, args.use_buffers
  self.n_averaged = ty.buffer(ty.zeros({}, { dtype = "int64", device = first and first.device }))
  self.module = args.model:clone():requires_grad_(false)
  self._compensation = {}
  self:_after_move()
end

-- The parameters of `model`, then its buffers: those that are averaged, and the rest.
local function averages(self, model)
  local averaged, copied = {}, {}
  for _, x in ipairs(model:parameters()) do
    table.insert(check.is_inexact(x) and averaged or copied, x)
  end
  for _, x in ipairs(model:buffers()) do
    table.insert(self.use_buffers and check.is_inexact(x) and averaged or copied, x)
  end
  return averaged, copied
end

---@private
function AveragedModel:_after_move()
  for i, x in ipairs((averages(self, self.module))) do
    local kept = self._compensation[i]
    if not compensation.is_half(x.dtype) then
      self._compensation[i] = nil
    elseif not kept or kept.device ~= x.device then
      kept = ty.buffer(ty.zeros_like(x, { dtype = compensation.DTYPE }))
      self._compensation[i] = shards.mark(kept, shards.layout(x))
    end
  end
end

---@param ... any
---@return any ...
function AveragedModel:forward(...)
  return self.module(...)
end

local COPY = "copy_buffers|average value|average|average = value"
local MOVING = "average = where(seen == 0, value, average + intake * (value - average))"
local EQUAL = "average = where(seen == 0, value, average + (value - average) / (seen + 1))"

local function averaging_rule(self, dtype)
  local title, body = self.decay and "moving_average" or "equal_average", self.decay and MOVING or EQUAL
  local written = "average"
  if compensation.is_half(dtype) then
    written, body = "average compensation", compensation.around(body, "average", dtype)
  end
  return ("%s|%s value seen intake|%s|%s"):format(title, written, written, body)
end

local function run(rule, rows, ...)
  local columns = {}
  for column = 1, rows[1] and #rows[1] or 0 do
    for _, row in ipairs(rows) do
      columns[#columns + 1] = row[column]
    end
  end
  if rows[1] then
    native.operators.update_each(rule, columns, #rows, ...)
  end
end

---Takes the model's present weights into the average, in one kernel for each dtype. The first call copies them.
---
---    optim.swa_utils.AveragedModel(model):update_parameters(model)
---@param model tycho.nn.Module
function AveragedModel:update_parameters(model)
  tree.checked_module(model, "update_parameters: model")
  local averaged, copied = averages(self, self.module)
  local values, originals = averages(self, model)
  if #values ~= #averaged or #originals ~= #copied then
    local format = "update_parameters: the model has %d parameters and buffers, but its average has %d"
    check.fail(format, #values + #originals, #averaged + #copied)
  end
  recording.outside(self._after_move, self) -- `module` may have been cast by itself
  local dtypes, rows = {}, {}
  for i, x in ipairs(averaged) do
    local kept, dtype = self._compensation[i], x.dtype
    dtypes[#dtypes + 1], rows[dtype] = not rows[dtype] and dtype or nil, rows[dtype] or {}
    table.insert(rows[dtype], kept and { x, kept, values[i] } or { x, values[i] })
  end
  for _, dtype in ipairs(dtypes) do
    run(averaging_rule(self, dtype), rows[dtype], { self.n_averaged }, { 1 - (self.decay or 0) })
  end
  local copies = {}
  for i, x in ipairs(copied) do
    if native.block_formats[x.dtype] then
      x:copy_(originals[i])
    else
      copies[#copies + 1] = { x, originals[i] }
    end
  end
  run(COPY, copies)
  self.n_averaged:add_(1)
end

---@class tycho.optim.swa_utils
local swa_utils = { AveragedModel = AveragedModel }

return swa_utils
