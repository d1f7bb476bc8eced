---Python's pickle, protocols 2 to 5, as data. A pickle is a program for a stack machine; this machine builds
---containers, and leaves every name that the program wants to import or call to its host. Nothing is run.
---
---Lists, tuples and sets become lists, and dictionaries tables. `None` is `pickle.NONE`.
local check = require("tycho.check")

local pickle = {}

---@class tycho.files.PickleObject Anything but a container; containers have no metatable.
---@field call? fun(...: any): any What calling it gives.
---@field set_state? fun(state: any)

local Object = {}

---@generic T: table
---@param fields T
---@return T
function pickle.object(fields)
  return setmetatable(fields, Object)
end

---@param value any
---@return boolean
function pickle.is_object(value)
  return getmetatable(value) == Object
end

---@param value any
---@return boolean
function pickle.is_container(value)
  return type(value) == "table" and not getmetatable(value)
end

pickle.NONE = pickle.object({})

---@class tycho.files.PickleHost
---@field import fun(name: string): tycho.files.PickleObject Given "module.name".
---@field resolve fun(id: any): any Given a persistent id.

local MAX_LINE = 1000
local MAX_ARGUMENTS = 100

local Machine = {}
Machine.__index = Machine

function Machine:expect(ok, what)
  self.source:expect(ok, "its pickle has %s at byte %d", what, self.at)
end

function Machine:skip(length)
  self.source:check_range(self.at, length)
  self.at = self.at + length
  return self.at - length
end

function Machine:unsigned(width)
  return self.source:unsigned(self:skip(width), width)
end

function Machine:string(length)
  return self.source:string(self:skip(length), length)
end

function Machine:line()
  local start = self.at
  while self:unsigned(1) ~= 10 do
    self:expect(self.at - start < MAX_LINE, "an endless name")
  end
  return self.source:string(start, self.at - start - 1)
end

function Machine:push(value)
  self.stack[#self.stack + 1] = value
end

function Machine:top()
  self:expect(#self.stack > 0, "an empty stack")
  return self.stack[#self.stack]
end

function Machine:pop()
  self:top()
  return table.remove(self.stack)
end

function Machine:pop_list(count)
  local list = {}
  for i = count, 1, -1 do
    list[i] = self:pop()
  end
  return list
end

function Machine:pop_to_mark()
  local items = self.stack
  self:expect(#self.outer > 0, "no mark")
  self.stack = table.remove(self.outer)
  return items
end

function Machine:container()
  self:expect(pickle.is_container(self:top()), "items for something that is no container")
  return self:top()
end

function Machine:append(items)
  local list = self:container()
  for _, item in ipairs(items) do
    list[#list + 1] = item
  end
end

function Machine:set(items)
  local dictionary = self:container()
  self:expect(#items % 2 == 0, "a key without a value")
  for i = 1, #items, 2 do
    self:expect(items[i] == items[i], "NaN as a key")
    dictionary[items[i]] = items[i + 1]
  end
end

---Two's complement of any length; beyond 64 bits, the nearest float.
function Machine:long(length)
  if length <= 8 then
    return self.source:signed(self:skip(length), length)
  end
  local digits = self:string(length)
  local value = digits:byte(-1) >= 128 and -1 or 0
  for i = length, 1, -1 do
    value = value * 256 + digits:byte(i)
  end
  return value
end

function Machine:call()
  local arguments, callee = self:pop(), self:pop()
  self:expect(pickle.is_object(callee) and callee.call, "a call of something that cannot be called")
  self:expect(pickle.is_container(arguments) and #arguments <= MAX_ARGUMENTS, "a call without arguments")
  self:push(callee.call(unpack(arguments)))
end

---By opcode; each has the name that Python's pickletools gives it beside it.
---@type table<string, fun(machine: any)>
local steps = {}

local function pushing(opcode, make)
  steps[opcode] = function(machine)
    machine:push(make(machine))
  end
end

for opcode, value in pairs({ N = pickle.NONE, ["\136"] = true, ["\137"] = false }) do
  pushing(opcode, function()
    return value
  end)
end
for opcode, width in pairs({ K = 1, M = 2 }) do -- BININT1, BININT2
  pushing(opcode, function(machine)
    return machine:unsigned(width)
  end)
end
for opcode, width in pairs({ ["\138"] = 1, ["\139"] = 4 }) do -- LONG1, LONG4
  pushing(opcode, function(machine)
    return machine:long(machine:unsigned(width))
  end)
end
for width, opcodes in pairs({ [1] = "UC\140", [4] = "TBX", [8] = "\141\142\150" }) do -- text and bytes
  for opcode in opcodes:gmatch(".") do
    pushing(opcode, function(machine)
      return machine:string(machine:unsigned(width))
    end)
  end
end
for count, opcodes in pairs({ [0] = ")]}\143", "\133", "\134", "\135" }) do -- EMPTY_*, TUPLE1 to TUPLE3
  for opcode in opcodes:gmatch(".") do
    pushing(opcode, function(machine)
      return machine:pop_list(count)
    end)
  end
end
for opcode in ("tl\145"):gmatch(".") do -- TUPLE, LIST, FROZENSET
  pushing(opcode, Machine.pop_to_mark)
end
for opcode, width in pairs({ h = 1, j = 4 }) do -- BINGET, LONG_BINGET
  pushing(opcode, function(machine)
    local value = machine.memo[machine:unsigned(width)]
    machine:expect(not rawequal(value, nil), "a reference to nothing")
    return value
  end)
end
for opcode, width in pairs({ q = 1, r = 4, ["\148"] = 0 }) do -- BINPUT, LONG_BINPUT, MEMOIZE
  steps[opcode] = function(machine)
    machine.memo[width > 0 and machine:unsigned(width) or machine.remembered] = machine:top()
    machine.remembered = machine.remembered + 1
  end
end

pushing("J", function(machine) -- BININT
  return machine:long(4)
end)
pushing("I", function(machine) -- INT, which Python 2 writes for numbers beyond 32 bits
  local value = tonumber(machine:line())
  machine:expect(value, "a number that cannot be read")
  return value
end)
pushing("G", function(machine) -- BINFLOAT
  return machine.source:double(machine:skip(8), true)
end)
pushing("c", function(machine) -- GLOBAL
  return machine.host.import(machine:line() .. "." .. machine:line())
end)
pushing("\147", function(machine) -- STACK_GLOBAL
  local name, module = machine:pop(), machine:pop()
  machine:expect(
    type(name) == "string" and type(module) == "string" and #name + #module < MAX_LINE,
    "no name"
  )
  return machine.host.import(module .. "." .. name)
end)
pushing("Q", function(machine) -- BINPERSID
  return machine.host.resolve(machine:pop())
end)

steps["("] = function(machine) -- MARK
  machine.outer[#machine.outer + 1], machine.stack = machine.stack, {}
end
steps["0"], steps["1"] = Machine.pop, Machine.pop_to_mark -- POP, POP_MARK
steps["R"], steps["\129"] = Machine.call, Machine.call -- REDUCE, NEWOBJ

steps["\128"] = function(machine) -- PROTO
  machine:skip(1)
end
steps["\149"] = function(machine) -- FRAME
  machine:skip(8)
end
steps["a"] = function(machine) -- APPEND
  machine:append(machine:pop_list(1))
end
steps["e"] = function(machine) -- APPENDS
  machine:append(machine:pop_to_mark())
end
steps["\144"] = steps["e"] -- ADDITEMS
steps["s"] = function(machine) -- SETITEM
  machine:set(machine:pop_list(2))
end
steps["u"] = function(machine) -- SETITEMS
  machine:set(machine:pop_to_mark())
end
steps["b"] = function(machine) -- BUILD; a container's attributes, such as a state's _metadata, are dropped
  local state, target = machine:pop(), machine:top()
  if pickle.is_object(target) and target.set_state then
    target.set_state(state)
  end
end

---Reads the pickle at `offset`.
---@param source tycho.files.Source
---@param offset integer
---@param host tycho.files.PickleHost
---@return any value
---@return integer offset Of what follows.
function pickle.read(source, offset, host)
  local machine =
    { source = source, at = offset, host = host, stack = {}, outer = {}, memo = {}, remembered = 0 }
  setmetatable(machine, Machine)
  while true do
    local opcode = machine:string(1)
    if opcode == "." then
      return machine:pop(), machine.at
    elseif not steps[opcode] then
      source:fail("damaged or unsupported: its pickle has the opcode %s", check.describe(opcode:byte()))
    end
    steps[opcode](machine)
  end
end

return pickle
