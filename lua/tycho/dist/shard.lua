---One weight, divided among the ranks along the dimension that is outermost in memory. So the ranks' parts, padded to one
---length and laid end to end, are the whole weight.
local native = require("tycho.native")
local recording = require("tycho.recording")
local shards = require("tycho.support.shards")
local ty = require("tycho")
local world = require("tycho.dist.world")

---@class tycho.dist.Shard
---@field id integer The same on every rank.
---@field layout tycho.shards.Layout A quantised weight is divided as its bytes.
---@field strides integer[]
---@field memory tycho.Tensor The part's elements in one dimension, and then the padding.
---@field memory_shape integer[]
---@field whole_shape integer[] That of all ranks' `memory`, end to end.
---@field is_autocast boolean Whether it is a float32 matrix, or has more dimensions.
---@field part tycho.Tensor
---@field blocks tycho.dist.Block[] Several if the weight is tied.
---@field model? tycho.dist.ShardedModel
---@field gathered_version? number That of `memory` at the last gather.
---@field divide fun(x: tycho.Tensor, values?: tycho.Tensor)
local Shard = {}
Shard.__index = Shard

---@type table<integer, tycho.dist.Shard>
Shard.by_id = setmetatable({}, { __mode = "v" })

local last_id = 0

local function flat(x)
  return x:as_strided({ x:numel() }, { 1 }, x:storage_offset())
end

local function outermost_dim(x)
  local best = 1
  for d = 2, x:dim() do
    if x:size(d) > 1 and (x:size(best) == 1 or x:stride(d) > x:stride(best)) then
      best = d
    end
  end
  return best
end

---@param x tycho.Tensor
---@return boolean
function Shard.can_hold(x)
  return x:numel() > 0 and not (native.block_formats[x.dtype] and x:dim() < 2)
end

---@param values tycho.Tensor Dense and whole. It only gives the layout.
---@param dim? integer
---@return tycho.dist.Shard
function Shard.new(values, dim)
  last_id, dim = last_id + 1, dim or outermost_dim(values)
  local rows = values.shape[dim] or 1
  local length = math.ceil(rows / world.size) * (values:numel() / rows)
  local self = setmetatable({
    id = last_id,
    layout = shards.layout_for(values.shape, dim, world.rank, world.size),
    strides = values:stride(),
    memory = ty.keep(values:new_zeros({ length })),
    memory_shape = { length },
    whole_shape = { length * world.size },
    is_autocast = values.dtype == "float32" and values:dim() > 1,
  }, Shard)
  Shard.by_id[self.id] = self
  return self
end

---A tensor in the part's shape over the start of `memory`, which is like `self.memory`.
---@param memory tycho.Tensor
---@return tycho.Tensor
function Shard:as_part(memory)
  return memory:as_strided(shards.shape_of_part(self.layout), self.strides[1] and self.strides or { 1 }, 0)
end

---Takes this rank's part from all the elements.
---@param values tycho.Tensor Dense, with the weight's elements in memory order.
function Shard:take_from(values)
  local length = #self.memory
  local before = math.min(world.rank * length, values:numel())
  local count = math.min(length, values:numel() - before)
  self.memory:narrow(1, 1, count):copy_(flat(values):narrow(1, before + 1, count))
end

---A whole gradient as all ranks' parts with their padding.
---@param grad? tycho.Tensor In the weight's memory order. Without one, zeros.
---@param dtype string
---@return tycho.Tensor
function Shard:padded(grad, dtype)
  local length = self.whole_shape[1]
  if not grad then
    return self.memory:new_zeros({ length }, { dtype = dtype })
  end
  local elements = flat(grad:detach()):to(dtype)
  return #elements == length and elements or elements:pad({ 0, length - #elements })
end

---Adds to the part's gradient, as a backward pass would.
---@param elements tycho.Tensor Like `self.memory`, and for nothing else.
function Shard:add_gradient(elements)
  local part, grad = self.part, self:as_part(elements)
  local held = part.grad
  if
    not (held or recording.gradient_hooks[part])
    and grad:numel() == #elements
    and grad.dtype == part.dtype
  then
    native.set_grad(part, grad)
  elseif part.requires_grad then
    native.backward({ part }, { grad })
  end
  grad:free()
  if held then
    held:free()
  end
end

return Shard
