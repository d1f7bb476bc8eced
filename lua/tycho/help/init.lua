---Prints the signature, text and example of an operator, layer or function, or what a module holds. It takes the
---thing or its name.
---
---    ty.help(ty.matmul)
---    ty.help("Conv2d")
local annotation = require("tycho.help.annotation")
local check = require("tycho.check")
local description = require("tycho.help.description")
local members = require("tycho.help.members")
local native = require("tycho.native")
local text = require("tycho.support.text")

local WIDTH = 100
local OVERVIEW = [[
?name, help(x)  the signature, text and example, as in ?softmax, ?nn.Conv2d or help(model)
?ty, ?nn, ?F    what a module holds; also ?optim, ?data and, for a tensor's methods, ?Tensor
time(fn, ...)   calls fn, waits for the GPU and prints the time
who()           the variables that hold tensors or modules, with their memory
_               the last result
Tab completes, Ctrl-R searches the history, Ctrl-C stops running code, Ctrl-D quits.]]

---@param words string
---@param first string What the first line starts with.
---@param rest? string What the others do.
local function print_wrapped(words, first, rest)
  local line, filled = first, false
  for word in words:gmatch("%S+") do
    if filled and text.width(line .. word) >= WIDTH then
      print(line)
      line, filled = rest or first, false
    end
    line, filled = line .. (filled and " " or "") .. word, true
  end
  if filled then
    print(line)
  end
end

---@param title string
---@param names string[]
local function print_names(title, names)
  local shown = {}
  for _, name in ipairs(names) do
    shown[#shown + 1] = name:sub(1, 1) ~= "_" and name or nil
  end
  if #shown > 0 then
    print(title)
    print_wrapped(table.concat(shown, " "), "  ")
  end
end

---@param notes tycho.Annotation
local function print_notes(notes)
  print_wrapped(table.concat(notes.text, " "), "  ")
  for _, list in ipairs({ notes.params, notes.fields }) do
    for _, item in ipairs(list) do
      if item.name ~= "..." then
        print_wrapped(item.name .. ": " .. item.rest, list == notes.fields and "  ." or "  ", "    ")
      end
    end
  end
  for _, result in ipairs(notes.returns) do
    print_wrapped(result, "  returns ", "    ")
  end
  if #notes.example > 0 then
    print("Example:\n  " .. table.concat(notes.example, "\n  "))
  end
end

---The methods that a class has and the base of its kind lacks.
---@param class table
---@return string[]
local function own_methods(class)
  local names, base = {}, require("tycho").nn.Module
  for _, name in ipairs(members.names(class, true)) do
    local common = class ~= base and class[name] == base[name] or name == "init" or name == "extra_repr"
    names[#names + 1] = not common and name or nil
  end
  return names
end

---@param value any
---@param name string
local function print_description(value, name)
  local found = description(value, name)
  for _, form in ipairs(found.forms) do
    print_wrapped(form.call, "", "    ")
    print_wrapped(table.concat(form.text, " "), "  ")
  end
  if #found.forms == 0 then
    print(name)
  end
  print_notes(found.notes)
  if found.kind == "class" then
    print_names("Methods:", own_methods(value))
  elseif found.kind == "table" then
    print_names("Holds:", members.names(value))
  end
end

local function print_tensor_help()
  print("Tensor")
  print_notes(annotation.natives().Tensor)
  print_names("Methods:", members.names(native.tensor_methods))
end

---@param value any
---@return string?
local function public_name(value)
  if rawequal(value, require("tycho")) then
    return "ty"
  end
  for _, entry in ipairs(members.public()) do
    if rawequal(entry.value, value) then
      return entry.name
    end
  end
end

---@param value any
---@param typed? string The expression that gave it.
local function about_value(value, typed)
  if check.is_tensor(value) then
    return print_tensor_help()
  elseif type(value) ~= "function" and type(value) ~= "table" then
    return print(("%s is a %s"):format(typed or check.describe(value), type(value)))
  end
  local class = debug.getmetatable(value)
  if members.is_class(class) and not members.is_class(value) then
    return print_description(class, public_name(class) or rawget(class, "class_name") or typed or "object")
  end
  print_description(value, typed and typed:find(":") and typed or public_name(value) or typed or type(value))
end

---The public names, and then the methods of the public classes, each under the first class that has it.
---@return tycho.PublicName[]
local function all_names()
  local entries, seen = members.public(), {}
  table.insert(entries, 1, { name = "nn.Module", value = require("tycho").nn.Module })
  for i = 1, #entries do
    local class = entries[i].value
    for _, key in ipairs(members.is_class(class) and members.names(class, true) or {}) do
      if not seen[class[key]] and key ~= "forward" and not key:find("^_") then
        entries[#entries + 1], seen[class[key]] =
          { name = entries[i].name .. ":" .. key, value = class[key] }, true
      end
    end
  end
  table.remove(entries, 1)
  return entries
end

---@param topic string
local function about_name(topic)
  if topic == "" then
    return print(OVERVIEW)
  elseif topic == "Tensor" then
    return print_tensor_help()
  end
  local key, method = topic:match("[^.:]*$"), topic:find(":")
  local keys, matches = {}, {}
  for i, entry in ipairs(all_names()) do
    keys[i] = entry.name:match("[^.:]*$")
    if entry.name == topic or "ty." .. entry.name == topic or method and entry.name == "x:" .. key then
      return print_description(entry.value, entry.name)
    end
    matches[#matches + 1] = keys[i] == key and entry or nil
  end
  if #matches == 0 then
    return print(("There is no %s. Did you mean %s?"):format(topic, native.nearest_name(key, keys)))
  end
  local function distance(entry) -- ty.exp comes before x:exp, and that before anything deeper
    local _, depth = entry.name:gsub("[.:]", "")
    local rank = entry.name:find("^nn%.Module:") and 1 or entry.name:find(":") and 2 or 0
    return ("%d%d%s"):format(depth, rank, entry.name:gsub("^ty", ""))
  end
  table.sort(matches, function(a, b)
    return distance(a) < distance(b)
  end)
  print_description(matches[1].value, table.remove(matches, 1).name)
  for i, entry in ipairs(matches) do
    matches[i] = entry.name
  end
  print_names("See also:", matches)
end

---@param topic? any
---@param typed? string For the REPL: the text after `?`, whose value `topic` is if it has one.
return function(topic, typed)
  check.type("ty.help: a second argument", typed or "", "string")
  if rawequal(topic, nil) or type(topic) == "string" then
    about_name(typed or topic or "")
  else
    about_value(topic, typed)
  end
end
