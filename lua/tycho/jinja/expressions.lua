---Evaluates expressions. A scope is `{ variables, parent }`.
local filters = require("tycho.jinja.filters")
local limits = require("tycho.jinja.limits")
local members = require("tycho.jinja.members")
local operators = require("tycho.jinja.operators")
local strings = require("tycho.jinja.strings")
local tests = require("tycho.jinja.tests")
local values = require("tycho.jinja.values")

local expressions = {}

---@type table<string, fun(node: table, scope: table): any>
local rules = {}

---As `evaluate`, but markup stays markup.
---@param node table
---@param scope table
---@return any
function expressions.evaluate_markup(node, scope)
  limits.enter()
  return limits.leave(rules[node.type](node, scope))
end
local evaluate_markup = expressions.evaluate_markup

---@param node table
---@param scope table
---@return any
function expressions.evaluate(node, scope)
  return values.plain(evaluate_markup(node, scope))
end
local evaluate = expressions.evaluate

local function evaluate_arguments(nodes, scope)
  local arguments, named = {}, values.dict()
  limits.spend(4)
  for _, argument in ipairs(nodes) do
    local value = evaluate(argument[1], scope)
    if argument.name then
      values.put(named, argument.name, value)
    elseif argument.spread == "**" then
      for _, pair in ipairs(values.pairs(value)) do
        values.put(named, values.text(pair[1]), pair[2])
      end
    else
      for _, item in ipairs(argument.spread and values.iterate(value) or { value }) do
        arguments[#arguments + 1] = item
      end
    end
  end
  return arguments, named
end

---Applies a filter or a test to a value.
---@param node table
---@param subject any
---@param scope table
---@return any
function expressions.apply(node, subject, scope)
  local run = (node.type == "test" and tests or filters)[node.name]
    or limits.fail("the %s '%s' is not supported", node.type, node.name:sub(1, 60))
  local arguments, named = evaluate_arguments(node.arguments, scope)
  return run(arguments, named, subject)
end

---@param node table
---@param scope table
---@param caller? table The body of a `call` block.
---@return any
function expressions.call(node, scope, caller)
  local callee = evaluate(node.subject, scope)
  if values.kind(callee) ~= "function" then
    values.refuse(callee, "cannot be called")
  end
  local arguments, named = evaluate_arguments(node.arguments, scope)
  if caller then
    values.put(named, "caller", caller)
  end
  return callee.run(arguments, named)
end
rules.call = expressions.call

function rules.constant(node)
  return node.value
end

function rules.name(node, scope)
  repeat
    local value = scope.variables[node.name]
    if value ~= nil then
      return value
    end
    limits.spend(0.1)
    scope = scope.parent
  until not scope
  return values.undefined(node.name)
end

function rules.list(node, scope)
  local items = {}
  for i, item in ipairs(node.items) do
    items[i] = evaluate(item, scope)
  end
  return values.list(items, node.type)
end
rules.tuple = rules.list

function rules.dict(node, scope)
  local dict = values.dict()
  for i = 1, #node.items, 2 do
    values.put(dict, evaluate(node.items[i], scope), evaluate(node.items[i + 1], scope))
  end
  return dict
end

function rules.attribute(node, scope)
  return members.attribute(evaluate(node.subject, scope), node.name)
end

function rules.item(node, scope)
  return members.item(evaluate(node.subject, scope), evaluate(node.key, scope))
end

function rules.slice(node, scope)
  local function part(name)
    return node[name] and evaluate(node[name], scope) or nil
  end
  return operators.slice(evaluate(node.subject, scope), part("start"), part("stop"), part("step"))
end

function rules.filter(node, scope)
  return expressions.apply(node, evaluate(node.subject, scope), scope)
end

function rules.test(node, scope)
  return rules.filter(node, scope) == not node.negated
end

function rules.condition(node, scope)
  local chosen = values.is_true(evaluate(node.test, scope)) and node.subject or node.otherwise
  if not chosen then
    return values.undefined("an if without else")
  end
  return evaluate_markup(chosen, scope)
end

rules["or"] = function(node, scope)
  local left = evaluate(node.left, scope)
  if values.is_true(left) == (node.type == "or") then
    return left
  end
  return evaluate(node.right, scope)
end
rules["and"] = rules["or"]

rules["not"] = function(node, scope)
  return not values.is_true(evaluate(node.operand, scope))
end

function rules.unary(node, scope)
  local operand = evaluate(node.operand, scope)
  if not values.number(operand) then
    values.refuse(operand, "takes no sign")
  end
  return operators["*"](operand, node.operator == "-" and -1 or 1)
end

function rules.binary(node, scope)
  return operators[node.operator](evaluate(node.left, scope), evaluate(node.right, scope))
end

---Jinja escapes the text that is added to markup, and models were trained on what came of that.
function rules.add(node, scope)
  local left, right = evaluate_markup(node.left, scope), evaluate_markup(node.right, scope)
  if values.kind(left) ~= "markup" and values.kind(right) ~= "markup" then
    return operators["+"](left, right)
  end
  local function escaped(side)
    return type(side) == "string" and strings.escape_html(side) or values.plain(side)
  end
  return { kind = "markup", text = operators["+"](escaped(left), escaped(right)) }
end

function rules.compare(node, scope)
  local left = evaluate(node.first, scope)
  for _, link in ipairs(node) do
    local right = evaluate(link.operand, scope)
    if not operators[link.operator](left, right) then
      return false
    end
    left = right
  end
  return true
end

return expressions
