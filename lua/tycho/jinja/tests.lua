---Jinja's tests, as in `x is defined`, by name.
local builtin = require("tycho.jinja.builtin")
local operators = require("tycho.jinja.operators")
local strings = require("tycho.jinja.strings")
local values = require("tycho.jinja.values")

local tests = {}

for name, kinds in pairs({
  undefined = "undefined",
  none = "none",
  boolean = "boolean",
  integer = "number",
  float = "float",
  number = "number float boolean",
  string = "string",
  mapping = "dict",
  callable = "function loop undefined",
  sequence = "string list tuple dict undefined",
  iterable = "string list tuple dict undefined generator loop",
}) do
  tests[name] = builtin("", function(value)
    return kinds:find(values.kind(value), 1, true) ~= nil
  end)
end

tests.defined = builtin("", function(value)
  return values.kind(value) ~= "undefined"
end)

for _, truth in ipairs({ true, false }) do
  tests[tostring(truth)] = builtin("", function(value)
    return value == truth
  end)
end

for name, rest in pairs({ even = 0, odd = 1 }) do
  tests[name] = builtin("", function(value)
    return values.equal(operators["%"](value, 2), rest)
  end)
end

tests.divisibleby = builtin("num", function(value, divisor)
  return values.equal(operators["%"](value, divisor), 0)
end)

for name, other in pairs({ lower = "upper", upper = "lower" }) do
  tests[name] = builtin("", function(value)
    local text = values.text(value)
    return text == strings[name](text) and text ~= strings[other](text)
  end)
end

tests.sameas = builtin("other", rawequal)

for symbol, names in pairs({
  ["=="] = "== eq equalto",
  ["!="] = "!= ne",
  ["<"] = "< lt lessthan",
  ["<="] = "<= le",
  [">"] = "> gt greaterthan",
  [">="] = ">= ge",
  ["in"] = "in",
}) do
  for name in names:gmatch("%S+") do
    tests[name] = builtin("other", operators[symbol])
  end
end

return tests
