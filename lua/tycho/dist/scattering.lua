---The exchange of one backward pass through sharded weights. When the gradients of a block have come, each rank gets the
---average of its own rows, and the whole gradients are freed. A rank that lacks one sends zeros.
local Shard = require("tycho.dist.shard")
local ShardedModel = require("tycho.dist.sharded_model")
local backward_pass = require("tycho.support.backward_pass")
local gathering = require("tycho.dist.gathering")
local native = require("tycho.native")
local shards = require("tycho.support.shards")
local transfer = require("tycho.dist.transfer")
local ty = require("tycho")
local world = require("tycho.dist.world")

local scattering = {}

---@class tycho.dist.Pass
---@field backward table What `backward_pass.running` gave.
---@field grads table<tycho.dist.Shard, tycho.Tensor> Those that have not been sent.
---@field ids integer[] Of those that are to go next.
---@field last_ids integer[] Of those that go at the end.
---@field numbers integer[] Of the models that it has been through.
---@field block? tycho.dist.Block That of the last gradient.
---@field finish? fun() Waits for what is on its way.

---@type tycho.dist.Pass?
local running

local function finish(pass)
  local pending = pass.finish
  pass.finish = nil
  if pending then
    pending()
  end
end

---Starts to average the gradients of `ids`, which all ranks have agreed on.
local function start(pass, ids)
  finish(pass)
  local sent, from, to = {}, {}, {}
  for i, id in ipairs(ids) do
    local shard = Shard.by_id[id]
    local narrow = shard.model and not shard.memory:is_complex() and shard.model.options.exchange_dtype
    local grad, dtype = pass.grads[shard], narrow or shard.memory.dtype
    sent[i], from[i], pass.grads[shard] = shard, ty.scope(shard.padded, shard, grad, dtype), nil
    to[i] = from[i]:new_empty(shard.memory_shape)
    if grad then
      grad:free()
    end
  end
  local wait = transfer.start({ kind = "reduce_scatter", op = "avg" }, from, to)
  function pass.finish()
    wait()
    for i, shard in ipairs(sent) do
      from[i]:free()
      shard:add_gradient(to[i])
      to[i]:free()
    end
  end
end

local function send(pass, ids)
  if ids[1] then
    start(pass, select(2, gathering.negotiate("reduce", ids)))
  end
end

---With `zero_unused`, what a rank sends does not depend on which of a block's weights it has used.
local function note_unused(ids, block)
  for _, shard in ipairs(block) do
    local counts = shard.model and shard.model.options.zero_unused and shard.part.requires_grad
    ids[#ids + 1] = counts and shard.blocks[1] == block and shard.id or nil
  end
end

local function finish_pass(pass)
  send(pass, pass.ids)
  send(pass, pass.last_ids)
  local chosen, numbers = gathering.negotiate("end", pass.numbers)
  while chosen == "reduce" do
    start(pass, numbers)
    chosen, numbers = gathering.negotiate("end", pass.numbers)
  end
  finish(pass)
  gathering.release()
  for _, number in ipairs(numbers) do
    ShardedModel.by_number[number]:finish_pass(pass.backward)
  end
end

local function begin_pass()
  local pass = { grads = {}, ids = {}, last_ids = {}, numbers = {}, backward = backward_pass.running() }
  gathering.negotiate("begin", {})
  backward_pass.at_end(function()
    running = nil
    ty.scope(false, finish_pass, pass)
  end, function()
    running = nil
    world.abandon("an error in the backward pass of a sharded model")
  end)
  return pass
end

local function arrive(x)
  local shard, grad = shards.of[x], x.grad
  native.set_grad(x, nil)
  if shard.model then
    shard.model:check()
  end
  running = running or begin_pass()
  local pass, block = running, shard.blocks[1]
  if block ~= pass.block and not block.is_kept then
    local ids = pass.ids
    pass.ids, pass.block = {}, block
    send(pass, ids)
  end
  local ids = block.is_kept and pass.last_ids or pass.ids
  if not ids[1] then
    note_unused(ids, block)
  end
  local earlier = pass.grads[shard] -- from a backward pass inside this one
  ids[#ids + 1], pass.grads[shard] = shard.id, earlier and earlier:add_(grad) or grad
  if shard.model and pass.numbers[#pass.numbers] ~= shard.model.number then
    pass.numbers[#pass.numbers + 1] = shard.model.number
  end
  if x.device == "cpu" then
    native.progress_collectives()
  end
end

---The hook for a whole weight's gradient.
---@param x tycho.Tensor
function scattering.arrive(x)
  ty.scope(false, arrive, x)
end

return scattering
