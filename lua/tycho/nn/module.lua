local check = require("tycho.check")
local deferred = require("tycho.nn.deferred")
local errors = require("tycho.support.errors")
local failure = require("tycho.nn.failure")
local hooks = require("tycho.nn.hooks")
local methods = require("tycho.support.methods")
local modes = require("tycho.support.modes")
local running_layer = require("tycho.support.running_layer")
local shards = require("tycho.support.shards")
local state = require("tycho.nn.state")
local torch7_names = require("tycho.support.torch7_names")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

---The base of all layers and models. A module is an ordinary table of its fields, and its metatable is its
---class.
---
---    local Net = nn.Module:extend("Net")
---    function Net:init(width) self.head = nn.Linear(width, 10) end
---    function Net:forward(x) return self.head(x:relu()) end
---@class tycho.nn.Module
---@field training boolean
---@field class_name string
---@field [integer] any
---@overload fun(...: any): any
local Module = {}

local classes = setmetatable({}, { __mode = "k" })

local function add_field(module, key, value)
  local fields = tree.fields[module]
  if type(key) == "string" and fields[key] == nil then
    if type(module[key]) == "function" and not torch7_names.has("module", key) then
      check.fail(
        "%s: the field %q would hide the method of that name; choose another",
        module.class_name,
        key
      )
    end
    fields[#fields + 1], fields[key] = key, true
  end
  tree.note_role(module, key, value)
  rawset(module, key, value)
end

local function finish_call(module, ok, ...)
  if not ok then
    failure.raise(module, (...))
  end
  return ...
end

-- How many inputs each `forward` takes. Users' own follow Lua's custom, and drop a surplus.
local input_limits = setmetatable({}, { __mode = "k" })

local function refuse_surplus(module, ...)
  local forward = module.forward
  if not input_limits[forward] then
    local info = type(forward) == "function" and debug.getinfo(methods.bodies[forward] or forward, "Su")
    input_limits[forward] = info
        and not info.isvararg
        and check.is_own_source(info.source)
        and info.nparams - 1
      or math.huge
  end
  if select("#", ...) > input_limits[forward] then
    if tree.is_module((...)) then
      check.fail("got a module as its input; call a layer with a dot, as in self.layer(x)")
    end
    check.no_more(module.class_name, select(input_limits[forward] + 1, ...))
  end
end

local function call(module, ...)
  if select("#", ...) > 1 then
    refuse_surplus(module, ...)
  end
  tree.check_parameters(module)
  return finish_call(
    module,
    errors.catch(rawget(module, "_hooks") and hooks.run or module.forward, module, ...)
  )
end

running_layer.set_caller(call)

local function outline(module, indent, open)
  local lines = {}
  open[module] = true
  for _, member in ipairs(tree.members(module)) do
    if member.kind == "module" and not open[member.value] then
      local inner = outline(member.value, indent .. "  ", open)
      lines[#lines + 1] = ("\n%s  %s: %s"):format(indent, member.path:gsub("^%.", ""), inner)
    end
  end
  open[module] = nil
  return module:title() .. table.concat(lines)
end

local function describe(module)
  return outline(module, "", {})
end

-- Catches `self.w = ty.parameter(t) * 0.1`: a field is computed, and a parameter that `init` made is in none.
local function refuse_lost_parameter(module, made)
  for _, name in ipairs(tree.fields[module]) do
    local x = rawget(module, name)
    if check.is_tensor(x) and x.requires_grad and not x.is_leaf then
      local lost = made.count
      for _, member in ipairs(tree.distinct(tree.all(module), "parameter")) do
        lost = lost - (made[member.value] and 1 or 0)
      end
      if lost > 0 then
        check.fail(
          "%s: %s is computed from a parameter, and so would be neither trained nor saved; put ty.parameter outermost",
          module.class_name,
          name
        )
      end
    end
  end
end

local function construct(class, ...)
  local module = setmetatable({ training = true }, class)
  tree.fields[module] = {}
  local made = setmetatable({ count = 0 }, { __mode = "k" })
  modes.with(class.class_name, "new parameters", made, deferred.init, module, ...)
  refuse_lost_parameter(module, made)
  local members, divide = tree.members(module), modes.current(shards.BUILDING) -- notes what its lists hold
  for _, member in ipairs(divide and tree.distinct(members, "parameter") or {}) do
    divide(member.value)
  end
  return module
end

local function make_class(class, name, parent)
  class.class_name, class.__noun, classes[class] = name, "model", true
  class.__index, class.__newindex, class.__call, class.__tostring = class, add_field, call, describe
  return setmetatable(class, { __index = parent, __newindex = methods.define, __call = construct })
end

make_class(Module, "Module", function(_, name)
  return torch7_names.find("module", name)
end)

---Makes a subclass. To run the parent's method from an override, name the parent: `Parent.init(self, ...)`.
---
---    local Block = nn.Module:extend("Block")
---@param name string
---@return any
function Module:extend(name, ...)
  check.no_more("extend", ...)
  check.that(classes[self], "extend: self", 'a class, as in nn.Module:extend("Net")', self)
  check.type("extend: name", name, "string")
  return make_class({}, name, self)
end

---@param value any
---@return boolean
function Module.is_class(value)
  return classes[value] == true
end

Module.is_module = tree.is_module

---Whether the module is of `class` or of a subclass.
---
---    model:is_a(nn.Linear)
---@param class table
---@return boolean
function Module:is_a(class)
  check.colon(not classes[self] or class, "module:is_a(class)")
  local own = getmetatable(self)
  while classes[own] and own ~= class do
    own = getmetatable(own).__index
  end
  return own == class
end

---Sets up a new module's fields.
---@param ... any
function Module:init(...)
  if rawget(getmetatable(self), "__init__") or rawget(getmetatable(self), "__init") then
    check.fail(
      "%s: the constructor is called init; define function %s:init(...)",
      self.class_name,
      self.class_name
    )
  elseif select("#", ...) > 0 then
    check.fail("%s: takes no arguments, got %d", self.class_name, select("#", ...))
  end
end

---What calling the module computes.
---
---    local Twice = nn.Module:extend("Twice")
---    function Twice:forward(x) return 2 * x end
---@type fun(self: any, ...: any): ...
Module.forward = function(self)
  check.fail("there is no forward method; define function %s:forward(x)", self.class_name)
end

---A few words on the module's settings, such as "512 -> 10", for printing and for errors.
---
---    model:extra_repr()
---@type fun(self: any): string
Module.extra_repr = function(self) -- luacheck: no unused
  return ""
end

---The class's name and `extra_repr`.
---
---    model:title()
---@return string
function Module:title()
  local extra = self:extra_repr()
  return extra == "" and self.class_name or self.class_name .. " " .. extra
end

local read_recurse = check.signature("parameters", "recurse?", { recurse = true })

local function tensors_of(module, args)
  return args.recurse and tree.all(module) or tree.members(module)
end

-- A sharded weight is trained as this rank's part, but its starting values are drawn for the whole.
local function listed(member)
  return shards.is_active and not modes.current(shards.BUILDING) and shards.part(member.value) or member.value
end

local function values(members, kind)
  local list = {}
  for i, member in ipairs(tree.distinct(members, kind)) do
    list[i] = listed(member)
  end
  return list
end

local function named(members, kind)
  local list, i = tree.distinct(members, kind), 0
  return function()
    i = i + 1
    if list[i] then
      return list[i].name, listed(list[i])
    end
  end
end

---Every parameter, once, frozen ones included. `recurse = false` leaves out those of inner modules.
---
---    optim.SGD(model:parameters(), 0.1)
---@param ... any recurse
---@return tycho.Tensor[]
function Module:parameters(...)
  return values(tensors_of(self, read_recurse(...)), "parameter")
end

---Iterates over the name and tensor of each of `parameters`.
---
---    for name, parameter in model:named_parameters() do print(name, parameter.shape) end
---@param ... any recurse
---@return fun(): string, tycho.Tensor
function Module:named_parameters(...)
  return named(tensors_of(self, read_recurse(...)), "parameter")
end

---Every buffer, once.
---
---    nn.BatchNorm1d(4):buffers()[1]
---@param ... any recurse
---@return tycho.Tensor[]
function Module:buffers(...)
  return values(tensors_of(self, read_recurse(...)), "buffer")
end

---Iterates over the name and tensor of each of `buffers`.
---
---    for name, buffer in nn.BatchNorm1d(4):named_buffers() do print(name, buffer.shape) end
---@param ... any recurse
---@return fun(): string, tycho.Tensor
function Module:named_buffers(...)
  return named(tensors_of(self, read_recurse(...)), "buffer")
end

---This module and all those below it.
---
---    #nn.Sequential(model, nn.ReLU()):modules()
---@return tycho.nn.Module[]
function Module:modules(...)
  check.no_more("modules", ...)
  return values(tree.all(self), "module")
end

---Iterates over the name and value of each of `modules`.
---
---    for name, module in nn.Sequential(model):named_modules() do print(name, module) end
---@return fun(): string, tycho.nn.Module
function Module:named_modules(...)
  check.no_more("named_modules", ...)
  return named(tree.all(self), "module")
end

---The modules directly below this one.
---
---    nn.Sequential(model, nn.ReLU()):children()[2]
---@return tycho.nn.Module[]
function Module:children(...)
  check.no_more("children", ...)
  return values(tree.members(self), "module")
end

---Iterates over the name and value of each of `children`.
---
---    for name, child in nn.Sequential(model):named_children() do print(name, child) end
---@return fun(): string, tycho.nn.Module
function Module:named_children(...)
  check.no_more("named_children", ...)
  return named(tree.members(self), "module")
end

local read_buffer = check.signature("register_buffer", "name tensor persistent?", { persistent = true })

---`self[name] = ty.buffer(tensor)`; with `{ persistent = false }` the buffer stays out of `state_dict`.
---
---    model:register_buffer("mask", ty.ones(2), false)
---@param ... any name, tensor, persistent
function Module:register_buffer(...)
  local args = read_buffer(...)
  check.type("register_buffer: name", args.name, "string")
  self[args.name] = ty.buffer(args.tensor)
  tree.fields[self][args.name] = args.persistent
  tree.note_role(self, args.name, self[args.name])
end

---Calls `fn` on every module, each after those below it.
---
---    model:apply(function(module) print(module.class_name) end)
---@param fn fun(module: tycho.nn.Module)
---@return self
function Module:apply(fn, ...)
  check.no_more("apply", ...)
  check.type("apply: fn", fn, "function")
  local seen = {}
  local function visit(module)
    seen[module] = true
    for _, child in ipairs(module:children()) do
      if not seen[child] then
        visit(child)
      end
    end
    fn(module)
  end
  visit(self)
  return self
end

local switching = {} -- modules inside `train`, which a child may refer back to

---Switches dropout, batch norm and the like to training, or with `false` to evaluation.
---
---    model:train()
---@param mode? boolean
---@return self
function Module:train(mode, ...)
  check.no_more("train", ...)
  check.that(mode == nil or type(mode) == "boolean", "train: mode", "true or false", mode)
  self.training, switching[self] = mode ~= false, true
  local ok, message = pcall(function()
    for _, child in ipairs(self:children()) do
      if not switching[child] then
        child:train(self.training)
      end
    end
  end)
  switching[self] = nil
  return ok and self or error(message, 0)
end

---The same as `train(false)`.
---
---    model:eval()(ty.randn(2))
---@return self
function Module:eval(...)
  check.no_more("eval", ...)
  return self:train(false)
end

---Freezes the parameters with `false`, and thaws them with `true`.
---
---    model:requires_grad_(false)
---@param required? boolean
---@return self
function Module:requires_grad_(required, ...)
  check.no_more("requires_grad_", ...)
  check.that(
    required == nil or type(required) == "boolean",
    "requires_grad_: its argument",
    "true or false",
    required
  )
  for _, parameter in ipairs(self:parameters()) do
    parameter.requires_grad = required ~= false and check.is_inexact(parameter)
  end
  return self
end

local read_zero_grad = check.signature("zero_grad", "set_to_none?", { set_to_none = true })

---Drops the parameters' gradients, or with `false` fills them with zeros.
---
---    model:zero_grad()
---@param ... any set_to_none
function Module:zero_grad(...)
  local drops = read_zero_grad(...).set_to_none
  for _, parameter in ipairs(self:parameters()) do
    if drops then
      parameter.grad = nil
    elseif parameter.grad then
      parameter.grad:detach():zero_()
    end
  end
end

local INEXACT =
  { float32 = true, float64 = true, float16 = true, bfloat16 = true, complex64 = true, complex128 = true }
local read_target = check.signature("to", "device? dtype?")

---Moves the module to a device, casts its floating-point tensors, or both, in place. A tensor stands for its own.
---`cpu()`, `cuda()`, `float()`, `double()`, `half()` and `bfloat16()` are short for it.
---
---    model:to(ty.best_device(), "bfloat16")
---@param ... any device, dtype
---@return self
function Module:to(...)
  local args = read_target(...)
  local device, dtype = args.device, args.dtype
  if check.is_tensor(device) and not dtype then
    device, dtype = device.device, device.dtype
  end
  check.type("to: device", device or "", "string")
  if not dtype and type(device) == "string" and not (device:find("^cpu") or device:find("^cuda")) then
    device, dtype = nil, device
  end
  if dtype or not device then
    local known = INEXACT[dtype]
    check.that(known, "to: the target", 'a device such as "cuda" or a float dtype such as "bfloat16"', dtype)
  end
  state.move(self, device, dtype)
  return self
end

for method, target in pairs({
  cpu = "cpu",
  cuda = "cuda",
  float = "float32",
  double = "float64",
  half = "float16",
  bfloat16 = "bfloat16",
}) do
  Module[method] = function(self, ...)
    check.no_more(method, ...)
    return self:to(target)
  end
end

---The parameters and buffers by PyTorch's names. The tensors share memory with the module.
---
---    ty.save("model.safetensors", model:state_dict())
---@return table<string, tycho.Tensor>
function Module:state_dict(...)
  check.no_more("state_dict", ...)
  return state.collect(self)
end

local read_state = check.signature("load_state_dict", "state_dict strict?", { strict = true })

---Copies values into the module's own tensors. If anything does not fit, nothing is copied.
---
---    model:clone():load_state_dict(model:state_dict())
---@param ... any state_dict, strict
---@return { missing_keys: string[], unexpected_keys: string[] }
function Module:load_state_dict(...)
  local args = read_state(...)
  check.type("load_state_dict: state_dict", args.state_dict, "table")
  return state.load(self, args.state_dict, args.strict)
end

---A copy with tensors of its own. Weights shared within the module are shared within the copy.
---
---    local teacher = model:clone()
---@return self
function Module:clone(...)
  check.no_more("clone", ...)
  return state.clone(self)
end

---A table of the layers, with their output shapes, parameters and memory, to print. The model runs once on the
---inputs, in evaluation mode, and is left as it was.
---
---    print(model:summary(ty.randn(8, 2)))
---@param ... any
---@return string
function Module:summary(...)
  return require("tycho.nn.summary")(self, ...)
end

---Runs `hook(module, inputs)` before each call. What it returns, if anything, replaces the inputs.
---
---    local handle = model:register_forward_pre_hook(function(module, inputs) print(inputs[1]) end)
---@param hook fun(module: tycho.nn.Module, inputs: any[]): ...
---@return tycho.nn.HookHandle
function Module:register_forward_pre_hook(hook, ...)
  check.no_more("register_forward_pre_hook", ...)
  return hooks.add(self, "before", hook)
end

---Runs `hook(module, inputs, output...)` after each call. What it returns, if anything, replaces the outputs.
---
---    local handle = model:register_forward_hook(function(module, inputs, output) print(output) end)
---@param hook fun(module: tycho.nn.Module, inputs: any[], ...: any): ...
---@return tycho.nn.HookHandle
function Module:register_forward_hook(hook, ...)
  check.no_more("register_forward_hook", ...)
  return hooks.add(self, "after", hook)
end

---Runs `hook(module, grad_input, grad_output)`, both lists, when a backward pass has crossed the module. It
---may return a list to replace `grad_input`.
---
---    model:register_full_backward_hook(function(module, grad_input, grad_output) print(grad_output[1]) end)
---@param hook fun(module: tycho.nn.Module, grad_input: tycho.Tensor[], grad_output: tycho.Tensor[]): tycho.Tensor[]?
---@return tycho.nn.HookHandle
function Module:register_full_backward_hook(hook, ...)
  check.no_more("register_full_backward_hook", ...)
  return hooks.add(self, "backward", hook)
end

return Module
