local Optimizer = require("tycho.optim.optimizer")
local Shard = require("tycho.dist.shard")
local ShardedModel = require("tycho.dist.sharded_model")
local blocks = require("tycho.dist.blocks")
local check = require("tycho.check")
local division = require("tycho.dist.division")
local gathering = require("tycho.dist.gathering")
local modes = require("tycho.support.modes")
local native = require("tycho.native")
local recording = require("tycho.recording")
local replica = require("tycho.dist.replica")
local shards = require("tycho.support.shards")
local structure = require("tycho.files.structure")
local tree = require("tycho.nn.tree")
local ty = require("tycho")
local world = require("tycho.dist.world")
local wrapper = require("tycho.dist.wrapper")

local NAME = "ShardedDataParallel"
local WORTH_COLLECTING = 2 ^ 18 -- elements

---Wraps a model as `DataParallel` does, but each rank keeps only a part of its weights, their gradients and the
---optimiser's state. `parameters()` are those parts. Given a function that builds or loads the model, it divides each
---weight as it is made, so that no rank ever holds them all.
---
---    local model = ty.dist.ShardedDataParallel(function() return nn.Linear(4, 2):to(ty.best_device()) end)
---    local opt = optim.AdamW(model:parameters())
---@class tycho.dist.ShardedDataParallel: tycho.dist.Wrapper
---@overload fun(...: any): any
local ShardedDataParallel = wrapper.Wrapper:extend(NAME)

---A parameter that waits for a file's values is one element, repeated.
local function divide_new(x)
  if not shards.of[x] and Shard.can_hold(x) and select(2, native.dimension_order(x)) then
    division.divide(x)
    if x:numel() >= WORTH_COLLECTING then
      collectgarbage() -- the layer that made it has left handles to its old memory
    end
  end
end

local function build(make)
  if not world.is_launched then
    return (make())
  end
  shards.is_active = true
  return (modes.with(NAME, shards.BUILDING, divide_new, make))
end

local read = wrapper.signature(NAME)

---@param ... any module or a function that returns one, { bucket_cap_mb, exchange_dtype, broadcast_buffers, zero_unused }
function ShardedDataParallel:init(...)
  local options = wrapper.checked(NAME, read(...))
  world.join()
  local module = type(options.module) == "function" and build(options.module) or options.module
  options.module = nil
  wrapper.hold(self, module)
  if not world.is_launched then
    return
  end
  for _, inner in ipairs(module:modules()) do
    if rawget(inner, "_watcher") and rawget(inner, "_watcher").module == inner then
      check.fail("%s: the model is wrapped in DataParallel already; wrap a :clone() of it", NAME)
    end
  end

  local title = wrapper.next_title(NAME)
  local own = replica.of(tree.all(module), options, true)
  replica.agree(own, "the making of " .. title)
  replica.start_broadcast(own.buffers)()
  local model, devices = ShardedModel.new(module, title, options), {}
  for _, member in ipairs(own.parameters) do
    local x = member.value
    if Shard.can_hold(x) then
      if not shards.of[x] then
        native.set_grad(x, nil)
        division.divide(x)
      end
      shards.of[x].model, devices[x.device] = model, true
    end
  end
  blocks.assign(module, options.bucket_cap_mb * 2 ^ 20)
  for object in pairs(recording.self_guarded) do
    if Optimizer.is_optimizer(object) then
      object:take_parts()
    end
  end
  gathering.release()
  collectgarbage()
  for device in pairs(devices) do
    ty.empty_cache(device) -- of whole weights, whose sizes may never be asked for again
  end
end

---Calls `fn`. Unlike in `DataParallel`, its backward passes exchange their gradients, or each rank would hold them whole.
---
---    wrapped:no_sync(function() wrapped(x):sum():backward() end)
---@param fn function
---@param ... any Arguments for `fn`.
---@return any ... Its results.
function ShardedDataParallel:no_sync(fn, ...) -- luacheck: no self
  check.callable("no_sync: fn", fn)
  return fn(...)
end

local read_state = check.signature("state_dict", "* device?")

---The model's own, with copies of the whole weights: on `device`, or else where their parts are. Every rank calls it.
---
---    local weights = wrapped:state_dict()
---@param ... any { device }
---@return table<string, tycho.Tensor>
function ShardedDataParallel:state_dict(...)
  local device, tensors = read_state(...).device, self.module:state_dict()
  for _, name in ipairs(structure.sorted_keys(tensors)) do
    local x = tensors[name]
    tensors[name] = (device or native.is_on_demand(x)) and x:to({ device = device, copy = true }) or x
  end
  gathering.release()
  return tensors
end

return ShardedDataParallel
