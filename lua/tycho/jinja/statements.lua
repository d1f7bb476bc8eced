---Runs a template's nodes. Each adds its text to `output`, and gives "break" or "continue" to leave a loop's body.
local Loop = require("tycho.jinja.loop")
local expressions = require("tycho.jinja.expressions")
local limits = require("tycho.jinja.limits")
local values = require("tycho.jinja.values")

local evaluate = expressions.evaluate

local statements = {}

---@type table<string, fun(node: table, scope: table, output: string[]): string?>
local rules = {}

local function inner_scope(parent)
  limits.spend(4)
  return { variables = {}, parent = parent }
end

local function run(nodes, scope, output)
  limits.enter()
  for _, node in ipairs(nodes) do
    limits.line = node.line
    limits.spend(1)
    local jump = rules[node.type](node, scope, output)
    if jump then
      return limits.leave(jump)
    end
  end
  limits.leave()
end

---The text of some nodes, whose assignments stay among them.
---@param nodes table[]
---@param scope table
---@return string
function statements.render(nodes, scope)
  local output = {}
  run(nodes, inner_scope(scope), output)
  return limits.join(output)
end

local function filtered_body(node, scope)
  local value = statements.render(node.body, scope)
  for _, filter in ipairs(node.filters or {}) do
    value = values.plain(expressions.apply(filter, value, scope))
  end
  return value
end

local function assign(target, value, scope)
  limits.spend(1)
  if target.type == "name" then
    scope.variables[target.name] = value
  elseif target.type == "attribute" then
    local owner = evaluate({ type = "name", name = target.owner }, scope)
    if values.kind(owner) ~= "namespace" then
      values.refuse(owner, "cannot be changed; only a namespace can")
    end
    values.put(owner, target.name, values.plain(value))
  else
    local items = values.iterate(values.plain(value))
    if #items ~= #target.items then
      limits.fail("%d values cannot be unpacked into %d names", #items, #target.items)
    end
    for i, part in ipairs(target.items) do
      assign(part, items[i], scope)
    end
  end
end

function rules.text(node, _, output)
  output[#output + 1] = node.text
end

function rules.print(node, scope, output)
  output[#output + 1] = values.text(evaluate(node.value, scope))
end

function rules.filter(node, scope, output)
  output[#output + 1] = values.text(filtered_body(node, scope))
end
rules.generation = rules.filter

rules["if"] = function(node, scope, output)
  for _, branch in ipairs(node) do
    limits.line = branch.line
    if values.is_true(evaluate(branch.test, scope)) then
      return run(branch.body, scope, output)
    end
  end
  return node.otherwise and run(node.otherwise, scope, output)
end

rules["for"] = function(node, scope, output)
  local function scope_with(item)
    local inner = inner_scope(scope)
    assign(node.target, item, inner)
    return inner
  end
  local loop = Loop.new(values.iterate(evaluate(node.source, scope)), node.test and function(item)
    return values.is_true(evaluate(node.test, scope_with(item)))
  end)
  local completed = false -- in Jinja, a pass that jumps does not keep the else from running
  while loop:at(loop.position + 1) ~= nil do
    loop.position = loop.position + 1
    local inner = scope_with(loop:at(loop.position))
    inner.variables.loop = loop
    local jump = run(node.body, inner, output)
    if jump == "break" then
      break
    end
    completed = completed or not jump
  end
  return node.otherwise and not completed and run(node.otherwise, inner_scope(scope), output) or nil
end

rules["break"] = function(node)
  return node.type
end
rules.continue = rules["break"]

function rules.set(node, scope)
  if node.value then
    assign(node.target, expressions.evaluate_markup(node.value, scope), scope)
  else
    assign(node.target, filtered_body(node, scope), scope)
  end
end

function rules.with(node, scope, output)
  local inner = inner_scope(scope)
  for _, binding in ipairs(node.bindings) do
    assign(binding[1], evaluate(binding[2], scope), inner)
  end
  return run(node.body, inner, output)
end

local function macro_of(node, scope)
  return values.callable(function(arguments, named)
    local inner, line, surplus = inner_scope(scope), limits.line, values.dict()
    local variables = inner.variables
    limits.spend(8 + #node.parameters + #arguments)
    for i, parameter in ipairs(node.parameters) do
      local value = arguments[i]
      if value == nil then
        value = named.items[parameter.name]
      end
      if value == nil and parameter.default then
        value = evaluate(parameter.default, inner)
      end
      variables[parameter.name] = value == nil and values.undefined(parameter.name) or value
    end
    for _, name in ipairs(named.keys) do
      if variables[name] == nil and name ~= "caller" then
        values.put(surplus, name, named.items[name])
      end
    end
    local rest = values.list(table.move(arguments, #node.parameters + 1, #arguments, 1, {}), "tuple")
    inner.parent =
      { variables = { varargs = rest, kwargs = surplus, caller = named.items.caller }, parent = scope }
    local text = statements.render(node.body, inner)
    limits.line = line
    return text
  end)
end

function rules.macro(node, scope)
  scope.variables[node.name] = macro_of(node, scope)
end

function rules.call(node, scope, output)
  if node.call.type ~= "call" then
    limits.fail("{%% call %%} needs a call")
  end
  output[#output + 1] = values.text(expressions.call(node.call, scope, macro_of(node, scope)))
end

return statements
