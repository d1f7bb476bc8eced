-- One case of an operator's sample (see sample.lua), made into tensors and run here or in PyTorch.
local T = require("spec.support.sample")
local native = require("tycho.native")
local recording = require("tycho.recording")
local torch = require("spec.support.torch")
local ty = require("tycho")

local Case = {}
Case.__index = Case

local settings = {
  dtypes = 1,
  torch = 1,
  call = 1,
  grad = 1,
  gradcheck = 1,
  random = 1,
  empty = 1,
  strided = 1,
  tolerance = 1,
}

local rows_by_name = {}
for _, row in ipairs(native.operator_rows()) do
  rows_by_name[row.name] = rows_by_name[row.name] or {}
  table.insert(rows_by_name[row.name], row)
end
Case.rows = rows_by_name

local function copy(value, replace)
  if T.is_input(value) then
    return replace(value)
  elseif type(value) ~= "table" then
    return value
  end
  local result = {}
  for key, item in pairs(value) do
    result[key] = copy(item, replace)
  end
  return result
end

function Case.new(name, sample, index)
  local self = setmetatable({ name = name, index = index, args = {}, options = {}, inputs = {} }, Case)
  for _, fields in ipairs({ sample, sample[index] }) do
    for key, value in pairs(fields) do
      if settings[key] then
        self[key] = value
      elseif fields ~= sample then
        (type(key) == "number" and self.args or self.options)[key] = value
      end
    end
  end
  self.tolerance = self.tolerance or 1
  self:find_inputs(self.args)
  self:find_inputs(self.options)
  return self
end

function Case:find_inputs(values)
  local keys = {}
  for key in pairs(values) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  for _, key in ipairs(keys) do
    if T.is_input(values[key]) then
      table.insert(self.inputs, values[key])
      self.inputs[values[key]] = #self.inputs
    elseif type(values[key]) == "table" then
      self:find_inputs(values[key])
    end
  end
end

-- A case that differs in the given fields.
function Case:with(fields)
  return setmetatable(fields, { __index = self })
end

-- The same call with complex numbers in each input of the dtype under test, or nil if it has no such input.
function Case:on_complex_numbers()
  local fields, changed = {}, false
  local function widen(input)
    if input.dtype or not input.shape or input.is_complex then
      return input
    end
    local wide = T.complex(unpack(input.shape))
    changed, wide.low, wide.high, wide.constant = true, input.low, input.high, input.constant
    return wide
  end
  for _, values in ipairs({ copy(self.args, widen), copy(self.options, widen) }) do
    for key, value in pairs(values) do
      fields[key] = value
    end
  end
  for key in pairs(settings) do
    fields[key] = self[key]
  end
  return changed and Case.new(self.name, { [self.index] = fields }, self.index) or nil
end

-- ---- Inputs ----

local function numbers_from(seed)
  local state = seed * 7919 + 104729
  return function()
    state = state * 48271 % 2147483647
    return state / 2147483647
  end
end

local function shuffled(count, draw)
  local list = {}
  for i = 1, count do
    local j = math.floor(draw() * i) + 1
    list[i] = list[j]
    list[j] = i
  end
  return list
end

local function element(input, fraction, dtype)
  local value = input.low + (input.high - input.low) * fraction
  if dtype == "bool" then
    return (fraction > 0.5 or input.low >= 1) and 1 or 0
  elseif dtype:find("int") then
    return math.floor((dtype == "uint8" and math.abs(value) or value) + 0.5)
  end
  return value
end

-- The tensor that `input` describes, on the CPU. Values come from plain Lua, so a seed fixes them.
function Case.make(input, dtype, seed, shape)
  dtype, shape = input.dtype or dtype, shape or input.shape
  if input.values ~= nil then
    return ty.tensor(input.values, { dtype = "float64" }):to(dtype)
  end
  local count, draw, values = 1, numbers_from(seed), {}
  for _, size in ipairs(shape) do
    count = count * size
  end
  local order = shuffled(input.distinct and input.count or count, draw)
  for i = 1, count do
    if input.count then
      values[i] = input.distinct and order[(i - 1) % input.count + 1] or math.floor(draw() * input.count) + 1
    else
      values[i] = element(input, (order[i] - 0.8 + 0.6 * draw()) / count, dtype)
    end
  end
  return ty.tensor(values, { dtype = "float64" }):reshape(shape):to(dtype)
end

-- The inputs in order. `resize(shape, i)` may change their shapes.
function Case:tensors(dtype, resize)
  local tensors = {}
  for i, input in ipairs(self.inputs) do
    local shape = resize and input.shape and resize({ unpack(input.shape) }, i)
    tensors[i] = Case.make(input, dtype, 10 * self.index + i, shape)
  end
  return tensors
end

function Case:takes_gradient(i, x)
  return self.grad ~= false and x.dtype:find("float") ~= nil and not self.inputs[i].constant
end

-- ---- Running ----

local function flatten(results, list)
  for i = 1, table.maxn(results) do
    if type(results[i]) == "table" then
      flatten(results[i], list)
    elseif results[i] ~= nil then
      local y = ty.is_tensor(results[i]) and results[i] or ty.tensor(results[i])
      list[#list + 1] = y:is_complex() and y:view_as_real() or y
    end
  end
  return list
end

function Case:arguments(tensors)
  local function replace(input)
    local x = tensors[self.inputs[input]]
    return input.is_complex and ty.complex(x:select(-1, 1), x:select(-1, 2)) or x
  end
  return copy(self.args, replace), copy(self.options, replace)
end

function Case:writes()
  return self.name:sub(-1) == "_"
end

local function takes_option(name, option)
  return rows_by_name[name][1].args:find(" " .. option .. "=") ~= nil
end

-- The results, as a flat list of tensors.
function Case:results(tensors, device)
  local args, options = self:arguments(tensors)
  if self:writes() and args[1].requires_grad then
    args[1] = args[1]:clone()
  end
  if #tensors == 0 and takes_option(self.name, "device") then
    options.device = device
  end
  local count = table.maxn(args)
  if next(options) then
    count, args[count + 1] = count + 1, options
  end
  if not recording.active() then
    ty.manual_seed(self.index)
  end
  return flatten({ (self.call or native.operators[self.name])(unpack(args, 1, count)) }, {})
end

-- What each result is multiplied by, in the sum whose gradients are compared.
function Case.weights(y, i)
  return recording.outside(function()
    return Case.make(T.within(0.5, 1.5), y.dtype, 1000 + i, y.shape):to(y.device)
  end)
end

-- ---- PyTorch ----

local counted = { dim = true, dims = true, newdim = true, position = true, positions = true }

local function from_zero(value)
  if type(value) == "table" then
    local list = {}
    for i, item in ipairs(value) do
      list[i] = from_zero(item)
    end
    return list
  end
  return type(value) == "number" and value > 0 and value - 1 or value
end

local function count_from_zero(rows, args, options)
  local places = {}
  for _, row in ipairs(rows) do
    local place = 0
    for kind, name in row.args:gmatch("([%w|_]+) ([%w_]+)[^,]*") do
      place = place + 1
      places[place], places[name] = places[place] or counted[kind], places[name] or counted[kind]
    end
  end
  for _, values in ipairs({ args, options }) do
    for key, value in pairs(values) do
      values[key] = places[key] and from_zero(value) or value
    end
  end
end

local function is_positions(rows, i)
  for _, row in ipairs(rows) do
    local names = {}
    for name in (row.returns or ""):gmatch("([%w_.]+)%s*%f[,%z]") do
      names[#names + 1] = name
    end
    if names[math.min(i, #names)] == "positions" then
      return true
    end
  end
  return false
end

local reference = [[
  def tensors_in(value):
      if isinstance(value, dict):
          value = [value[key] for key in sorted(value)]
      if isinstance(value, (list, tuple)):
          return [x for item in value for x in tensors_in(item)]
      return [value] if torch.is_tensor(value) else []

  options = dict(options)
  if "dtype" in options:
      options["dtype"] = getattr(torch, options["dtype"])
  leaves = [x for x in tensors_in([args, options]) if x.requires_grad]
  if name.endswith("_"):
      args[0] = args[0].clone()
  if code:
      results = eval(code, {**globals(), **dict(zip("abcdefgh", args))})
  elif "." in name:
      results = eval("torch." + name)(*args, **options)
  else:
      homes = [F, torch] if functional else [torch.Tensor] if name.endswith("_") else [torch, torch.Tensor, F]
      results = next(getattr(home, name) for home in homes if callable(getattr(home, name, None)))(*args, **options)
  results = tensors_in(torch.tensor(results) if isinstance(results, (bool, int, float)) else results)
  as_real = lambda x: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.resolve_neg()
  results = [as_real(y) for y in results]
  terms = [(y * w).sum() for y, w in zip(results, weights) if y.requires_grad]
  results, [as_real(d) for d in torch.autograd.grad(sum(terms), leaves, materialize_grads=True)] if terms else []
]]

-- PyTorch's results and, if there are weights, the gradients of the inputs that take one.
function Case:reference(tensors, weights)
  local sent, rows = {}, rows_by_name[self.name]
  for i, x in ipairs(tensors) do
    sent[i] = self.inputs[i].count and x - 1 or x:detach()
    sent[i].requires_grad = weights ~= nil and self:takes_gradient(i, x)
  end
  local args, options = self:arguments(sent)
  count_from_zero(rows, args, options)
  local results, gradients = torch.eval(reference, {
    name = self.name,
    code = self.torch or false,
    functional = rows[1].functional or false,
    args = args,
    options = options,
    weights = weights or {},
  })
  for i, y in ipairs(results) do
    results[i] = y.dtype == "int64" and is_positions(rows, i) and y + 1 or y
  end
  return results, gradients
end

return Case
