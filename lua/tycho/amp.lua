---Loss scaling, which keeps small float16 gradients from vanishing. Scale, overflow and skipping are all
---handled on the device: no step reads a value on the host.
local check = require("tycho.check")
local methods = require("tycho.support.methods")
local native = require("tycho.native")
local Optimizer = require("tycho.optim.optimizer")
local recording = require("tycho.recording")
local shards = require("tycho.support.shards")
local ty = require("tycho")

local operators = native.operators

local STATE_VERSION = 1

---@class tycho.amp.GradScaler
---@field enabled boolean
---@field init_scale number
---@field growth_factor number
---@field backoff_factor number
---@field growth_interval integer
---@field clean_steps integer Steps without overflow, until the tensors exist.
---@field tensors? { scale: tycho.Tensor, clean_steps: tycho.Tensor, overflow: tycho.Tensor }
---@field progress table<tycho.optim.Optimizer, table> What each optimiser has done since `update`.
---@field revision integer Counts the changes that outdate a compiled step.
local GradScaler = methods.of("scaler")
GradScaler.__index = GradScaler

local function check_settings(owner, settings)
  local growth, backoff = settings.growth_factor, settings.backoff_factor
  check.that(type(growth) == "number" and growth > 1, owner .. ": growth_factor", "above 1", growth)
  local shrinks = type(backoff) == "number" and backoff > 0 and backoff < 1
  check.that(shrinks, owner .. ": backoff_factor", "between 0 and 1", backoff)
  check.positive_integer(owner .. ": growth_interval", settings.growth_interval)
end

local function check_scale(name, scale)
  check.that(
    type(scale) == "number" and scale > 0 and scale < 2 ^ 128,
    name,
    "a float32 number above 0",
    scale
  )
end

local function setting(self, key)
  if recording.active() then
    recording.guard("the loss scaler's " .. key, function()
      return self[key]
    end)
  end
  return self[key]
end

local function tensors_on(self, device)
  local old = self.tensors
  if not old or old.scale.device ~= device then
    self.tensors = recording.outside(function()
      return {
        scale = old and old.scale:to(device)
          or ty.full({}, self.init_scale, { device = device, dtype = "float32" }),
        clean_steps = old and old.clean_steps:to(device)
          or ty.full({}, self.clean_steps, { device = device, dtype = "float32" }),
        overflow = old and old.overflow:to(device) or ty.zeros({}, { device = device }),
      }
    end)
  end
  recording.guard("the loss scaler's loaded state", function()
    return self.revision
  end)
  return self.tensors
end

---The loss times the scale, to call `backward` on.
---@param loss tycho.Tensor
---@return tycho.Tensor
function GradScaler:scale(loss, ...)
  check.no_more("scale", ...)
  check.tensor("GradScaler: the loss", loss)
  return self:is_enabled() and loss * tensors_on(self, loss.device).scale or loss
end

-- An optimiser's stage is "scaled", then "unscaled", then "stepped". A recording depends on the stage it found.
local function progress_of(self, optimizer)
  check.that(Optimizer.is_optimizer(optimizer), "GradScaler: optimizer", "an optimiser", optimizer)
  local progress = self.progress[optimizer] or { stage = "scaled" }
  self.progress[optimizer] = progress
  if recording.notes ~= progress.seen_in then
    progress.seen_in = recording.notes
    recording.guard("the loss scaler's stage", function()
      return progress.stage
    end)
  end
  return progress
end

local function enter(progress, stage)
  recording.on_each_call(function()
    progress.stage = stage
  end)
end

-- A float16 gradient can stay scaled, for the optimiser to divide in float32, where it does not vanish.
local function unscale(self, optimizer, leaves_float16)
  local progress = progress_of(self, optimizer)
  if not self:is_enabled() then
    return
  elseif progress.stage ~= "scaled" then
    check.fail("GradScaler: the gradients are already %s; call update() first", progress.stage)
  elseif not self.tensors then
    check.fail("GradScaler: no loss was scaled; call scaler:scale(loss):backward() first")
  end
  local tensors, parameters, divided = tensors_on(self, self.tensors.scale.device), {}, {}
  for _, group in ipairs(optimizer.groups) do
    for _, p in ipairs(group.params) do
      parameters[#parameters + 1] = p
      divided[#divided + 1] = not (leaves_float16 and p.dtype == "float16") and p or nil
    end
  end
  if not progress.overflow or progress.overflow.device ~= tensors.scale.device then
    progress.overflow = recording.outside(ty.zeros, {}, { device = tensors.scale.device })
  end
  operators.scale_gradients(divided, 1 / tensors.scale)
  local rule = "find_overflow|own any largest|own any|own = !isfinite(largest); any = any || own"
  operators.update_each(
    rule,
    { progress.overflow, tensors.overflow },
    1,
    { shards.gradient_norm(parameters, math.huge) }
  )
  enter(progress, "unscaled")
end

---Divides the optimiser's gradients by the scale. `step` does this itself; call it first to clip them.
---@param optimizer tycho.optim.Optimizer
function GradScaler:unscale_(optimizer, ...)
  check.no_more("unscale_", ...)
  unscale(self, optimizer, false)
end

---Steps the optimiser, unless one of its gradients is infinite or NaN.
---@param optimizer tycho.optim.Optimizer
function GradScaler:step(optimizer, ...)
  check.no_more("step", ...)
  local progress = progress_of(self, optimizer)
  if not self:is_enabled() then
    return optimizer:step_unless(nil)
  end
  local is_scaled = progress.stage ~= "unscaled"
  if is_scaled then
    unscale(self, optimizer, true)
  end
  optimizer:step_unless(progress.overflow, is_scaled and assert(self.tensors).scale or nil)
  enter(progress, "stepped")
end

local ADAPT = "adapt_loss_scale|scale clean overflow growth backoff interval|scale clean overflow|"
  .. "clean = where(overflow, 0, clean + 1); due = clean >= interval; grown = scale * growth; "
  .. "scale = where(overflow, scale * backoff, where(due && isfinite(grown), grown, scale)); "
  .. "clean = where(due, 0, clean); overflow = 0"

---Ends a step: shrinks the scale after an overflow, and grows it after `growth_interval` steps without one.
---@param new_scale? number Sets the scale instead.
function GradScaler:update(new_scale, ...)
  check.no_more("update", ...)
  if not self:is_enabled() then
    return
  elseif not self.tensors then
    check.fail("GradScaler: update() comes after scale(loss) and step(optimizer)")
  end
  local tensors = tensors_on(self, self.tensors.scale.device)
  if new_scale then
    check_scale("GradScaler: new_scale", new_scale)
    tensors.scale:fill_(new_scale)
    tensors.overflow:zero_()
  else
    local numbers =
      { setting(self, "growth_factor"), setting(self, "backoff_factor"), setting(self, "growth_interval") }
    operators.update_each(ADAPT, { tensors.scale, tensors.clean_steps, tensors.overflow }, 1, nil, numbers)
  end
  for optimizer in pairs(self.progress) do
    enter(progress_of(self, optimizer), "scaled")
  end
end

---The present scale. This waits for the device.
---@return number
function GradScaler:get_scale(...)
  check.no_more("get_scale", ...)
  recording.forbid_replay("scaler:get_scale")
  return not self.enabled and 1 or self.tensors and self.tensors.scale:item() or self.init_scale
end

---Whether it scales at all.
---@return boolean
function GradScaler:is_enabled()
  return setting(self, "enabled")
end

---The scale and the settings, as a plain table.
---@return table
function GradScaler:state_dict(...)
  check.no_more("state_dict", ...)
  return {
    version = STATE_VERSION,
    scale = self.tensors and self.tensors.scale:item() or self.init_scale,
    clean_steps = self.tensors and self.tensors.clean_steps:item() or self.clean_steps,
    growth_factor = self.growth_factor,
    backoff_factor = self.backoff_factor,
    growth_interval = self.growth_interval,
  }
end

---Restores what `state_dict` gave.
---@param saved table
function GradScaler:load_state_dict(saved, ...)
  check.no_more("load_state_dict", ...)
  recording.forbid_replay("scaler:load_state_dict")
  local fits = type(saved) == "table" and saved.version == STATE_VERSION
  check.that(
    fits,
    "load_state_dict: the state",
    ("a GradScaler's, of version %d"):format(STATE_VERSION),
    saved
  )
  check_settings("load_state_dict", saved)
  check_scale("load_state_dict: scale", saved.scale)
  check.natural("load_state_dict: clean_steps", saved.clean_steps)
  self.init_scale, self.clean_steps, self.tensors = saved.scale, saved.clean_steps, nil
  self.growth_factor, self.backoff_factor = saved.growth_factor, saved.backoff_factor
  self.growth_interval, self.revision = saved.growth_interval, self.revision + 1
end

local read = check.signature(
  "amp.GradScaler",
  "device? init_scale? growth_factor? backoff_factor? growth_interval? enabled?",
  { init_scale = 2 ^ 16, growth_factor = 2, backoff_factor = 0.5, growth_interval = 2000, enabled = true }
)

---@class tycho.amp
local amp = {}

---Makes a loss scaler. It follows the loss to its device, so `device` may be left out.
---
---    local scaler = ty.amp.GradScaler()
---    scaler:scale(loss):backward()
---    scaler:step(opt)
---    scaler:update()
---@param ... any device, init_scale, growth_factor, backoff_factor, growth_interval, enabled
---@return tycho.amp.GradScaler
function amp.GradScaler(...)
  local self = read(...)
  check.type("amp.GradScaler: device", self.device or "", "string")
  check.type("amp.GradScaler: enabled", self.enabled, "boolean")
  check_scale("amp.GradScaler: init_scale", self.init_scale)
  check_settings("amp.GradScaler", self)
  self.clean_steps, self.revision, self.progress = 0, 0, setmetatable({}, { __mode = "k" })
  recording.self_guarded[self] = true
  return setmetatable(self, GradScaler)
end

return amp
