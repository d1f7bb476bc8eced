local Averaging = require("tycho.dist.averaging")
local backward_pass = require("tycho.support.backward_pass")
local check = require("tycho.check")
local modes = require("tycho.support.modes")
local recording = require("tycho.recording")
local replica = require("tycho.dist.replica")
local shards = require("tycho.support.shards")
local tree = require("tycho.nn.tree")
local world = require("tycho.dist.world")
local wrapper = require("tycho.dist.wrapper")

---Follows the gradients of a wrapped module. The module holds it and the hooks do not, so that a dropped model is freed.
---@class tycho.dist.Watcher
---@field module tycho.nn.Module
---@field title string
---@field options tycho.dist.DataParallelOptions
---@field hooked table<tycho.Tensor, { remove: fun() }>
---@field guarded? table The last recording that was told of `no_sync`.
---@field averaging? tycho.dist.Averaging That of the running backward pass.
local Watcher = {}
Watcher.__index = Watcher

function Watcher:start_averaging()
  local own = replica.of(tree.all(self.module), self.options)
  for _, member in ipairs(own.parameters) do
    replica.require_wrapped(self.title, member, self.hooked[member.value])
  end
  local averaging = Averaging.new(self.title, own, self.options)
  self.averaging = averaging
  local place = backward_pass.at_end(function()
    self.averaging = nil
    averaging:finish()
  end, function()
    self.averaging = nil
    averaging:abandon()
  end)
  -- The collectives of two models could interleave differently on each rank, so then it waits for the end.
  if place == 1 and not shards.is_active then
    averaging:begin()
  end
end

---@param x tycho.Tensor
function Watcher:arrive(x)
  if recording.active() and self.guarded ~= recording.notes then
    self.guarded = recording.notes
    recording.guard("no_sync", function()
      return modes.current(self) == "around"
    end)
  end
  if not modes.current(self) then
    if not self.averaging then
      self:start_averaging()
    end
    self.averaging:arrive(x)
  end
end

---For a change that freezes all that was wrapped, after which no gradient would come to show what is new.
function Watcher:refuse_new_parameters()
  local title = self.title
  for name, x in self.module:named_parameters() do
    local function refuse(new)
      replica.require_wrapped(title, { name = name, value = new }, false)
    end
    self.hooked[x] = self.hooked[x] or replica.on_gradient(x, refuse)
  end
end

---@param members tycho.nn.Member[]
function Watcher:hook(members)
  local weak = setmetatable({ self }, { __mode = "v" })
  local function on_gradient(x)
    if weak[1] then
      weak[1]:arrive(x)
    end
  end
  for _, member in ipairs(members) do
    self.hooked[member.value] = replica.on_gradient(member.value, on_gradient)
  end
end

---Wraps a model so that all ranks train it together: it starts from the weights and buffers of rank 0, and each
---`backward` leaves the gradients' average over the ranks. Its `state_dict` is the model's own.
---
---    local model = ty.dist.DataParallel(nn.Linear(4, 2):to(ty.best_device()))
---@class tycho.dist.DataParallel: tycho.dist.Wrapper
---@overload fun(...: any): any
local DataParallel = wrapper.Wrapper:extend("DataParallel")

---@param module tycho.nn.Module
---@return tycho.dist.Watcher?
local function watcher_of(module)
  local watcher = rawget(module, "_watcher")
  return watcher and watcher.module == module and watcher or nil -- a clone has its original's
end

local read = wrapper.signature("DataParallel")

---@param ... any module, { bucket_cap_mb, exchange_dtype, broadcast_buffers, zero_unused }
function DataParallel:init(...)
  local options = wrapper.checked("DataParallel", read(...))
  local module = options.module
  wrapper.hold(self, module)
  world.join()
  if not world.is_launched then
    return
  end

  local title, own = wrapper.next_title("DataParallel"), replica.of(tree.all(module), options, true)
  for _, member in ipairs(own.parameters) do
    if shards.of[member.value] then
      check.fail("DataParallel: %s is sharded; wrap the model in ShardedDataParallel", member.name)
    end
  end
  local watcher = setmetatable({ module = module, title = title, options = options, hooked = {} }, Watcher)
  replica.agree(own, "the making of " .. title)
  replica.start_broadcast(own.parameters)()
  replica.start_broadcast(own.buffers)()
  for _, handle in pairs((watcher_of(module) or { hooked = {} }).hooked) do
    handle:remove()
  end
  backward_pass.watch()
  watcher:hook(own.parameters)
  recording.self_guarded[watcher] = true
  rawset(module, "_watcher", watcher)
end

---Calls `fn`, whose backward passes only add to this rank's gradients. The next pass outside exchanges their total.
---
---    wrapped:no_sync(function() wrapped(x):sum():backward() end)
---@param fn function
---@param ... any Arguments for `fn`.
---@return any ... Its results.
function DataParallel:no_sync(fn, ...)
  check.callable("no_sync: fn", fn)
  local watcher = watcher_of(self.module)
  if not watcher then
    return fn(...)
  end
  -- Only a call around a compiled function can differ from one replay to the next.
  return modes.with(
    "no_sync",
    watcher,
    modes.current(watcher) or recording.active() and "inside" or "around",
    fn,
    ...
  )
end

return DataParallel
