---Matches a model's parameters and buffers with the tensors of its files, and fills them one at a time.
local check = require("tycho.check")
local deferred = require("tycho.nn.deferred")
local native = require("tycho.native")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

local weights = {}

---A parameter or buffer with all its names: tied weights have several.
---@class tycho.models.Weight
---@field tensor tycho.Tensor
---@field names string[]
---@field saved boolean Whether it belongs in a file.
---@field copies? tycho.models.StoredWeight[] What the file has under each name.
---@field parts? table<string, tycho.models.StoredWeight> Or its parts, if the file has it in those.

---@class tycho.models.Target
---@field dtype string Of the floating-point tensors.
---@field device string

---@param model tycho.nn.Module
---@return tycho.models.Weight[]
local function list_weights(model)
  local list, by_tensor, saved = {}, {}, model:state_dict()
  for _, member in ipairs(tree.all(model)) do
    if member.kind ~= "module" then
      local weight = by_tensor[member.value]
      if not weight then
        weight = { tensor = member.value, names = {}, saved = saved[member.name] ~= nil }
        list[#list + 1], by_tensor[member.value] = weight, weight
      end
      table.insert(weight.names, member.name)
    end
  end
  return list
end

local function matches_any(name, patterns)
  for _, pattern in ipairs(patterns) do
    if name:find(pattern) then
      return true
    end
  end
  return false
end

local function starts_with(name, prefix)
  return name:sub(1, #prefix) == prefix
end

local function is_float(x)
  return x.dtype:find("float") ~= nil or native.block_formats[x.dtype] ~= nil
end

local function shape_text(x)
  return table.concat(x.shape, ", ")
end

---The file's tensors by the model's names. A file of the base model alone lacks the prefix that a model with a head
---has, and the other way round.
---@return table<string, tycho.models.StoredWeight> stored
---@return table<tycho.models.StoredWeight, boolean> heads Those outside the file's base model.
---@return string base What the names of the model's own base start with.
local function by_name(model, list, files)
  local prefix, stored = model.base_prefix and model.base_prefix .. ".", {}
  local model_has, file_has = false, false
  for _, weight in ipairs(prefix and list or {}) do
    model_has = model_has or starts_with(weight.names[1], prefix)
  end
  for _, entry in ipairs(prefix and files or {}) do
    file_has = file_has or starts_with(model.rename(entry.key) or "", prefix)
  end
  local own, heads = model:state_dict(), {}
  for _, entry in ipairs(files) do
    local name = model.rename(entry.key)
    heads[entry] = name and file_has and not starts_with(name, prefix)
    if name and model_has and not file_has and not own[name] then
      name = prefix .. name
    elseif name and file_has and not model_has and starts_with(name, prefix) then
      name = name:sub(#prefix + 1)
    end
    if name and stored[name] then
      check.fail("%s has two tensors for %s: %s and %s", files.path, name, stored[name].key, entry.key)
    elseif name then
      stored[name] = entry
    end
  end
  return stored, heads, model_has and prefix or ""
end

---Takes a weight's tensors out of `stored`, and says what is wrong with them, if anything.
---@return "missing"|"misfit"|nil fault
---@return string? detail
local function claim(model, weight, stored)
  local wanted, fault, detail = {}, nil, nil
  weight.copies = {}
  for _, name in ipairs(weight.names) do
    weight.copies[#weight.copies + 1] = stored[name]
    wanted[name] = stored[name] and weight.tensor
  end
  if #weight.copies == 0 then
    wanted, weight.copies, weight.parts = model:stored_parts(weight.names[1], weight.tensor:detach()), nil, {}
  end
  for name, view in pairs(wanted) do
    local entry = stored[name]
    if not entry then
      fault, detail = "missing", name
    elseif shape_text(entry) ~= shape_text(view) or is_float(entry) ~= is_float(view) then
      fault = "misfit"
      detail = ("%s is %s[%s], but the model has [%s]"):format(
        entry.key,
        entry.dtype,
        shape_text(entry),
        shape_text(view)
      )
    elseif weight.parts then
      weight.parts[name] = entry
    end
    stored[name] = nil
  end
  return fault, detail
end

local function abridge(heading, list, separator)
  table.sort(list)
  local more = #list > 5 and (" and %d more"):format(#list - 5) or ""
  return list[1] and heading .. table.concat(list, separator, 1, math.min(#list, 5)) .. more or nil
end

---Pairs each weight with its stored tensors. With `new_head`, what lies outside the base model need not fit.
---@return tycho.models.Weight[] list
---@return string? faults
local function match(model, files, new_head)
  local list, faults = list_weights(model), { missing = {}, misfit = {}, left_over = {} }
  local stored, heads, base = by_name(model, list, files)
  for _, weight in ipairs(list) do
    local name = weight.names[1]
    local fault, detail
    if weight.saved then
      fault, detail = claim(model, weight, stored)
    end
    if fault then
      weight.copies, weight.parts = nil, nil
      local excused = fault == "missing" and name:find("num_batches_tracked$") -- older files lack it
        or new_head and (not starts_with(name, base) or matches_any(name, model.head_weights))
      faults[fault][#faults[fault] + 1] = not excused and detail or nil
    end
  end
  for name, entry in pairs(stored) do
    local in_head = heads[entry] or matches_any(name, model.head_weights)
    local excused = matches_any(name, model.ignored_weights) or new_head and in_head
    faults.left_over[#faults.left_over + 1] = not excused and entry.key or nil
  end
  local texts = { abridge("", faults.misfit, "; ") }
  texts[#texts + 1] = abridge("it lacks ", faults.missing, ", ")
  texts[#texts + 1] = abridge("the model has no place for ", faults.left_over, ", ")
  return list, texts[1] and table.concat(texts, "; ")
end

---The floating-point dtype that most of the files' elements have.
---@param files tycho.models.WeightFiles
---@return string
function weights.dtype_of(files)
  local counts, best = { float32 = 0 }, "float32"
  for _, entry in ipairs(files) do
    local count = is_float(entry) and 1 or 0
    for _, size in ipairs(entry.shape) do
      count = count * size
    end
    counts[entry.dtype] = (counts[entry.dtype] or 0) + count
    best = counts[entry.dtype] > counts[best] and entry.dtype or best
  end
  return best
end

local function options_for(x, target)
  return { dtype = is_float(x) and target.dtype or x.dtype, device = target.device }
end

---Gives the weights that no file fills their memory and their starting values.
---@return tycho.nn.Module[] layers Those that hold such weights.
local function start(model, list, target)
  local fresh, layers = {}, {}
  for _, weight in ipairs(list) do
    local x = weight.tensor
    if not (weight.copies or weight.parts) then
      local options = options_for(x, target)
      fresh[x] = deferred.is_waiting(x)
      if fresh[x] then
        deferred.allocate(x, options)
      else
        x.data = x:detach():to(options.device, options.dtype)
      end
    end
  end
  for _, module in ipairs(model:modules()) do
    local is_fresh, waiting = false, {}
    for _, x in ipairs(module:parameters(false)) do
      is_fresh, fresh[x] = is_fresh or fresh[x], nil
      waiting[#waiting + 1] = deferred.is_waiting(x) and x or nil
    end
    for _, x in ipairs(is_fresh and waiting or {}) do -- the file's values come afterwards
      deferred.allocate(x, options_for(x, target))
    end
    if is_fresh then
      model:initialize(module)
      layers[#layers + 1] = module
    end
    if module._after_move then
      module:_after_move(target.dtype)
    end
  end
  return layers
end

---A weight whose parts are all quantised alike stays so.
local function room_for(weight, options)
  local format = select(2, next(weight.parts)).format
  for _, part in pairs(weight.parts) do
    format = part.format == format and format
  end
  if not format then
    return ty.empty(weight.tensor.shape, options)
  end
  local shape, block = weight.tensor.shape, native.block_formats[format]
  shape[#shape] = shape[#shape] / block.length * block.bytes
  local bytes = ty.empty(shape, { dtype = "uint8", device = options.device })
  return native.operators.from_blocks(bytes, format)
end

local function fill(model, weight, path, target)
  local x, options = weight.tensor, options_for(weight.tensor, target)
  if weight.parts then
    ty.scope(function()
      local whole = room_for(weight, options)
      for name, view in pairs(model:stored_parts(weight.names[1], whole)) do
        local values = weight.parts[name].read(options)
        view:copy_(values)
        values:free()
      end
      deferred.assign(x, whole)
    end)
    return
  end
  local first, values = weight.copies[1], weight.copies[1].read(options)
  for i = 2, #weight.copies do
    local other = weight.copies[i].read(options)
    if not other:equal(values) then
      local format =
        "%s: %s differs from %s, but the model ties them; set tie_word_embeddings to false in config.json"
      check.fail(format, path, weight.copies[i].key, first.key)
    end
    other:free()
  end
  deferred.assign(x, values)
  values:free()
end

---Fills a model that `deferred.build` made. Anything missing, left over or of another shape is an error.
---@param model tycho.models.Pretrained
---@param files tycho.models.WeightFiles
---@param target tycho.models.Target
---@param new_head? boolean Whether the head may differ from the file's, and then starts anew.
function weights.load(model, files, target, new_head)
  local list, faults = match(model, files, new_head)
  if faults then
    local misfit = files.misfit or "its config.json; take both from the same model"
    check.fail("%s does not fit %s: %s", files.path, misfit, faults)
  end
  for _, layer in ipairs(start(model, list, target)) do
    rawset(layer, "_is_new", true) -- so that a LoRA adapter's file holds it
  end
  for _, weight in ipairs(list) do
    if weight.copies or weight.parts then
      fill(model, weight, files.path, target)
    end
  end
end

---Gives a model that `deferred.build` made its starting values.
---@param model tycho.models.Pretrained
---@param target tycho.models.Target
function weights.initialize(model, target)
  start(model, list_weights(model), target)
end

---What a file holds of a model: each tied weight once, and in parts where transformers stores it so.
---@param model tycho.models.Pretrained
---@return table<string, tycho.Tensor>
function weights.collect(model)
  local tensors = {}
  for _, weight in ipairs(list_weights(model)) do
    for name, view in
      pairs(weight.saved and model:stored_parts(weight.names[1], weight.tensor:detach()) or {})
    do
      tensors[name] = view
    end
  end
  return tensors
end

---What would keep these tensors from loading into the model, if anything.
---@param model tycho.models.Pretrained
---@param tensors table<string, tycho.Tensor>
---@return string? faults
function weights.misfits(model, tensors)
  local files = { path = "the model" }
  for key, x in pairs(tensors) do
    files[#files + 1] = { key = key, dtype = x.dtype, shape = x.shape }
  end
  local list, faults = match(model, files)
  for _, weight in ipairs(list) do
    if weight.copies and #weight.copies > 1 then
      return ("%s is no longer tied to %s"):format(weight.copies[2].key, weight.copies[1].key)
    end
  end
  return faults
end

return weights
