---Saving, loading, moving and copying what a module holds.
local check = require("tycho.check")
local compensation = require("tycho.support.compensation")
local modes = require("tycho.support.modes")
local shards = require("tycho.support.shards")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

local state = {}

---@param module tycho.nn.Module
---@return tycho.nn.Member[]
local function saved_members(module)
  local list, taken = {}, {}
  for _, member in ipairs(tree.all(module)) do
    if member.kind ~= "module" and (tree.fields[member.holder] or {})[member.key] ~= false then
      if taken[member.name] then
        check.fail(
          "two tensors have the key %q in state_dict; rename a field that has a dot or is a number",
          member.name
        )
      end
      list[#list + 1], taken[member.name] = member, true
    end
  end
  return list
end

---@param module tycho.nn.Module
---@return table<string, tycho.Tensor>
function state.collect(module)
  local tensors, gives_parts = {}, modes.current(shards.SAVING)
  for _, member in ipairs(saved_members(module)) do
    local x, part = member.value, shards.part(member.value)
    tensors[member.name] = gives_parts and shards.layout(part) and part or shards.gather(x, x:detach())
  end
  return tensors
end

local function abridge(list, separator)
  local more = #list > 5 and (" and %d more"):format(#list - 5) or ""
  return table.concat(list, separator, 1, math.min(#list, 5)) .. more
end

-- An AveragedModel has these only in half precision, and its state loads into one of any dtype.
local function is_compensation(name)
  return ("." .. tostring(name)):find("%._compensation%.%d+$") ~= nil
end

local function compare(members, tensors)
  local missing, unexpected, misfits, known = {}, {}, {}, {}
  for _, member in ipairs(members) do
    local name, given = member.name, tensors[member.name]
    known[name] = true
    if given == nil then
      -- PyTorch too does without this counter, which older files lack.
      local is_optional = name:find("num_batches_tracked$") or is_compensation(name)
      missing[#missing + 1] = not is_optional and name or nil
    elseif
      not check.is_tensor(given)
      or table.concat(given.shape, ",") ~= table.concat(shards.whole_shape(member.value), ",")
      or given:is_complex() and not member.value:is_complex()
    then
      misfits[#misfits + 1] = ("%s is %s, but the model has %s"):format(
        name,
        check.describe(given),
        check.describe(member.value)
      )
    end
  end
  for name in pairs(tensors) do
    unexpected[#unexpected + 1] = not known[name] and not is_compensation(name) and tostring(name) or nil
  end
  table.sort(unexpected)
  return missing, unexpected, misfits
end

local function copy_into(x, values)
  x:detach():copy_(shards.own_rows(x, values):detach())
end

---@param module tycho.nn.Module
---@param tensors table<string, tycho.Tensor>
---@param strict boolean
---@return { missing_keys: string[], unexpected_keys: string[] }
function state.load(module, tensors, strict)
  local members = saved_members(module)
  local missing, unexpected, misfits = compare(members, tensors)
  local faults = { #misfits > 0 and abridge(misfits, "; ") or nil }
  if strict and #missing + #unexpected > 0 then
    faults[#faults + 1] = #missing > 0 and "missing keys " .. abridge(missing, ", ") or nil
    faults[#faults + 1] = #unexpected > 0 and "unexpected keys " .. abridge(unexpected, ", ") or nil
    faults[#faults + 1] = "{ strict = false } loads the keys that match"
  end
  if #faults > 0 then
    check.fail("load_state_dict: nothing was loaded: %s", table.concat(faults, "; "))
  end
  shards.note_update()
  for _, member in ipairs(members) do
    if tensors[member.name] then
      ty.scope(copy_into, shards.part(member.value), tensors[member.name])
    elseif is_compensation(member.name) then
      member.value:zero_()
    end
  end
  return { missing_keys = missing, unexpected_keys = unexpected }
end

---@param x tycho.Tensor
---@param device? string
---@param dtype? string
local function move(x, device, dtype)
  local moved = x:detach()
  if dtype and x:is_complex() then -- it takes only the precision
    dtype = (dtype == "float64" or dtype == "complex128") and "complex128" or "complex64"
  end
  moved = dtype and check.is_inexact(x) and moved:to(dtype) or moved
  moved = device and moved:to(device) or moved
  if moved.device ~= x.device or moved.dtype ~= x.dtype then
    local grad = x.grad and x.grad:detach():to(moved.dtype):to(moved.device)
    x.grad = nil
    x.data = moved
    x.grad = grad
  end
end

---Changes parameters and buffers in place, so that handles to them, and sharing, survive.
---@param module tycho.nn.Module
---@param device? string
---@param dtype? string For float and complex tensors only.
function state.move(module, device, dtype)
  local members = tree.all(module)
  for _, member in ipairs(members) do
    if member.kind ~= "module" then
      if not member.value.is_leaf then -- a computed tensor that replaced a buffer
        member.value = ty.buffer(member.value)
        member.holder[member.key] = member.value
      end
      local stays_wide = compensation.is_half(dtype) and (member.holder._float32_buffers or {})[member.key]
      move(member.value, device, stays_wide and "float32" or dtype)
    end
  end
  for _, member in ipairs(members) do
    if member.kind == "module" and member.value._after_move then
      member.value:_after_move(dtype)
    end
  end
end

local function copy_tensor(x)
  local copy = x:detach():clone()
  copy = ty.is_parameter(x) and ty.parameter(copy, false) or ty.is_buffer(x) and ty.buffer(copy) or copy
  copy.requires_grad = x.requires_grad
  if shards.of[x] then
    shards.of[x].divide(copy)
  end
  return shards.mark(copy, shards.layout(x))
end

-- A distribution or a transform may hold the module's parameters.
local function is_copied(value)
  local objects = package.loaded["tycho.distributions.object"]
  return check.is_plain_table(value)
    or tree.is_module(value)
    or objects and (objects.is(value, "distribution") or objects.is(value, "transform"))
end

---Copies tensors, modules, distributions and plain tables, each once. Functions and other objects are shared.
---@generic T
---@param value T
---@param copies table
---@return T
local function copy_of(value, copies)
  if copies[value] then
    return copies[value]
  elseif check.is_tensor(value) then
    copies[value] = copy_tensor(value)
    return copies[value]
  elseif tree.compiled_module(value) then
    copies[value] = getmetatable(value).__compile(copy_of(tree.compiled_module(value), copies))
    return copies[value]
  elseif not is_copied(value) then
    return value
  end
  -- It is a module from the start, since a member may be its compiled form.
  local copy = setmetatable({}, debug.getmetatable(value))
  copies[value] = copy
  tree.fields[copy] = copy_of(tree.fields[value], copies)
  for key, item in next, value do
    local is_member = check.is_tensor(key) or tree.is_module(key)
    rawset(copy, is_member and copy_of(key, copies) or key, copy_of(item, copies))
  end
  tree.roles[copy] = copy_of(tree.roles[value], copies)
  return copy
end

---@generic T: tycho.nn.Module
---@param module T
---@return T
function state.clone(module)
  local copies = {}
  -- The ranks copy sharded weights together, and `next` has another order on each.
  for _, member in ipairs(shards.is_active and tree.distinct(tree.all(module), "parameter") or {}) do
    copies[member.value] = shards.of[member.value] and ty.scope(copy_tensor, member.value)
  end
  return copy_of(module, copies)
end

return state
