---The names that the REPL starts with.
local check = require("tycho.check")
local text = require("tycho.support.text")
local ty = require("tycho")

---Calls `fn`, waits for the GPU, prints the time taken and returns `fn`'s results.
---
---    time(function() return x:matmul(x) end)
---@param fn function
---@param ... any Passed to `fn`.
---@return any ...
local function time(fn, ...)
  check.that(type(fn) == "function" or type(fn) == "table", "time: fn", "a function or a module", fn)
  local timer = ty.timer()
  local function finish(...)
    print("took " .. tostring(timer))
    return ...
  end
  return finish(fn(...))
end

---A row of `who` for a tensor or a module.
---@param value any
---@return string? kind
---@return tycho.Tensor[] tensors
local function tensors_of(value)
  if ty.is_tensor(value) then
    return check.describe(value), { value }
  elseif not ty.nn.Module.is_module(value) then
    return nil, {}
  end
  local tensors = value:parameters()
  for _, buffer in value:named_buffers() do
    tensors[#tensors + 1] = buffer
  end
  return tostring(value):match("^[%w_]*"), tensors
end

---@param variables table<string, any>
---@return string[][]
local function rows_of(variables)
  local rows = {}
  for name, value in pairs(variables) do
    local ok, kind, tensors = pcall(tensors_of, value) -- a freed tensor answers nothing
    if ok and kind then
      local bytes = 0
      for _, x in ipairs(tensors) do
        bytes = bytes + x:numel() * x:element_size()
      end
      rows[#rows + 1] =
        { tostring(name), kind, tensors[1] and tensors[1].device or "", text.bytes(bytes), bytes = bytes }
    end
  end
  table.sort(rows, function(a, b)
    return a.bytes > b.bytes or a.bytes == b.bytes and a[1] < b[1]
  end)
  return rows
end

---@param scope tycho.repl.Scope
return function(scope)
  ---Lists the tensors and modules that variables hold, largest first, and the memory in use on their devices.
  ---
  ---    who()
  local function who()
    local rows, shown = rows_of(scope:variables()), { [""] = true }
    print(#rows > 0 and text.columns(rows, "lllr") or "no variable holds a tensor or a module")
    collectgarbage()
    for _, row in ipairs(rows) do
      local device = row[3]
      if not shown[device] then
        shown[device] = true
        local stats = ty.memory_stats(device)
        print(("%s: %s live, %s cached"):format(device, text.bytes(stats.live), text.bytes(stats.cached)))
      end
    end
  end

  local globals = { ty = ty, nn = ty.nn, optim = ty.optim, data = ty.data, F = ty.nn.functional }
  globals.help, globals.time, globals.who = ty.help, time, who
  for name, value in pairs(globals) do
    rawset(_G, name, value)
  end
end
