---Writes GGUF, version 3.
local ffi = require("ffi")
local native = require("tycho.native")
local output = require("tycho.files.output")
local Source = require("tycho.files.source")
local structure = require("tycho.files.structure")
local types = require("tycho.files.gguf.types")

---llama.cpp insists on each key's type, so a value states it. A list's is that of its items.
---@alias tycho.files.GgufValue { [1]: string, [2]: any }

local function inverse(names)
  local numbers = {}
  for number, name in pairs(names) do
    numbers[name] = output.unsigned(number, 4)
  end
  return numbers
end

local tensor_types, value_types = inverse(types.tensor), inverse(types.value)

local function encoded(kind, value)
  if kind == "string" then
    return output.unsigned(#value, 8) .. value
  elseif kind == "float32" then
    return ffi.string(ffi.new("float[1]", value), 4)
  end
  return output.unsigned(value == true and 1 or value or 0, Source.widths[kind])
end

local function encoded_field(key, kind, value)
  if type(value) ~= "table" then
    return encoded("string", key) .. value_types[kind] .. encoded(kind, value)
  end
  local parts = { encoded("string", key), value_types.array, value_types[kind], output.unsigned(#value, 8) }
  for _, item in ipairs(value) do
    parts[#parts + 1] = encoded(kind, item)
  end
  return table.concat(parts)
end

local function padding(length)
  return ("\0"):rep(-length % types.ALIGNMENT)
end

---@param path string
---@param tensors table<string, tycho.Tensor>
---@param metadata table<string, tycho.files.GgufValue> Those without a value are left out.
return function(path, tensors, metadata)
  local fields, entries, pieces, offset = {}, {}, { "" }, 0 ---@type string[], string[], tycho.files.Piece[], integer
  for _, key in ipairs(structure.sorted_keys(metadata)) do
    local kind, value = metadata[key][1], metadata[key][2]
    fields[#fields + 1] = value ~= nil and encoded_field(key, kind, value) or nil
  end
  for i, name in ipairs(structure.sorted_keys(tensors)) do
    local x = tensors[name]
    local entry = { encoded("string", name), output.unsigned(x:dim(), 4) }
    for d = x:dim(), 1, -1 do
      entry[#entry + 1] = output.unsigned(x:size(d), 8)
    end
    entries[i] = table.concat(entry) .. tensor_types[x.dtype] .. output.unsigned(offset, 8)
    local stored = native.block_formats[x.dtype] and native.operators.blocks_of(x) or x
    local length = output.length(stored)
    pieces[2 * i], pieces[2 * i + 1], offset = stored, padding(length), offset + length + #padding(length)
  end
  local start = "GGUF" .. output.unsigned(3, 4) .. output.unsigned(#entries, 8) .. output.unsigned(#fields, 8)
  local header = start .. table.concat(fields) .. table.concat(entries)
  pieces[1] = header .. padding(#header)
  output.write(path, pieces)
end
