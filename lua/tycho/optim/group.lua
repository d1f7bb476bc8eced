---A parameter group: its options, and the kernels that update its parameters.
local check = require("tycho.check")
local compensation = require("tycho.support.compensation")
local native = require("tycho.native")
local recording = require("tycho.recording")
local shards = require("tycho.support.shards")
local ty = require("tycho")

local update_each, parameter_census = native.operators.update_each, native.operators.parameter_census

---@class tycho.optim.Group
---@field params tycho.Tensor[]
---@field options table<string, any>
---@field view table What users see in `param_groups`: the options, with assignments checked.
---@field algorithm tycho.optim.Algorithm
---@field optimizer tycho.optim.Optimizer
---@field watched table<integer|"count", any> Table, key and value, in turn, of each place that `plan` was made from.
---@field clocks table<string, tycho.Tensor> By device: a row for the step and for each hand, a column a parameter.
---@field counted_on string[] The device whose clock holds each parameter's step.
---@field rule? tycho.optim.Rule
---@field seen_list? any[] The option that is a list, as `rule` was made from it.
---@field plan? table
---@field scheduled_in? table The recording in which a schedule last stepped.
local Group = {}
Group.__index = Group

local STACKED_AT_ONCE = 2 ^ 26 -- elements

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
  if algorithm.checks[key] then
    return algorithm.checks[key](name, value)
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

---Refuses a parameter that the algorithm cannot update.
---@param algorithm tycho.optim.Algorithm
---@param p tycho.Tensor
---@param position integer
function Group.check_parameter(algorithm, p, position)
  if algorithm.check_parameter then
    shards.require_whole("optim." .. algorithm.name, p)
    algorithm.check_parameter(("optim.%s: parameter %d"):format(algorithm.name, position), p)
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
    self.options[key], self.rule =
      type(value) == "table" and { unpack(value, 1, table.maxn(value)) } or value, nil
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
  local key, seen = self.algorithm.list_option, self.seen_list
  local list = key and self.options[key]
  if list and not (seen and list[1] == seen[1] and list[2] == seen[2] and list[3] == seen[3]) then
    Group.check_option(self.algorithm, key, list) -- a list can be changed without an assignment to it
    self.seen_list, self.rule = { unpack(list, 1, 3) }, nil
  end
  self.rule = self.rule or self.algorithm.rule(self.options)
  return self.rule
end

-- The state that each tensor was made for. Any other tensor is copied first: it may be shared, or overlap itself.
local owners = setmetatable({}, { __mode = "kv" })

---A tensor for `state`, laid out as its parameter is unless it has another shape.
---@param state table
---@param p tycho.Tensor
---@param values tycho.Tensor|number
---@param dtype string
---@param shape? integer[]
---@return tycho.Tensor
function Group.own_copy(state, p, values, dtype, shape)
  local x = shape and ty.empty(shape, { dtype = dtype, device = p.device })
    or ty.empty_like(p:detach(), { dtype = dtype })
  owners[x] = state
  native.count_as_optimiser_state(x)
  return type(values) == "number" and x:fill_(values) or x:copy_(values:detach())
end

-- The dtype of each tensor that is kept for `p`. Half precision would lose small updates to the averages.
local function state_dtypes(p, rule)
  local dtypes = { compensation = compensation.is_half(p.dtype) and compensation.DTYPE or nil }
  local dtype = compensation.is_half(p.dtype) and "float32" or p.dtype
  for _, name in ipairs(rule.staged_state and rule.staged_state(p) or rule.state) do
    dtypes[name] = dtype == "float32" and rule.state_dtype or dtype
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
  local algorithm = self.algorithm
  local clock = self.clocks[p.device]
    or ty.zeros({ #algorithm.hands, #self.params }, { dtype = "float64", device = p.device })
  local state = states[p] or {}
  self.clocks[p.device], states[p] = clock, state
  for row, name in ipairs(self.counted_on[position] ~= p.device and algorithm.hands or {}) do
    if algorithm.counters[name] then
      local old = state[name] or algorithm.counters[name]
      old = type(old) == "number" and ty.tensor(old, { dtype = "float64" }) or old
      check_state(self, position, name, old, {})
      state[name] = clock[row][position]:copy_(old:detach())
    end
  end
  self.counted_on[position] = p.device
  local dtypes = state_dtypes(p, rule)
  state.compensation = dtypes.compensation and state.compensation
  for name, dtype in pairs(dtypes) do
    local old, shape = state[name], algorithm.state_shape(name, p)
    check_state(self, position, name, old, shape or p.shape)
    if not (old and owners[old] == state and old.device == p.device and old.dtype == dtype) then
      state[name] = Group.own_copy(state, p, old or name ~= "compensation" and rule.start or 0, dtype, shape)
    end
  end
end

local function mentions(text, name)
  return text:find("%f[%w_]" .. name .. "%f[^%w_]") ~= nil
end

-- The arguments of one call of update_each. With `skippable`, a last shared tensor can cancel all its writes.
local function make_kernel(title, body, written, inputs, numbers, skippable, scratch)
  local used = {}
  for _, name in ipairs(numbers) do
    used[#used + 1] = mentions(body, name) and name or nil
  end
  local names = table.concat(inputs, " ") .. " " .. table.concat(used, " ")
  for _, name in ipairs(skippable and written or {}) do
    if not mentions(scratch or "", name) then
      body = ("old_%s = %s; %s; %s = where(skip, old_%s, %s)"):format(name, name, body, name, name, name)
    end
  end
  local text =
    table.concat({ title, names .. (skippable and " skip" or ""), table.concat(written, " "), body }, "|")
  return { text = text, numbers = used }
end

-- A kernel over a batch. Its columns are lists that the batch has, and otherwise ones that come with each call.
---@param step tycho.optim.Step
local function make_update(batch, step, numbers, skippable)
  local body, written = step.body, { unpack(step.writes) }
  if written[1] == "p" and compensation.is_half(batch.dtype) then
    written[#written + 1], body = "compensation", compensation.around(body, "p", batch.dtype)
  end
  local names, scratch = { unpack(written) }, {}
  for _, name in ipairs(written) do
    scratch[#scratch + 1] = not batch.lists[name] and name or nil
  end
  for _, candidates in ipairs({ step.reads or {}, batch.hands }) do
    for _, name in ipairs(candidates) do
      names[#names + 1] = mentions(body, name) and name or nil
    end
  end
  local inputs, has_grad = { unpack(names) }, mentions(body, "grad")
  local is_scaled = has_grad and skippable and batch.dtype == "float16"
  inputs[#inputs + 1] = has_grad and "grad" or nil
  if is_scaled then
    inputs[#inputs + 1], body = "loss_scale", "grad = grad / loss_scale; " .. body
  end
  local kernel =
    make_kernel(step.title, body, written, inputs, numbers, skippable, table.concat(scratch, " "))
  kernel.names, kernel.has_grad, kernel.is_scaled = names, has_grad, is_scaled
  return kernel
end

-- The work for those parameters, at `positions`, that have gradients and are of one kind.
local function make_batch(self, positions, rule, numbers, skippable)
  local first, hands = self.params[positions[1]], self.algorithm.hands
  local clock, title, lists = self.clocks[first.device], self.algorithm.name:lower(), { p = {} }
  local taking_part = ty.zeros({ #self.params }, { dtype = "float64" })
  for k, i in ipairs(positions) do
    local p = self.params[i]
    lists.p[k], taking_part[i] = p, 1
    for name in pairs(state_dtypes(p, rule)) do
      lists[name] = lists[name] or {}
      lists[name][k] = self.optimizer.state[p][name]
    end
    for row, name in ipairs(hands) do
      lists[name] = lists[name] or {}
      lists[name][k] = clock[row][i]
    end
  end
  local ticking = "step = step + active; " .. (rule.tick or "rate = 0")
  local tick =
    make_kernel(title .. "_tick", ticking, hands, { table.concat(hands, " "), "active" }, numbers, skippable)
  tick.columns = clock:unbind()
  table.insert(tick.columns, taking_part:to(clock.device))
  return {
    device = clock.device,
    dtype = first.dtype,
    hands = { unpack(hands, 2) },
    lists = lists,
    tick = tick,
    main = { title = title, body = rule.body, writes = { "p", unpack(rule.state) }, reads = rule.reads },
    kernels = {},
  }
end

-- Parameters of one kind share a kernel. Those that are also stacked must be alike, and a stack is kept small.
local function kind_of(p, rule, counts)
  if not rule.stage then
    return p.device .. (compensation.is_half(p.dtype) and p.dtype or "")
  end
  local kind = ("%s %s %s"):format(p.device, p.dtype, table.concat(p.shape, " "))
  counts[kind] = (counts[kind] or 0) + 1
  return kind .. " #" .. math.ceil(counts[kind] / math.ceil(STACKED_AT_ONCE / math.max(p:numel(), 1)))
end

local function make_plan(self, has_grad, rule, skippable)
  local plan, by_kind, kinds = { numbers = {}, batches = {}, settings = {} }, {}, {}
  local counts = {}
  for name in pairs(rule.numbers) do
    plan.numbers[#plan.numbers + 1] = name
  end
  table.sort(plan.numbers)
  for i, p in ipairs(self.params) do
    if has_grad[i] then
      Group.check_parameter(self.algorithm, p, i)
      place_state(self, i, rule)
      local kind = kind_of(p, rule, counts)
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

-- Device memory for the rule's numbers, and a view of each.
local function make_settings(plan, device)
  local settings =
    { values = ty.empty({ #plan.numbers }, { dtype = "float64", device = device }), views = {} }
  for i, name in ipairs(plan.numbers) do
    settings.views[name] = settings.values[i]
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
local function current_settings(self, plan, device)
  if not recording.active() then
    plan.settings[device] = plan.settings[device] or recording.outside(make_settings, plan, device)
    upload(self, plan, plan.settings[device])
    return plan.settings[device]
  end
  local settings = recording.outside(make_settings, plan, device)
  recording.on_each_call(function()
    upload(self, plan, settings)
  end)
  return settings
end

local function terms_of(rule)
  return rule.terms or rule.body
end

local function current_plan(self, skippable)
  local rule, census, plan = self:current_rule(), parameter_census(self.params), self.plan
  if
    not (plan and plan.census == census and plan.terms == terms_of(rule) and plan.skippable == skippable)
  then
    local has_grad = {}
    for i, p in ipairs(self.params) do
      has_grad[i] = p.grad ~= nil
    end
    plan = recording.outside(make_plan, self, has_grad, rule, skippable)
    plan.census, plan.terms, plan.skippable, self.plan = census, terms_of(rule), skippable, plan
  end
  if recording.active() then
    recording.guard("the terms of the optimiser's update", function()
      return terms_of(self:current_rule())
    end)
  end
  return plan
end

local function shared_tensors(kernel, settings, skip, scale)
  local list = { kernel.is_scaled and (scale or ty.ones_like(skip)) or nil }
  for _, name in ipairs(kernel.numbers) do
    list[#list + 1] = settings.views[name]
  end
  list[#list + 1] = skip
  return list[1] and list
end

local function columns_of(kernel, batch, stacks)
  if kernel.columns then
    return kernel.columns
  end
  local columns = {}
  for _, name in ipairs(kernel.names) do
    for _, x in ipairs(batch.lists[name] or stacks[name]:unbind()) do
      columns[#columns + 1] = x
    end
  end
  kernel.columns = not stacks and columns or nil
  return columns
end

local function run_batch(self, plan, batch, settings, skip, scale)
  update_each(batch.tick.text, batch.tick.columns, 1, shared_tensors(batch.tick, settings, skip))
  local function run(step, stacks)
    local kernel = batch.kernels[step.title] or make_update(batch, step, plan.numbers, skip ~= nil)
    batch.kernels[step.title] = kernel
    local shared = shared_tensors(kernel, settings, skip, scale)
    update_each(
      kernel.text,
      columns_of(kernel, batch, stacks),
      #batch.lists.p,
      shared,
      nil,
      kernel.has_grad and batch.lists.p or nil
    )
  end
  local stage = self:current_rule().stage
  if stage then
    ty.scope(function()
      run(batch.main, ty.autocast(false, stage, batch.lists.p, run, settings.views))
    end)
  else
    run(batch.main)
  end
end

---Updates the parameters that have gradients. That takes two kernels for each device, however many they are, unless
---the rule has a `stage`.
---@param skip? tycho.Tensor Where its one element is not zero, nothing changes.
---@param scale? tycho.Tensor With `skip`: what the float16 gradients are still multiplied by.
function Group:step(skip, scale)
  if #self.params == 0 then
    return
  end
  local plan, settings = current_plan(self, skip ~= nil), {}
  for _, batch in ipairs(plan.batches) do
    local device = batch.device
    settings[device] = settings[device] or current_settings(self, plan, device)
    run_batch(self, plan, batch, settings[device], skip and skip:to(device), scale and scale:to(device))
  end
end

return Group
