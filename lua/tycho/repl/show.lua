---Values as the REPL prints them: readable, and shortened when large.
local check = require("tycho.check")
local members = require("tycho.help.members")
local text = require("tycho.support.text")

local MOST_ENTRIES, MOST_DEPTH, MOST_LINES, MOST_CHARACTERS, LINE_WIDTH = 30, 3, 80, 4000, 100

---@param value any
---@return boolean
local function prints_itself(value)
  local meta = debug.getmetatable(value)
  return meta ~= nil and rawget(meta, "__tostring") ~= nil
end

---The list part in order, then the other keys sorted.
---@param value table
---@return any[] keys
---@return integer length Of the list part.
local function ordered_keys(value)
  local keys, others = {}, {}
  while not rawequal(rawget(value, #keys + 1), nil) do
    keys[#keys + 1] = #keys + 1
  end
  local length = #keys
  for key in next, value do
    if type(key) ~= "number" or keys[key] ~= key then
      others[#others + 1] = key
    end
  end
  table.sort(others, function(a, b)
    if type(a) ~= type(b) then
      return type(a) < type(b)
    end
    return (type(a) == "number" or type(a) == "string") and a < b
  end)
  for i, key in ipairs(others) do
    keys[length + i] = key
  end
  return keys, length
end

---What stands for a function, a class or one of Tycho's modules, whose insides are for `help` to show.
---@param value any
---@return string?
local function short_form(value)
  if type(value) == "function" then
    return "<function>"
  elseif members.is_class(value) and not prints_itself(value) then
    return ("<class%s>"):format(rawget(value, "class_name") and " " .. value.class_name or "")
  end
  for name, module in pairs(type(value) == "table" and package.loaded or {}) do
    if rawequal(module, value) and name:find("^tycho") then
      return ("<module %s>"):format(name)
    end
  end
end

local nested

---@param value table
---@param depth integer
---@param open table<table, true> The tables being printed, to notice cycles.
---@return string
local function show_table(value, depth, open)
  if open[value] then
    return "<cycle>"
  elseif rawequal(next(value), nil) then
    return "{}"
  elseif depth > MOST_DEPTH then
    return "{...}"
  end
  open[value] = true
  local keys, length = ordered_keys(value)
  local entries, most = {}, math.ceil(MOST_ENTRIES / depth)
  for i = 1, math.min(#keys, most) do
    local key, label = keys[i], ""
    if i > length then
      local plain = type(key) == "string" and key:find("^[%a_][%w_]*$")
      label = (plain and key or "[" .. nested(key, MOST_DEPTH + 1, open) .. "]") .. " = "
    end
    entries[i] = label .. nested(rawget(value, key), depth + 1, open)
  end
  entries[#entries + 1] = #keys > most and ("... %d more"):format(#keys - most) or nil
  open[value] = nil
  local line = "{ " .. table.concat(entries, ", ") .. " }"
  local only_numbers = length == #keys and type(value[1]) == "number"
  if (#line + 2 * depth <= LINE_WIDTH or only_numbers) and not line:find("\n") then
    return line
  end
  return "{\n  " .. table.concat(entries, ",\n"):gsub("\n", "\n  ") .. "\n}"
end

---@param value any
---@param depth integer
---@param open table<table, true>
---@return string
function nested(value, depth, open)
  if type(value) == "string" then
    return (("%q"):format(text.clip(value, LINE_WIDTH)):gsub("\\\n", "\\n"))
  elseif short_form(value) then
    return short_form(value)
  elseif check.is_tensor(value) then
    return "<" .. check.describe(value) .. ">"
  elseif type(value) == "table" and not prints_itself(value) then
    return show_table(value, depth, open)
  end
  local first, rest = tostring(value):match("^([^\n]*)(.?)")
  return rest == "" and first or first .. " ..."
end

---@param whole string
---@return string
local function shorten(whole)
  local lines = {}
  for line in whole:gmatch("([^\n]*)\n?") do
    lines[#lines + 1] = line
  end
  local count, kept = #lines - 1, MOST_LINES / 2
  if count <= MOST_LINES then
    return whole
  end
  local gap = ("\n... %d more lines; print() shows them all ...\n"):format(count - MOST_LINES)
  return table.concat(lines, "\n", 1, kept) .. gap .. table.concat(lines, "\n", count - kept + 1, count)
end

---@param value any
---@return string
return function(value)
  if type(value) == "string" then
    return shorten(text.clip(value, MOST_CHARACTERS))
  elseif short_form(value) then
    return short_form(value) .. "; a ? before its name describes it"
  elseif type(value) == "table" and not prints_itself(value) then
    return shorten(show_table(value, 1, {}))
  end
  return shorten(tostring(value))
end
