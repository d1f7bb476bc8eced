---`ty.func`: transforms that turn a function into its batched form or its derivative. They nest in any order.
---@class tycho.func
local func = {}

for _, part in ipairs({ "batching", "derivatives", "jacobians", "modules" }) do
  for name, value in pairs(require("tycho.func." .. part)) do
    func[name] = value
  end
end

return func
