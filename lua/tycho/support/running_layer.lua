---Finds the layer whose `forward` is running, so that code below `nn` can name it in a message.
---@class tycho.running_layer
local running_layer = {}

local caller

---@param fn function The function of `nn` that calls `forward`. Its first argument is the layer.
function running_layer.set_caller(fn)
  caller = fn
end

---The layer, if its `forward` is within a few calls of here.
---@return tycho.nn.Module?
function running_layer.find()
  for level = 2, caller and 9 or 0 do
    local frame = debug.getinfo(level, "f")
    if not frame or frame.func == caller then
      return frame and select(2, debug.getlocal(level, 1))
    end
  end
end

return running_layer
