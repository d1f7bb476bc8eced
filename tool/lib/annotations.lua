-- annotations.lua ROOT BUILD FILE: writes what editors cannot learn from the source: the operators, which only the
-- built library can list, and the members that modules gather or load on first use.
local root, build, path = ...
package.path = ("%s/lua/?.lua;%s/lua/?/init.lua;%s"):format(root, root, package.path)
package.cpath = ("%s/lua/?.so;%s"):format(build, package.cpath)

local description = require("tycho.help.description")
local members = require("tycho.help.members")
local native = require("tycho.native")

local CLASSES = {
  ty = "tycho",
  x = "tycho.Tensor",
  F = "tycho.nn.functional",
  nn = "tycho.nn",
  optim = "tycho.optim",
  data = "tycho.data",
}
local RESULTS = { tensor = "tycho.Tensor", tensors = "tycho.Tensor[]", bool = "boolean", int = "integer" }

local out = { "---@meta", "-- Written by tool/annotate. This file is never run." }

local function add(format, ...)
  out[#out + 1] = format:format(...)
end

local function add_prose(text, example)
  add("")
  for _, line in ipairs(text) do
    add("---%s", line)
  end
  for i, line in ipairs(example) do
    add("%s---    %s", i == 1 and "---\n" or "", line)
  end
end

-- A parameter that is not the last required one may be skipped in favour of the options, which may then stand in
-- its place; and a list that comes last may be given one by one.
local function add_parameters(parameters)
  local options, names = {}, {}
  for _, parameter in ipairs(parameters) do
    if parameter.default or parameter.named_only then
      options[#options + 1] = ("%s?: %s"):format(parameter.name, parameter.type)
    end
  end
  local options_type = "{ " .. table.concat(options, ", ") .. " }"
  for i, parameter in ipairs(parameters) do
    local is_last = not parameters[i + 1] or parameters[i + 1].named_only
    local spreads = is_last
      and (parameter.kind == "shape" or parameter.kind == "dims" and not parameter.default)
    if not parameter.named_only then
      names[#names + 1] = (spreads or parameter.name == "...") and "..."
        or parameter.name:gsub("^end$", "end_")
      local mark = parameter.default and not spreads and "?" or ""
      local more = (parameter.default or spreads) and #options > 0 and "|table" or ""
      add("---@param %s%s %s%s", names[#names], mark, parameter.type, more)
    end
  end
  if #options > 0 and names[#names] ~= "..." then
    names[#names + 1] = "options"
    add("---@param options? %s", options_type)
  end
  return table.concat(names, ", ")
end

local function add_operator(entry, rows)
  local found = description(entry.value, entry.name)
  for i, form in ipairs(found.forms) do
    add_prose(form.text, found.notes.example)
    local names = add_parameters(form.parameters)
    for result in (rows[i].returns or "tensor"):gmatch("[^,]+") do
      local kind, name = result:match("(%a+)%??%s*(%S*)")
      add("---@return %s %s", RESULTS[kind], name)
    end
    add("function %s(%s) end", entry.name, names)
  end
end

local function module_of(value)
  for name, module in pairs(package.loaded) do
    if rawequal(module, value) and name:find("^tycho%.") then
      return name
    end
  end
end

-- Editors find by themselves what a namespace's own file defines.
local function home_namespace(value)
  local source = type(value) == "function" and debug.getinfo(value, "S").source or ""
  return source:match("tycho/(%a+)/init%.lua$") or source:find("tycho/nn/functional%.lua$") and "F"
end

local function add_function(entry, owner)
  local found = description(entry.value, entry.name)
  local notes, names = found.notes, {}
  add_prose({ ("`%s`"):format(found.forms[1].call), "", unpack(notes.text) }, notes.example)
  for _, param in ipairs(found.kind == "function" and notes.params or {}) do
    names[#names + 1] = param.name:match("[^?]*")
    add("---@param %s %s", param.name, param.rest)
  end
  if found.kind == "class" then
    local class = notes.class or owner == "nn" and "tycho.nn.Module" or "any"
    add("---@type %s|fun(...: any): %s", class, class)
    return add("%s = nil", entry.name)
  end
  for _, result in ipairs(notes.returns) do
    add("---@return %s", result)
  end
  if #names == 0 then
    names[1] = "..."
    add(#notes.returns == 0 and "---@return any ..." or "---")
  end
  add("function %s(%s) end", entry.name, table.concat(names, ", "))
end

local rows_of = {}
for _, row in ipairs(native.operator_rows()) do
  local operator = native.operators[row.name]
  rows_of[operator] = rows_of[operator] or {}
  table.insert(rows_of[operator], row)
end

for _, owner in ipairs(members.names(CLASSES)) do
  add("\n---@class %s\nlocal %s = {}", CLASSES[owner], owner)
end
for _, entry in ipairs(members.public()) do
  local owner, value = entry.name:match("^(%a+)[.:][%w_]+$"), entry.value
  if CLASSES[owner] and rows_of[value] then
    add_operator(entry, rows_of[value])
  elseif CLASSES[owner] and owner ~= "x" then -- the other methods of tensors are declared where they are defined
    if module_of(value) and not members.is_class(value) or entry.name == "nn.Module" then
      add('\n%s = require("%s")', entry.name, module_of(value))
    elseif members.is_callable(value) and home_namespace(value) ~= owner then
      add_function(entry, owner)
    end
  end
end

local file = assert(io.open(path, "w"))
assert(file:write(table.concat(out, "\n"), "\n"))
assert(file:close())
