---The settings of peft's `LoraConfig`, as options and as adapter_config.json.
local check = require("tycho.check")
local json = require("cjson")

local settings = {}

---@class tycho.nn.lora.Settings
---@field r integer
---@field lora_alpha number
---@field lora_dropout number
---@field target_modules? string|string[] Endings of names, a regular expression for whole ones, or "all-linear".
---@field exclude_modules? string|string[]
---@field modules_to_save? string[]
---@field layers_to_transform? integer[] Counted from 1.
---@field layers_pattern? string[]
---@field rank_pattern? table<string, integer>
---@field alpha_pattern? table<string, number>
---@field use_rslora boolean
---@field bias "none"|"all"|"lora_only"
---@field init_lora_weights boolean|"gaussian"
---@field task_type? string
---@field loaded? table<string, boolean> The tensors that came from a file, which saving must keep.

local NAMES = "r lora_alpha lora_dropout target_modules exclude_modules modules_to_save layers_to_transform "
  .. "layers_pattern rank_pattern alpha_pattern use_rslora bias init_lora_weights task_type"

settings.signature = NAMES:gsub("%S+", "%0?")
settings.defaults =
  { r = 8, lora_alpha = 8, lora_dropout = 0, use_rslora = false, bias = "none", init_lora_weights = true }

local function set_of(words)
  local set = {}
  for word in words:gmatch("%S+") do
    set[word] = true
  end
  return set
end

local KNOWN = set_of(NAMES)
local WITHOUT_EFFECT = set_of(
  "peft_type peft_version auto_mapping base_model_name_or_path revision inference_mode fan_in_fan_out "
    .. "megatron_core qalora_group_size runtime_config eva_config"
)
-- Other ways to start, such as PiSSA, also change the base model's weights.
local STARTS = set_of("true false gaussian eva orthogonal")

local function check_text(name, value)
  check.type(name, value, "string")
end

local function check_alpha(name, value)
  check.that(type(value) == "number" and math.abs(value) < math.huge, name, "a finite number", value)
end

local function list_of(name, value, check_item)
  if value == nil then
    return nil
  end
  local list = type(value) == "table" and value or { value }
  check.that(list[1] ~= nil or next(list) == nil, name, "a list", value)
  check.list(name, list)
  for _, item in ipairs(list) do
    check_item(name .. ": each item", item)
  end
  return list[1] and table.move(list, 1, #list, 1, {})
end

local function patterns_of(name, value, check_item)
  check.type(name, value or {}, "table")
  local copy = {}
  for pattern, item in pairs(value or {}) do
    check_text(name .. ": each key", pattern)
    check_item(name .. ": each value", item)
    copy[pattern] = item
  end
  return next(copy) and copy
end

---A checked copy.
---@param given table
---@param owner string For messages.
---@return tycho.nn.lora.Settings
function settings.read(given, owner)
  local made = {}
  local function take(name, check_value, ...)
    check_value(owner .. ": " .. name, given[name], ...)
    made[name] = given[name]
  end
  local function copy(name, copy_of, check_item)
    made[name] = copy_of(owner .. ": " .. name, given[name], check_item)
  end
  take("r", check.positive_integer)
  take("lora_alpha", check_alpha)
  take("lora_dropout", check.range, 0, 1)
  take("use_rslora", check.type, "boolean")
  take("bias", check.one_of, { "none", "all", "lora_only" })
  for _, name in ipairs({ "target_modules", "exclude_modules" }) do
    if type(given[name]) == "string" then
      made[name] = given[name]
    else
      copy(name, list_of, check_text)
    end
  end
  copy("modules_to_save", list_of, check_text)
  copy("layers_to_transform", list_of, check.positive_integer)
  copy("layers_pattern", list_of, check_text)
  copy("rank_pattern", patterns_of, check.positive_integer)
  copy("alpha_pattern", patterns_of, check_alpha)
  if given.task_type ~= nil then
    local tasks =
      { "CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION" }
    take("task_type", check.one_of, tasks)
  end
  local start = given.init_lora_weights
  check.that(
    type(start) == "boolean" or start == "gaussian",
    owner .. ": init_lora_weights",
    'a boolean or "gaussian"',
    start
  )
  made.init_lora_weights = start
  if made.layers_to_transform and type(made.target_modules) == "string" then
    check.fail("%s: layers_to_transform needs a list for target_modules", owner)
  end
  return made
end

local function shifted(layers, step)
  local list = {}
  for i, layer in ipairs(type(layers) == "table" and layers or { layers }) do
    list[i] = type(layer) == "number" and layer + step or layer
  end
  return list[1] and list
end

---@param config table What adapter_config.json holds, without its nulls.
---@param path string
---@return tycho.nn.lora.Settings
function settings.from_file(config, path)
  check.that(config.peft_type == "LORA", path .. ": peft_type", '"LORA"', config.peft_type)
  local refused = {}
  for name, value in pairs(config) do
    local is_set = value and (type(value) ~= "table" or next(value) ~= nil)
    refused[#refused + 1] = is_set and not KNOWN[name] and not WITHOUT_EFFECT[name] and tostring(name) or nil
  end
  local start = config.init_lora_weights
  if start ~= nil and not STARTS[tostring(start)] then
    refused[#refused + 1] = "init_lora_weights = " .. check.describe(start)
  end
  if refused[1] then
    table.sort(refused)
    check.fail(
      "%s: not supported: %s; merge the adapter with peft, and open the result",
      path,
      table.concat(refused, ", ")
    )
  end
  config.init_lora_weights, config.layers_to_transform = nil, shifted(config.layers_to_transform, 1)
  return settings.read(setmetatable(config, { __index = settings.defaults }), path)
end

---@param given tycho.nn.lora.Settings
---@param facts table Further fields.
---@return string text Of adapter_config.json.
function settings.to_file(given, facts)
  local fields, lines = { peft_type = "LORA", inference_mode = true }, {}
  for name in pairs(KNOWN) do
    fields[name] = given[name]
  end
  fields.layers_to_transform = shifted(given.layers_to_transform, -1)
  for name, value in pairs(facts) do
    fields[name] = value
  end
  for name, value in pairs(fields) do
    lines[#lines + 1] = ('  "%s": %s'):format(name, json.encode(value))
  end
  table.sort(lines)
  return "{\n" .. table.concat(lines, ",\n") .. "\n}\n"
end

return settings
