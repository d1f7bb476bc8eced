---Python's binary operators and slices, by their symbols.
local limits = require("tycho.jinja.limits")
local strings = require("tycho.jinja.strings")
local values = require("tycho.jinja.values")

local kind_of = values.kind

local operators = {}

local function is_sequence(value)
  return kind_of(value) == "list" or kind_of(value) == "tuple"
end

local function arithmetic(symbol, compute, divides)
  return function(a, b)
    local x, y = values.number(a), values.number(b)
    if not (x and y) then
      values.refuse(
        kind_of(b) == "undefined" and b or a,
        ("and %s do not go with %s"):format(values.describe(b), symbol)
      )
    elseif divides and y == 0 then
      limits.fail("division by zero")
    end
    local is_float = kind_of(a) == "float"
      or kind_of(b) == "float"
      or symbol == "/"
      or symbol == "**" and y < 0
    return (is_float and values.float or values.integer)(compute(x, y))
  end
end

local function modulo(x, y)
  local rest = math.fmod(x, y)
  return rest ~= 0 and (rest < 0) ~= (y < 0) and rest + y or rest
end

local add = arithmetic("+", function(x, y)
  return x + y
end)
local multiply = arithmetic("*", function(x, y)
  return x * y
end)
local remainder = arithmetic("%", modulo, true)

operators["-"] = arithmetic("-", function(x, y)
  return x - y
end)
operators["/"] = arithmetic("/", function(x, y)
  return x / y
end, true)
operators["//"] = arithmetic("//", function(x, y)
  return math.floor((x - modulo(x, y)) / y + 0.5)
end, true)
operators["**"] = arithmetic("**", math.pow)

local function concatenate(a, b)
  limits.spend_text(#a + #b)
  return a .. b
end

local function append(list, items)
  limits.spend(2 + #items)
  return table.move(items, 1, #items, #list + 1, list)
end

operators["+"] = function(a, b)
  if type(a) == "string" and type(b) == "string" then
    return concatenate(a, b)
  elseif is_sequence(a) and kind_of(b) == a.kind then
    return values.list(append(append({}, a), b), a.kind)
  end
  return add(a, b)
end

operators["~"] = function(a, b)
  return concatenate(values.text(a), values.text(b))
end

operators["*"] = function(a, b)
  if values.number(a) then
    a, b = b, a
  end
  if kind_of(b) == "float" or not values.number(b) or not (type(a) == "string" or is_sequence(a)) then
    return multiply(a, b)
  end
  local count = #a > 0 and math.max(values.number(b) or 0, 0) or 0
  if type(a) == "string" then
    limits.spend_text(#a * count)
    return a:rep(count)
  end
  limits.spend(#a * count)
  local list = values.list({}, a.kind)
  for _ = 1, count do
    append(list, a)
  end
  return list
end

operators["%"] = function(a, b)
  if type(a) ~= "string" then
    return remainder(a, b)
  end
  local items, used = kind_of(b) == "tuple" and b or { b }, 0
  local text = strings.map(a, "%%([-+0]?%d?%d?%.?%d?%d?)(.?)", function(flags, letter)
    if letter == "%" then
      return letter
    end
    used = used + 1
    local item, format = items[used], "%" .. flags .. letter
    if item ~= nil and flags == "" and (letter == "s" or letter == "r") then
      local piece = letter == "s" and values.text(item) or values.repr(item)
      limits.spend(#piece)
      return piece
    elseif values.number(item) and letter:find("[defg]") and not flags:find("%d%d%d") then
      return format:format(values.number(item))
    end
    return limits.fail("the format %q has no fitting value, or is not supported", format)
  end)
  return (used == #items or kind_of(b) == "dict") and text or limits.fail("the format leaves values over")
end

operators["=="] = values.equal
operators["<"] = values.less

operators["!="] = function(a, b)
  return not values.equal(a, b)
end

operators[">"] = function(a, b)
  return values.less(b, a)
end

operators["<="] = function(a, b)
  return values.less(a, b) or values.equal(a, b)
end

operators[">="] = function(a, b)
  return values.less(b, a) or values.equal(a, b)
end

operators["in"] = function(item, container)
  if type(container) == "string" then
    return strings.find(
      container,
      type(item) == "string" and item or values.refuse(item, "cannot be in a string")
    ) ~= nil
  elseif kind_of(container) == "dict" then
    return container.items[values.hash(item)] ~= nil
  end
  for _, candidate in ipairs(values.iterate(container)) do
    if values.equal(item, candidate) then
      return true
    end
  end
  return false
end

operators["not in"] = function(item, container)
  return not operators["in"](item, container)
end

local function bound(index, default, length, step)
  if index == nil or index == values.none then
    return default
  elseif type(index) ~= "number" then
    values.refuse(index, "cannot bound a slice")
  end
  local low = step < 0 and -1 or 0
  return math.max(low, math.min(index < 0 and index + length or index, length + low))
end

---Python's `subject[start:stop:step]`.
---@param subject any
---@param start any
---@param stop any
---@param step any
---@return any
function operators.slice(subject, start, stop, step)
  local is_text = type(subject) == "string"
  step = (step == nil or step == values.none) and 1 or step
  if not (is_text or is_sequence(subject)) then
    values.refuse(subject, "cannot be sliced")
  elseif type(step) ~= "number" or step == 0 then
    limits.fail("the step of a slice must be an integer other than 0")
  end
  local by_bytes = is_text and step == 1 and strings.is_ascii(subject)
  local items = is_text and not by_bytes and strings.characters(subject) or subject
  start = bound(start, step > 0 and 0 or #items - 1, #items, step)
  stop = bound(stop, step > 0 and #items or -1, #items, step)
  if by_bytes then
    return subject:sub(start + 1, stop)
  end
  local part = {}
  limits.spend(math.abs((stop - start) / step))
  for i = start + 1, stop + (step < 0 and 2 or 0), step do
    part[#part + 1] = items[i]
  end
  return is_text and table.concat(part) or values.list(part, subject.kind)
end

return operators
