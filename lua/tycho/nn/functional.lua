---Layers as functions: the operator table's functional rows, and a few functions written in Lua.
local native = require("tycho.native")

---@class tycho.nn.functional
---@field [string] function
local functional = {}

for _, row in ipairs(native.operator_rows()) do
  if row.functional or row.everywhere then
    functional[row.name] = native.operators[row.name]
  end
end

return functional
