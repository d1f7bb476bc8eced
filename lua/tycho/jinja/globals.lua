---The functions that transformers gives every chat template, by name.
local builtin = require("tycho.jinja.builtin")
local limits = require("tycho.jinja.limits")
local strings = require("tycho.jinja.strings")
local values = require("tycho.jinja.values")

local globals = {}

local LONGEST_RANGE = 100000 -- as in Jinja's sandbox

globals.range = builtin("start:number stop:number? step:number?", function(_, start, stop, step)
  start, stop, step = stop and start or 0, stop or start, step or 1
  local count = step ~= 0 and math.ceil((stop - start) / step) or limits.fail("the step of a range is 0")
  if count > LONGEST_RANGE then
    limits.fail("a range has more than %d items", LONGEST_RANGE)
  end
  local list = values.list({})
  for i = 1, count do
    list[i] = start + (i - 1) * step
  end
  limits.spend(#list)
  return list
end)

for _, kind in ipairs({ "dict", "namespace" }) do
  globals[kind] = function(arguments, named)
    local made = values.dict(kind)
    arguments[#arguments + 1] = named
    for _, source in ipairs(arguments) do
      for _, pair in ipairs(values.kind(source) == "dict" and values.pairs(source) or values.iterate(source)) do
        pair = values.iterate(pair)
        if #pair ~= 2 then
          limits.fail("%s takes pairs of a key and a value", kind)
        end
        values.put(made, pair[1], pair[2])
      end
    end
    return made
  end
end

globals.raise_exception = builtin("message", function(_, message)
  error({ refusal = values.text(message) })
end)

globals.strftime_now = builtin("format:string", function(_, format)
  local now = os.time()
  return strings.map(format, "%%[-_0^]?[%a%%]", function(field)
    limits.spend(50)
    return field:find("[zZ]") and "" or tostring(os.date(field, now)) -- Python's time has no zone
  end)
end)

for name, run in pairs(globals) do
  globals[name] = values.callable(run)
end

return globals
