---Makes each method of Tycho's classes say so when it is called with a dot, and so without its object.
local check = require("tycho.check")

local methods = {}

---The function that each checked method stands for.
---@type table<function, function>
methods.bodies = setmetatable({}, { __mode = "k" })

---Shows the call as it should have been, with as many parameters as it had arguments.
local function fail(noun, name, body, count)
  local parameters = {}
  for i = 1, count do
    parameters[i] = debug.getlocal(body, i + 1)
  end
  check.fail("a method needs a colon, as in %s:%s(%s)", noun, name, table.concat(parameters, ", "))
end

---The `__newindex` of a class. An object is known by its fields, so a user's wrapper that inherits them counts too.
---@param class table
---@param name any
---@param body any
function methods.define(class, name, body)
  local is_checked = type(body) == "function"
    and not methods.bodies[body]
    and type(name) == "string"
    and name ~= "init"
    and name:sub(1, 2) ~= "__"
    and debug.getlocal(body, 1) == "self"
    and check.is_own_source(debug.getinfo(body, "S").source)
  local noun = is_checked and class.__noun
  if not noun then
    rawset(class, name, body)
    return
  end
  local function method(self, ...)
    local kind = type(self)
    if kind ~= "table" and kind ~= "userdata" or self.__noun ~= noun or not self[name] then
      fail(noun, name, body, rawequal(self, nil) and 0 or 1 + select("#", ...))
    end
    return body(self, ...)
  end
  methods.bodies[method] = body
  rawset(class, name, method)
end

---An empty table for the methods of a class.
---@param noun string What messages call its objects, as in "timer:stop()".
---@return any
function methods.of(noun)
  return setmetatable({ __noun = noun }, { __newindex = methods.define })
end

return methods
