-- Arguments that a function does not expect. Each is made afresh, since a call may change or free it.
local ffi = require("ffi")
local ty = require("tycho")

local odd = {}

local function constant(value)
  return function()
    return value
  end
end

local function cyclic()
  local list = {}
  list[1], list.self = list, list
  return list
end

local function freed()
  local x = ty.ones(2)
  x:free()
  return x
end

-- Lua expressions, so that a report can show the call.
local sources = [[
nil; true; false; 0; 1; 2; 3; -1; -2; -0.0; 0.5; 9; 2^31; -2^31; 2^32 + 1; 2^53; 2^62; 2^63; -2^63; 1e300; 1/0
-1/0; 0/0; 0x7FFFFFFFFFFFFFFFLL; ""; "x"; "%s%n"; "a\0b"; ("y"):rep(5000); "cpu"; "cuda:99"; "float16"; "int8"
"bool"; "none"; {}; {0}; {1}; {2, 3}; {-1}; {-1, -1}; {1, 1}; {0, 0}; {2^31, 2^31, 2^31}; {2^62}; {2^62, 2^62}
{-2^63}; {0/0}; {0.5}; {1, 1, 1, 1, 1, 1, 1, 1, 1}; {1, nil, 3}; {{}}; {{1}, {1, 2}}; {"x"}; {true}; {x = 1}
{1, x = 1}; cyclic(); print; coroutine.create(print); io.stdout; ffi.new("int[2]"); ffi.typeof("int")
ty.Generator(); freed(); ty.tensor(1); ty.tensor(0/0); ty.tensor(1):long(); ty.ones(0); ty.ones(1); ty.ones(3)
ty.ones(3, 0); ty.ones(0, 3):long(); ty.ones(2, 3); ty.ones(3, 2):t():double(); ty.ones(1):expand(2, 3)
ty.ones(2, 3, 4); ty.ones(1, 2, 0, 2); ty.ones(2, 3, 4, 5); ty.ones(1, 1, 1, 1, 1, 1, 1, 1); ty.ones(3):long()
ty.zeros(2, 3):long(); ty.full({3}, 2^62):long(); -ty.full({2, 2}, 2^63):long(); ty.ones(2, 3):bool()
ty.ones(3):byte(); ty.ones(2, 3):half(); ty.ones(2, 3):requires_grad_(); ty.ones(3):requires_grad_() * 2
ty.empty(0, 2^31, 2^20); {ty.ones(2), ty.ones(3, 1):long()}; {ty.ones(2):requires_grad_()}; {ty.ones(2), 1}
ty.nn.Linear(3, 2)
]]

local scope = setmetatable({ ty = ty, ffi = ffi, cyclic = cyclic, freed = freed }, { __index = _G })

-- A list of { source, make }.
odd.all = {}
for source in sources:gmatch("%s*([^;\n]+)") do
  local make = setfenv(assert(loadstring("return " .. source)), scope)
  odd.all[#odd.all + 1] = { source = source, make = make }
end

-- Of no use to any function.
odd.useless = { source = "coroutine.create(print)", make = constant(coroutine.create(print)) }

return odd
