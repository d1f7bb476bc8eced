---ONNX's messages as Tycho's values: decoding, element types, and tensors in the file or beside it.
local Source = require("tycho.files.source")
local ffi = require("ffi")
local native = require("tycho.native")
local ty = require("tycho")

local messages = {}

-- stylua: ignore
local type_names = {
  "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16", "float64",
  "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
  "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0", "uint2", "int2", "float6e2m3", "float6e3m2",
}

---ONNX's number for each dtype.
---@type table<string, integer>
messages.type_numbers = {}
for number, name in ipairs(type_names) do
  messages.type_numbers[name] = number
end

---The kinds of attribute by ONNX's numbers, named as the fields that hold them.
messages.attribute_kinds = { "float", "int", "text", "tensor", "graph", "floats", "ints", "texts" }

---The dtype of ONNX's type `number`, or nil and a name for the type.
---@param number any
---@return string? dtype
---@return string? name
function messages.dtype(number)
  local name = type_names[number]
  if Source.widths[name] and not (name:find("^uint") and name ~= "uint8") then
    return name
  end
  return nil, name or ("type " .. tostring(tonumber(number or 0)))
end

---Text from a file, cut short and made safe for a terminal.
---@param text? string
---@return string
function messages.shown(text)
  text = text or ""
  return ((#text > 100 and text:sub(1, 97) .. "..." or text):gsub("%c", "?"))
end

---@param source tycho.files.Source
---@param kind string A message of onnx.proto.
---@param bytes string|tycho.Tensor
---@return table
function messages.decode(source, kind, bytes)
  local message, exhausted = native.decode_onnx(kind, bytes)
  if exhausted then
    source:fail("too large: decoding it ran out of memory, or passed 256 MiB for what is not weights")
  elseif not message then
    source:fail("truncated, damaged or not an ONNX file: it is not a valid protobuf message")
  end
  return message
end

ffi.cdef([[char *tycho_realpath(const char *, char *) __asm__("realpath");]])

local function real_path(path)
  local resolved = ffi.new("char[4096]")
  return ffi.C.tycho_realpath(path, resolved) ~= nil and ffi.string(resolved) or nil
end

local function folder_of(path)
  return path:match("^(.*/)") or "./"
end

local function lies_in(folder, path)
  local inside = ((real_path(folder) or "\0") .. "/"):gsub("//$", "/")
  return (real_path(path) or ""):sub(1, #inside) == inside
end

-- Links are followed. A model that is itself a link may have its data beside either end. In the hub's cache,
-- large files are links into a store that all repositories share.
local function lies_beside(model, path)
  local hub = require("tycho.hub.settings").cache_folder()
  return lies_in(folder_of(model), path)
    or lies_in(folder_of(real_path(model) or model), path)
    or lies_in(hub, model) and lies_in(hub, path)
end

local opened = setmetatable({}, { __mode = "k" }) -- for each model, its data files by location

local function open_external(source, location)
  opened[source] = opened[source] or {}
  if opened[source][location] then
    return opened[source][location]
  end
  local path, shown = folder_of(source.name) .. location, messages.shown(location)
  local climbs = location:find("^/") or location:find("%z") or ("/" .. location .. "/"):find("/../", 1, true)
  if not climbs and native.describe_path(path) ~= "file" then
    source:fail('it keeps weights in "%s", and there is no such file beside it', shown)
  elseif climbs or not lies_beside(source.name, path) then
    source:fail('it keeps weights in "%s", which is outside the model\'s folder', shown)
  end
  opened[source][location] = Source.on_disk(("%s: %s"):format(source.name, shown), native.open_file(path))
  return opened[source][location]
end

local function read_external(source, message, dtype, bytes)
  local given, name = {}, messages.shown(message.name)
  for _, entry in ipairs(message.external) do
    given[entry.key or ""] = entry.value
  end
  local offset, length = tonumber(given.offset or 0), tonumber(given.length or bytes)
  source:expect((given.location or "") ~= "", 'the tensor "%s" is external, but names no file', name)
  source:expect(Source.is_count(offset), 'the tensor "%s" has a bad offset', name)
  source:expect(length == bytes, 'the tensor "%s" needs %.0f bytes, and states another length', name, bytes)
  return open_external(source, given.location):tensor(offset, dtype, message.dims)
end

local typed_fields = { float32 = "float_data", float64 = "double_data", int64 = "int64_data" }

---The tensor that a message holds, on the CPU; or nil and the name of an element type that Tycho lacks.
---@param source tycho.files.Source
---@param message table
---@return tycho.Tensor?
---@return string?
function messages.tensor(source, message)
  local dtype, lacking = messages.dtype(message.data_type)
  if not dtype or message.segment then
    return nil, lacking or "segmented"
  end
  local shape, width = message.dims, Source.widths[dtype]
  local count = source:count(shape)
  if message.location == 1 then
    return read_external(source, message, dtype, count * width)
  end
  local data = message.raw_data or message[typed_fields[dtype] or "int32_data"]
  local held = data and data:numel() / (message.raw_data and width or 1) or 0
  local name = messages.shown(message.name)
  source:expect(held == count, 'the tensor "%s" has %.0f elements, and data for %.14g', name, count, held)
  if count == 0 then
    return ty.zeros(shape, { dtype = dtype })
  elseif message.raw_data then
    return Source.new(source.name, data):tensor(0, dtype, shape)
  elseif dtype == "float16" or dtype == "bfloat16" then -- stored as their bits
    local bytes = native.tensor_in_bytes(
      ty.stack({ data % 256, data:floor_divide(256) }, 2):byte(),
      0,
      "uint8",
      { 2 * count }
    )
    return native.tensor_in_bytes(bytes, 0, dtype, shape)
  end
  return data:to(dtype):reshape(shape)
end

---The message for a tensor.
---@param x tycho.Tensor
---@param name? string
---@return table
function messages.of_tensor(x, name)
  local data = x:detach():to("cpu"):contiguous()
  return { name = name, dims = x.shape, data_type = messages.type_numbers[x.dtype], raw_data = data }
end

return messages
