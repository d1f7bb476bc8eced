---Jinja's filters, as in `x | trim`, by name. `tojson` is that of transformers.
local builtin = require("tycho.jinja.builtin")
local json = require("tycho.jinja.json")
local limits = require("tycho.jinja.limits")
local members = require("tycho.jinja.members")
local operators = require("tycho.jinja.operators")
local strings = require("tycho.jinja.strings")
local tests = require("tycho.jinja.tests")
local values = require("tycho.jinja.values")

local filters = {}

local function is_undefined(value)
  return values.kind(value) == "undefined"
end

local function apply(functions, what, name, arguments, named, subject)
  local run = functions[name] or limits.fail("the %s %s is not supported", what, values.repr(name):sub(1, 60))
  return run(arguments, named, subject)
end

-- Text

local function on_text(signature, run)
  return builtin(signature, function(value, ...)
    return run(values.text(value), ...)
  end)
end

filters.string = builtin("", values.text)
filters.trim = on_text("chars:string?", strings.strip)
filters.upper = on_text("", strings.upper)
filters.lower = on_text("", strings.lower)
filters.capitalize = on_text("", strings.capitalize)

filters.title = on_text("", function(text)
  return strings.map(text, "[^-%s({[<]+", strings.capitalize)
end)

filters.replace = on_text("old new count:number?", function(text, old, new, most)
  return strings.replace(text, values.text(old), values.text(new), most)
end)

filters.safe = on_text("", function(text)
  return { kind = "markup", text = text }
end)

filters.escape = on_text("", function(text)
  return { kind = "markup", text = strings.escape_html(text) }
end)
filters.e = filters.escape

function filters.format(arguments, _, subject)
  return operators["%"](values.text(subject), values.list(arguments, "tuple"))
end

local function indentation(width)
  return type(width) == "string" and width or values.text(operators["*"](" ", width))
end

filters.indent = on_text("width? first:flag? blank:flag?", function(text, width, first, blank)
  local margin = indentation(width or 4)
  local lines = members.attribute(text .. "\n", "splitlines").run({}, values.dict())
  for i, line in ipairs(lines) do
    lines[i] = (i == 1 and first or i > 1 and (blank or line ~= "")) and limits.join({ margin, line }) or line
  end
  return limits.join(lines, "\n")
end)

filters.tojson = builtin(
  "ensure_ascii:flag? indent? separators? sort_keys:flag?",
  function(value, ascii, indent, separators, sort)
    local style = { ensure_ascii = ascii, sort_keys = sort }
    style.indent = indent and indent ~= values.none and indentation(indent) or nil
    separators = separators and separators ~= values.none and values.iterate(separators)
      or { style.indent and "," or ", ", ": " }
    style.comma, style.colon = separators[1], separators[2]
    if #separators ~= 2 or type(style.comma) ~= "string" or type(style.colon) ~= "string" then
      limits.fail("the separators of tojson must be two strings")
    end
    return json.encode(value, style)
  end
)

-- Numbers

local function number_in(value)
  if type(value) == "string" then
    local text = strings.strip(value)
    return #text < 400 and text:find("^[-+.%deE]+$") and tonumber(text) or nil
  end
  return is_undefined(value) and values.refuse(value, "") or values.number(value)
end

filters.int = builtin("default?", function(value, default)
  local number = number_in(value)
  return number and values.integer((math.modf(number))) or default == nil and 0 or default
end)

filters.float = builtin("default?", function(value, default)
  local number = number_in(value) or default == nil and 0
  return number and values.float(number) or default
end)

filters.abs = builtin("", function(value)
  local number = math.abs(values.number(value) or values.refuse(value, "has no absolute value"))
  return values.kind(value) == "float" and values.float(number) or number
end)

-- Anything

filters.default = builtin("default_value? boolean:flag?", function(value, default, if_false)
  if is_undefined(value) or if_false and not values.is_true(value) then
    return default == nil and "" or default
  end
  return value
end)
filters.d = filters.default

-- Collections

---Follows a path such as "function.name".
local function follow(item, path, default)
  limits.spend(2)
  for _, part in
    ipairs(type(path) == "string" and strings.split(path, ".") or { path ~= values.none and path or nil })
  do
    item =
      members.item(item, type(part) == "string" and part:find("^%d%d?%d?%d?$") and tonumber(part) or part)
    if default ~= nil and default ~= values.none and is_undefined(item) then
      item = default
    end
  end
  return item
end

local function key_function(path, case_sensitive)
  return function(item)
    local key = follow(item, path)
    return type(key) == "string" and not case_sensitive and strings.lower(key) or key
  end
end

filters.length = builtin("", values.length)
filters.count = filters.length

filters.list = builtin("", function(value)
  return values.list(values.iterate(value))
end)

for name, index in pairs({ first = 0, last = -1 }) do
  filters[name] = builtin("", function(value)
    local is_indexed = values.kind(value) == "list"
    return members.item(is_indexed and value or values.list(values.iterate(value)), index)
  end)
end

filters.reverse = builtin("", function(value)
  if type(value) == "string" then
    return operators.slice(value, nil, nil, -1)
  end
  return values.list(operators.slice(values.list(values.iterate(value)), nil, nil, -1), "generator")
end)

filters.join = builtin("d? attribute?", function(value, separator, path)
  local items = values.iterate(value)
  for i, item in ipairs(items) do
    items[i] = values.text(follow(item, path))
  end
  return limits.join(items, separator == nil and "" or values.text(separator))
end)

filters.items = builtin("", function(value)
  return values.list(is_undefined(value) and {} or values.pairs(value), "generator")
end)

filters.dictsort = builtin(
  "case_sensitive:flag? by:string? reverse:flag?",
  function(value, case_sensitive, by, reverse)
    return values.sorted(values.pairs(value), key_function(by == "value" and 1 or 0, case_sensitive), reverse)
  end
)

filters.sort = builtin(
  "reverse:flag? case_sensitive:flag? attribute?",
  function(value, reverse, case_sensitive, paths)
    paths = type(paths) == "string" and strings.split(paths, ",") or { paths or values.none }
    return values.sorted(values.iterate(value), function(item)
      local keys = values.list({})
      for i, path in ipairs(paths) do
        keys[i] = key_function(path, case_sensitive)(item)
      end
      return keys
    end, reverse)
  end
)

for name, reverse in pairs({ min = false, max = true }) do
  filters[name] = builtin("case_sensitive:flag? attribute?", function(value, case_sensitive, path)
    return members.item(values.sorted(values.iterate(value), key_function(path, case_sensitive), reverse), 0)
  end)
end

filters.sum = builtin("attribute? start?", function(value, path, total)
  total = total or 0
  for _, item in ipairs(values.iterate(value)) do
    total = operators["+"](total, follow(item, path))
  end
  return total
end)

filters.unique = builtin("case_sensitive:flag? attribute?", function(value, case_sensitive, path)
  local key_of, seen, kept = key_function(path, case_sensitive), {}, values.list({}, "generator")
  for _, item in ipairs(values.iterate(value)) do
    local key = values.hash(key_of(item))
    if not seen[key] then
      seen[key], kept[#kept + 1] = true, item
    end
  end
  return kept
end)

---As in Jinja, `map` and `select` take any false value for an empty list.
local function items_if_any(value)
  return values.is_true(value) and values.iterate(value) or {}
end

local function after(arguments, count)
  limits.spend(2 + #arguments)
  return table.move(arguments, count + 1, #arguments, 1, {})
end

function filters.map(arguments, named, subject)
  limits.enter()
  local items, path, default = items_if_any(subject), named.items.attribute, named.items.default
  for i, item in ipairs(items) do
    if path == nil then
      item = apply(filters, "filter", arguments[1] or "", after(arguments, 1), named, item)
    else
      item = follow(item, path, default)
    end
    items[i] = values.plain(item)
  end
  return limits.leave(values.list(items, "generator"))
end

local function selection(wanted, has_path)
  local position = has_path and 2 or 1
  return function(arguments, named, subject)
    local kept, rest = values.list({}, "generator"), after(arguments, position)
    for _, item in ipairs(items_if_any(subject)) do
      local tested = follow(item, has_path and arguments[1] or nil)
      if arguments[position] ~= nil then
        tested = apply(tests, "test", arguments[position], rest, named, tested)
      end
      if values.is_true(tested) == wanted then
        kept[#kept + 1] = item
      end
    end
    return kept
  end
end

filters.select, filters.reject = selection(true, false), selection(false, false)
filters.selectattr, filters.rejectattr = selection(true, true), selection(false, true)

return filters
