---Classes: calling one makes an object and runs `init` on it. The noun, which is inherited, is as for `methods.of`.
---
---LuaJIT's `#` ignores a table's metatable, and would give 0. So an object with a `size` method is a userdata in
---front of the table of its fields.
local check = require("tycho.check")
local methods = require("tycho.support.methods")

---@class tycho.support.class
---@overload fun(parent?: table|function, noun?: string): any
local class = {}

local function length(object)
  return object:size()
end

---The table of an object's fields, or nil for any other value.
---@param value any
---@return table?
function class.fields(value)
  local metatable = type(value) == "userdata" and debug.getmetatable(value)
  return metatable and rawget(metatable, "__len") == length and metatable.__index or nil
end

---Makes a `newproxy(true)` stand for a table of fields.
---@param proxy userdata
---@param fields table Its metatable is the class.
---@return any proxy
function class.bind(proxy, fields)
  local metatable, own = debug.getmetatable(proxy), getmetatable(fields)
  metatable.__index, metatable.__newindex, metatable.__len, metatable.__metatable =
    fields, fields, length, own
  metatable.__call, metatable.__tostring = own.__call, own.__tostring
  return proxy
end

local function new_object(self, ...)
  if not self.init then
    check.fail("this class is only a base for others; a data set needs size() and get(i)")
  end
  local object = setmetatable({}, self)
  object = self.size and class.bind(newproxy(true), object) or object
  object:init(...)
  return object
end

local function new_class(_, parent, noun)
  local own = { __noun = noun }
  own.__index = own
  return setmetatable(own, { __index = parent, __newindex = methods.define, __call = new_object })
end

setmetatable(class --[[@as table]], { __call = new_class })

return class
