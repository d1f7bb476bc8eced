---Declares the functions that templates can call, with Python's rules for arguments.
local limits = require("tycho.jinja.limits")
local values = require("tycho.jinja.values")

---Makes `run` callable as `(arguments, named, subject)`, where the subject is what a method or filter applies to.
---In the signature, "name?" is optional, "name:kind" must be of that kind, and "name:flag" becomes a boolean.
---None is as good as absent for an optional argument that has a kind.
---@param signature string Such as "old:string new:string count:number?".
---@param run fun(subject: any, ...: any): any
---@return fun(arguments: any[], named: table, subject: any): any
return function(signature, run)
  local parameters, positions = {}, {}
  for name, kind, optional in signature:gmatch("([%w_]+):?(%a*)(%??)") do
    parameters[#parameters + 1] = { name = name, kind = kind, optional = optional ~= "" }
    positions[name] = #parameters
  end
  return function(arguments, named, subject)
    limits.spend(4)
    if #arguments > #parameters then
      limits.fail("a call has %d arguments, and takes at most %d", #arguments, #parameters)
    end
    local bound = { unpack(arguments) }
    for _, name in ipairs(named.keys) do
      if not positions[name] or bound[positions[name]] ~= nil then
        limits.fail('the argument "%s" is unknown or given twice', name)
      end
      bound[positions[name]] = named.items[name]
    end
    for i, parameter in ipairs(parameters) do
      if bound[i] == nil and not parameter.optional then
        limits.fail('the argument "%s" is missing', parameter.name)
      elseif parameter.optional and bound[i] == values.none and parameter.kind ~= "" then
        bound[i] = nil
      elseif parameter.kind == "flag" then
        bound[i] = bound[i] ~= nil and values.is_true(bound[i])
      elseif bound[i] ~= nil and parameter.kind ~= "" and values.kind(bound[i]) ~= parameter.kind then
        values.refuse(bound[i], ('cannot be the argument "%s"'):format(parameter.name))
      end
    end
    return run(subject, unpack(bound, 1, #parameters))
  end
end
