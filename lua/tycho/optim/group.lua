---A parameter group: its options, and the kernels that update its parameters.
local check = require("tycho.check")
local native = require("tycho.native")
local recording = require("tycho.recording")
local ty = require("tycho")

local update_each, parameter_census = native.operators.update_each, native.operators.parameter_census

---@class tycho.optim.Group
---@field params tycho.Tensor[]
---@field options table<string, any>
---@field view table What users see in `param_groups`: the options, with assignments checked.
---@field algorithm tycho.optim.Algorithm
---@field state table<tycho.Tensor, table<string, tycho.Tensor>> The optimiser's.
---@field clocks table<string, tycho.Tensor> By device: rows of step, rate and correction, a column a parameter.
---@field counted_on string[] The device whose clock holds each parameter's step.
---@field rule? tycho.optim.Rule
---@field betas? number[] Those that `rule` was made from.
---@field plan? table
---@field scheduled_in? table The recording in which a schedule last stepped.
local Group = {}
Group.__index = Group

local unlisted = { initial_lr = 0, name = "" } -- options of any group, by example

---@param algorithm tycho.optim.Algorithm
---@param key any
---@param value any
function Group.check_option(algorithm, key, value)
  local example = algorithm.defaults[key]
  example = example == nil and unlisted[key] or example
  local name = ("optim.%s: %s"):format(algorithm.name, tostring(key))
  if example == nil then
    check.signature("optim." .. algorithm.name, "* name? maximize? " .. algorithm.signature)({
      [tostring(key)] = true,
    })
    check.fail("%s cannot be set", name)
  end
  check.type(name, value, type(example))
  if key == "betas" then
    for i = 1, 2 do
      local beta = value[i]
      check.that(
        type(beta) == "number" and beta >= 0 and beta < 1,
        name,
        "two numbers, 0 or more and below 1",
        beta
      )
    end
  elseif type(value) == "number" then
    check.that(value >= 0 and value < math.huge, name, "a finite number of 0 or more", value)
  end
end

---@param key string
---@param value any
function Group:set(key, value)
  if recording.active() then
    check.fail(
      "the optimiser's %s cannot be set inside a compiled function; set it between calls, or step a schedule",
      key
    )
  end
  Group.check_option(self.algorithm, key, value)
  if self.options[key] ~= value then
    self.options[key], self.rule = key == "betas" and { value[1], value[2] } or value, nil
  end
end

---@param key string
---@return any
function Group:get(key)
  if key == "params" then
    return self.params
  elseif recording.active() then
    if self.scheduled_in == recording.notes then
      check.fail(
        "the optimiser's %s cannot be read after a schedule's step in a compiled function; read it outside",
        key
      )
    end
    recording.guard("the optimiser's " .. tostring(key), function()
      return self.options[key]
    end)
  end
  return self.options[key]
end

---@param algorithm tycho.optim.Algorithm
---@param params tycho.Tensor[]
---@param state table
---@return tycho.optim.Group
function Group.new(algorithm, params, state)
  local self = setmetatable({ algorithm = algorithm, params = params, state = state, options = {} }, Group)
  self:reset()
  self.view = setmetatable({}, {
    __index = function(_, key)
      return self:get(key)
    end,
    __newindex = function(_, key, value)
      self:set(key, value)
    end,
  })
  recording.self_guarded[self.view] = true
  return self
end

---Forgets what was derived from the state, after that has been replaced.
function Group:reset()
  self.clocks, self.counted_on, self.plan, self.rule = {}, {}, nil, nil
end

---@return tycho.optim.Rule
function Group:current_rule()
  local betas, seen = self.options.betas, self.betas
  if betas and not (seen and betas[1] == seen[1] and betas[2] == seen[2]) then
    Group.check_option(self.algorithm, "betas", betas) -- a list can be changed without an assignment to it
    self.betas, self.rule = { betas[1], betas[2] }, nil
  end
  self.rule = self.rule or self.algorithm.rule(self.options)
  return self.rule
end

-- Makes a parameter's state, or brings it to the parameter's device, dtype and strides.
local function place_state(self, position, rule)
  local p = self.params[position]
  local clock = self.clocks[p.device]
    or ty.zeros({ 3, #self.params }, { dtype = "float64", device = p.device })
  local state = self.state[p] or {}
  self.clocks[p.device], self.state[p] = clock, state
  if self.counted_on[position] ~= p.device then
    local step = clock[1][position]
    state.step, self.counted_on[position] = state.step and step:copy_(state.step) or step, p.device
  end
  -- Half precision would lose small updates to the averages.
  local dtype = p.dtype == "float64" and "float64" or "float32"
  for _, name in ipairs(rule.state) do
    local old = state[name]
    if not old or old.device ~= p.device or old.dtype ~= dtype then
      local new = ty.empty_like(p:detach(), { dtype = dtype })
      state[name] = old and new:copy_(old) or new:fill_(rule.start or 0)
    end
  end
end

local function mentions(text, name)
  return text:find("%f[%w_]" .. name .. "%f[^%w_]") ~= nil
end

-- The arguments of one call of update_each. With `skippable`, a last shared tensor can cancel all its writes.
local function make_kernel(title, body, written, inputs, numbers, skippable)
  local used = {}
  for _, name in ipairs(numbers) do
    used[#used + 1] = mentions(body, name) and name or nil
  end
  local names = table.concat(inputs, " ") .. " " .. table.concat(used, " ")
  for _, name in ipairs(skippable and written or {}) do
    body = ("old_%s = %s; %s; %s = where(skip, old_%s, %s)"):format(name, name, body, name, name, name)
  end
  local text =
    table.concat({ title, names .. (skippable and " skip" or ""), table.concat(written, " "), body }, "|")
  return { text = text, numbers = used }
end

-- The work for those parameters, at `positions`, that have gradients and share a device.
local function make_batch(self, positions, rule, numbers, skippable)
  local clock = self.clocks[self.params[positions[1]].device]
  local title, taking_part = self.algorithm.name:lower(), {}
  for i = 1, #self.params do
    taking_part[i] = 0
  end
  local written, columns = { "p", unpack(rule.state) }, {}
  for _, name in ipairs(written) do
    for _, i in ipairs(positions) do
      columns[#columns + 1] = name == "p" and self.params[i] or self.state[self.params[i]][name]
      taking_part[i] = 1
    end
  end
  local inputs = { unpack(written) }
  for row, name in ipairs({ "rate", "correction" }) do
    if mentions(rule.body, name) then
      inputs[#inputs + 1] = name
      for _, i in ipairs(positions) do
        columns[#columns + 1] = clock[row + 1][i]
      end
    end
  end
  inputs[#inputs + 1] = "grad"

  local hands = { "step", "rate", "correction" }
  local ticking = "step = step + active; " .. (rule.tick or "rate = 0")
  local tick =
    make_kernel(title .. "_tick", ticking, hands, { "step rate correction active" }, numbers, skippable)
  local active = ty.tensor(taking_part, { dtype = "float64", device = clock.device })
  tick.columns = { clock[1], clock[2], clock[3], active }
  local update = make_kernel(title, rule.body, written, inputs, numbers, skippable)
  update.columns = columns
  return { device = clock.device, rows = #positions, tick = tick, update = update }
end

local function make_plan(self, has_grad, rule, skippable)
  local plan, by_device, devices = { numbers = {}, batches = {} }, {}, {}
  for name in pairs(rule.numbers) do
    plan.numbers[#plan.numbers + 1] = name
  end
  table.sort(plan.numbers)
  for i, p in ipairs(self.params) do
    if has_grad[i] then
      place_state(self, i, rule)
      devices[#devices + 1] = not by_device[p.device] and p.device or nil
      by_device[p.device] = by_device[p.device] or {}
      table.insert(by_device[p.device], i)
    end
  end
  for i, device in ipairs(devices) do
    plan.batches[i] = make_batch(self, by_device[device], rule, plan.numbers, skippable)
  end
  return plan
end

-- Device memory for the rule's numbers, and each kernel's list of views of it.
local function make_settings(plan, batch)
  ---@type table<string, any>
  local settings = { values = ty.empty({ #plan.numbers }, { dtype = "float64", device = batch.device }) }
  local place = {}
  for i, name in ipairs(plan.numbers) do
    place[name] = settings.values[i]
  end
  for _, kernel in ipairs({ "tick", "update" }) do
    settings[kernel] = {}
    for i, name in ipairs(batch[kernel].numbers) do
      settings[kernel][i] = place[name]
    end
  end
  return settings
end

local function upload(self, plan, settings)
  local rule = self:current_rule()
  if settings.rule ~= rule then
    local values = {}
    for i, name in ipairs(plan.numbers) do
      values[i] = rule.numbers[name]
    end
    settings.values:copy_(ty.tensor(values, { dtype = "float64" }))
    settings.rule = rule
  end
end

-- A recording gets settings of its own, which it refreshes before each replay.
local function current_settings(self, plan, batch)
  if not recording.active() then
    batch.settings = batch.settings or recording.outside(make_settings, plan, batch)
    upload(self, plan, batch.settings)
    return batch.settings
  end
  local settings = recording.outside(make_settings, plan, batch)
  recording.on_each_call(function()
    upload(self, plan, settings)
  end)
  return settings
end

local function current_plan(self, skippable)
  local rule, census, plan = self:current_rule(), parameter_census(self.params), self.plan
  if not (plan and plan.census == census and plan.body == rule.body and plan.skippable == skippable) then
    local has_grad = {}
    for i, p in ipairs(self.params) do
      has_grad[i] = p.grad ~= nil
    end
    plan = recording.outside(make_plan, self, has_grad, rule, skippable)
    plan.census, plan.body, plan.skippable, self.plan = census, rule.body, skippable, plan
  end
  if recording.active() then
    recording.guard("the terms of the optimiser's update", function()
      return self:current_rule().body
    end)
  end
  return plan
end

local function shared_tensors(views, skip)
  if not skip then
    return views[1] and views
  end
  local list = { unpack(views) }
  list[#list + 1] = skip
  return list
end

---Updates the parameters that have gradients: two kernels for each device, however many they are.
---@param skip? tycho.Tensor Where its one element is not zero, nothing changes.
function Group:step(skip)
  if #self.params == 0 then
    return
  end
  local plan = current_plan(self, skip ~= nil)
  for _, batch in ipairs(plan.batches) do
    local settings, tick, update = current_settings(self, plan, batch), batch.tick, batch.update
    local flag = skip and skip:to(batch.device)
    update_each(tick.text, tick.columns, 1, shared_tensors(settings.tick, flag))
    update_each(update.text, update.columns, batch.rows, shared_tensors(settings.update, flag), nil, true)
  end
end

return Group
