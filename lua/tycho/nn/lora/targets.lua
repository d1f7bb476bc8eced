---Which modules of a model the settings choose, by peft's rules.
local check = require("tycho.check")
local Embedding = require("tycho.nn.embedding")
local layers = require("tycho.nn.lora.layers")
local Linear = require("tycho.nn.linear")
local tree = require("tycho.nn.tree")

local targets = {}

local CLASSIFIERS = { "classifier", "score", "pre_classifier" }
local HEADS = { SEQ_CLS = CLASSIFIERS, TOKEN_CLS = CLASSIFIERS, QUESTION_ANS = { "qa_outputs" } }
local VOCABULARY_LAYERS =
  { "lm_head", "lm_head.decoder", "predictions.decoder", "vocab_projector", "proj_out" }
local USUAL_TARGETS = { { "q_proj", "v_proj" }, { "query", "value" }, { "q_lin", "v_lin" }, { "c_attn" } }

local function matches(pattern, name)
  return require("tycho.nn.lora.regex")(pattern, name)
end

---@param choice string|string[]|nil A regular expression, or endings.
---@param name string
---@return boolean
local function chooses(choice, name)
  if type(choice) == "string" then
    return matches(choice, name)
  end
  for _, ending in ipairs(choice or {}) do
    if ("." .. name):sub(-#ending - 1) == "." .. ending then
      return true
    end
  end
  return false
end

local function chooses_any(choice, modules)
  for _, member in ipairs(modules) do
    if chooses(choice, member.name) then
      return true
    end
  end
  return false
end

---Whether a module or tensor lies in one that is trained whole.
---@param settings tycho.nn.lora.Settings
---@param name string
---@return boolean
function targets.is_trained_whole(settings, name)
  for _, list in ipairs({ settings.modules_to_save or {}, HEADS[settings.task_type] }) do
    for _, part in ipairs(list) do
      if ("." .. name .. "."):find("." .. part .. ".", 1, true) then
        return true
      end
    end
  end
  return false
end

local function is_in_chosen_layer(settings, name)
  local index = not settings.layers_pattern and name:match("^.-%.[^.]*%.(%d+)%.")
  for before, number in name:gmatch("()%.(%d+)%f[.]") do
    for _, pattern in ipairs(settings.layers_pattern or {}) do
      index = index or matches("(.*\\.)?" .. pattern, name:sub(1, before - 1)) and number
    end
  end
  for _, layer in ipairs(settings.layers_to_transform) do
    if tonumber(index or "") == layer - 1 then
      return true
    end
  end
  for _, whole_name in ipairs(settings.target_modules) do
    if whole_name == name then
      return true
    end
  end
  return false
end

---Of several patterns that fit, the longest counts: a Lua table has no first.
local function by_pattern(values, name, default)
  local best
  for pattern in pairs(values or {}) do
    local is_better = not best or #pattern > #best or #pattern == #best and pattern < best
    best = is_better and matches(("(.*\\.)?(%s)"):format(pattern), name) and pattern or best
  end
  return best and values[best] or default
end

---@param settings tycho.nn.lora.Settings
---@param name string
---@return integer rank
---@return number scaling
function targets.rank_and_scaling(settings, name)
  local r = by_pattern(settings.rank_pattern, name, settings.r)
  return r,
    by_pattern(settings.alpha_pattern, name, settings.lora_alpha)
      / (settings.use_rslora and math.sqrt(r) or r)
end

local function is_linear(module)
  return module:is_a(Linear) or module.fan_in_fan_out
end

---Turns "all-linear", or no choice, into a list of names.
local function spell_out(model, modules, settings)
  local choice = settings.target_modules
  if choice == "all-linear" then
    local names = {}
    for _, member in ipairs(modules) do
      local scores_vocabulary = model.config and chooses(VOCABULARY_LAYERS, member.name)
      local is_left_out = scores_vocabulary or targets.is_trained_whole(settings, member.name)
      names[#names + 1] = is_linear(member.value) and not is_left_out and member.name or nil
    end
    return names
  end
  for _, usual in ipairs(USUAL_TARGETS) do
    choice = choice or chooses_any(usual, modules) and { unpack(usual) }
  end
  return choice or check.fail('nn.lora: name the layers to adapt with target_modules, or give "all-linear"')
end

local function warn_of_unused(settings, modules)
  for _, option in ipairs({ "target_modules", "modules_to_save" }) do
    for _, ending in ipairs(type(settings[option]) == "table" and settings[option] or {}) do
      if not chooses_any({ ending }, modules) then
        require("tycho.monitor.logging").warning(
          "nn.lora: the model has no %q, which %s names",
          ending,
          option
        )
      end
    end
  end
end

---Makes the adapters that the settings ask for, and changes nothing in the model.
---@param model tycho.nn.Module
---@param settings tycho.nn.lora.Settings Its `target_modules` is spelt out.
---@param warns boolean Whether to report names that choose nothing.
---@return table<tycho.nn.Module, tycho.nn.lora.Adapter> adapters By the layer that each wraps.
function targets.adapters(model, settings, warns)
  local modules, adapters = tree.distinct(tree.all(model), "module"), {}
  table.remove(modules, 1)
  settings.target_modules = spell_out(model, modules, settings)
  for _, member in ipairs(modules) do
    local name, layer = member.name, member.value
    if
      chooses(settings.target_modules, name)
      and not (chooses(settings.exclude_modules, name) or targets.is_trained_whole(settings, name))
      and (not settings.layers_to_transform or is_in_chosen_layer(settings, name))
    then
      local class = is_linear(layer) and layers.Linear
        or layer:is_a(Embedding) and layers.Embedding
        or check.fail(
          "nn.lora: %s is a %s; only linear and embedding layers take adapters",
          name,
          layer.class_name
        )
      local r, scaling = targets.rank_and_scaling(settings, name)
      adapters[layer] = class(layer, { r = r, scaling = scaling, settings = settings })
    end
  end
  if not next(adapters) then
    local choice = settings.target_modules
    check.fail(
      "nn.lora: target_modules (%s) chooses no layer; "
        .. "print the model for their names. A string is a regular expression for whole names",
      type(choice) == "table" and table.concat(choice, ", ") or choice
    )
  elseif warns then
    warn_of_unused(settings, modules)
  end
  return adapters
end

return targets
