---How a family declares the settings of its `config.json`, with the defaults of transformers:
---
---    Model.settings = { hidden_size = S.count(768), hidden_act = S.activation("gelu"), is_decoder = S.only(false) }
---
---A setting with no default may stay absent. Keys that are not declared are kept, and have no effect.
local check = require("tycho.check")
local null = require("cjson").null

local S = {}

---@class tycho.models.Setting
---@field default any
---@field verify fun(name: string, value: any)
---@field spelling? "float"|"list" What JSON must show, where Lua cannot tell.
---@field nullable? boolean
---@field alias? string

local MAX_COUNT, MAX_LAYERS, MAX_DEPTH = 2 ^ 31, 1024, 20

local function counting(least, most)
  return function(name, value)
    local fits = type(value) == "number" and value % 1 == 0 and value >= least and value <= most
    check.that(fits, name, ("a whole number from %d to %.0f"):format(least, most), value)
  end
end

---A size: a whole number of 1 or more.
---@param default? integer
---@return tycho.models.Setting
function S.count(default)
  return { default = default, verify = counting(1, MAX_COUNT) }
end

---A whole number of 0 or more.
---@param default? integer
---@return tycho.models.Setting
function S.natural(default)
  return { default = default, verify = counting(0, MAX_COUNT) }
end

---A number of layers. Its limit keeps a damaged file from building for hours.
---@param default? integer
---@return tycho.models.Setting
function S.layers(default)
  return { default = default, verify = counting(1, MAX_LAYERS) }
end

---A finite number of 0 or more.
---@param default? number
---@param most? number
---@return tycho.models.Setting
function S.number(default, most)
  local function verify(name, value)
    check.range(name, value, 0, most)
    check.that(value < math.huge, name, "finite", value)
  end
  return { default = default, verify = verify, spelling = "float" }
end

---A finite number above 0.
---@param default? number
---@return tycho.models.Setting
function S.positive(default)
  local function verify(name, value)
    check.that(type(value) == "number" and value > 0 and value < math.huge, name, "a number above 0", value)
  end
  return { default = default, verify = verify, spelling = "float" }
end

---@param default? number
---@return tycho.models.Setting
function S.probability(default)
  return S.number(default, 1)
end

local function is_empty(value)
  return type(value) == "table" and next(value) == nil
end

---One of some values, of which the first is the default.
---@param ... string|number|boolean
---@return tycho.models.Setting
function S.one_of(...)
  local allowed, shown = {}, {}
  for i, choice in ipairs({ ... }) do
    allowed[choice], shown[i] = true, check.describe(choice)
  end
  local function verify(name, value)
    check.that(allowed[value], name, table.concat(shown, " or "), value)
  end
  return { default = (...), verify = verify }
end

---@param default boolean
---@return tycho.models.Setting
function S.flag(default)
  return S.one_of(default, not default)
end

---A setting that would change the result, of which just one value is supported. With none, it must be absent or empty.
---@param supported? string|number|boolean
---@return tycho.models.Setting
function S.only(supported)
  local function verify(name, value)
    if value ~= supported and not (supported == nil and is_empty(value)) then
      local remedy = supported == nil and "" or "; only " .. check.describe(supported) .. " is"
      check.fail("%s is %s, which is not supported%s", name, check.describe(value), remedy)
    end
  end
  return { verify = verify }
end

---A name in `tycho.models.activations`.
---@param default string
---@return tycho.models.Setting
function S.activation(default)
  local others = {}
  for name in pairs(require("tycho.models.activations")) do
    others[#others + 1] = name ~= default and name or nil
  end
  table.sort(others)
  return S.one_of(default, unpack(others))
end

---A list whose items are all of one kind.
---@param item tycho.models.Setting
---@param default? any[]
---@return tycho.models.Setting
function S.list(item, default)
  local function verify(name, value)
    check.that(type(value) == "table" and (#value > 0 or is_empty(value)), name, "a list", value)
    for _, entry in ipairs(value) do
      item.verify("each of " .. name, entry)
    end
  end
  return { default = default, verify = verify, spelling = "list" }
end

---Settings of its own, which the family reads with another call of `read`.
---@return tycho.models.Setting
function S.table()
  local function verify(name, value)
    check.type(name, value, "table")
  end
  return { verify = verify }
end

---A setting that `null` turns off, where leaving it out would give the default. Lua spells that `false`.
---@param setting tycho.models.Setting
---@return tycho.models.Setting
function S.nullable(setting)
  setting.nullable = true
  return setting
end

---A setting that some versions of transformers write under another name.
---@param alias string
---@param setting tycho.models.Setting
---@return tycho.models.Setting
function S.alias(alias, setting)
  setting.alias = alias
  return setting
end

---A copy of some declarations with others added or replaced. `false` takes one out.
---@param base table<string, tycho.models.Setting>
---@param changes table<string, tycho.models.Setting|false>
---@return table<string, tycho.models.Setting>
function S.extend(base, changes)
  local joined = {}
  for _, part in ipairs({ base, changes }) do
    for key, setting in pairs(part) do
      joined[key] = setting or nil
    end
  end
  return joined
end

local function without_nulls(value, depth)
  if type(value) ~= "table" then
    return value
  elseif depth > MAX_DEPTH then
    check.fail("the config has tables more than %d deep", MAX_DEPTH)
  end
  local copy = {}
  for key, item in pairs(value) do
    if item ~= null or type(key) == "number" then
      copy[key] = without_nulls(item, depth + 1)
    end
  end
  return copy
end

---Checks a table of settings, and returns a copy with the defaults filled in.
---@param declared table<string, tycho.models.Setting>
---@param given table
---@param where? string What stands before a setting's name in messages.
---@return table
function S.read(declared, given, where)
  check.type("the config", given, "table")
  local config = without_nulls(given, 1)
  for key, setting in pairs(declared) do
    local value = config[key]
    if setting.alias then
      value, config[setting.alias] = value == nil and config[setting.alias] or value, nil
    end
    if setting.nullable and (value == false or given[key] == null) then
      value = false
    elseif value == nil then
      value = without_nulls(setting.default, 1)
    else
      setting.verify((where or "the setting ") .. key, value)
    end
    config[key] = value
  end
  return config
end

return S
