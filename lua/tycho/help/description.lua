---What the operator table and the source's comments say of a value, for `help`, editors and the reference page.
local annotation = require("tycho.help.annotation")
local members = require("tycho.help.members")
local methods = require("tycho.support.methods")
local native = require("tycho.native")
local signature = require("tycho.help.signature")

---@class tycho.Form One way to call something.
---@field call string Such as "ty.sum(x, dim?)".
---@field parameters tycho.Parameter[]
---@field text string[]

---@class tycho.Description
---@field name string
---@field kind "operator"|"function"|"class"|"table"
---@field forms tycho.Form[] None for a table that cannot be called.
---@field notes tycho.Annotation What holds for all forms: text, example, and the types of parameters and results.

local EMPTY = annotation.above({}, 1)

---@type table<function, table[]>
local rows_of = {}
for _, row in ipairs(native.operator_rows()) do
  local operator = native.operators[row.name]
  rows_of[operator] = rows_of[operator] or {}
  table.insert(rows_of[operator], row)
end

---A call of an element-wise operator, whose rows have no example of their own.
---@param row table
---@return string
local function sample_call(row)
  local values, arguments = { "1, 2", "3, 1", "2, 2" }, {}
  for _, parameter in ipairs(signature.parameters(row)) do
    if not parameter.default then
      local list = values[#arguments % #values + 1]
      local whole = (row.name:find("^bitwise") or row.name:find("^gcd") or row.name:find("^lcm"))
          and ":long()"
        or parameter.name == "condition" and ":gt(1)"
        or ""
      local is_tensor = parameter.kind == "operand" or parameter.kind == "tensor"
      arguments[#arguments + 1] = is_tensor and ("ty.tensor({ %s })%s"):format(list, whole) or "2"
    end
  end
  return ("%s(%s)"):format(signature.names(row)[1], table.concat(arguments, ", "))
end

---The example of the operator that a row is the in-place form of, if it has one.
---@param row table
---@return string?
local function in_place_example(row)
  local example = rows_of[native.operators[row.in_place_of]][1].example
  return example and (example:gsub("([.:]" .. row.in_place_of .. ")%(", "%1_(", 1))
end

---@param name string
---@param rows table[]
---@return tycho.Description
local function of_operator(name, rows)
  local forms, notes = {}, annotation.above({}, 1)
  for i, row in ipairs(rows) do
    local parameters = signature.parameters(row)
    if name:find(":") then
      table.remove(parameters, 1)
    end
    local text = { row.doc, row.in_place_of and "The result is written into the first argument." or nil }
    forms[i] = { call = signature.format(name, parameters), parameters = parameters, text = text }
    notes.example[#notes.example + 1] = row.example
  end
  if #notes.example == 0 and rows[1].in_place_of then
    notes.example[1] = in_place_example(rows[1])
  end
  if #notes.example == 0 and rows[1].elementwise and not rows[1].internal then
    notes.example[1] = sample_call(rows[1])
  end
  return { name = name, kind = "operator", forms = forms, notes = notes }
end

---@param notes tycho.Annotation
---@return boolean
local function says_something(notes)
  return #notes.text + #notes.example > 0
end

---The comment above the line that defines `key`.
---@param lines string[]
---@param key string
---@return tycho.Annotation?
local function above_definition(lines, key)
  for number, line in ipairs(lines) do
    local defined = line:match("^local function ([%w_]+)")
      or line:match("^function [%w_.]-[.:]?([%w_]+)%(")
      or line:match("^local ([%w_]+) =")
      or line:match("^%s*[%w_]-%.?([%w_]+) =")
    local notes = defined and defined == key and annotation.above(lines, number)
    if notes and says_something(notes) then
      return notes
    end
  end
end

---Looks for a value's comment in the loaded modules of Tycho that are it or hold it under `key`.
---@param value any
---@param key string
---@return tycho.Annotation? own Above its definition.
---@return tycho.Annotation? header Of the file that returns it.
local function comments_in_modules(value, key)
  local own, header
  local parent = members.is_class(value) and debug.getmetatable(value) and debug.getmetatable(value).__index
  for module_name, module in pairs(package.loaded) do
    local holds = type(module) == "table" and rawequal(rawget(module, key), value)
    if module_name:find("^tycho") and (holds or rawequal(module, value)) then
      local lines = annotation.lines(package.searchpath(module_name, package.path) or "")
      own = own
        or above_definition(lines, key)
        or type(parent) == "table" and above_definition(lines, parent.class_name)
        or nil
      header = header or rawequal(module, value) and annotation.header(lines) or nil
    end
  end
  return own, header
end

---Takes the prose from the first comment that has any, and the types from the first that has those.
---@param ... tycho.Annotation|nil
---@return tycho.Annotation
local function merge(...)
  local merged = annotation.above({}, 1)
  for i = 1, select("#", ...) do
    for part, value in pairs(select(i, ...) or EMPTY) do
      if merged[part] == nil or #merged[part] == 0 then
        merged[part] = value
      end
    end
  end
  return merged
end

---The Lua function that does the work when a value is called.
---@param value any
---@return function?
local function body_of(value)
  local body = value
  if type(value) == "table" and members.is_callable(value) then
    body = members.is_class(value) and (value.init or value.new)
      or rawget(debug.getmetatable(value), "__call")
  end
  return type(body) == "function" and (methods.bodies[body] or body) or nil
end

---@param value any A function or a table.
---@param name string What to call it, such as "nn.Linear" or "x:sum".
---@return tycho.Description
return function(value, name)
  if rows_of[value] then
    return of_operator(name, rows_of[value])
  end
  local key, body = name:match("[%w_]*$"), body_of(value)
  local own, header = comments_in_modules(value, key)
  local of_body = body and annotation.above(annotation.source_of(body)) or nil
  local in_c = rawequal(native.tensor_methods[key], value) and annotation.natives()["Tensor:" .. key] or nil
  local is_function = type(value) == "function"
  local notes = is_function and merge(in_c, of_body, own, header) or merge(own, header, of_body)
  local forms = {}
  if body then
    local parameters = signature.of_function(body, notes)
    if in_c then
      parameters = name:find(":") and {} or { { name = "x", type = "tycho.Tensor" } }
      parameters[#parameters + 1] = in_c.params[1] and { name = in_c.params[1].name, default = "nil" }
    end
    forms[1] = { call = signature.format(name, parameters), parameters = parameters, text = {} }
  end
  local kind = is_function and "function" or members.is_class(value) and "class" or "table"
  return { name = name, kind = kind, forms = forms, notes = notes }
end
