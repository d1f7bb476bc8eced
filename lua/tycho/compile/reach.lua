---Finds what a function can reach (upvalues, globals, and the fields of tables and modules), so that a change
---to any of it is noticed.
local check = require("tycho.check")
local native = require("tycho.native")
local outline = require("tycho.compile.outline")
local recording = require("tycho.recording")
local util = require("jit.util")

local getupvalue, same = debug.getupvalue, outline.same

local size_of = outline.size_of

local LARGEST_TABLE = 1000 -- a larger one is data, and checking it would slow every call
local MOST_PLACES = 100000

---Each place is `holder[key]`, or upvalue number `key` of the function `holder`.
---@class tycho.compile.Places
---@field count integer
---@field holder any[]
---@field key any[]
---@field value any[]
---@field name string[]

---@class tycho.compile.Reach
---@field fields tycho.compile.Places
---@field upvalues tycho.compile.Places
---@field sizes tycho.compile.Places The number of entries in each plain table.
---@field tensors tycho.Tensor[]
---@field seen table<any, true>
---@field queue { [1]: any, [2]: string }[]
local Reach = {}
Reach.__index = Reach

---Compiled steps, whose field `fn` is the function behind them.
---@type table<table, true>
Reach.compiled = setmetatable({}, { __mode = "k" })

local function new_places()
  return { count = 0, holder = {}, key = {}, value = {}, name = {} }
end

local function add(places, holder, key, value, name)
  local i = places.count + 1
  places.count, places.holder[i], places.key[i], places.value[i], places.name[i] = i, holder, key, value, name
end

local function field_names(t)
  local tree = package.loaded["tycho.nn.tree"]
  return tree and tree.fields[t]
end

local function opcode_of(source, position)
  return util.funcbc(assert(loadstring(source)), position) % 256
end

local names_global = { [opcode_of("return g", 1)] = true, [opcode_of("g = nil", 2)] = true }

-- Adds the globals that the code names, and all of its string constants, to two sets.
local function list_names(code, globals, strings)
  local info = util.funcinfo(code)
  for position = 1, info.bytecodes - 1 do
    local instruction = util.funcbc(code, position)
    if names_global[instruction % 256] then
      globals[util.funck(code, -1 - math.floor(instruction / 65536) % 65536)] = true
    end
  end
  for number = 1, info.gcconsts do
    local constant = util.funck(code, -number)
    if type(constant) == "proto" then
      list_names(constant, globals, strings)
    elseif type(constant) == "string" then
      strings[constant] = true
    end
  end
  return globals, strings
end

local libraries = {}
for name in ("_G bit coroutine debug ffi io jit math os package string table tycho"):gmatch("%S+") do
  libraries[name] = true
end

local function is_library(name)
  return libraries[tostring(name):match("^[^.]*")]
end

local function is_users(fn)
  local info = debug.getinfo(fn, "S")
  return info.what ~= "C" and not check.is_own_source(info.source)
end

---@param value any
---@param name string
function Reach:visit(value, name)
  local kind = type(value)
  if (kind == "table" or kind == "function" or kind == "userdata") and not self.seen[value] then
    self.seen[value] = true
    self.queue[#self.queue + 1] = { value, name }
  end
end

function Reach:add_field(holder, key, name)
  local value = rawget(holder, key)
  add(self.fields, holder, key, value, name)
  self:visit(value, name)
end

-- Tycho's functions look after their own state, but may hold the user's, as a custom operator does.
function Reach:open_own_function(fn, name)
  for i = 1, debug.getinfo(fn, "u").nups do
    local _, value = getupvalue(fn, i)
    local is_definition = type(value) == "table" and not self.seen[value] and size_of(value, 8) <= 8
    for _, item in next, is_definition and value or { value } do
      if type(item) == "function" and is_users(item) then
        self:visit(item, name)
      end
    end
  end
end

function Reach:open_function(fn)
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = getupvalue(fn, i)
    add(self.upvalues, fn, i, value, name)
    self:visit(value, name)
  end
  local globals, names, strings = getfenv(fn), list_names(fn, {}, {})
  for name in pairs(names) do
    self:add_field(globals, name, name)
    if globals ~= _G and rawget(globals, name) == nil then
      self:add_field(_G, name, name)
    end
  end
  -- Any of its strings may be the name in `_G.name` or `require("name")`.
  for name in pairs(strings) do
    if names._G then
      self:add_field(_G, name, name)
    end
    if names.require and not is_library(name) then
      self:add_field(package.loaded, name, name)
    end
  end
end

function Reach:open_tensor(x, name)
  self.tensors[#self.tensors + 1] = x
  if not native.is_freed(x) and x.requires_grad and x.is_leaf then
    self:add_field(recording.gradient_hooks, x, "the hooks of " .. name)
  end
end

local function path(name, key)
  if type(key) == "string" then
    return name .. "." .. key
  end
  return ("%s[%s]"):format(name, type(key) == "number" and key or "...")
end

function Reach:open_module(module, names, name)
  for _, key in ipairs(names) do
    self:add_field(module, key, path(name, key))
  end
  add(self.fields, names, #names + 1, nil, "the fields of " .. name)
  if #module > 0 or module.append then
    add(self.fields, module, #module + 1, nil, path(name, #module + 1))
  end
  if not names._hooks then
    self:add_field(module, "_hooks", "the hooks of " .. name)
  end
end

-- Whether a class has methods, and all of them are Tycho's.
local function is_own_class(class)
  local has_methods = false
  for _, value in next, class do
    if type(value) == "function" and is_users(value) then
      return false
    end
    has_methods = has_methods or type(value) == "function"
  end
  return has_methods
end

function Reach:open_table(t, name)
  local names, size = field_names(t), size_of(t, LARGEST_TABLE)
  if Reach.compiled[t] then
    return self:visit(t.fn, name)
  elseif
    recording.self_guarded[t]
    or recording.self_guarded[getmetatable(t)]
    or (not names and size > LARGEST_TABLE)
  then
    return
  end
  local is_class = rawget(t, "__index") ~= nil
  if names then
    self:open_module(t, names, name)
  elseif not (is_class and is_own_class(t)) then
    add(self.sizes, t, nil, size, name)
  end
  for key, value in next, t do
    local is_listed = names and (type(key) == "string" and names[key] ~= nil or key == "_hooks")
    local is_own_method = is_class and type(value) == "function" and not is_users(value)
    if not is_listed and not is_own_method then
      self:add_field(t, key, path(name, key))
      self:visit(key, "a key of " .. name)
    end
  end
  self:visit(getmetatable(t), name)
end

local function mark_libraries(seen)
  for name, module in pairs(package.loaded) do
    if type(module) == "table" and is_library(name) then
      seen[module] = true
    end
  end
  local nn = package.loaded["tycho.nn"]
  seen[nn and rawget(nn, "functional") or seen] = true
end

---@param fn any The function, or a module.
---@param arguments tycho.compile.Outline
---@param tensors tycho.Tensor[] Those among the arguments.
---@return tycho.compile.Reach
function Reach.new(fn, arguments, tensors)
  local self = setmetatable({ tensors = {}, seen = {}, queue = {} }, Reach)
  self.fields, self.upvalues, self.sizes = new_places(), new_places(), new_places()
  mark_libraries(self.seen)
  self:visit(fn, "model")
  outline.each_whole(arguments, function(value)
    self:visit(value, "argument")
  end)
  for _, x in ipairs(tensors) do
    if x.requires_grad and x.is_leaf then -- the function gets these themselves
      self:visit(x, "argument")
    end
  end
  for _, entry in ipairs(self.queue) do
    local value, name = entry[1], entry[2]
    if self.fields.count + self.upvalues.count > MOST_PLACES then
      break
    elseif check.is_tensor(value) then
      self:open_tensor(value, name)
    elseif type(value) == "table" then
      self:open_table(value, name)
    elseif type(value) == "function" and is_users(value) then
      self:open_function(value)
    elseif type(value) == "function" and debug.getinfo(value, "S").what ~= "C" then
      self:open_own_function(value, name)
    end
  end
  self.queue = nil
  return self
end

local function read_upvalue(fn, number)
  local _, value = getupvalue(fn, number)
  return value
end

local function first_change(places, read, from)
  local holder, key, value = places.holder, places.key, places.value
  for i = from, places.count do
    local now = read(holder[i], key[i])
    if not rawequal(now, value[i]) and not same(now, value[i]) then
      return i, now
    end
  end
end

local function read_size(t)
  return size_of(t, LARGEST_TABLE)
end

local function describe_change(places, i, now)
  local before = places.value[i]
  if
    type(before) == type(now) and (check.is_tensor(now) or type(now) == "table" or type(now) == "function")
  then
    return ("%s is another %s"):format(places.name[i], check.is_tensor(now) and "tensor" or type(now))
  end
  return ("%s changed from %s to %s"):format(places.name[i], check.describe(before), check.describe(now))
end

---@return boolean
function Reach:is_unchanged()
  return not (
    first_change(self.fields, rawget, 1)
    or first_change(self.upvalues, read_upvalue, 1)
    or first_change(self.sizes, read_size, 1)
  )
end

---The first thing that has changed, in words.
---@return string?
function Reach:change()
  for places, read in pairs({ [self.upvalues] = read_upvalue, [self.fields] = rawget }) do
    local i, now = first_change(places, read, 1)
    if i then
      return describe_change(places, i, now)
    end
  end
  local i = first_change(self.sizes, read_size, 1)
  return i and ("the table %s has other entries"):format(self.sizes.name[i])
end

local is_plain = { number = true, string = true, boolean = true, cdata = true }

local function keep_if(places, wanted)
  local kept = new_places()
  for i = 1, places.count do
    if wanted(places.holder[i], places.key[i]) then
      add(kept, places.holder[i], places.key[i], places.value[i], places.name[i])
    end
  end
  return kept
end

-- A list that gains only plain values is a log: a side effect. One that gains tensors may be state of the step.
function Reach:release_logs()
  local logs = {}
  for i = 1, self.sizes.count do
    local t, size = self.sizes.holder[i], self.sizes.value[i]
    logs[t] = #t > size and #t == read_size(t) or nil
    for position = size + 1, logs[t] and #t or 0 do
      logs[t] = logs[t] and is_plain[type(t[position])]
    end
  end
  local function is_state(holder)
    return not logs[holder]
  end
  self.sizes, self.fields = keep_if(self.sizes, is_state), keep_if(self.fields, is_state)
end

---Call after the function has run. Returns, in words, a plain value that it changed itself.
---@return string?
function Reach:settle()
  self:release_logs()
  self.tensors, self.seen = nil, nil
  for places, read in pairs({ [self.upvalues] = read_upvalue, [self.fields] = rawget }) do
    local i, now = first_change(places, read, 1)
    while i and not is_plain[type(places.value[i])] do
      i, now = first_change(places, read, i + 1)
    end
    if i then
      return describe_change(places, i, now)
    end
  end
end

---Puts `new` wherever the function can reach `old`.
---@param old any
---@param new any
function Reach:substitute(old, new)
  for i = 1, self.upvalues.count do
    if rawequal(read_upvalue(self.upvalues.holder[i], self.upvalues.key[i]), old) then
      debug.setupvalue(self.upvalues.holder[i], self.upvalues.key[i], new)
    end
  end
  for i = 1, self.fields.count do
    if rawequal(rawget(self.fields.holder[i], self.fields.key[i]), old) then
      rawset(self.fields.holder[i], self.fields.key[i], new)
    end
  end
end

return Reach
