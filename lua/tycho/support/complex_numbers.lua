---Arithmetic for LuaJIT's complex numbers, which have literals such as `2i` but no operators. With it, `1 + 2i` is a
---number and `1i * x` a tensor.
local check = require("tycho.check")
local ffi = require("ffi")
local operators = require("tycho.native").operators

local Complex = ffi.typeof("complex")

local function parts(value)
  if ffi.istype(Complex, value) then
    return value.re, value.im
  end
  return type(value) ~= "string" and tonumber(value) or nil, 0
end

local function operator(name, of_parts)
  return function(x, y)
    if check.is_tensor(y) then
      return operators[name](x, y)
    end
    local a, ai = parts(x)
    local b, bi = parts(y)
    if not (a and b) then
      check.fail("cannot do arithmetic on a complex number and %s", check.describe(a and y or x))
    end
    return Complex(of_parts(a, ai, b, bi))
  end
end

local metatable = {
  __add = operator("add", function(a, ai, b, bi)
    return a + b, ai + bi
  end),
  __sub = operator("sub", function(a, ai, b, bi)
    return a - b, ai - bi
  end),
  __mul = operator("mul", function(a, ai, b, bi)
    return a * b - ai * bi, a * bi + ai * b
  end),
  __div = operator("div", function(a, ai, b, bi)
    local top = math.max(math.abs(b), math.abs(bi)) -- so that the squares neither overflow nor vanish
    local u, v = b / top, bi / top
    return (a * u + ai * v) / (b * u + bi * v), (ai * u - a * v) / (b * u + bi * v)
  end),
  __pow = operator("pow", function(a, ai, b, bi)
    local size, angle = math.sqrt(a * a + ai * ai), math.atan2(ai, a)
    local length, turn = size ^ b * math.exp(-bi * angle), b * angle + (bi == 0 and 0 or bi * math.log(size))
    return length * math.cos(turn), length * math.sin(turn)
  end),
  __unm = function(z)
    return Complex(-z.re, -z.im)
  end,
  __eq = function(x, y)
    local a, ai = parts(x)
    local b, bi = parts(y)
    return a == b and ai == bi
  end,
}

-- A type gets its metatable once. One that the host or another library gave it stays.
pcall(ffi.metatype, Complex, metatable)
