---A parameter group: its options, and the kernels that update its parameters.
local check = require("tycho.check")
local compensation = require("tycho.support.compensation")
local native = require("tycho.native")
local recording = require("tycho.recording")
local ty = require("tycho")

local update_each, parameter_census = native.operators.update_each, native.operators.parameter_census

---@class tycho.optim.Group
---@field params tycho.Tensor[]
---@field options table<string, any>
---@field view table What users see in `param_groups`: the options, with assignments checked.
---@field algorithm tycho.optim.Algorithm
---@field optimizer tycho.optim.Optimizer
---@field watched table<integer|"count", any> Table, key and value, in turn, of each place that `plan` was made from.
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
    check.list(name, value)
    check.that(#value == 2, name, "two numbers, 0 or more and below 1", value)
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
    recording.watch(self.params, "the optimiser's params")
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
    if type(self.options[key]) == "table" then
      recording.watch(self.options[key], "the optimiser's " .. key)
    end
  end
  return self.options[key]
end

---@param optimizer tycho.optim.Optimizer
---@param params tycho.Tensor[]
---@return tycho.optim.Group
function Group.new(optimizer, params)
  local self = { optimizer = optimizer, algorithm = optimizer.algorithm, params = params, options = {} }
  setmetatable(self, Group)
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
  self.clocks, self.counted_on, self.watched, self.plan, self.rule = {}, {}, {}, nil, nil
end

---Whether the user has replaced a parameter or some state since the last step. The tables are plain, so that `pairs`
---lists them, and give no notice.
---@return boolean
function Group:was_edited()
  local watched = self.watched
  for i = 1, watched.count or 0, 3 do
    if not rawequal(watched[i][watched[i + 1]], watched[i + 2]) then
      return true
    end
  end
  return false
end

local function watch_state(self)
  local watched, count, states = {}, 0, self.optimizer.state
  local function watch(holder, key)
    watched[count + 1], watched[count + 2], watched[count + 3], count = holder, key, holder[key], count + 3
  end
  watch(self.optimizer, "state")
  watch(self.params, #self.params + 1)
  for i, p in ipairs(self.params) do
    watch(self.params, i)
    watch(states, p)
    for name in pairs(states[p] or {}) do
      watch(states[p], name)
    end
  end
  self.watched, watched.count = watched, count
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

-- The state that each tensor was made for. Any other tensor is copied first: it may be shared, or overlap itself.
local owners = setmetatable({}, { __mode = "kv" })

---A tensor for `state`, laid out as its parameter is.
---@param state table
---@param p tycho.Tensor
---@param values tycho.Tensor|number
---@param dtype string
---@return tycho.Tensor
function Group.own_copy(state, p, values, dtype)
  local x = ty.empty_like(p:detach(), { dtype = dtype })
  owners[x] = state
  native.count_as_optimiser_state(x)
  return type(values) == "number" and x:fill_(values) or x:copy_(values:detach())
end

-- The dtype of each tensor that is kept for `p`. Half precision would lose small updates to the averages.
local function state_dtypes(p, rule)
  local dtypes = { compensation = compensation.is_half(p.dtype) and compensation.DTYPE or nil }
  for _, name in ipairs(rule.state) do
    dtypes[name] = compensation.is_half(p.dtype) and "float32" or p.dtype
  end
  return dtypes
end

local function check_state(self, position, name, value, shape)
  if
    value and not (check.is_tensor(value) and table.concat(value.shape, ", ") == table.concat(shape, ", "))
  then
    local format = "optim.%s: the %s of parameter %d must be a tensor of shape [%s], got %s"
    check.fail(format, self.algorithm.name, name, position, table.concat(shape, ", "), check.describe(value))
  end
end

-- Makes a parameter's state, or brings it to the parameter's device and to its own dtype.
local function place_state(self, position, rule)
  local p, states = self.params[position], self.optimizer.state
  local clock = self.clocks[p.device]
    or ty.zeros({ 3, #self.params }, { dtype = "float64", device = p.device })
  local state = states[p] or {}
  self.clocks[p.device], states[p] = clock, state
  if self.counted_on[position] ~= p.device then
    local steps = type(state.step) == "number" and ty.tensor(state.step, { dtype = "float64" }) or state.step
    check_state(self, position, "step", steps, {})
    local step = clock[1][position]
    state.step, self.counted_on[position] = steps and step:copy_(steps:detach()) or step, p.device
  end
  local dtypes = state_dtypes(p, rule)
  state.compensation = dtypes.compensation and state.compensation
  for name, dtype in pairs(dtypes) do
    local old = state[name]
    check_state(self, position, name, old, p.shape)
    if not (old and owners[old] == state and old.device == p.device and old.dtype == dtype) then
      state[name] = Group.own_copy(state, p, old or name ~= "compensation" and rule.start or 0, dtype)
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

-- The work for those parameters, at `positions`, that have gradients and share a device and, if it is half precision, a dtype.
local function make_batch(self, positions, rule, numbers, skippable)
  local first, states = self.params[positions[1]], self.optimizer.state
  local clock, body = self.clocks[first.device], rule.body
  local title, taking_part = self.algorithm.name:lower(), {}
  for i = 1, #self.params do
    taking_part[i] = 0
  end
  local written, columns = { "p", unpack(rule.state) }, {}
  if compensation.is_half(first.dtype) then
    written[#written + 1], body = "compensation", compensation.around(body, "p", first.dtype)
  end
  local is_scaled = skippable and first.dtype == "float16"
  for _, name in ipairs(written) do
    for _, i in ipairs(positions) do
      columns[#columns + 1] = name == "p" and self.params[i] or states[self.params[i]][name]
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
  if is_scaled then
    inputs[#inputs + 1], body = "loss_scale", "grad = grad / loss_scale; " .. body
  end

  local hands = { "step", "rate", "correction" }
  local ticking = "step = step + active; " .. (rule.tick or "rate = 0")
  local tick =
    make_kernel(title .. "_tick", ticking, hands, { "step rate correction active" }, numbers, skippable)
  local active = ty.tensor(taking_part, { dtype = "float64", device = clock.device })
  tick.columns = { clock[1], clock[2], clock[3], active }
  local update = make_kernel(title, body, written, inputs, numbers, skippable)
  update.columns = columns
  return { device = clock.device, rows = #positions, tick = tick, update = update, is_scaled = is_scaled }
end

local function make_plan(self, has_grad, rule, skippable)
  local plan, by_kind, kinds = { numbers = {}, batches = {} }, {}, {}
  for name in pairs(rule.numbers) do
    plan.numbers[#plan.numbers + 1] = name
  end
  table.sort(plan.numbers)
  for i, p in ipairs(self.params) do
    if has_grad[i] then
      place_state(self, i, rule)
      local kind = p.device .. (compensation.is_half(p.dtype) and p.dtype or "")
      kinds[#kinds + 1] = not by_kind[kind] and kind or nil
      by_kind[kind] = by_kind[kind] or {}
      table.insert(by_kind[kind], i)
    end
  end
  for i, kind in ipairs(kinds) do
    plan.batches[i] = make_batch(self, by_kind[kind], rule, plan.numbers, skippable)
  end
  watch_state(self)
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
---@param scale? tycho.Tensor With `skip`: what the float16 gradients are still multiplied by.
function Group:step(skip, scale)
  if #self.params == 0 then
    return
  end
  local plan = current_plan(self, skip ~= nil)
  for _, batch in ipairs(plan.batches) do
    local settings, tick, update = current_settings(self, plan, batch), batch.tick, batch.update
    local flag = skip and skip:to(batch.device)
    update_each(tick.text, tick.columns, 1, shared_tensors(settings.tick, flag))
    local shared = shared_tensors(settings.update, flag)
    if batch.is_scaled then
      table.insert(shared, 1, scale and scale:to(batch.device) or ty.ones_like(flag))
    end
    update_each(update.text, update.columns, batch.rows, shared, nil, true)
  end
end

return Group
