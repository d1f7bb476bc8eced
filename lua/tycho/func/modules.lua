---Modules as functions of their parameters.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local pack = require("tycho.support.pack")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

---@class tycho.func
local func = {}

---What is to stand for each of the module's tensors. One that has several names is replaced under all.
---@param members tycho.nn.Member[]
---@param tensors any
---@return table<tycho.Tensor, tycho.Tensor>
local function replacements(members, tensors)
  local own, replaced = {}, {}
  for _, member in ipairs(members) do
    own[member.name] = member.kind ~= "module" and member.value or nil
  end
  check.that(check.is_plain_table(tensors), "functional_call: tensors", "a table of tensors by name", tensors)
  for _, group in ipairs(check.is_plain_table(tensors[1]) and tensors or { tensors }) do
    check.type("functional_call: each table of tensors", group, "table")
    for name, x in pairs(group) do
      if not own[name] then
        check.fail("functional_call: the module has no parameter or buffer called %s", check.describe(name))
      end
      check.tensor("functional_call: " .. name, x)
      if replaced[own[name]] and not rawequal(replaced[own[name]], x) then
        check.fail(
          "functional_call: got two tensors for %s, which is tied to another name or given twice",
          name
        )
      end
      replaced[own[name]] = x
    end
  end
  return replaced
end
jit.off(replacements) -- Debian 12's LuaJIT can miscompile `next`

local function restore(swapped, ...)
  for _, member in ipairs(swapped) do
    tree.substitute(member, member.value)
  end
  return errors.pass(...)
end

---Calls the module with other tensors in place of the parameters and buffers that they name. `tensors` may also be a
---list of such tables. If the module's first argument is a list, that is unpacked, as PyTorch's tuple is.
---
---    ty.func.functional_call(nn.Linear(3, 1), { weight = ty.ones(1, 3) }, ty.randn(3))
---@param module tycho.nn.Module
---@param tensors table
---@param ... any The module's arguments.
---@return any ...
function func.functional_call(module, tensors, ...)
  local members, args, swapped = tree.all(module), pack(...), {}
  local replaced = replacements(members, tensors)
  if check.is_plain_table(args[1]) and args[1][1] ~= nil then
    local count = table.maxn(args[1])
    args = { n = count + args.n - 1, unpack(args[1], 1, count) }
    for i = count + 1, args.n do
      args[i] = select(i - count + 1, ...)
    end
  end
  for _, member in ipairs(members) do
    if replaced[member.value] then
      swapped[#swapped + 1] = member
      tree.substitute(member, replaced[member.value])
    end
  end
  return restore(swapped, errors.catch(module, unpack(args, 1, args.n)))
end

---@param modules tycho.nn.Module[]
---@param kind string
---@return table<string, tycho.Tensor>
local function stacked(modules, kind)
  local first, columns, result = tree.distinct(tree.all(modules[1]), kind), {}, {}
  for number, module in ipairs(modules) do
    local members = tree.distinct(tree.all(module), kind)
    for i = 1, math.max(#first, #members) do
      if not (first[i] and members[i] and first[i].name == members[i].name) then
        check.fail("stack_module_state: modules 1 and %d differ at %s", number, (first[i] or members[i]).name)
      end
      columns[i] = columns[i] or {}
      columns[i][number] = members[i].value:detach()
    end
  end
  for i, member in ipairs(first) do
    result[member.name] = ty.stack(columns[i]):requires_grad_(member.value.requires_grad)
  end
  return result
end

---The parameters and the buffers of like modules, by name, each stacked along a new first dimension. With `vmap` of
---`functional_call` they run as one ensemble.
---
---    local parameters, buffers = ty.func.stack_module_state({ nn.Linear(3, 1), nn.Linear(3, 1) })
---@param modules tycho.nn.Module[]
---@return table<string, tycho.Tensor> parameters
---@return table<string, tycho.Tensor> buffers
function func.stack_module_state(modules, ...)
  check.no_more("stack_module_state", ...)
  check.that(
    type(modules) == "table" and modules[1],
    "stack_module_state: modules",
    "a list of modules",
    modules
  )
  return stacked(modules, "parameter"), stacked(modules, "buffer")
end

return func
