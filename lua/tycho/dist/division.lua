---Divides a parameter among the ranks, in place. It keeps its shape and loses its memory: a kernel that reads it gets a
---gathered copy, and what a kernel writes to it goes to the parts.
local Shard = require("tycho.dist.shard")
local backward_pass = require("tycho.support.backward_pass")
local blocks = require("tycho.dist.blocks")
local check = require("tycho.check")
local gathering = require("tycho.dist.gathering")
local native = require("tycho.native")
local recording = require("tycho.recording")
local replica = require("tycho.dist.replica")
local scattering = require("tycho.dist.scattering")
local shards = require("tycho.support.shards")
local transfer = require("tycho.dist.transfer")
local ty = require("tycho")
local world = require("tycho.dist.world")

local operators = native.operators

local division = {}

---As in `DataParallel`, the values are those of rank 0.
local function fill(shard, values)
  local shape, order = table.concat(shard.layout.shape, ", "), table.concat(shard.strides, ", ")
  world.agree(
    ("new values for sharded weight %d, %s[%s] with strides [%s] on %s"):format(
      shard.id,
      values.dtype,
      shape,
      order,
      values.device:match("%a+")
    )
  )
  transfer.start({ kind = "broadcast", src = 0 }, { values }, { values })()
  shard:take_from(values)
end

---The function must not lead to the parameter, which it would keep alive.
local function supplier_for(shard)
  return function(dtype, written)
    if not written then
      return gathering.fetch(shard, dtype)
    end
    shards.note_update()
    ty.scope(fill, shard, written)
    written:free()
  end
end

local function divide(x, values)
  local format, old = native.block_formats[values.dtype] and values.dtype, shards.of[x]
  local elements = format and operators.blocks_of(values):contiguous() or values:detach()
  elements = native.is_on_demand(elements) and elements:clone() or transfer.staged(elements, elements)
  local shard = Shard.new(elements, format and 1)
  fill(shard, elements)
  local whole = native.on_demand(elements.shape, shard.strides, shard.memory, supplier_for(shard))
  local rows = shard:as_part(shard.memory)
  native.set_data(x, format and operators.from_blocks(whole, format) or whole)
  rows = format and operators.from_blocks(rows, format) or rows

  shard.part, shard.divide = old and old.part or ty.keep(rows:detach()), division.divide
  native.role(shard.part, "parameter")
  native.set_data(shard.part, rows)
  native.set_requires_grad(shard.part, x.requires_grad)
  shards.mark(shard.part, shards.layout_for(x.shape, shard.layout.dim, world.rank, world.size))
  shards.of[x], shards.wholes[shard.part], shards.is_active = shard, x, true
  if old then
    shard.model = old.model
    blocks.replace(old, shard)
  else
    shard.blocks = { blocks.alone(shard) }
    replica.on_gradient(x, scattering.arrive)
  end
end

---Every rank must call it.
---@param x tycho.Tensor A parameter.
---@param values? tycho.Tensor New values, of any shape, dtype and device. Default: its own.
function division.divide(x, values)
  if recording.active() then
    check.fail("cannot replace a tensor's data inside a compiled function; write into it with :copy_(value)")
  end
  check.tensor("a sharded weight's data", values or x)
  check.that(Shard.can_hold(values or x), "a sharded weight's data", "a tensor with rows to divide", values)
  backward_pass.watch()
  ty.scope(divide, x, values or x)
end

return division
