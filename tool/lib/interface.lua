-- The public Lua interface as a list of { name, forms, text }, for the reference page and the spec of promises.
local annotation = require("tycho.help.annotation")
local description = require("tycho.help.description")
local members = require("tycho.help.members")
local methods = require("tycho.support.methods")
local signature = require("tycho.help.signature")

-- Objects that functions return: what the reference calls one, and the module and local name of its class.
local objects = {
  { "generator", "generators", "Generator" },
  { "ctx", "autograd", "Context" },
  { "compiled", "compile", "Compiled" },
  { "bar", "monitor.progress", "Progress" },
  { "opt", "optim.optimizer", "Optimizer" },
  { "schedule", "optim.schedule", "Schedule" },
  { "scaler", "amp", "GradScaler" },
  { "tokenizer", "tokenizers.tokenizer", "Tokenizer" },
  { "embedder", "models.sentences.embedder", "Embedder" },
  { "reranker", "models.sentences.reranker", "Reranker" },
  { "whisper", "models.whisper", "Transcriber" },
  { "figure", "plot", "Figure" },
  { "profile", "monitor.profile", "Profile" },
  { "metrics", "metrics", "Metrics" },
  { "task", "workers", "Task" },
  { "timer", "monitor.timer", "Timer" },
  { "channel", "monitor.logging", "Channel" },
}

-- `---@nodoc` in the comment above a function keeps it out of the interface.
local function is_hidden(lines, line)
  line = line - 1
  while lines[line] and lines[line]:find("^%-%-%-") do
    if ({ nodoc = true, private = true, package = true })[lines[line]:match("^%-%-%-@(%a+)")] then
      return true
    end
    line = line - 1
  end
  return false
end

local function entry_of(name, value)
  if type(value) ~= "function" and type(value) ~= "table" then
    return { name = name, kind = "value", forms = {}, text = {} }
  end
  local found = description(value, name)
  local form, param = found.forms[1], found.notes.params[1]
  local listed = param and param.name == "..." and param.rest:match("^any (%l[%w_]*, [%w_, {}]*)$")
  if form and listed and form.call == name .. "(...)" then -- it hands its arguments on, and names them
    form.call = ("%s(%s)"):format(
      name,
      listed:gsub("%b{}", function(options)
        return (options:gsub("[%w_]+", "%0?"))
      end)
    )
  end
  if form then
    form.call = form.call:gsub("%(_%)$", "()"):gsub(", options%)$", ", options?)")
  end
  return { name = name, kind = found.kind, forms = found.forms, text = found.notes.text, value = value }
end

-- From the source alone: a method that reads its arguments by name lists them after `---@param ... any`.
local function method_entry(name, arguments, notes)
  local described, parameters = {}, {}
  for _, param in ipairs(notes.params) do
    described[param.name:match("[^?]*")] = param
  end
  for argument in arguments:gmatch("[%w_.]+") do
    local param = described[argument]
    local names = argument == "..." and param and param.rest:match("^any (%l[%w_, ]*)$")
    for listed in (names or param and argument or ""):gmatch("[%w_.]+") do
      parameters[#parameters + 1] =
        { name = listed, default = (names or param.name:find("?$")) and "nil" or nil }
    end
  end
  local form = { call = signature.format(name, parameters), parameters = parameters, text = {} }
  return { name = name, kind = "method", forms = { form }, text = notes.text }
end

local function add_object_methods(list, object)
  local lines = annotation.lines(assert(package.searchpath("tycho." .. object[2], package.path)))
  for number, line in ipairs(lines) do
    local method, arguments = line:match("^function " .. object[3] .. ":(%l[%w_]*)%((.*)%)")
    local notes = method and annotation.above(lines, number)
    if notes and notes.text[1] and not is_hidden(lines, number) then
      list[#list + 1] = method_entry(object[1] .. ":" .. method, arguments, notes)
    end
  end
end

local public = members.public()

local has_public_home = {}
for _, entry in ipairs(public) do
  for _, member in pairs(members.is_class(entry.value) and entry.value or {}) do
    has_public_home[member] = true
  end
end

-- The methods with a comment, apart from those that another public class lists.
local function add_class_methods(list, name, class)
  for _, key in ipairs(members.names(class, true)) do
    local method = class[key]
    if (rawget(class, key) or not has_public_home[method]) and key ~= "init" and not key:find("^_") then
      local lines, line = annotation.source_of(method)
      local has_comment = (lines[line] or ""):find("[.:]" .. key) and annotation.above(lines, line).text[1]
      if has_comment and not is_hidden(lines, line) then
        list[#list + 1] = entry_of(
          name .. (debug.getlocal(methods.bodies[method] or method, 1) == "self" and ":" or ".") .. key,
          method
        )
        list[#list].kind = "method"
      end
    end
  end
end

local list = {}
for _, entry in ipairs(public) do
  if type(entry.value) ~= "function" or not is_hidden(annotation.source_of(entry.value)) then
    list[#list + 1] = entry_of(entry.name, entry.value)
  end
  if members.is_class(entry.value) then
    add_class_methods(list, entry.name, entry.value)
  end
end
for _, object in ipairs(objects) do
  add_object_methods(list, object)
end
return list
