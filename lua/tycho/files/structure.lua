---Nested Lua values as JSON beside a list of named tensors. docs/files.md describes the encoding.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local class = require("tycho.support.class")
local ffi = require("ffi")
local native = require("tycho.native")

local structure = {}

local function escape(text)
  return (
    text:gsub('[%z\1-\31"%%\\\127-\255]', function(byte)
      return ("%%%02X"):format(byte:byte())
    end)
  )
end

local function unescape(text)
  return (text:gsub("%%(%x%x)", function(digits)
    return string.char(tonumber(digits, 16))
  end))
end

---The keys of a table in an order that is the same in every run.
---@param value table
---@return any[]
function structure.sorted_keys(value)
  local keys = {}
  for key in pairs(value) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    if type(a) ~= type(b) then
      return type(a) < type(b)
    elseif type(a) == "number" then
      return a < b
    end
    return tostring(a) < tostring(b)
  end)
  return keys
end

---@param key any
---@return boolean
function structure.is_tensor_name(key)
  return type(key) == "string" and key ~= "__metadata__" and not key:find("%z") and native.is_utf8(key)
end

local function refuse(path, format, ...)
  check.fail("cannot save %s: %s", #path > 0 and table.concat(path, ".") or "this value", format:format(...))
end

local function encode_plain(value)
  if type(value) == "boolean" then
    return tostring(value)
  elseif type(value) == "number" then
    return ('"n:%.17g"'):format(value)
  elseif type(value) == "string" then
    return '"s:' .. escape(value) .. '"'
  elseif ffi.istype("int64_t", value) or ffi.istype("uint64_t", value) then
    return ('"%s:%s"'):format(ffi.istype("int64_t", value) and "i" or "u", tostring(value):match("^-?%d+"))
  elseif ffi.istype("complex", value) then
    return ('"c:%.17g,%.17g"'):format(value.re, value.im)
  end
end

local function add_tensor(tensor, path, tensors)
  local name = #path > 0 and table.concat(path, ".") or "tensor"
  name = structure.is_tensor_name(name) and name or "_" .. escape(name)
  while tensors[name] do
    name = name .. "~"
  end
  tensors[name] = tensor
  return '"t:' .. escape(name) .. '"'
end

local function encode(value, path, tensors, open)
  if check.is_tensor(value) then
    return add_tensor(value, path, tensors)
  end
  value = class.fields(value) or value
  if type(value) ~= "table" then
    return encode_plain(value)
      or refuse(
        path,
        "it is %s; a file holds tensors, numbers, strings, booleans and tables",
        check.describe(value)
      )
  elseif getmetatable(value) and type(value.state_dict) == "function" then
    refuse(path, "it is an object; save its state_dict() instead")
  elseif open[value] then
    refuse(path, "the table contains itself")
  elseif #path >= Source.MAX_DEPTH then
    refuse({ path[1] }, "tables nest more than %d deep", Source.MAX_DEPTH)
  end
  open[value] = true
  local items = {}
  for _, key in ipairs(structure.sorted_keys(value)) do
    items[#items + 1] = encode_plain(key) or refuse(path, "one of its keys is %s", check.describe(key))
    path[#path + 1] = tostring(key)
    items[#items + 1] = encode(value[key], path, tensors, open)
    path[#path] = nil
  end
  open[value] = nil
  return "[" .. table.concat(items, ",") .. "]"
end

---@param value any
---@return string json
---@return table<string, tycho.Tensor> tensors Named by their paths, such as "model.0.weight".
function structure.encode(value)
  local tensors = {}
  return encode(value, {}, tensors, {}), tensors
end

local function parse_integer(ctype, text)
  local sign, digits = text:match("^(-?)(%d+)$")
  local value = digits and ffi.new(ctype)
  for digit in (digits or ""):gmatch(".") do
    value = value * 10 + tonumber(sign .. digit)
  end
  return value
end

local function decode_leaf(node, tensors)
  local kind, text = node:sub(1, 2), node:sub(3)
  if kind == "s:" then
    return unescape(text)
  elseif kind == "n:" then
    return tonumber(text)
  elseif kind == "t:" then
    return tensors[unescape(text)]
  elseif kind == "i:" or kind == "u:" then
    return parse_integer(kind == "i:" and "int64_t" or "uint64_t", text)
  elseif kind == "c:" then
    local re, im = tonumber(text:match("^[^,]*")), tonumber(text:match("[^,]*$"))
    return re and im and ffi.new("complex", re, im)
  end
end

---@param source tycho.files.Source
---@param node any Parsed JSON.
---@param tensors table<string, tycho.Tensor>
---@return any
function structure.decode(source, node, tensors)
  if type(node) == "boolean" then
    return node
  elseif type(node) ~= "table" then
    local value = type(node) == "string" and decode_leaf(node, tensors)
    if not value then
      source:expect(false, "its structure holds %s", check.describe(node))
    end
    return value
  end
  local value = {}
  for i = 1, #node, 2 do
    local key = structure.decode(source, node[i], tensors)
    source:expect(key == key, "a key of its structure is NaN")
    value[key] = structure.decode(source, node[i + 1], tensors)
  end
  return value
end

return structure
