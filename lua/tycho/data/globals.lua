---Finds the global variables that a function reads, from its bytecode.
local bit = require("bit")
local inspect = require("jit.util") --[[@as table<string, function>]]

local function opcode(instruction)
  return bit.band(instruction, 0xff)
end

local READ_GLOBAL = opcode(inspect.funcbc(function()
  return math
end, 1))

local function collect(fn, names)
  local facts = inspect.funcinfo(fn)
  for pc = 1, facts.bytecodes - 1 do
    local instruction = inspect.funcbc(fn, pc)
    if opcode(instruction) == READ_GLOBAL then
      names[inspect.funck(fn, -bit.rshift(instruction, 16) - 1)] = true
    end
  end
  for index = 1, facts.children and facts.gcconsts or 0 do
    local constant = inspect.funck(fn, -index)
    if type(constant) == "proto" then
      collect(constant, names)
    end
  end
  return names
end

---@param fn function A Lua function. Those defined inside it count too.
---@return table<string, true>
return function(fn)
  return collect(fn, {})
end
