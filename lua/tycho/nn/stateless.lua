---Makes the classes of layers that only call a function with their settings.
local check = require("tycho.check")
local Module = require("tycho.nn.module")

local stateless = {}

local function show(value)
  return type(value) == "table" and "{" .. table.concat(value, ", ") .. "}" or check.describe(value)
end

---A layer whose arguments become its fields, and tensors among them its buffers. `inplace` is accepted where
---PyTorch has it, and changes nothing: `ty.compile` is what saves the memory.
---@param name string
---@param signature string As for `check.signature`.
---@param defaults table<string, any>
---@param forward fun(self: table, ...: any): ...
---@param validate? fun(args: table, owner: string)
---@return tycho.nn.Module
function stateless.layer(name, signature, defaults, forward, validate)
  local class, owner = Module:extend(name), "nn." .. name
  local read = check.signature(owner, signature, defaults)
  class.forward = forward

  function class:init(...)
    if check.is_tensor((select(signature:find("^weight") and 2 or 1, ...))) then
      check.fail("%s: build the layer first and then call it, as in %s()(x)", owner, owner)
    end
    local args = read(...)
    for key, default in pairs(defaults) do
      check.type(("%s: %s"):format(owner, key), args[key], type(default))
    end
    check.type(owner .. ": inplace", args.inplace or false, "boolean")
    if validate then
      validate(args, owner)
    end
    for key in signature:gmatch("[%w_]+") do
      if check.is_tensor(args[key]) then
        self:register_buffer(key, args[key])
      elseif key ~= "inplace" then
        self[key] = args[key]
      end
    end
  end

  function class:extra_repr()
    local parts = {}
    for key in signature:gmatch("[%w_]+") do
      if self[key] ~= nil and self[key] ~= defaults[key] then
        parts[#parts + 1] = key .. " = " .. show(self[key])
      end
    end
    return table.concat(parts, ", ")
  end

  return class
end

return stateless
