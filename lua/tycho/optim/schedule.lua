local check = require("tycho.check")
local Optimizer = require("tycho.optim.optimizer")
local methods = require("tycho.support.methods")
local recording = require("tycho.recording")

local STATE_VERSION = 1

---What all learning-rate schedules share. Their arguments are their fields.
---@class tycho.optim.Schedule
---@field optimizer tycho.optim.Optimizer
---@field name string
---@field last_epoch integer Steps taken.
---@field base_lrs number[] Each group's learning rate before any schedule.
---@field compounds? boolean Whether each step multiplies the rate by a factor.
---@field restored? boolean Whether `prepare` is checking a saved state, rather than arguments.
---@field unset? string The field that is false until it has a number.
---@field rate fun(self: any, lr: number, base: number, group: integer): number From the last step's rate.
---@field [string] any
local Schedule = methods.of("schedule")

---Moves on by one step, whatever the schedule measures its time in.
---@param ... any What the schedule watches, if anything.
function Schedule:step(...)
  local watched = self:observe(...)
  if not recording.active() then
    return self:advance(watched)
  end
  recording.on_each_call(function()
    self:advance(watched)
  end)
  for _, group in ipairs(self.optimizer.groups) do
    group.scheduled_in = recording.notes
  end
end

---Checks the arguments of `step`, and returns that of `advance`.
---@param ... any
---@return any
---@nodoc
function Schedule:observe(...)
  if select("#", ...) > 0 then
    check.fail("%s: step takes no arguments", self.name)
  end
end

---@param _? any
function Schedule:advance(_)
  local groups, rates = self.optimizer.param_groups, {}
  if #groups ~= #self.base_lrs then
    check.fail(
      "%s: made for %d groups, but there are now %d; make a new one",
      self.name,
      #self.base_lrs,
      #groups
    )
  end
  self.last_epoch = self.last_epoch + 1
  for i, group in ipairs(groups) do
    rates[i] = self:rate(group.lr, self.base_lrs[i], i)
    check.range(self.name .. ": the learning rate", rates[i], -1e-15) -- a recurrence may end a hair below 0
  end
  for i, group in ipairs(groups) do
    group.lr = math.max(rates[i], 0)
  end
end

---Goes back to the first step, and to the rates before any schedule.
---@nodoc
function Schedule:restart()
  for i, group in ipairs(self.optimizer.param_groups) do
    group.lr = self.base_lrs[i]
  end
  self.last_epoch = -1
  self:advance()
end

---Each group's learning rate.
---@return number[]
function Schedule:get_last_lr(...)
  check.no_more("get_last_lr", ...)
  local rates = {}
  for i, group in ipairs(self.optimizer.param_groups) do
    rates[i] = group.lr
  end
  return rates
end

-- Whether a field is data: functions and other objects are the program's to supply again.
local function is_saved(value)
  local first = type(value) == "table" and not getmetatable(value) and (value[1] or 0) or value
  return type(first) == "number" or type(first) == "string" or type(first) == "boolean"
end

local function copied(value)
  return type(value) == "table" and { unpack(value) } or value
end

---The arguments and the progress, as a plain table.
---@return table
function Schedule:state_dict(...)
  check.no_more("state_dict", ...)
  recording.forbid_replay("schedule:state_dict")
  local saved = { version = STATE_VERSION, schedule = self.name, last_lr = self:get_last_lr(), fields = {} }
  for key, value in pairs(self) do
    if is_saved(value) then
      saved.fields[key] = copied(value)
    end
  end
  for i, part in ipairs(self.schedulers or {}) do
    saved.schedulers = saved.schedulers or {}
    saved.schedulers[i] = part:state_dict()
  end
  return saved
end

local function is_like(value, model)
  if type(value) ~= "table" or type(model) ~= "table" then
    return type(value) == type(model)
  end
  for i = 1, #value do
    if type(value[i]) ~= type(model[1] or 0) then
      return false
    end
  end
  return is_saved(value)
end

-- Whether the saved fields have the types of the schedule's own, and values that its constructor takes.
local function fields_fit(self, fields)
  local trial = { restored = true }
  for key, value in pairs(self) do
    if is_saved(value) then
      local saved = fields[key]
      if not (key == self.unset and (saved == false or type(saved) == "number") or is_like(saved, value)) then
        return false
      end
      value = saved
    end
    trial[key] = value
  end
  return pcall(self.prepare, setmetatable(trial, getmetatable(self)))
end

local function check_state(self, saved)
  local fits = type(saved) == "table" and saved.version == STATE_VERSION and saved.schedule == self.name
  fits = fits and is_like(saved.last_lr, {}) and #saved.last_lr == #self.optimizer.param_groups
  if not (fits and type(saved.fields) == "table" and fields_fit(self, saved.fields)) then
    check.fail(
      "load_state_dict: nothing was loaded: expected the state (version %d) of a %s for %d groups",
      STATE_VERSION,
      self.name,
      #self.optimizer.param_groups
    )
  end
  for i, part in ipairs(self.schedulers or {}) do
    check_state(part, type(saved.schedulers) == "table" and saved.schedulers[i])
  end
end

---Restores the schedule and the optimiser's learning rates, so the two may be loaded in either order.
---@param saved table
function Schedule:load_state_dict(saved, ...)
  check.no_more("load_state_dict", ...)
  check_state(self, saved)
  for key, value in pairs(self) do
    if is_saved(value) then
      self[key] = copied(saved.fields[key])
    end
  end
  for i, part in ipairs(self.schedulers or {}) do
    part:load_state_dict(saved.schedulers[i])
  end
  for i, group in ipairs(self.optimizer.param_groups) do
    group.lr = saved.last_lr[i]
  end
end

---Notes the rates to start from, and takes the step that sets the first ones.
---@nodoc
function Schedule:begin()
  self.base_lrs = {}
  for i, group in ipairs(self.optimizer.param_groups) do
    group.initial_lr = group.initial_lr or group.lr
    self.base_lrs[i] = group.initial_lr
  end
  if self.compounds and self.last_epoch >= 0 then -- a resumed optimiser's rate has this step's factor already
    self.last_epoch = self.last_epoch + 1
  else
    self:advance()
  end
end

---Makes a schedule's constructor. `class` has `rate` or an `advance` of its own, and `prepare`, which checks the
---arguments and changes nothing outside the schedule.
---@param name string
---@param signature string Without the optimiser, if that comes first.
---@param defaults table<string, any>
---@param class table
---@return fun(optimizer: tycho.optim.Optimizer, ...: any): tycho.optim.Schedule
function Schedule.define(name, signature, defaults, class)
  defaults.last_epoch, class.name, class.__index = -1, name, class
  setmetatable(class, { __index = Schedule })
  local read = check.signature(
    name,
    signature:find("optimizer") and signature or "optimizer " .. signature .. " last_epoch?",
    defaults
  )
  return function(...)
    local self = setmetatable(read(...), class)
    local first = type(self.schedulers) == "table" and self.schedulers[1]
    self.optimizer = self.optimizer or type(first) == "table" and first.optimizer or nil
    check.that(Optimizer.is_optimizer(self.optimizer), name .. ": optimizer", "an optimiser", self.optimizer)
    for key, default in pairs(defaults) do
      if type(self[key]) ~= "table" then
        check.type(("%s: %s"):format(name, key), self[key], type(default))
      end
    end
    recording.self_guarded[self] = true
    self:prepare()
    self:begin()
    return self
  end
end

return Schedule
