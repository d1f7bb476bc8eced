---Modules that hold other modules, or parameters. Those in a row are their own list: `model[1]`, `#model`, `ipairs(model)`.
local check = require("tycho.check")
local Module = require("tycho.nn.module")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

-- The value as its container keeps it.
local function admitted(owner, what, value)
  if owner._holds_parameters then
    check.tensor(("nn.%s: %s"):format(owner.class_name, what), value)
    return ty.is_parameter(value) and value or ty.parameter(value)
  end
  if Module.is_class(value) then
    check.fail("nn.%s: %s is a class; build it first, as in %s()", owner.class_name, what, value.class_name)
  end
  check.that(tree.module_of(value), ("nn.%s: %s"):format(owner.class_name, what), "a module", value)
  return value
end

---A list of modules. A plain Lua list in a module's field does the same.
---
---    nn.ModuleList({ nn.Linear(4, 4), nn.Linear(4, 4) })[2]
---@class tycho.nn.ModuleList: tycho.nn.Module
local ModuleList = Module:extend("ModuleList")

---@param ... any Modules, or one list of them.
function ModuleList:init(...)
  local modules, count = { ... }, select("#", ...)
  if count == 1 and type(...) == "table" and not getmetatable(...) then
    modules, count = ..., #(...)
    check.list(("nn.%s: modules"):format(self.class_name), modules)
  end
  for i = 1, count do
    self:append(modules[i])
  end
end

---Puts a module at a position, and moves the later ones along.
---
---    nn.Sequential(model):insert(1, nn.Dropout())
---@param position integer
---@param module tycho.nn.Module
---@return self
function ModuleList:insert(position, module)
  check.positive_integer("insert: position", position)
  check.range("insert: position", position, 1, #self + 1)
  table.insert(self, position, admitted(self, "item " .. position, module))
  return self
end

---Adds a module at the end.
---
---    nn.ModuleList():append(nn.ReLU())
---@param module tycho.nn.Module
---@return self
function ModuleList:append(module)
  return self:insert(#self + 1, module)
end

-- `#` may stop at a hole, and the layers after it would be passed over.
local function length_of(list)
  local count = table.maxn(list)
  for position = 1, count do
    if not list[position] then
      check.fail(
        "item %d of %d is nil; take a layer out with table.remove, or replace it with nn.Identity()",
        position,
        count
      )
    end
  end
  return count
end

---Runs its modules in turn, each on the first result of the one before.
---
---    nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))(ty.randn(2, 4))
---@class tycho.nn.Sequential: tycho.nn.ModuleList
local Sequential = ModuleList:extend("Sequential")

---@param x any
---@param ... any Further arguments for the first module.
---@return any ... All the results of the last module.
function Sequential:forward(x, ...)
  local count = length_of(self)
  if count <= 1 then
    if count == 0 then
      return x, ...
    end
    return self[1](x, ...)
  end
  x = self[1](x, ...)
  for i = 2, count - 1 do
    x = self[i](x)
  end
  return self[count](x)
end

---Gives each of its modules the same input, and joins their results along a dimension.
---
---    nn.Concat(2, nn.Linear(4, 3), nn.Identity())(ty.randn(2, 4))
---@class tycho.nn.Concat: tycho.nn.ModuleList
---@field dim integer
local Concat = ModuleList:extend("Concat")

---@param dim integer
---@param ... any Modules, or one list of them.
function Concat:init(dim, ...)
  check.that(type(dim) == "number" and dim % 1 == 0 and dim ~= 0, "nn.Concat: dim", "a dimension", dim)
  self.dim = dim
  ModuleList.init(self, ...)
end

---@param ... any
---@return tycho.Tensor
function Concat:forward(...)
  local results = {}
  for i = 1, length_of(self) do
    results[i] = self[i](...)
  end
  return ty.cat(results, self.dim)
end

---@return string
function Concat:extra_repr()
  return "along " .. self.dim
end

---Modules by name. Those given at the start are ordered by name, and later ones follow.
---
---    nn.ModuleDict({ policy = nn.Linear(4, 2), value = nn.Linear(4, 1) }).value
---@class tycho.nn.ModuleDict: tycho.nn.Module
---@field _holds_parameters? boolean
local ModuleDict = Module:extend("ModuleDict")

---@param modules? table<string, tycho.nn.Module>
function ModuleDict:init(modules)
  local owner, names = "nn." .. self.class_name, {}
  check.type(owner .. ": modules", modules or {}, "table")
  for name in pairs(modules or {}) do
    check.type(owner .. ": a key", name, "string")
    names[#names + 1] = name
  end
  table.sort(names)
  for _, name in ipairs(names) do
    self[name] = admitted(self, name, assert(modules)[name])
  end
end

---The modules' names, in order.
---
---    nn.ModuleDict({ head = nn.Linear(4, 2) }):keys()
---@return string[]
function ModuleDict:keys()
  local names = {}
  for _, name in ipairs(tree.fields[self]) do
    names[#names + 1] = (self._holds_parameters and ty.is_parameter or tree.module_of)(self[name]) and name
      or nil
  end
  return names
end

---A list of parameters, with the methods of `ModuleList`. It makes a parameter of any other tensor.
---
---    nn.ParameterList({ ty.randn(4, 4), ty.randn(4) })[2]
---@class tycho.nn.ParameterList: tycho.nn.ModuleList
local ParameterList = ModuleList:extend("ParameterList")
ParameterList._holds_parameters = true

---Parameters by name, as `ModuleDict` holds modules. It makes a parameter of any other tensor that it is built with.
---
---    nn.ParameterDict({ gain = ty.ones(4), shift = ty.zeros(4) }).gain
---@class tycho.nn.ParameterDict: tycho.nn.ModuleDict
local ParameterDict = ModuleDict:extend("ParameterDict")
ParameterDict._holds_parameters = true

return {
  ModuleList = ModuleList,
  Sequential = Sequential,
  Concat = Concat,
  ModuleDict = ModuleDict,
  ParameterList = ParameterList,
  ParameterDict = ParameterDict,
}
