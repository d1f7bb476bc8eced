---Functions that run around a module's forward pass. They live in its field `_hooks`, while it has any.
local check = require("tycho.check")
local pack = require("tycho.support.pack")
local ty = require("tycho")

local hooks = {}

---@class tycho.nn.HookHandle
---@field remove fun()

---Lists are replaced, never changed, so that a running hook may remove itself.
---@param module tycho.nn.Module
---@param is_unwanted fun(hook: function, entry: table): any
function hooks.remove(module, is_unwanted)
  local list = {}
  for _, entry in ipairs(rawget(module, "_hooks") or {}) do
    list[#list + 1] = not is_unwanted(entry.run, entry) and entry or nil
  end
  rawset(module, "_hooks", list[1] and list)
end

---@param module tycho.nn.Module
---@param kind "before"|"after"|"backward"
---@param fn function
---@return tycho.nn.HookHandle
function hooks.add(module, kind, fn)
  check.type("a hook", fn, "function")
  local entry, list = { kind = kind, run = fn }, { unpack(rawget(module, "_hooks") or {}) }
  list[#list + 1] = entry
  rawset(module, "_hooks", list)
  return {
    remove = function()
      hooks.remove(module, function(_, other)
        return other == entry
      end)
    end,
  }
end

-- A hook's results stand in for the values it was shown, unless it returns nothing.
local function replaced(values, ...)
  return rawequal((...), nil) and values or pack(...)
end

-- Passes the values that need gradients through one node of the tape. `on_grads` sees their gradients in the
-- values' places, and may return others.
local function watch(values, on_grads)
  local places, tensors = {}, {}
  for i = 1, values.n do
    if check.is_tensor(values[i]) and values[i].requires_grad then
      places[#places + 1], tensors[#tensors + 1] = i, values[i]
    end
  end
  if #places == 0 then
    return values, false
  end
  local function spread(list, into)
    for k, place in ipairs(places) do
      into[place] = list[k]
    end
    return into
  end
  local identity = ty.custom_op({
    forward = function()
      local copies = {}
      for k, x in ipairs(tensors) do
        copies[k] = x:clone()
      end
      return unpack(copies)
    end,
    backward = function(_, ...)
      local grads, results = spread({ ... }, {}), {}
      grads = on_grads(grads) or grads
      for k, place in ipairs(places) do
        results[k] = grads[place]
      end
      return unpack(results, 1, #places)
    end,
  })
  local watched = spread({ identity(unpack(tensors)) }, pack(unpack(values, 1, values.n)))
  tensors = {} -- the tape keeps `forward`, which must not keep the activations
  return watched, true
end

local function forward_with_backward_hook(module, hook, forward, inputs)
  local grad_output
  local watched, has_inputs = watch(inputs, function(grad_input)
    return hook(module, grad_input, grad_output)
  end)
  return (
    watch(forward(watched), function(grads)
      grad_output = grads
      if not has_inputs then
        hook(module, {}, grads)
      end
    end)
  )
end

---Runs `module:forward(...)` with its hooks.
---@param module tycho.nn.Module
---@param ... any
---@return any ...
function hooks.run(module, ...)
  local entries, inputs = rawget(module, "_hooks"), pack(...)
  local function forward(values)
    return pack(module:forward(unpack(values, 1, values.n)))
  end
  for _, entry in ipairs(entries) do
    if entry.kind == "before" then
      inputs = replaced(inputs, entry.run(module, { unpack(inputs, 1, inputs.n) }))
    elseif entry.kind == "backward" then
      local inner = forward
      forward = function(values)
        return forward_with_backward_hook(module, entry.run, inner, values)
      end
    end
  end
  local outputs = forward(inputs)
  for _, entry in ipairs(entries) do
    if entry.kind == "after" then
      outputs =
        replaced(outputs, entry.run(module, { unpack(inputs, 1, inputs.n) }, unpack(outputs, 1, outputs.n)))
    end
  end
  return unpack(outputs, 1, outputs.n)
end

return hooks
