local check = require("tycho.check")

local function visit(value, fn, made)
  local is_tensor = check.is_tensor(value)
  if not is_tensor and type(value) ~= "table" then
    return value
  elseif not made[value] then
    made[value] = is_tensor and fn(value) or {}
    if not is_tensor then
      for key, item in pairs(value) do
        made[value][key] = visit(item, fn, made)
      end
      setmetatable(made[value], debug.getmetatable(value))
    end
  end
  return made[value]
end

---A copy of nested tables in which each tensor is replaced by `fn` of it. What was shared stays shared.
---@param value any
---@param fn fun(x: tycho.Tensor): tycho.Tensor
---@return any
return function(value, fn)
  return visit(value, fn, {})
end
