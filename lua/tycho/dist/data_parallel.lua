local Averaging = require("tycho.dist.averaging")
local backward_pass = require("tycho.support.backward_pass")
local check = require("tycho.check")
local Module = require("tycho.nn.module")
local modes = require("tycho.support.modes")
local recording = require("tycho.recording")
local replica = require("tycho.dist.replica")
local world = require("tycho.dist.world")

---@class tycho.dist.DataParallelOptions
---@field bucket_cap_mb? number Mebibytes of gradients that are sent together. Default 25.
---@field exchange_dtype? "bfloat16"|"float16" Gradients travel in this dtype.
---@field broadcast_buffers? boolean Each exchange gives all ranks the buffers of rank 0. Default true.
---@field zero_unused? boolean A parameter that no rank used gets a gradient of zeros, not none.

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

---@param with_buffers? boolean
---@return tycho.dist.Replica
function Watcher:replica(with_buffers)
  local options = self.options
  local settings = ("bucket_cap_mb = %g, exchange_dtype = %s, broadcast_buffers = %s, zero_unused = %s"):format(
    options.bucket_cap_mb,
    options.exchange_dtype,
    options.broadcast_buffers,
    options.zero_unused
  )
  return replica.of(self.module, settings, with_buffers or options.broadcast_buffers or false)
end

function Watcher:start_averaging()
  local own = self:replica()
  for _, member in ipairs(own.parameters) do
    if member.value.requires_grad and not self.hooked[member.value] then
      check.fail("%s: %s was added after the model was wrapped; wrap it again", self.title, member.name)
    end
  end
  local averaging = Averaging.new(self.title, own, self.options)
  self.averaging = averaging
  local place = backward_pass.at_end(function(succeeded)
    self.averaging = nil
    local ok, message = false, nil
    if succeeded then
      ok, message = pcall(averaging.finish, averaging)
    end
    if not ok then
      averaging:abandon()
      error(message, 0)
    end
  end)
  if place == 1 then -- two models' buckets could interleave differently on each rank, so others wait for the end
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

---Frozen parameters get hooks too, since they may be thawed.
---@param members tycho.nn.Member[]
function Watcher:hook(members)
  local weak = setmetatable({ self }, { __mode = "v" })
  local function on_gradient(x)
    if weak[1] then
      weak[1]:arrive(x)
    end
  end
  for _, member in ipairs(members) do
    local x = member.value
    if x.dtype:find("float") then
      local required = x.requires_grad
      self.hooked[x] = x:requires_grad_():register_post_accumulate_grad_hook(on_gradient)
      x.requires_grad = required
    end
  end
end

---Wraps a model so that all ranks train it together: it starts from the weights and buffers of rank 0, and each
---`backward` leaves the gradients' average over the ranks. Its `state_dict` is the model's own.
---
---    local model = ty.dist.DataParallel(nn.Linear(4, 2):to(ty.best_device()))
---@class tycho.dist.DataParallel: tycho.nn.Module
---@field module any The model.
---@overload fun(...: any): any
local DataParallel = Module:extend("DataParallel")

local read = check.signature(
  "DataParallel",
  "module * bucket_cap_mb? exchange_dtype? broadcast_buffers? zero_unused?",
  { bucket_cap_mb = 25, broadcast_buffers = true, zero_unused = false }
)

local wrapped_models = 0

---@param module tycho.nn.Module
---@return tycho.dist.Watcher?
local function watcher_of(module)
  local watcher = rawget(module, "_watcher")
  return watcher and watcher.module == module and watcher or nil -- a clone has its original's
end

---@param ... any module, { bucket_cap_mb, exchange_dtype, broadcast_buffers, zero_unused }
function DataParallel:init(...)
  local options = read(...)
  local module = options.module
  local fits = Module.is_module(module) and not module:is_a(DataParallel)
  check.that(fits, "DataParallel: module", "a module other than a DataParallel", module)
  check.range("DataParallel: bucket_cap_mb", options.bucket_cap_mb, 0)
  check.one_of("DataParallel: exchange_dtype", options.exchange_dtype or "float16", { "bfloat16", "float16" })
  check.type("DataParallel: broadcast_buffers", options.broadcast_buffers, "boolean")
  check.type("DataParallel: zero_unused", options.zero_unused, "boolean")
  self.module, self.training = module, module.training
  world.join()
  if not world.is_launched then
    return
  end

  wrapped_models = wrapped_models + 1
  local title = wrapped_models == 1 and "DataParallel" or "DataParallel no. " .. wrapped_models
  local watcher = { module = module, title = title, options = options, hooked = {} }
  local own = setmetatable(watcher, Watcher):replica(true)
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

---@param ... any
---@return any ...
function DataParallel:forward(...)
  return self.module(...)
end

---Calls `fn`, whose backward passes only add to this rank's gradients. The next pass outside exchanges their total.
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

---The model's own, so that a checkpoint also loads without the wrapper.
---@return table<string, tycho.Tensor>
function DataParallel:state_dict()
  return self.module:state_dict()
end

---@param ... any state_dict, strict
---@return { missing_keys: string[], unexpected_keys: string[] }
function DataParallel:load_state_dict(...)
  return self.module:load_state_dict(...)
end

return DataParallel
