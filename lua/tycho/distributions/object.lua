---Classes whose objects compute some fields when they are read: `mean` is the result of the method `_mean`.
---Nothing is kept, so a field always follows the present values of the parameters, and their tape.
local check = require("tycho.check")
local class = require("tycho.support.class")

local object = {}

---@param parent? table
---@param name string
---@param noun? string
---@return any class
function object.class(parent, name, noun)
  check.type("extend: name", name, "string")
  local own = class(parent, noun)
  own.class_name = name
  local of_objects = { __metatable = own, __call = own.__call }
  function of_objects.__index(self, key)
    local found = own[key]
    if found == nil and own._computed[key] then
      local compute = own["_" .. key] or check.fail("%s has no %s", name, key)
      return compute(self)
    end
    return found
  end
  function of_objects.__tostring(self)
    return self:_describe()
  end
  getmetatable(own).__call = function(_, ...)
    local self = setmetatable({}, of_objects)
    self:init(...)
    return self
  end
  return own
end

---@generic T
---@param original T
---@return T
function object.copy(original)
  local copy = {}
  for key, value in pairs(original) do
    copy[key] = value
  end
  return setmetatable(copy, debug.getmetatable(original))
end

---Whether a value is an object of a class with this noun.
---@param value any
---@param noun string
---@return boolean
function object.is(value, noun)
  return type(value) == "table" and value.__noun == noun and not rawget(value, "class_name")
end

---Whether a value is an object of that class, or of one that extends it.
---@param value any
---@param wanted table
---@return boolean
function object.is_a(value, wanted)
  return object.distance(value, wanted) < math.huge
end

---How many times the object's class extends `wanted`: infinite if it does not.
---@param value any
---@param wanted table
---@return number
function object.distance(value, wanted)
  local own, steps = getmetatable(value), 0
  while type(own) == "table" and own ~= wanted do
    own, steps = (getmetatable(own) or {}).__index, steps + 1
  end
  return own == wanted and steps or math.huge
end

return object
