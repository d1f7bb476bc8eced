---Finds the names that a Lua function's code holds.
local util = require("jit.util") --[[@as table<string, function>]]

local bytecode = {}

---Each set covers the functions defined inside too.
---@class tycho.CodeNames
---@field globals table<string, true> Those that it reads or assigns to.
---@field strings table<string, true> Its string constants, which include the names of the fields that it uses.
---@field assigned table<integer, true> The numbers of the upvalues that its own code assigns to.
---@field nested table<any, true> The prototypes of the functions defined inside.

local function opcode_of(statement)
  local fn = assert(loadstring("local u return function(v) " .. statement .. " end"))()
  return util.funcbc(fn, 1) % 256
end

local names_a_global = { [opcode_of("return g")] = true, [opcode_of("g = v")] = true }
local assigns_an_upvalue = {}
for _, value in ipairs({ "v", "''", "0.5", "nil" }) do
  assigns_an_upvalue[opcode_of("u = " .. value)] = true
end

local function collect(code, names)
  local info = util.funcinfo(code)
  for position = 1, info.bytecodes - 1 do
    local instruction = util.funcbc(code, position)
    if names_a_global[instruction % 256] then
      names.globals[util.funck(code, -1 - math.floor(instruction / 65536) % 65536)] = true
    elseif assigns_an_upvalue[instruction % 256] and type(code) == "function" then
      names.assigned[1 + math.floor(instruction / 256) % 256] = true
    end
  end
  for number = 1, info.gcconsts do
    local constant = util.funck(code, -number)
    if type(constant) == "proto" then
      names.nested[constant] = true
      collect(constant, names)
    elseif type(constant) == "string" then
      names.strings[constant] = true
    end
  end
  return names
end

---What all closures made from the same code share.
---@param fn function A Lua function.
---@return any
function bytecode.prototype(fn)
  return util.funcinfo(fn).proto
end

local scanned = setmetatable({}, { __mode = "k" })

---@param fn function A Lua function.
---@return tycho.CodeNames
function bytecode.names(fn)
  local prototype = bytecode.prototype(fn)
  scanned[prototype] = scanned[prototype]
    or collect(fn, { globals = {}, strings = {}, assigned = {}, nested = {} })
  return scanned[prototype]
end

return bytecode
