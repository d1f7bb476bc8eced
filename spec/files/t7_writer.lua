-- Writes Lua values in Torch7's format, as its File.lua lays them out.
local ffi = require("ffi")
local ty = require("tycho")

local writer = {}

local kinds = { uint8 = "Byte", int32 = "Int", int64 = "Long", float32 = "Float", float64 = "Double" }

-- An object of a class. `before` is written ahead of its fields, as some classes do.
function writer.object(class, fields, version, before)
  return setmetatable(fields or {}, { class = class, version = version or 1, before = before })
end

function writer.storage(x, prefix)
  return setmetatable({}, { class = "torch." .. (prefix or kinds[x.dtype]) .. "Storage", elements = x })
end

function writer.view(storage, first, shape, strides)
  local class = getmetatable(storage).class:gsub("Storage", "Tensor")
  return setmetatable({}, { class = class, view = { shape, strides, first, storage } })
end

function writer.tensor(x, prefix)
  x = x:detach():contiguous()
  return writer.view(writer.storage(x:reshape(-1), prefix), 1, x.shape, x:stride())
end

-- A function of one of the three encodings, 6 to 8.
function writer.closure(kind, bytecode, upvalues)
  return setmetatable({}, { closure = kind, bytecode = bytecode, upvalues = upvalues })
end

-- `encoding` is "ascii", or the bytes of a long: 8 by default.
function writer.encode(root, encoding)
  local parts, numbers, count = {}, {}, 0
  local long = encoding == 4 and "int32_t" or "int64_t"
  local function put(ctype, list)
    if encoding == "ascii" then
      for i, value in ipairs(list) do
        parts[#parts + 1] = (
          type(value) == "number" and ("%.17g"):format(value) or tostring(value):sub(1, -3)
        ) .. (i == #list and "\n" or " ")
      end
    elseif #list > 0 then
      local array = ffi.new(ctype .. "[?]", #list, list)
      parts[#parts + 1] = ffi.string(array, ffi.sizeof(array))
    end
  end
  local function text(content, ctype)
    put(ctype or "int", { #content })
    parts[#parts + 1] = content .. (encoding == "ascii" and #content > 0 and "\n" or "")
  end
  local write
  local function write_pairs(value)
    local keys = {}
    for key in pairs(value) do
      keys[#keys + 1] = key
    end
    put("int", { #keys })
    for _, key in ipairs(keys) do
      write(key)
      write(value[key])
    end
  end
  local function write_object(value, about)
    text("V " .. (about.version or 1))
    text(about.class)
    if about.view then
      put("int", { #about.view[1] })
      put(long, about.view[1])
      put(long, about.view[2])
      put(long, { about.view[3] })
      write(about.view[4])
    elseif about.elements and about.elements.dtype == "uint8" then
      text(string.char(unpack(about.elements:totable())), long)
    elseif about.elements then
      put(long, { #about.elements })
      local ctypes = { int32 = "int", int64 = long, float32 = "float", float64 = "double" }
      put(ctypes[about.elements.dtype], about.elements:totable())
    else
      if about.before then
        write(about.before)
      end
      count = count + 1
      put("int", { 3, count })
      write_pairs(value)
    end
  end
  function write(value)
    value = ty.is_tensor(value) and writer.tensor(value) or value
    if type(value) == "number" then
      put("int", { 1 })
      return put("double", { value })
    elseif type(value) == "string" then
      put("int", { 2 })
      return text(value)
    elseif type(value) == "boolean" then
      return put("int", { 5, value and 1 or 0 })
    end
    local about = getmetatable(value) or {}
    put("int", { about.closure or about.class and 4 or 3 })
    if numbers[value] then
      return put("int", { numbers[value] })
    elseif about.closure ~= 6 then
      count = count + 1
      numbers[value] = count
      put("int", { count })
    end
    if about.closure then
      text(about.bytecode)
      write(about.upvalues)
    elseif about.class then
      write_object(value, about)
    else
      write_pairs(value)
    end
  end
  write(root)
  return table.concat(parts)
end

return writer
