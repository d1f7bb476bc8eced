---What modules, optimisers and checkpoints need to know of the weights that `ty.dist.ShardedDataParallel` divides. It
---does not load `ty.dist`.
---
---The *whole* weight stays in its module, without memory. This rank's *part* is a parameter with some of its rows.
local check = require("tycho.check")
local job = require("tycho.support.job")
local modes = require("tycho.support.modes")
local native = require("tycho.native")

local operators = native.operators

local shards = {}

---Where a part lies in the whole.
---@class tycho.shards.Layout
---@field shape integer[] Of the whole. One without dimensions is divided as if it had one.
---@field dim integer
---@field first integer
---@field count integer May be 0.

---Whether a weight has ever been divided, which is the same on all ranks.
shards.is_active = false

---Counts the steps and loads that change parts. A write to an empty part leaves no other trace.
shards.updates = 0

---By whole weight.
---@type table<tycho.Tensor, tycho.dist.Shard>
shards.of = setmetatable({}, { __mode = "k" })

---By part.
---@type table<tycho.Tensor, tycho.Tensor>
shards.wholes = setmetatable({}, { __mode = "kv" })

---Whole tensors that are still in files, with the function that reads some of their rows.
---@type table<tycho.Tensor, fun(layout: tycho.shards.Layout): tycho.Tensor>
shards.stored = setmetatable({}, { __mode = "k" })

---Modes. In the first, which is the function that divides, parameters are divided as they are made. In the second,
---`state_dict` gives parts.
shards.BUILDING, shards.SAVING = "building a sharded model", "saving parts"

function shards.note_update()
  shards.updates = shards.updates + 1
end

---@type table<tycho.Tensor, tycho.shards.Layout>
local layouts = setmetatable({}, { __mode = "k" })

---Each rank takes the same number of rows, for as long as there are any.
---@param shape integer[]
---@param dim integer
---@param rank integer
---@param ranks integer
---@return tycho.shards.Layout
function shards.layout_for(shape, dim, rank, ranks)
  local rows = shape[dim] or 1
  local most = math.ceil(rows / ranks)
  local before = math.min(rank * most, rows)
  return { shape = shape, dim = dim, first = before + 1, count = math.min(most, rows - before) }
end

---@param layout tycho.shards.Layout
---@return integer[]
function shards.shape_of_part(layout)
  local shape = { unpack(layout.shape) }
  shape[layout.dim] = layout.count
  return shape
end

---Nothing, unless `x` is a part, or the like part of something that goes with one, such as an optimiser's state.
---@param x tycho.Tensor
---@return tycho.shards.Layout?
function shards.layout(x)
  return layouts[x]
end

---@param x tycho.Tensor
---@param layout? tycho.shards.Layout
---@return tycho.Tensor x
function shards.mark(x, layout)
  layouts[x] = layout
  return x
end

---This rank's part of a whole weight, and any other value as it is.
---@generic T
---@param x T
---@return T
function shards.part(x)
  local shard = shards.of[x]
  return shard and shard.part or x
end

---@param module tycho.nn.Module
---@return boolean
function shards.any_in(module)
  for _, p in ipairs(shards.is_active and module:parameters() or {}) do
    if layouts[p] or shards.of[p] then
      return true
    end
  end
  return false
end

---The shape that `p` has in one process.
---@param p tycho.Tensor
---@return integer[]
function shards.whole_shape(p)
  return layouts[p] and layouts[p].shape or p.shape
end

---The elements of `whole` that correspond to the parameter `p`: all of them, unless it is a part.
---@param p tycho.Tensor
---@param whole tycho.Tensor
---@return tycho.Tensor
function shards.own_rows(p, whole)
  local layout = layouts[p]
  if not layout then
    return whole
  elseif shards.stored[whole] then
    return shards.stored[whole](layout)
  elseif native.block_formats[whole.dtype] then
    local rows = operators.blocks_of(whole):narrow(layout.dim, layout.first, layout.count)
    return operators.from_blocks(rows, whole.dtype)
  end
  return (whole:dim() == 0 and whole:unsqueeze(1) or whole):narrow(layout.dim, layout.first, layout.count)
end

---The reverse: joins the ranks' `x`, which has the shape of `p`. If `p` is a part, every rank must call it.
---@param p tycho.Tensor
---@param x tycho.Tensor
---@return tycho.Tensor
function shards.gather(p, x)
  local layout = layouts[p]
  if not layout then
    return x
  end
  local rows, own = layout.shape[layout.dim] or 1, x:detach():movedim(layout.dim, 1)
  local padded = own.shape
  padded[1] = math.ceil(rows / job.size())
  padded = own:new_zeros(padded)
  padded:narrow(1, 1, layout.count):copy_(own)
  return job.concatenate(padded):narrow(1, 1, rows):movedim(1, layout.dim):reshape(layout.shape)
end

---For work that mixes a parameter's elements, and so would give another result on a part.
---@param owner string
---@param p tycho.Tensor
function shards.require_whole(owner, p)
  if layouts[p] then
    check.fail(
      "%s needs whole parameters, and ShardedDataParallel gives each rank a part; use DataParallel",
      owner
    )
  end
end

---The norm of the parameters' gradients together, counting the other ranks' parts.
---@param parameters tycho.Tensor[]
---@param p number
---@return tycho.Tensor
function shards.gradient_norm(parameters, p)
  local parts, others = {}, {}
  for _, x in ipairs(shards.is_active and parameters or {}) do
    table.insert(layouts[x] and parts or others, x)
  end
  if not parts[1] then
    return operators.gradient_norm(parameters, p)
  end
  -- Not an all-reduce, whose maximum may drop a NaN.
  local norms = job.concatenate(operators.gradient_norm(parts, p):unsqueeze(1))
  if others[1] then
    norms = operators.cat({ norms, operators.gradient_norm(others, p):unsqueeze(1):to(norms.device) })
  end
  return norms:norm(p)
end

---Sets a field of a tensor that may be a whole weight or a part, and keeps the two alike.
---@param x tycho.Tensor
---@param key "data"|"grad"|"requires_grad"
---@param value any
---@param set fun(x: tycho.Tensor, value: any) What does it for any other tensor.
function shards.set_field(x, key, value, set)
  local shard, divide = shards.of[x], modes.current(shards.BUILDING)
  if key ~= "data" then
    set(x, value)
    local twin = shard and shard.part or key == "requires_grad" and shards.wholes[x]
    if twin then
      set(twin, value)
    end
  elseif shard then
    shard.divide(x, value)
  elseif shards.wholes[x] then
    local fits = check.is_tensor(value)
      and check.describe(value) == check.describe(x)
      and value.device == x.device
    check.that(fits, "the data of a sharded weight's part", "of its shape, dtype and device", value)
    x:detach():copy_(value:detach())
  else
    set(x, value)
    if divide and native.role(x) == "parameter" then
      divide(x)
    end
  end
end

return shards
