---`ty.t7`: Torch7's models as Tycho modules. `ty.load` reads the files themselves.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local converters = require("tycho.t7.converters")
local nn = require("tycho.nn")
local structure = require("tycho.files.structure")
local ty = require("tycho")

---@class tycho.t7
local t7 = {}

local MAX_LAYERS = 100000

---The Torch7 class of an object that `ty.load` gave, such as "nn.Linear"; nil for any other value.
---
---    ty.t7.typename(ty.load("model.t7"))
---@param value any
---@return string?
function t7.typename(value)
  local metatable = type(value) == "table" and getmetatable(value)
  return type(metatable) == "table" and rawget(metatable, "__typename") or nil
end

---One model on its way to Tycho.
---@class tycho.t7.Conversion
---@field package own table<string, function>
---@field package made table<table, tycho.nn.Module|false>
---@field package parameters table<string, tycho.Tensor[]>
---@field package unknown table<string, true>
---@field package count integer Layers so far, a shared one as often as it is used.
---@field package sizes table<table, integer> What each layer adds to that.
---@field package trail string[] The classes being converted, outermost first.
local Conversion = {}
Conversion.__index = Conversion

---@param old any A Torch7 layer.
---@return tycho.nn.Module
function Conversion:convert(old)
  local class = t7.typename(old) --[[@as string]]
  check.that(class, "each layer", "a Torch7 object", old)
  local convert = self.own[class] or converters[class:match("^nn%.(.*)") or class:match("^cudnn%.(.*)")]
  if not convert then
    self.unknown[class] = true
    return nn.Identity()
  elseif self.made[old] == false or #self.trail == Source.MAX_DEPTH then
    check.fail("it contains itself, or nests more than %d deep", Source.MAX_DEPTH)
  elseif not self.made[old] then
    local before = self.count
    self.made[old], self.trail[#self.trail + 1] = false, class
    self.made[old] = convert(old, self)
    check.that(nn.Module.is_module(self.made[old]), "what it becomes", "a module", self.made[old])
    table.remove(self.trail)
    self.sizes[old], self.count = self.count - before + 1, before
  end
  self.count = self.count + self.sizes[old]
  if self.count > MAX_LAYERS then
    check.fail("the model has more than %d layers, the limit", MAX_LAYERS)
  end
  return self.made[old] --[[@as tycho.nn.Module]]
end

---@param list any Of Torch7 layers.
---@return tycho.nn.Module[]
function Conversion:convert_all(list)
  check.type("its list of modules", list, "table")
  local modules = {}
  for i, old in ipairs(list) do
    modules[i] = self:convert(old)
  end
  return modules
end

---The float tensor in a layer's field.
---@param old table
---@param name string
---@return tycho.Tensor
function Conversion.tensor(_, old, name)
  local x = old[name]
  check.that(check.is_tensor(x) and x.dtype:find("float") and x:numel() > 0, "its " .. name, "floats", x)
  local span = 1
  for d, size in ipairs(x.shape) do
    span = span + (size - 1) * x:stride(d)
  end
  check.that(span >= x:numel(), "its " .. name, "a tensor without repeated elements", x)
  return x
end

---Gives a new layer the weights and statistics of the old. Layers that shared a weight go on sharing it.
---@param layer tycho.nn.Module
---@param old table
---@return tycho.nn.Module layer
function Conversion:fill(layer, old)
  for _, name in ipairs({ "weight", "bias", "running_mean", "running_var" }) do
    if layer[name] then
      local x = self:tensor(old, name)
      layer[name]:detach():copy_(x:reshape(layer[name].shape))
      local view =
        table.concat({ tostring(x:data_ptr()), check.describe(layer[name]), unpack(x:stride()) }, " ")
      self.parameters[view] = self.parameters[view] or { layer[name], x } -- x keeps the address taken
      layer[name] = self.parameters[view][1]
    end
  end
  return layer
end

local read_options = check.signature("ty.t7.load_model", "* layers? device?", { layers = {} })

---Turns a model saved by Torch7 into a module in evaluation mode, with the file's dtype.
---
---    local model = ty.t7.load_model("model.t7")
---@param path string|table A file, or an object from `ty.load`.
---@param options? { device?: string, layers?: table<string, fun(old: table, model: tycho.t7.Conversion): tycho.nn.Module> }
---@return tycho.nn.Module
function t7.load_model(path, options)
  local args, is_loaded = read_options(options), t7.typename(path)
  check.type("ty.t7.load_model: layers", args.layers, "table")
  local name, old = is_loaded and "ty.t7.load_model" or path, is_loaded and path or ty.load(path)
  if not t7.typename(old) then
    check.fail(
      "%s: it holds %s, not a Torch7 model; ty.load it, and pass the part that is",
      name,
      check.describe(old)
    )
  end
  local conversion = setmetatable(
    { own = args.layers, made = {}, parameters = {}, unknown = {}, count = 0, sizes = {}, trail = {} },
    Conversion
  )
  local random = ty.get_rng_state() -- new layers draw weights that are never used
  local ok, model = pcall(conversion.convert, conversion, old)
  ty.set_rng_state(random)
  if not ok then
    local reason = tostring(model):gsub("^[^\n]-:%d+: ", "")
    check.fail(
      "%s: cannot convert %s: %s",
      name,
      conversion.trail[#conversion.trail] or t7.typename(old),
      reason
    )
  elseif next(conversion.unknown) then
    local classes = table.concat(structure.sorted_keys(conversion.unknown), ", ")
    check.fail("%s: Tycho has no counterpart for %s; the option `layers` takes your own", name, classes)
  end
  return (args.device and model:to(args.device) or model):eval()
end

return t7
