---The values of a template, which behave as Python's. Text, booleans and integers are Lua's own; every other value
---is a table with a `kind`, so that nothing of the caller's is ever in a template's hands.
local limits = require("tycho.jinja.limits")
local strings = require("tycho.jinja.strings")

local values = {}

values.none = { kind = "none" }

---@param value any
---@return string kind One of string, boolean, number (an integer), float, none, undefined, list, tuple, generator,
---dict, namespace, loop, function and markup.
local function kind_of(value)
  return type(value) == "table" and value.kind or type(value)
end
values.kind = kind_of

local NAMES = { number = "an integer", none = "none", undefined = "an undefined value" }

---@param value any
---@return string
function values.describe(value)
  return NAMES[kind_of(value)] or "a " .. kind_of(value)
end

---Fails because an operation cannot take this value.
---@param value any
---@param what string What was wanted of it.
---@return any never
function values.refuse(value, what)
  if kind_of(value) == "undefined" then
    limits.fail("%s is undefined", type(value.name) == "string" and value.name:sub(1, 60) or "an item")
  end
  return limits.fail("%s %s", values.describe(value), what)
end

---@param name? any What was looked for.
---@return table
function values.undefined(name)
  return { kind = "undefined", name = name }
end

---@param number number
---@return table
function values.float(number)
  return { kind = "float", number = number }
end

---@param number number
---@return integer
function values.integer(number)
  if not (math.abs(number) <= 2 ^ 53) then -- luacheck: ignore 581
    limits.fail("an integer is beyond 2^53")
  end
  return number == 0 and 0 or number
end

---@param value any
---@return number? number If it is an integer, a float or a boolean.
function values.number(value)
  local kind = kind_of(value)
  return kind == "number" and value
    or kind == "float" and value.number
    or kind == "boolean" and (value and 1 or 0)
    or nil
end

---@param items any[]
---@param kind? "list"|"tuple"|"generator"
---@return table
function values.list(items, kind)
  items.kind = kind or "list" ---@diagnostic disable-line: inject-field
  return items
end

---@param kind? "dict"|"namespace"
---@return table
function values.dict(kind)
  return { kind = kind or "dict", keys = {}, items = {} }
end

---@param run fun(arguments: any[], named: table): any `named` is a dict.
---@return table
function values.callable(run)
  return { kind = "function", run = run }
end

---Markup, the result of the filter `safe`, differs from text only under `+`, so all else gets it as text.
---@param value any
---@return any
function values.plain(value)
  return type(value) == "table" and value.text or value
end

---What stands for a value as the key of a Lua table.
---@param key any
---@return any
function values.hash(key)
  local kind, number = kind_of(key), values.number(key)
  if kind == "list" or kind == "dict" or kind == "tuple" or number ~= number then
    values.refuse(key, "cannot be a key")
  end
  return number or key
end

---@param dict table
---@param key any
---@param value any
function values.put(dict, key, value)
  local hash = values.hash(key)
  limits.spend(2)
  if dict.items[hash] == nil then
    dict.keys[#dict.keys + 1] = key
  end
  dict.items[hash] = value
end

---@param dict table
---@return table pairs A list of tuples.
function values.pairs(dict)
  limits.spend(4 * #(kind_of(dict) == "dict" and dict.keys or values.refuse(dict, "has no items")))
  local list = values.list({})
  for i, key in ipairs(dict.keys) do
    list[i] = values.list({ key, dict.items[values.hash(key)] }, "tuple")
  end
  return list
end

---@param value any
---@return boolean
function values.is_true(value)
  local kind = kind_of(value)
  if kind == "boolean" then
    return value
  elseif kind == "string" or kind == "list" or kind == "tuple" then
    return #value > 0
  elseif kind == "dict" then
    return #value.keys > 0
  end
  return kind ~= "none" and kind ~= "undefined" and values.number(value) ~= 0
end

---The items that a loop would go through, in a new array. A generator gives its items only once.
---@param value any
---@return any[]
function values.iterate(value)
  local kind = kind_of(value)
  if kind == "string" then
    return strings.characters(value)
  elseif
    not (kind == "list" or kind == "tuple" or kind == "generator" or kind == "dict" or kind == "undefined")
  then
    values.refuse(value, "cannot be looped over")
  end
  local source, items = value.keys or value, {}
  limits.spend(2 + #source)
  for i = 1, #source do
    items[i] = source[i]
    if kind == "generator" then
      source[i] = nil
    end
  end
  return items
end

---@param value any
---@return integer
function values.length(value)
  local kind = kind_of(value)
  if kind == "string" then
    return strings.length(value)
  elseif kind == "list" or kind == "tuple" or kind == "dict" or kind == "undefined" then
    return #(value.keys or value)
  end
  return values.refuse(value, "has no length")
end

---@param a any
---@param b any
---@return boolean
function values.equal(a, b)
  local kind = kind_of(a)
  if a == b or kind == "string" then
    return a == b
  elseif values.number(a) then
    return values.number(a) == values.number(b)
  elseif kind ~= kind_of(b) or not (kind == "list" or kind == "tuple" or kind == "dict") then
    return kind == "undefined" and kind_of(b) == kind
  end
  limits.enter()
  local same = #(a.keys or a) == #(b.keys or b)
  for key, item in (a.items and pairs or ipairs)(a.items or a) do
    limits.spend(2)
    same = same and values.equal(item, (b.items or b)[key])
    if not same then
      break
    end
  end
  return limits.leave(same)
end

---@param a any
---@param b any
---@return boolean
function values.less(a, b)
  local kind, x, y = kind_of(a), values.number(a), values.number(b)
  limits.spend(2)
  if x and y then
    return x < y
  elseif kind == kind_of(b) and kind == "string" then
    limits.spend_text(math.min(#a, #b))
    return a < b
  elseif kind ~= kind_of(b) or kind ~= "list" and kind ~= "tuple" then
    values.refuse(kind_of(b) == "undefined" and b or a, "cannot be compared with " .. values.describe(b))
  end
  limits.enter()
  for i = 1, math.min(#a, #b) do
    limits.spend(2)
    if not values.equal(a[i], b[i]) then
      return limits.leave(values.less(a[i], b[i]))
    end
  end
  return limits.leave(#a < #b)
end

---A stable sort into a new list.
---@param items any[]
---@param key_of fun(item: any): any
---@param reverse? boolean
---@return table
function values.sorted(items, key_of, reverse)
  local entries = {}
  for i, item in ipairs(items) do
    limits.spend(4)
    local key = key_of(item)
    if values.number(key) ~= values.number(key) then
      limits.fail("NaN cannot be sorted")
    end
    entries[i] = { key = key, item = item, position = i }
  end
  local sorted, why = pcall(table.sort, entries, function(a, b)
    limits.spend(8)
    if values.equal(a.key, b.key) then
      return a.position < b.position
    end
    return values.less(a.key, b.key) ~= (reverse or false)
  end)
  if not sorted then
    error(type(why) == "table" and why or { reason = "the items have no order" })
  end
  for i, entry in ipairs(entries) do
    entries[i] = entry.item
  end
  return values.list(entries)
end

---The shortest digits that give the number back, laid out as Python does.
local function float_text(number)
  if number ~= number or math.abs(number) == math.huge then
    return number ~= number and "nan" or number > 0 and "inf" or "-inf"
  end
  local decimals = -1
  local text
  repeat
    limits.spend(8)
    decimals = decimals + 1
    text = ("%." .. decimals .. "e"):format(number)
  until tonumber(text) == number
  local exponent = tonumber(text:match("e(.*)"))
  if exponent < -4 or exponent >= 16 then
    return text
  end
  return ("%." .. math.max(decimals - exponent, 1) .. "f"):format(number)
end

local BRACKETS = { list = { "[", "]" }, tuple = { "(", ")" }, dict = { "{", "}" } }

---Python's `repr`.
---@param value any
---@return string
function values.repr(value)
  local kind = kind_of(value)
  if not BRACKETS[kind] then
    return kind == "string" and strings.quoted(value)
      or kind == "undefined" and "Undefined"
      or values.text(value)
  end
  limits.enter()
  local pieces = {}
  for i, item in ipairs(kind == "dict" and values.pairs(value) or value) do
    limits.spend(4)
    pieces[i] = kind == "dict" and values.repr(item[1]) .. ": " .. values.repr(item[2]) or values.repr(item)
  end
  local close = kind == "tuple" and #value == 1 and ",)" or BRACKETS[kind][2]
  return limits.leave(limits.join({ BRACKETS[kind][1], limits.join(pieces, ", "), close }))
end

---Python's `str`.
---@param value any
---@return string
function values.text(value)
  local kind = kind_of(value)
  if kind == "string" then
    return value
  elseif kind == "number" then
    return ("%.0f"):format(value)
  elseif kind == "float" then
    return float_text(value.number)
  elseif kind == "boolean" then
    return value and "True" or "False"
  elseif BRACKETS[kind] then
    return values.repr(value)
  end
  return kind == "none" and "None" or kind == "undefined" and "" or ("<%s>"):format(kind)
end

return values
