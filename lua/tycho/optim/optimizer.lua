local check = require("tycho.check")
local methods = require("tycho.support.methods")
local native = require("tycho.native")
local Group = require("tycho.optim.group")
local job = require("tycho.support.job")
local modes = require("tycho.support.modes")
local recording = require("tycho.recording")
local shards = require("tycho.support.shards")
local ty = require("tycho")

local STATE_VERSION = 2 -- version 1 had no `compensation`, which then starts at 0
local PARTS_VERSION = 3 -- only for the state of one rank's parts, which has its `rank` and `ranks`

---@class tycho.optim.Algorithm
---@field name string
---@field signature string Its options, as for `check.signature`.
---@field defaults table<string, any>
---@field rule? fun(options: table): tycho.optim.Rule
---@field step? fun(optimizer: tycho.optim.Optimizer, closure: function): any In place of a rule.
---@field restore? fun(saved: table, p: tycho.Tensor, params: tycho.Tensor[]): table? Copies such a one's state.
---@field hands? string[] The float64 numbers that a rule's `tick` sets for each parameter, `step` first.
---@field counters? table<string, number> The hands that are state, with their first values.
---@field state_shape? fun(name: string, p: tycho.Tensor): integer[]? Where it is not the parameter's.
---@field list_option? string
---@field checks? table<string, fun(name: string, value: any)> For options that are more than a plain number.
---@field check_parameter? fun(name: string, p: tycho.Tensor) An algorithm that has it needs whole parameters.
---@field check? fun(options: table) Refuses options that do not go together.

---What all optimisers share. With one group, its options are also fields of the optimiser.
---@class tycho.optim.Optimizer
---@field lr number
---@field param_groups table[] Each has `params` and the options, which may be set at any time.
---@field state table<tycho.Tensor, table<string, tycho.Tensor>> By parameter, from its first step on.
---@field defaults table<string, any> The options of groups that name none.
---@field groups tycho.optim.Group[]
---@field algorithm tycho.optim.Algorithm
---@field revision integer Counts the changes that outdate a compiled step.
local Optimizer = methods.of("opt")

local metatable = {}

function metatable.__index(self, key)
  if Optimizer[key] or self.algorithm.defaults[key] == nil then
    return Optimizer[key]
  end
  return self.groups[1]:get(key)
end

function metatable.__newindex(self, key, value)
  if #self.groups > 1 then
    check.fail("the optimiser has %d groups: set opt.param_groups[i].%s", #self.groups, tostring(key))
  end
  self.groups[1]:set(key, value)
end

function metatable.__tostring(self)
  recording.forbid_replay("tostring(opt)")
  local lines = { self.algorithm.name }
  for i, group in ipairs(self.groups) do
    local parts = {}
    for key, value in pairs(group.options) do
      local items = {}
      for k = 1, type(value) == "table" and table.maxn(value) or 0 do
        items[k] = tostring(value[k])
      end
      local text = items[1] and "{" .. table.concat(items, ", ") .. "}" or tostring(value)
      parts[#parts + 1] = value and key .. " = " .. text or nil
    end
    table.sort(parts)
    lines[i + 1] = ("  group %d, %d tensors: %s"):format(i, #group.params, table.concat(parts, ", "))
  end
  return table.concat(lines, "\n")
end

---@param value any
---@return boolean
function Optimizer.is_optimizer(value)
  return getmetatable(value) == metatable
end

local function is_plain(value)
  return type(value) == "table" and not getmetatable(value)
end

local function checked_parameters(self, params, earlier)
  local owner = "optim." .. self.algorithm.name
  params = check.is_tensor(params) and { params } or params
  check.that(is_plain(params), owner .. ": params", "a list of tensors, such as model:parameters()", params)
  check.list(owner .. ": params", params)
  local list, taken = {}, {}
  for i = 1, table.maxn(params) do
    local p = shards.part(params[i])
    check.tensor(("%s: parameter %d"):format(owner, i), p)
    if native.block_formats[p.dtype] then -- frozen for good, as the base of QLoRA is
      taken[p] = true
    elseif not p.is_leaf or not check.is_inexact(p) then
      check.fail(
        "%s: parameter %d, %s, is not a float leaf; make one with ty.parameter",
        owner,
        i,
        check.describe(p)
      )
    elseif earlier[p] then
      check.fail("%s: parameter %d, %s, is already in another group", owner, i, check.describe(p))
    else
      Group.check_parameter(self.algorithm, p, i)
    end
    list[#list + 1], taken[p] = not taken[p] and p or nil, true
  end
  return list
end

-- A group of `params` with `fallbacks` overridden by the options in `given`.
local function make_group(self, params, given, fallbacks)
  local group = Group.new(self, params)
  for _, options in ipairs({ fallbacks, given }) do
    for key, value in pairs(options) do
      if key ~= "params" then
        group:set(key, value)
      end
    end
  end
  if self.algorithm.check then
    self.algorithm.check(group.options)
  end
  return group
end

-- `earlier` is the set of the other groups' parameters, and gains those of this one.
local function add_group(self, given, earlier)
  check.that(is_plain(given) and given.params, "a parameter group", "a table with the field params", given)
  if self.algorithm.step and self.groups[1] then
    check.fail("optim.%s takes one group of parameters", self.algorithm.name)
  end
  local group = make_group(self, checked_parameters(self, given.params, earlier), given, self.defaults)
  for _, p in ipairs(group.params) do
    earlier[p] = true
  end
  table.insert(self.groups, group)
  table.insert(self.param_groups, group.view)
  self.revision = self.revision + 1
end

---Adds parameters with options of their own: `opt:add_param_group({ params = head:parameters(), lr = 0.1 })`.
---@param given table
function Optimizer:add_param_group(given, ...)
  check.no_more("add_param_group", ...)
  local earlier = {}
  for _, group in ipairs(self.groups) do
    for _, p in ipairs(group.params) do
      earlier[p] = true
    end
  end
  add_group(self, given, earlier)
end

---Replaces the parameters that have been sharded since it got them, and their state, with this rank's parts.
---@nodoc
function Optimizer:take_parts()
  for _, group in ipairs(self.groups) do
    for i, p in ipairs(group.params) do
      local part, state = shards.part(p), self.state[p]
      if not rawequal(part, p) then
        for name, x in pairs(state or {}) do
          local is_divided = not (self.algorithm.counters[name] or self.algorithm.check_parameter)
          state[name] = is_divided and shards.own_rows(part, x):clone() or x
        end
        group.params[i], self.state[p], self.state[part] = part, nil, state
      end
    end
  end
end

---Makes an optimiser's constructor.
---@param algorithm tycho.optim.Algorithm
---@return fun(params: table, ...: any): tycho.optim.Optimizer
function Optimizer.define(algorithm)
  algorithm.defaults.maximize = false
  algorithm.hands = algorithm.hands or { "step", "rate", "correction" }
  algorithm.counters, algorithm.checks = algorithm.counters or { step = 0 }, algorithm.checks or {}
  algorithm.state_shape = algorithm.state_shape or function() end
  for key, value in pairs(algorithm.defaults) do
    algorithm.list_option = type(value) == "table" and key or algorithm.list_option
  end
  local owner = "optim." .. algorithm.name
  local read = check.signature(owner, "params " .. algorithm.signature .. " * maximize?", algorithm.defaults)
  return function(...)
    local defaults = read(...)
    local params = defaults.params
    defaults.params = nil
    local self =
      { algorithm = algorithm, defaults = defaults, groups = {}, param_groups = {}, state = {}, revision = 0 }
    recording.self_guarded[setmetatable(self, metatable)] = true
    if is_plain(params) and next(params) == nil then
      check.fail("%s: the list of parameters is empty", owner)
    end
    local groups = is_plain(params) and is_plain(params[1]) and params or { { params = params } }
    check.list(owner .. ": params", groups)
    local earlier = {}
    for _, given in ipairs(groups) do
      add_group(self, given, earlier)
    end
    return self
  end
end

-- The revision, after taking in what the user has assigned to the state or to the lists of parameters.
local function current_revision(self)
  local groups, views = self.groups, self.param_groups
  for i = 1, #groups + 1 do
    local group = groups[i]
    if not rawequal(views[i], group and group.view) then
      check.fail(
        "the optimiser's param_groups[%d] was replaced, added or removed; set its fields, or call opt:add_param_group",
        i
      )
    elseif group and group:was_edited() then
      group:reset()
      self.revision = self.revision + 1
    end
  end
  return self.revision
end

local guarded_in = setmetatable({}, { __mode = "kv" }) -- the last recording that each optimiser has guarded

local function guard_revision(self)
  current_revision(self)
  if recording.active() and guarded_in[self] ~= recording.notes then
    guarded_in[self] = recording.notes
    recording.guard("the optimiser's groups or state", function()
      return current_revision(self)
    end)
  end
end

local read_zero_grad = check.signature("zero_grad", "set_to_none?")

---Drops the gradients, or with `false` fills them with zeros.
---@param ... any set_to_none
function Optimizer:zero_grad(...)
  local keep = select("#", ...) > 0 and read_zero_grad(...).set_to_none == false
  if recording.active() then
    guard_revision(self)
  end
  for _, group in ipairs(self.groups) do
    for _, p in ipairs(group.params) do
      if not keep then
        p.grad = nil
      elseif p.grad then
        p.grad:detach():zero_()
      end
    end
  end
end

---As `step`, but nothing changes if the one element of `skip` is not zero. That is decided on the device.
---@param skip? tycho.Tensor
---@param scale? tycho.Tensor With `skip`: what the float16 gradients are still multiplied by.
---@nodoc
function Optimizer:step_unless(skip, scale)
  if self.algorithm.step then
    check.fail(
      "optim.%s needs a closure that returns the loss, as in opt:step(closure), and no GradScaler",
      self.algorithm.name
    )
  end
  guard_revision(self)
  for _, group in ipairs(self.groups) do
    group:step(skip, scale)
  end
  if shards.is_active then
    recording.on_each_call(shards.note_update)
  end
end

---Updates every parameter that has a gradient.
---@param closure? fun(): tycho.Tensor Runs first, to compute the gradients. `LBFGS` needs it, and calls it often.
---@return tycho.Tensor? loss What `closure` returned.
function Optimizer:step(closure, ...)
  check.no_more("step", ...)
  if closure and self.algorithm.step then
    return self.algorithm.step(self, closure)
  end
  local loss = closure and ty.enable_grad(closure)
  self:step_unless(nil)
  return loss
end

local function has_shape(x, shape)
  return check.is_tensor(x) and table.concat(x.shape, ",") == table.concat(shape, ",")
end

---The options and each parameter's state, in order, as plain tables. The tensors are the optimiser's own: under
---`ShardedDataParallel`, this rank's parts.
---@return table
function Optimizer:state_dict(...)
  check.no_more("state_dict", ...)
  recording.forbid_replay("opt:state_dict")
  local saved = { version = STATE_VERSION, algorithm = self.algorithm.name, state = {}, param_groups = {} }
  for i, group in ipairs(self.groups) do
    local options = { params = {} }
    for key, value in pairs(group.options) do
      options[key] = type(value) == "table" and { unpack(value, 1, table.maxn(value)) } or value
    end
    for k, p in ipairs(group.params) do
      local state = {}
      for name, x in pairs(self.state[p] or {}) do
        state[name] = check.is_tensor(x) and x:detach() or ty.tensor(x, { dtype = "float64" })
        if shards.layout(p) and has_shape(state[name], p.shape) then
          shards.mark(state[name], shards.layout(p))
          if not modes.current(shards.SAVING) then -- a checkpoint joins the parts again
            saved.version, saved.rank, saved.ranks = PARTS_VERSION, job.rank(), job.size()
          end
        end
      end
      table.insert(saved.state, state)
      options.params[k] = #saved.state
    end
    saved.param_groups[i] = options
  end
  return saved
end

local function refuse(format, ...)
  check.fail("load_state_dict: nothing was loaded: " .. format, ...)
end

local function copy_state(algorithm, saved, p, number, are_parts)
  local state = {}
  for name, x in pairs(saved) do
    local own_shape = algorithm.counters[name] and {} or algorithm.state_shape(name, p)
    if not has_shape(x, own_shape or are_parts and p.shape or shards.whole_shape(p)) then
      refuse("parameter %d is %s, but its %s is %s", number, check.describe(p), name, check.describe(x))
    end
    state[name] = algorithm.counters[name] and x:clone()
      or ty.scope(function()
        return Group.own_copy(
          state,
          p,
          (are_parts or own_shape) and x or shards.own_rows(p, x),
          x.dtype,
          own_shape
        )
      end)
  end
  return next(state) and state or nil
end

---Restores the options and the state, copied to wherever the parameters are. If anything does not fit, nothing
---changes.
---@param saved table From `state_dict` of the same kind of optimiser, over parameters in the same order.
function Optimizer:load_state_dict(saved, ...)
  check.no_more("load_state_dict", ...)
  if not (is_plain(saved) and is_plain(saved.state) and is_plain(saved.param_groups)) then
    refuse("expected an optimiser's state_dict, got %s", check.describe(saved))
  elseif saved.version ~= 1 and saved.version ~= STATE_VERSION and saved.version ~= PARTS_VERSION then
    refuse("the state has version %s, and this Tycho reads 1 to %d", tostring(saved.version), PARTS_VERSION)
  elseif saved.version == PARTS_VERSION and (saved.rank ~= job.rank() or saved.ranks ~= job.size()) then
    local format = "the state is the part of rank %s of %s; ty.Checkpoints saves all, for any number of ranks"
    refuse(format, tostring(saved.rank), tostring(saved.ranks))
  elseif saved.algorithm ~= self.algorithm.name then
    refuse("the state is of %s, not of %s", tostring(saved.algorithm), self.algorithm.name)
  elseif #saved.param_groups ~= #self.groups then
    refuse("the state has %d groups, and the optimiser %d", #saved.param_groups, #self.groups)
  end
  local options, states, number = {}, {}, 0
  for i, group in ipairs(self.groups) do
    local given = saved.param_groups[i]
    local count = is_plain(given) and is_plain(given.params) and #given.params or 0
    if count ~= #group.params then
      refuse("group %d has %d parameters in the state, and %d in the optimiser", i, count, #group.params)
    end
    options[i] = make_group(self, group.params, given, group.options).options
    for _, p in ipairs(group.params) do
      number = number + 1
      local state, restore = saved.state[number], self.algorithm.restore
      if is_plain(state) and restore then
        states[p] = recording.outside(restore, state, p, group.params)
          or refuse("the state of parameter %d does not fit these parameters", number)
      elseif is_plain(state) then
        states[p] =
          recording.outside(copy_state, self.algorithm, state, p, number, saved.version == PARTS_VERSION)
      end
    end
  end
  for i, group in ipairs(self.groups) do
    group.options = options[i]
    group:reset()
    for _, p in ipairs(group.params) do
      self.state[p] = states[p]
    end
  end
  self.revision = self.revision + 1
end

return Optimizer
