---Low-rank adapters (Hu et al., 2021): a model's weights are frozen, and chosen layers learn a small correction.
---Options, names and files are those of peft.
---
---    local model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
---    nn.lora.add(model, { r = 2, target_modules = "all-linear" })
local check = require("tycho.check")
local layers = require("tycho.nn.lora.layers")
local native = require("tycho.native")
local output = require("tycho.files.output")
local safetensors = require("tycho.files.safetensors")
local settings = require("tycho.nn.lora.settings")
local targets = require("tycho.nn.lora.targets")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

---@class tycho.nn.lora
local lora = {}

local CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

---The model itself, also if it is given in one of `ty.dist`'s wrappers, whose field is no part of its names.
local function checked_model(owner, model)
  model = tree.checked_module(model, owner .. ": model")
  return model._is_parallel and model.module or model
end

---@return tycho.nn.Member[] places Each place that holds an adapter.
local function adapters_in(model)
  local places = {}
  for _, member in ipairs(tree.all(model)) do
    places[#places + 1] = member.holder
        and member.kind == "module"
        and member.value:is_a(layers.Adapter)
        and member
      or nil
  end
  return places
end

local function existing_adapters(owner, model)
  local places = adapters_in(model)
  return places[1] and places or check.fail("%s: the model has no adapters; see nn.lora.add", owner)
end

local function attach(model, adapters)
  for _, member in ipairs(tree.all(model)) do
    if member.kind == "module" and adapters[member.value] then
      member.holder[member.key] = adapters[member.value]
    end
  end
end

local function detach(places)
  for _, place in ipairs(places) do
    place.holder[place.key] = place.value.base_layer
  end
end

---Gives a layer a weight of its own where it shares one, so that changing it changes no other layer.
local function untie(model, members, holder, key)
  local weight = holder[key]
  for _, member in ipairs(members) do
    if
      member.kind == "parameter"
      and member.holder ~= holder
      and rawequal(member.holder[member.key], weight)
    then
      holder[key] = ty.parameter(weight:detach():clone(), weight.requires_grad)
      if type(model.config) == "table" and model.config.tie_word_embeddings then
        model.config.tie_word_embeddings = false
      end
      return
    end
  end
end

local function is_adapter_weight(name)
  return name:find("%.lora_[AB]%.weight$") or name:find("%.lora_embedding_[AB]$")
end

local function belongs_to_adapter(given, name)
  return is_adapter_weight(name)
    or given.bias == "all" and name:find("bias$")
    or given.bias == "lora_only" and name:find("%.base_layer%.bias$")
    or targets.is_trained_whole(given, name)
end

---The dtype that the model computes in, which its adapters need not have.
local function float_dtype(members)
  for _, member in ipairs(members) do
    if
      member.kind == "parameter"
      and member.value:is_floating_point()
      and not is_adapter_weight(member.name)
    then
      return member.value.dtype
    end
  end
  return "float32"
end

local function freeze_the_rest(model, given)
  local members = tree.all(model)
  for _, member in ipairs(members) do
    if member.kind == "parameter" and targets.is_trained_whole(given, member.name) then
      untie(model, members, member.holder, member.key)
      local weight = member.holder[member.key]
      if native.block_formats[weight.dtype] then
        weight.data = weight:to(float_dtype(members))
      end
    end
  end
  for name, parameter in model:named_parameters() do
    parameter.grad = nil
    parameter.requires_grad = belongs_to_adapter(given, name) and true or false
  end
  if rawget(model, "_watcher") then
    model._watcher:refuse_new_parameters()
  end
end

local read_add = check.signature("nn.lora.add", "model * " .. settings.signature, settings.defaults)

---Puts adapters on a model's layers, in place, and freezes its other parameters. The model computes the same as before.
---
---    local model = nn.Sequential(nn.Linear(16, 16))
---    nn.lora.add(model, { r = 4, lora_alpha = 8, target_modules = "all-linear" })
---@param ... any model, options
---@return any model
function lora.add(...)
  local args = read_add(...)
  local model = checked_model("nn.lora.add", args.model)
  if adapters_in(model)[1] then
    check.fail("nn.lora.add: the model has adapters already; merge them first")
  end
  local given = settings.read(args, "nn.lora.add")
  attach(model, targets.adapters(model, given, true))
  freeze_the_rest(model, given)
  return args.model
end

---Adds each adapter into its layer's weight and takes it out, in place. What was frozen stays so.
---
---    nn.lora.merge(nn.lora.add(nn.Sequential(nn.Linear(4, 4)), { target_modules = "all-linear" }))
---@param model tycho.nn.Module
---@return any model
function lora.merge(model, ...)
  check.no_more("nn.lora.merge", ...)
  local bare = checked_model("nn.lora.merge", model)
  local places, members = existing_adapters("nn.lora.merge", bare), tree.all(bare)
  for _, place in ipairs(places) do
    local weight = place.value.base_layer.weight
    check.that(
      weight.dtype:find("float"),
      "nn.lora.merge: the weight of " .. place.name,
      "of a float dtype",
      weight
    )
    if not ty.is_parameter(weight) then
      local format = "nn.lora.merge: the weight of %s is computed at each call; remove the weight norm or spectral "
        .. "norm of model%s.base_layer first"
      check.fail(format, place.name, place.path)
    end
  end
  ty.no_grad(function()
    for _, place in ipairs(tree.distinct(places, "module")) do
      local adapter = place.value
      untie(bare, members, adapter.base_layer, "weight")
      ty.scope(function()
        local weight = adapter.base_layer.weight:detach()
        weight:copy_(weight + adapter:delta())
      end)
    end
  end)
  detach(places)
  return model
end

---Whether opening the base model again may give another value. Freezing does not hold batch norm's statistics still,
---and a layer that the model's files lack starts at random each time.
local function differs_from_base(member)
  return member.kind == "buffer" or member.value.requires_grad or member.holder._is_new
end

---Writes the adapters, whatever else is being trained, and the buffers to a folder that `load` and peft open.
---
---    nn.lora.save(nn.lora.add(nn.Sequential(nn.Linear(4, 4)), { target_modules = "all-linear" }), "adapter")
---@param model any A module.
---@param folder string
function lora.save(model, folder, ...)
  check.no_more("nn.lora.save", ...)
  model = checked_model("nn.lora.save", model)
  local places = existing_adapters("nn.lora.save", model)
  check.that(type(folder) == "string" and folder ~= "", "nn.lora.save: folder", "a folder's name", folder)
  local given, state, tensors = places[1].value.settings, model:state_dict(), {}
  local facts = { base_model_name_or_path = model.name_or_path, fan_in_fan_out = false }
  facts.task_type = given.task_type or model.lm_head and model.generate and "CAUSAL_LM" or nil
  for _, place in ipairs(places) do
    if not rawequal(place.value.settings, given) then
      check.fail(
        "nn.lora.save: %s and %s were adapted apart; save each of those parts",
        places[1].name,
        place.name
      )
    end
    facts.fan_in_fan_out = facts.fan_in_fan_out or place.value.base_layer.fan_in_fan_out or false
  end
  for _, member in ipairs(tree.all(model)) do
    local name = member.name
    if
      state[name]
      and (differs_from_base(member) or belongs_to_adapter(given, name) or (given.loaded or {})[name])
    then
      tensors[PREFIX .. name] = state[name]
    end
  end
  output.make_folder(folder)
  safetensors.write(folder .. "/" .. WEIGHTS, tensors)
  output.write(folder .. "/" .. CONFIG, { settings.to_file(given, facts) })
end

local function read_files(source, revision)
  local config = assert(ty.hub.read_json(source, CONFIG, { revision = revision }))
  local given = settings.from_file(config, source .. "/" .. CONFIG)
  local path = ty.hub.download(source, WEIGHTS, { revision = revision, optional = true })
    or ty.hub.download(source, "adapter_model.bin", { revision = revision, optional = true })
    or assert(ty.hub.download(source, WEIGHTS, { revision = revision })) -- to say what is missing
  local stored, tensors, largest = ty.load(path), {}, 0
  check.that(type(stored) == "table", path .. ": the content", "weights by name", stored)
  for key, tensor in pairs(stored) do
    check.tensor(("%s: %s"):format(path, key), tensor)
    key = tostring(key)
    tensors[key:sub(1, #PREFIX) == PREFIX and key:sub(#PREFIX + 1) or key] = tensor
    largest = math.max(largest, tensor:numel())
  end
  for _, r in pairs(given.rank_pattern or { given.r }) do -- before memory is taken for such a rank
    check.that(r <= largest, source .. "/" .. CONFIG .. ": r", "the rank of the adapter's weights", r)
  end
  return given, tensors, path
end

local function first_misfit(model, given, tensors)
  local state, misfits = model:state_dict(), {}
  for name, own in pairs(state) do
    local stored = tensors[name]
    if stored and table.concat(stored.shape, " ") ~= table.concat(own.shape, " ") then
      misfits[#misfits + 1] = ("%s is %s, but the model needs %s"):format(
        name,
        check.describe(stored),
        check.describe(own)
      )
    elseif not stored and belongs_to_adapter(given, name) then
      misfits[#misfits + 1] = name .. " is missing"
    end
  end
  for name in pairs(tensors) do
    misfits[#misfits + 1] = not state[name] and "the model has no place for " .. check.describe(name) or nil
  end
  table.sort(misfits)
  return misfits[1], #misfits
end

local read_load = check.signature("nn.lora.load", "model source * revision?")

---Puts the adapters of a folder or a hub name on a model, in place, ready to run or to train further. If the model has
---adapters with the same settings, they get the saved values. If anything does not fit, the model stays as it was.
---
---    local model = nn.Sequential(nn.Linear(4, 4))
---    nn.lora.save(nn.lora.add(model:clone(), { target_modules = "all-linear" }), "adapter")
---    nn.lora.load(model, "adapter")
---@param ... any model, source, { revision }
---@return any model
function lora.load(...)
  local args = read_load(...)
  local model = checked_model("nn.lora.load", args.model)
  check.type("nn.lora.load: source", args.source, "string")
  local given, tensors, path = ty.hub.snapshot(function()
    return read_files(args.source, args.revision)
  end)
  local earlier = adapters_in(model)
  if not earlier[1] then
    attach(model, targets.adapters(model, given, false))
  end
  local misfit, count = first_misfit(model, given, tensors)
  for _, place in ipairs(earlier) do
    local _, scaling = targets.rank_and_scaling(given, place.name)
    if not misfit and math.abs(scaling - place.value.scaling) > 1e-9 * math.abs(scaling) then
      misfit = ("it scales %s by %g, and the model's adapter by %g"):format(
        place.name,
        scaling,
        place.value.scaling
      )
    end
  end
  if misfit then
    detach(earlier[1] and {} or adapters_in(model))
    check.fail(
      "%s does not fit the model: %s%s",
      path,
      misfit,
      count > 1 and (", and %d more"):format(count - 1) or ""
    )
  elseif earlier[1] then
    given = earlier[1].value.settings
  else
    freeze_the_rest(model, given)
  end
  model:load_state_dict(tensors, false)
  given.loaded = given.loaded or {}
  for name in pairs(tensors) do
    given.loaded[name] = true
  end
  return args.model
end

return lora
