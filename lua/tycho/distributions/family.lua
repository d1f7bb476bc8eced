---Declares a distribution by its parameters, as in "loc[] scale:positive probs?". Each has a range, if it is not any
---number, and a "[]" for each dimension of its own after the batch's. Exactly one of those with "?" must be given.
---The new class's `_prepare`, if it has one, runs once they are fields, and before they are expanded to the batch.
local Distribution = require("tycho.distributions.distribution")
local check = require("tycho.check")
local ranges = require("tycho.distributions.ranges")
local shapes = require("tycho.distributions.shapes")

---Numbers take the dtype and device of the tensors beside them.
---@param self tycho.distributions.Distribution
---@param parameters table[]
---@param args table<string, any>
local function place(self, parameters, args)
  local dtype, device
  for _, parameter in ipairs(parameters) do
    local x = args[parameter.name]
    if check.is_tensor(x) then
      device = (not device or device == "cpu") and x.device or device
      if x:is_floating_point() and dtype ~= "float64" then
        dtype = (not dtype or dtype == x.dtype or x.dtype == "float64") and x.dtype or "float32"
      end
    end
  end
  self._numbers = not (device or args.device or args.dtype) and {} or nil
  self.dtype, self.device = args.dtype or dtype or "float32", args.device or device or "cpu"
  check.that(tostring(self.dtype):find("^b?float"), self.class_name .. ": dtype", "a float dtype", self.dtype)
end

---@param self tycho.distributions.Distribution
---@param parameter table
---@param x any
---@return tycho.Tensor
local function as_tensor(self, parameter, x)
  local name, rank = self.class_name .. ": " .. parameter.name, parameter.rank
  local is_count = parameter.name == "total_count"
  local dtype = is_count and self:_exact_dtype() or self.dtype
  if type(x) == "number" and rank == 0 then
    ranges.check(name, x, parameter.range)
    if self._numbers then
      self._numbers[parameter.name] = x
    end
    return self:_number(x, dtype)
  end
  if not (check.is_tensor(x) and (x:is_floating_point() or is_count) and x:dim() >= rank) then
    local dimensions = rank == 1 and "one dimension" or "two dimensions"
    check.that(
      false,
      name,
      rank == 0 and "a number or a float tensor" or "a float tensor of at least " .. dimensions,
      x
    )
  end
  x = x:to(self.device, dtype)
  if self.validate_args then
    ranges.check(name, x, parameter.range)
  end
  return x
end

---@param name string
---@param declaration string
---@param support? tycho.distributions.Range
---@param more? { parent?: table, defaults?: table<string, number> }
---@return any class
return function(name, declaration, support, more)
  local parent, defaults = more and more.parent or Distribution, more and more.defaults or {}
  local parameters, words, choices = {}, {}, {}
  for key, own, range, choice in declaration:gmatch("([%w_]+)([%[%]]*):?(%a*)(%??)") do
    parameters[#parameters + 1] = { name = key, rank = #own / 2, range = ranges[range] or ranges.real }
    words[#words + 1] = key .. (defaults[key] and "?" or choice)
    choices[#choices + 1] = choice == "?" and key or nil
  end
  local read = check.signature(name, table.concat(words, " ") .. " * validate_args? device? dtype?", defaults)

  local class = parent:extend(name)
  class.support = support
  function class:init(...)
    local args, chosen = read(...), 0
    for _, key in ipairs(choices) do
      chosen = chosen + (args[key] == nil and 0 or 1)
    end
    if chosen ~= 1 and choices[1] then
      check.fail("%s: give either %s", name, table.concat(choices, " or "))
    end
    self.validate_args, self.batch_shape, self.event_shape, self._ranks = args.validate_args, {}, {}, {}
    check.type(name .. ": validate_args", self.validate_args, "boolean")
    place(self, parameters, args)
    for _, parameter in ipairs(parameters) do
      if args[parameter.name] ~= nil then
        local x = as_tensor(self, parameter, args[parameter.name])
        self[parameter.name], self._ranks[parameter.name] = x, parameter.rank
        self.batch_shape = shapes.broadcast(name, self.batch_shape, (shapes.split(x.shape, parameter.rank)))
        self.device = x.device
      end
    end
    if self._prepare then
      self:_prepare(args)
    end
    self:_expand()
  end
  return class
end
