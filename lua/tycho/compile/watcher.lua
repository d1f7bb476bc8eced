---Watches a function's Lua while it is recorded, and makes guards of all that it reads and did not make.
---
---An object is *known* if it was there before the call: the function, an argument, or a value in something opened.
---When the code first gets hold of a known object it is *opened*: its contents are noted, and so become known.
---A watch may be resumed for the next call while all that it knows is as it was, which spares each new shape most of this.
---`lua/binding/watching.c` calls `enter`, `touch`, `touch_string`, `call_c` and `read_whole`.
local Guards = require("tycho.compile.guards")
local bytecode = require("tycho.support.bytecode")
local check = require("tycho.check")
local ffi = require("ffi")
local libraries = require("tycho.compile.libraries")
local native = require("tycho.native")
local pack = require("tycho.support.pack")
local recording = require("tycho.recording")

local core, is_tensor, self_guarded = native.recordings, check.is_tensor, recording.self_guarded

jit.off(true, true) -- see guards.lua

local WEAK_KEYS = { __mode = "k" }
local MOST_ENTRIES = 100000 -- checking more would take longer than running the function's Lua

-- The answers of watching.c.
local OPENED, NOTED, READS_TABLES, OWN_LUA, USERS_LUA = 1, 2, 3, 4, 5

---A table as it was when it was opened.
---@class tycho.compile.Snapshot
---@field holder table
---@field keys any[]
---@field values table<any, any> By key.
---@field is_held_by_user? boolean

---@class tycho.compile.Watcher
---@field recording userdata
---@field guards tycho.compile.Guards Those that are not made from the snapshots.
---@field finished? tycho.compile.Guards All of them.
---@field has_learnt boolean Whether this call has read what `finished` does not cover.
---@field has_hooks_guard table<tycho.Tensor, true>
---@field tensors tycho.Tensor[] Those that this call has opened.
---@field parent table<any, any> What holds each known object, or false.
---@field key table<any, any> Its key there, or its name.
---@field is_internal table<any, true> Tables within a self-guarded object.
---@field opened table<any, tycho.compile.Snapshot|true>
---@field snapshots tycho.compile.Snapshot[]
---@field self_guarded tycho.compile.Snapshot[]
---@field entries integer
---@field is_users table<function, boolean> Of each Lua function that has run.
---@field newcomers? function[] In a resumed watch, those that had not run before: mostly the call's own closures.
---@field nested table<any, true> The prototypes whose closures may have been made during the call.
---@field strings table<string, true> Those that the code has held: no other can have been a key.
---@field users_strings table<string, true>
---@field cause? string Why guards will not do.
---@field verdict? boolean|string
local Watcher = {}
Watcher.__index = Watcher

local is_object = { table = true, userdata = true, cdata = true, thread = true, ["function"] = true }

-- Of FFI data, these alone cannot change.
local function is_number(value)
  return ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) or ffi.istype("complex", value)
end

---Makes an object known.
---@param value any
---@param parent any
---@param key any
function Watcher:discover(value, parent, key)
  if not is_object[type(value)] or self.parent[value] ~= nil then
    return
  end
  local is_internal = parent and (self_guarded[parent] or self.is_internal[parent])
  if is_internal and type(value) == "table" and not self_guarded[value] then
    if not check.is_plain_table(value) then
      return -- a part of its machinery
    end
    self.is_internal[value] = true
  end
  self.parent[value], self.key[value] = parent, key
end

function Watcher:name_of(value)
  local parent = self.parent[value]
  return parent and Guards.path(self.guards.names[parent], self.key[value]) or self.key[value]
end

function Watcher:give_up(format, value)
  self.cause = self.cause or format:format(self.parent[value] ~= nil and self:name_of(value) or value)
end

function Watcher:touch_string(text, is_users)
  self.has_learnt, self.strings[text] = self.has_learnt or not self.strings[text], true
  if is_users and not self.users_strings[text] then
    self.has_learnt, self.users_strings[text] = true, true
    for _, snapshot in ipairs(self.self_guarded) do
      self:discover(snapshot.values[text], snapshot.holder, text)
    end
  end
  return NOTED
end

-- ---- Opening ----

function Watcher:add_guard(kind, holder, key, value)
  self.has_learnt = true
  self.guards:add(self.guards[kind], holder, key, value)
end

function Watcher:add_field(holder, key, holder_name)
  local value, names = rawget(holder, key), self.guards.names
  names[holder] = names[holder] or holder_name
  self:add_guard("fields", holder, key, value)
  self:discover(value, holder, key)
  return value
end

function Watcher:open_metatable(value)
  local metatable, name = debug.getmetatable(value), self.guards.names[value]
  self:add_guard("metatables", value, nil, getmetatable(value))
  -- Lua reads these with no register in between.
  for _, t in
    ipairs(
      metatable and { metatable, rawget(metatable, "__index") or false, rawget(metatable, "__newindex") }
        or {}
    )
  do
    if type(t) == "table" then
      self:discover(t, false, name)
      self:touch(t, true)
    end
  end
end

-- A member that loaded on first use would look like a change made by the function.
function Watcher:load_named_members(t)
  for _, names in ipairs(rawget(debug.getmetatable(t) or {}, "lazy") or {}) do
    for name in pairs(self.users_strings) do
      local _ = names[name] and t[name]
    end
  end
end

function Watcher:open_table(t)
  local keys, values = {}, {}
  self:load_named_members(t)
  for key, value in next, t do
    if self.entries + #keys == MOST_ENTRIES then
      return self:give_up(("it reads %%s, and so tables of over %d entries in all"):format(MOST_ENTRIES), t)
    end
    keys[#keys + 1], values[key] = key, value
  end
  local snapshot = { holder = t, keys = keys, values = values }
  self.opened[t], self.snapshots[#self.snapshots + 1], self.entries = snapshot, snapshot, self.entries + #keys
  self.self_guarded[#self.self_guarded + 1] = self_guarded[t] and snapshot
  for _, key in ipairs(keys) do
    local is_hidden = self_guarded[t] and not self.users_strings[key]
      or rawequal(t, package.loaded) and tostring(key):find("^tycho%.")
    if not is_hidden then
      self:discover(values[key], t, key)
      self:discover(key, t, false)
    end
  end
  self:open_metatable(t)
end

function Watcher:open_tensor(x)
  self.tensors[#self.tensors + 1] = x
  if native.is_freed(x) then
    return
  end
  core.watch(self.recording, x)
  if x.requires_grad and x.is_leaf and not self.has_hooks_guard[x] then
    self.has_hooks_guard[x] = true
    self:touch(self:add_field(recording.gradient_hooks, x, "the hooks of a gradient"), false)
  end
end

function Watcher:open(value)
  local kind = type(value)
  self.opened[value] = true
  if is_tensor(value) then
    return self:open_tensor(value)
  end
  self.guards.names[value] = self:name_of(value)
  if kind == "table" then
    self:open_table(value)
  elseif kind == "userdata" then -- its metamethods are judged when they are called
    self:open_metatable(value)
  elseif kind == "thread" then
    self:give_up("it uses the coroutine %s", value)
  elseif not is_number(value) then
    self:give_up("it uses the FFI data %s", value)
  end
end

function Watcher:open_function(fn, names)
  local environment = getfenv(fn)
  self:add_guard("upvalues", fn, 0, environment)
  for i = 1, debug.getinfo(fn, "u").nups do
    local name, value = debug.getupvalue(fn, i)
    self:add_guard("upvalues", fn, i, value)
    self:discover(value, false, name)
  end
  local is_new = not self.guards.names[environment]
  for name in pairs(names.globals) do
    self:add_field(environment, name, "")
  end
  if is_new and next(names.globals) then
    self:open_metatable(environment)
  end
end

-- ---- What the hook reports ----

---A Lua function runs.
---@param fn function
---@return integer
function Watcher:enter(fn)
  if self.is_users[fn] == nil then
    local names, is_users = bytecode.names(fn), not check.is_own_source(debug.getinfo(fn, "S").source)
    self.is_users[fn] = is_users
    table.insert(self.newcomers or {}, fn)
    for text in pairs(names.strings) do
      self:touch_string(text, is_users)
    end
    -- Tycho's functions declare what they depend on, through tycho.recording.
    if is_users and (self.parent[fn] ~= nil or not self.nested[bytecode.prototype(fn)]) then
      self:open_function(fn, names)
    elseif not is_users and self.parent[fn] ~= nil and not libraries.namespaces[self.parent[fn]] then
      for i in pairs(names.assigned) do -- it may be an iterator
        self:add_guard("upvalues", fn, i, (select(2, debug.getupvalue(fn, i))))
      end
    end
    for prototype in pairs(is_users and names.nested or {}) do
      self.nested[prototype] = true
    end
    if libraries.volatile[fn] then
      self:give_up("it calls %s", libraries.volatile[fn])
    end
  end
  return self.is_users[fn] and USERS_LUA or OWN_LUA
end

---A value is in a register.
---@param value any
---@param is_users boolean Whose function runs.
---@return integer?
function Watcher:touch(value, is_users)
  if type(value) == "string" then
    return self:touch_string(value, is_users)
  end
  local is_new = value ~= nil and self.parent[value] ~= nil and not self.opened[value] and not self.cause
  if is_new and type(value) ~= "function" then
    self:open(value)
  end
  local snapshot = value ~= nil and self.opened[value]
  if is_users and type(snapshot) == "table" and not snapshot.is_held_by_user then
    self.has_learnt, snapshot.is_held_by_user = true, true
  end
  return is_new and OPENED or snapshot and NOTED or nil
end

---A C function is called.
---@param fn function
---@param is_users boolean Whose function calls it.
---@return integer?
function Watcher:call_c(fn, is_users)
  local impure_name = libraries.standard[fn]
  if (impure_name == nil and libraries.is_native(fn)) or fn == string.gsub then
    return READS_TABLES
  elseif impure_name and is_users then
    self:give_up("it calls %s", impure_name)
  elseif impure_name == nil and self.parent[fn] ~= nil then
    self:give_up("it calls the C function %s", fn)
  elseif fn == require and is_users then
    self:discover(package.loaded, false, "package.loaded")
    return self:touch(package.loaded, true)
  end
  return impure_name ~= nil and NOTED or nil
end

---A C function was passed this table, and may read all of it.
---@param t table
---@return integer?
function Watcher:read_whole(t)
  local queue, queued, before = { t }, { [t] = true }, #self.snapshots
  local known = self.parent
  for _, holder in ipairs(queue) do
    self:touch(holder, false)
    for key, value in next, self.cause and {} or holder do
      if type(key) ~= "number" then
        self:touch(key, false)
      end
      if type(value) == "table" and not queued[value] then
        queue[#queue + 1], queued[value] = value, true
      elseif type(value) == "string" or type(value) ~= "table" and known[value] ~= nil then
        self:touch(value, false)
      end
    end
  end
  return #self.snapshots > before and OPENED or nil
end

-- ---- Beginning and end ----

---@param core_recording userdata
---@param fn any The function, or a module.
---@return tycho.compile.Watcher
function Watcher.new(core_recording, fn)
  local self = setmetatable({ recording = core_recording, guards = Guards.new(), entries = 0 }, Watcher)
  for name in
    ([[parent key is_internal opened snapshots self_guarded is_users nested strings users_strings tensors
    has_hooks_guard]]):gmatch("%S+")
  do
    self[name] = {}
  end
  for namespace, name in pairs(libraries.ever_present) do
    self:discover(namespace, false, name)
    self:touch(namespace, false)
  end
  self:discover(fn, false, "model")
  self:touch(fn, false)
  return self
end

-- Plain values may have changed where no guard covers them, as an optimiser's do.
local function refresh(snapshot)
  local values, count = snapshot.values, 0
  for key, value in next, snapshot.holder do
    local was = values[key]
    if not rawequal(value, was) and (was == nil or is_object[type(value)] or is_object[type(was)]) then
      return false
    end
    values[key], count = value, count + 1
  end
  return count == #snapshot.keys
end

---Goes on with a finished watch, unless that would miss something.
---@param core_recording userdata
---@param arguments any[] The objects that the function is handed as they are.
---@return boolean
function Watcher:resume(core_recording, arguments)
  local is_as_before = assert(self.finished):hold()
  for _, value in ipairs(arguments) do
    is_as_before = is_as_before and (self.parent[value] ~= nil or not is_object[type(value)])
  end
  for _, snapshot in ipairs(self.snapshots) do
    is_as_before = is_as_before and refresh(snapshot)
  end
  for _, x in ipairs(self.tensors) do -- each recording guards its own
    self.opened[x] = nil
  end
  self.recording, self.tensors, self.verdict, self.has_learnt = core_recording, {}, nil, false
  self.newcomers = {}
  setmetatable(self.is_users, nil)
  return is_as_before
end

---Calls `fn` as `pcall` does, and watches it.
---@param fn any
---@param ... any
---@return { n: integer, [integer]: any }
function Watcher:call(fn, ...)
  local is_jit_on = jit.status()
  jit.off()
  jit.flush() -- compiled traces call no hooks
  local outcome = pack(core.call_watched(self, fn, ...))
  if is_jit_on then
    jit.on()
  end
  if self.verdict ~= true then
    self:give_up("it could not be watched: %s", tostring(self.verdict or "a debugger has the hook"))
  end
  return outcome
end

function Watcher:guard_by_name(guards, snapshot)
  local t = snapshot.holder
  for text in pairs(snapshot.is_held_by_user and self.users_strings or {}) do
    guards:add(guards.fields, t, text, snapshot.values[text])
  end
  for _, key in ipairs(self_guarded[t] and {} or snapshot.keys) do
    if self.strings[key] and not (snapshot.is_held_by_user and self.users_strings[key]) then
      guards:add(guards.fields, t, key, snapshot.values[key])
    end
  end
end

function Watcher:guard_whole(guards, snapshot)
  local t = snapshot.holder
  for _, key in ipairs(snapshot.keys) do
    if type(key) ~= "string" or self.strings[key] or key:sub(1, 2) == "__" then
      guards:add(guards.fields, t, key, snapshot.values[key])
    else
      guards:add(guards.unread, t, key)
    end
  end
  guards:add(guards.sizes, t, nil, #snapshot.keys)
end

function Watcher:make_guards()
  local guards = self.guards:copy()
  for _, snapshot in ipairs(self.snapshots) do
    if self_guarded[snapshot.holder] or libraries.namespaces[snapshot.holder] then
      self:guard_by_name(guards, snapshot)
    else
      self:guard_whole(guards, snapshot)
    end
  end
  return guards
end

-- Self-guarded objects use their tensors unwatched, and must not be handed another call's argument for them.
local function note_held(t, arguments, objects, depth)
  for key, value in next, t do
    if arguments[key] or arguments[value] then
      objects[arguments[key] and key or value] = true
    elseif depth > 1 and type(value) == "table" and not getmetatable(value) then
      note_held(value, arguments, objects, depth - 1)
    end
  end
end

---The guards; or nil, and why there can be none.
---@param arguments table<tycho.Tensor, true>
---@return tycho.compile.Guards?
---@return string? cause
function Watcher:finish(arguments)
  if self.cause then
    return nil, self.cause
  end
  local guards = not self.has_learnt and self.finished or self:make_guards()
  for value in pairs(self.guards.objects) do
    guards.objects[value] = true
  end
  for t in pairs(self_guarded) do
    note_held(t, arguments, guards.objects, 3)
  end
  if not guards:hold() then
    return nil, "inside the function, " .. (guards:change() or "a value changed")
  end
  -- One that keeps learning would guard more and more of what later calls do not read.
  self.finished = not (self.finished and self.has_learnt) and guards or nil
  -- The call's closures must not keep its tensors, and only a full collection clears a weak table of them.
  for _, fn in ipairs(self.newcomers or {}) do
    self.is_users[fn] = nil
  end
  self.newcomers = nil
  setmetatable(self.is_users, WEAK_KEYS)
  return guards
end

return Watcher
