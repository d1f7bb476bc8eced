---Makes a class: calling it makes an object and runs `init` on it.
---@param parent? table
---@return any
return function(parent)
  local class = {}
  class.__index = class
  return setmetatable(class, {
    __index = parent,
    __call = function(_, ...)
      if not class.init then
        require("tycho.check").fail(
          "this class is only a base for others; a data set needs size() and get(i)"
        )
      end
      local object = setmetatable({}, class)
      object:init(...)
      return object
    end,
  })
end
