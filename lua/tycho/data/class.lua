---Makes a class: calling it makes an object and runs `init` on it.
---@param parent? table
---@return any
return function(parent)
  local class = {}
  class.__index = class
  return setmetatable(class, {
    __index = parent,
    __call = function(_, ...)
      local object = setmetatable({}, class)
      object:init(...)
      return object
    end,
  })
end
