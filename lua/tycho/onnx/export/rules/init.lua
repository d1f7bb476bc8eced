---How each of Tycho's operators is written in ONNX's. A rule gets the call's arguments by name, with symbols for
---tensors and dimensions from 0, then the shape and dtype of each result. It returns a symbol for each result,
---which is cast afterwards if need be. NAME_ uses the rule of NAME.
---@type table<string, fun(a: table, ...: { shape: integer[], dtype: string }): ...>
local rules = {}

for _, family in ipairs({ "elementwise", "layers", "reductions", "sequences", "shapes" }) do
  for name, rule in pairs(require("tycho.onnx.export.rules." .. family)) do
    rules[name] = rule
  end
end

return rules
