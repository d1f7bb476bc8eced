---Settings that take one number for all spatial dimensions, or a list with one for each.
local check = require("tycho.check")

local spatial = {}

---@param name string
---@param value any
---@param dims integer
---@param least integer
---@return integer[]
function spatial.list(name, value, dims, least)
  local is_list = type(value) == "table"
  if is_list then
    check.list(name, value)
  end
  check.that(not is_list or #value == dims, name, ("a number or a list of %d"):format(dims), value)
  local check_entry, list = least == 0 and check.natural or check.positive_integer, {}
  for d = 1, dims do
    list[d] = is_list and value[d] or value
    check_entry(name, list[d])
  end
  return list
end

---"3" if all entries are 3, else "3x5".
---@param value number|string|number[]
---@return string
function spatial.format(value)
  if type(value) ~= "table" then
    return tostring(value)
  end
  for _, entry in ipairs(value) do
    if entry ~= value[1] then
      return table.concat(value, "x")
    end
  end
  return tostring(value[1])
end

---The fields of `layer` that `names` lists, as in "stride 2, padding 1". "name=text" is left out when it reads so.
---@param layer table
---@param names string
---@return string
function spatial.describe(layer, names)
  local parts = {}
  for name, usual in names:gmatch("([%w_]+)=?(%S*)") do
    if layer[name] ~= nil and spatial.format(layer[name]) ~= usual then
      parts[#parts + 1] = name .. " " .. spatial.format(layer[name])
    end
  end
  return table.concat(parts, ", ")
end

return spatial
