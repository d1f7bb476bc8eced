---What `value.name` and `value[key]` give: items, and those of Python's methods that change nothing.
local builtin = require("tycho.jinja.builtin")
local limits = require("tycho.jinja.limits")
local strings = require("tycho.jinja.strings")
local values = require("tycho.jinja.values")

local members = {}

local text, dict, list = {}, {}, {}
local METHODS = { string = text, dict = dict, list = list, tuple = list }

for name, side in pairs({ strip = false, lstrip = "left", rstrip = "right" }) do
  text[name] = builtin("chars:string?", function(self, characters)
    return strings.strip(self, characters, side or nil)
  end)
end

for _, name in ipairs({ "upper", "lower", "capitalize", "title" }) do
  text[name] = builtin("", strings[name])
end

local function starts_with(self, prefix)
  limits.spend_text(#prefix)
  return self:sub(1, #prefix) == prefix
end

local function ends_with(self, suffix)
  limits.spend_text(#suffix)
  return suffix == "" or self:sub(-#suffix) == suffix
end

for name, has in pairs({ startswith = starts_with, endswith = ends_with }) do
  text[name] = builtin("affix", function(self, affixes)
    for _, affix in ipairs(values.kind(affixes) == "tuple" and affixes or { affixes }) do
      if
        has(self, type(affix) == "string" and affix or values.refuse(affix, "cannot be given to " .. name))
      then
        return true
      end
    end
    return false
  end)
end

text.removeprefix = builtin("prefix:string", function(self, prefix)
  limits.spend_text(#self)
  return starts_with(self, prefix) and self:sub(#prefix + 1) or self
end)

text.removesuffix = builtin("suffix:string", function(self, suffix)
  limits.spend_text(#self)
  return ends_with(self, suffix) and self:sub(1, #self - #suffix) or self
end)

text.split = builtin("sep:string? maxsplit:number?", function(self, separator, most)
  return values.list(strings.split(self, separator, most))
end)

local function reversed(self)
  local characters = strings.characters(self)
  for i = 1, #characters / 2 do
    characters[i], characters[#characters + 1 - i] = characters[#characters + 1 - i], characters[i]
  end
  return table.concat(characters)
end

local function split_from_right(self, separator, most)
  local backwards, parts = strings.split(reversed(self), separator and reversed(separator), most), {}
  for i = #backwards, 1, -1 do
    parts[#parts + 1] = reversed(backwards[i])
  end
  return values.list(parts)
end
text.rsplit = builtin("sep:string? maxsplit:number?", split_from_right)

text.splitlines = builtin("", function(self)
  for _, ending in ipairs({ "\r\n", "\r", "\v", "\f", "\28", "\29", "\30", "\u{85}", "\u{2028}", "\u{2029}" }) do
    self = strings.replace(self, ending, "\n")
  end
  local lines = strings.split(self, "\n")
  lines[#lines] = lines[#lines] ~= "" and lines[#lines] or nil
  return values.list(lines)
end)

text.partition = builtin("sep:string", function(self, separator)
  local parts = strings.split(self, separator, 1)
  return values.list({ parts[1], parts[2] and separator or "", parts[2] or "" }, "tuple")
end)

text.rpartition = builtin("sep:string", function(self, separator)
  local parts = split_from_right(self, separator, 1)
  return values.list(parts[2] and { parts[1], separator, parts[2] } or { "", "", self }, "tuple")
end)

text.replace = builtin("old:string new:string count:number?", strings.replace)

local function find(self, wanted)
  local position = strings.find(self, wanted)
  return position and strings.length(self:sub(1, position - 1))
end

text.find = builtin("sub:string", function(self, wanted)
  return find(self, wanted) or -1
end)

text.index = builtin("sub:string", function(self, wanted)
  return find(self, wanted) or limits.fail("index did not find the text")
end)

text.rfind = builtin("sub:string", function(self, wanted)
  local distance = find(reversed(self), reversed(wanted))
  return distance and strings.length(self) - distance - strings.length(wanted) or -1
end)

text.count = builtin("sub:string", function(self, wanted)
  return wanted == "" and strings.length(self) + 1 or #strings.split(self, wanted) - 1
end)

text.join = builtin("items", function(self, items)
  items = values.iterate(items)
  for _, item in ipairs(items) do
    if type(item) ~= "string" then
      values.refuse(item, "cannot be joined")
    end
  end
  return limits.join(items, self)
end)

text.isspace = builtin("", function(self)
  return self ~= "" and strings.skip(self, 1) > #self
end)

function text.format(arguments, named, self)
  local used = 0
  return strings.map(self, "[{}][%w_]*[{}]?", function(field)
    local name = field:match("^{([%w_]*)}$")
    if field == "{{" or field == "}}" then
      return field:sub(2)
    end
    used = used + (name == "" and 1 or 0)
    local item = named.items[name]
    if item == nil then
      item = arguments[name == "" and used or (tonumber(name) or -1) + 1]
    end
    if item == nil then
      limits.fail("the field %q has no value, or is not supported", field:sub(1, 60))
    end
    item = values.text(item)
    limits.spend(#item)
    return item
  end)
end

dict.items = builtin("", values.pairs)

dict.keys = builtin("", function(self)
  return values.list(values.iterate(self))
end)

dict.values = builtin("", function(self)
  local items = values.pairs(self)
  for i, pair in ipairs(items) do
    items[i] = pair[2]
  end
  return items
end)

dict.get = builtin("key default?", function(self, key, default)
  local item = self.items[values.hash(key)]
  if item == nil then
    return default == nil and values.none or default
  end
  return item
end)

local function positions_of(self, wanted)
  local positions = {}
  for i, item in ipairs(values.iterate(self)) do
    positions[#positions + 1] = values.equal(item, wanted) and i - 1 or nil
  end
  return positions
end

list.index = builtin("value", function(self, wanted)
  return positions_of(self, wanted)[1] or limits.fail("index did not find the item")
end)

list.count = builtin("value", function(self, wanted)
  return #positions_of(self, wanted)
end)

local function method_of(subject, name)
  local method = (METHODS[values.kind(subject)] or {})[name]
  return method
    and values.callable(function(arguments, named)
      return method(arguments, named, subject)
    end)
end

local function item_of(subject, key)
  local kind, key_kind = values.kind(subject), values.kind(key)
  if kind == "undefined" then
    values.refuse(subject, "")
  elseif kind == "dict" or kind == "namespace" then
    return subject.items[key_kind == "string" and key or values.number(key) or key]
  elseif kind == "loop" then
    return subject:field(key)
  elseif METHODS[kind] and (key_kind == "number" or key_kind == "boolean") then
    local items, index = kind == "string" and strings.characters(subject) or subject, values.number(key)
    return items[index + 1 + (index < 0 and #items or 0)]
  end
end

---`subject[key]`: an item comes before a method.
---@param subject any
---@param key any
---@return any
function members.item(subject, key)
  local item = item_of(subject, key)
  if item == nil then
    return method_of(subject, key) or values.undefined(key)
  end
  return item
end

---`subject.name`: a method comes before an item.
---@param subject any
---@param name string
---@return any
function members.attribute(subject, name)
  return method_of(subject, name) or members.item(subject, name)
end

return members
