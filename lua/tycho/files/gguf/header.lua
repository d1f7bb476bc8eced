---The header of one GGUF file: its metadata, and where its tensors lie.
local check = require("tycho.check")
local ffi = require("ffi")
local Source = require("tycho.files.source")
local types = require("tycho.files.gguf.types")

local MAX_BYTES, MAX_VALUES, MAX_TENSORS, MAX_DEPTH = 100e6, 2 ^ 22, 2 ^ 17, 8

---@class tycho.files.GgufEntry
---@field name string
---@field dtype string
---@field shape integer[] In PyTorch's order, which is the reverse of the file's.
---@field first integer
---@field bytes integer
---@field source tycho.files.Source

local Reader = {}
Reader.__index = Reader

---Moves on, and gives the place where it was.
function Reader:skip(length)
  local at = self.at
  self.source:check_range(at, length)
  if at + length > MAX_BYTES then
    self.source:fail("its header is too large: the limit is 100 MB")
  end
  self.at = at + length
  return at
end

function Reader:unsigned(width)
  return self.source:unsigned(self:skip(width), width)
end

---Refuses a count before anything is done for each of its items, which take `least` bytes or more.
function Reader:check_count(what, count, least, most)
  self.source:check_range(self.at, count * least)
  if count > most then
    self.source:fail("it states %.0f %s, and the limit is %d", count, what, most)
  end
end

function Reader:string()
  local length = self:unsigned(8)
  return self.source:string(self:skip(length), length)
end

function Reader:kind()
  local number = self:unsigned(4)
  return types.value[number] or self.source:fail("damaged: its metadata has the unknown type %.0f", number)
end

local cell = ffi.new("union { uint32_t bits; float real; }") --[[@as any]]

function Reader:value(kind, depth)
  local source, width = self.source, Source.widths[kind]
  if kind == "string" then
    return self:string()
  elseif kind == "array" then
    source:expect(depth < MAX_DEPTH, "its lists nest more than %d deep", MAX_DEPTH)
    local item, count, list = self:kind(), self:unsigned(8), {}
    self:check_count("values", count, Source.widths[item] or 8, MAX_VALUES)
    self.values = self.values + count
    self:check_count("values", self.values, 0, MAX_VALUES)
    for i = 1, count do
      list[i] = self:value(item, depth + 1)
    end
    return list
  elseif kind == "float32" then -- a file's NaN must never become a Lua value: see Source:double
    cell.bits = self:unsigned(4)
    return cell.bits % 2 ^ 31 > 0x7f800000 and 0 / 0 or cell.real
  elseif kind == "float64" then
    return source:double(self:skip(8))
  elseif kind == "bool" then
    return self:unsigned(1) ~= 0
  elseif kind:find("^int") then
    return source:signed(self:skip(width), width)
  elseif kind == "uint64" then
    local value = source:signed(self:skip(8), 8)
    return (type(value) == "cdata" or value < 0) and ffi.cast("uint64_t", 0LL + value) or value
  end
  return self:unsigned(width)
end

function Reader:entry()
  local source, name, rank, shape = self.source, self:string(), self:unsigned(4), {}
  self:check_count("dimensions", rank, 8, Source.MAX_RANK)
  for d = rank, 1, -1 do
    shape[d] = self:unsigned(8)
  end
  local number, first = self:unsigned(4), self:unsigned(8)
  local dtype = types.tensor[number]
  local block = types.block_of(dtype)
  if not block then
    source:fail(
      "tensor %s has the type %s, which Tycho does not read; choose a file in Q4_K_M, Q5_K_M, Q6_K, Q8_0, Q4_0 or F16",
      check.describe(name),
      dtype or ("number %.0f"):format(number)
    )
  end
  ---@cast block -nil
  local bytes = source:count(shape) / block.length * block.bytes
  source:expect((shape[rank] or 1) % block.length == 0, "the rows of %s are not whole blocks", check.describe(name))
  return { name = name, dtype = dtype, shape = shape, first = first, bytes = bytes, source = source }
end

local function place_entries(source, entries, start, alignment)
  table.sort(entries, function(a, b)
    return a.first < b.first or (a.first == b.first and a.bytes < b.bytes)
  end)
  local reached = 0
  for _, entry in ipairs(entries) do
    source:check_range(start + entry.first, entry.bytes)
    -- Writers leave no gaps, so this also catches most changes to a shape, a type or an offset.
    local is_next = entry.first == reached + -reached % alignment
    source:expect(is_next, "tensor %s does not start where the one before it ends", check.describe(entry.name))
    reached, entry.first = entry.first + entry.bytes, start + entry.first
  end
end

---@param source tycho.files.Source
---@return table<string, any> metadata
---@return tycho.files.GgufEntry[] entries
return function(source)
  if not source:check_content():has(0, "GGUF") then
    source:fail("not a GGUF file")
  end
  local reader = setmetatable({ source = source, at = 4, values = 0 }, Reader)
  local version = reader:unsigned(4)
  if version == 2 * 2 ^ 24 or version == 3 * 2 ^ 24 then
    source:fail("it is big-endian; convert it with the gguf package's gguf-convert-endian")
  elseif version ~= 2 and version ~= 3 then
    source:fail("it has GGUF version %.0f, and Tycho reads 2 and 3", version)
  end
  local tensor_count, key_count, metadata, entries = reader:unsigned(8), reader:unsigned(8), {}, {}
  reader:check_count("tensors", tensor_count, 24, MAX_TENSORS)
  reader:check_count("keys", key_count, 13, MAX_TENSORS)
  for _ = 1, key_count do
    local key = reader:string()
    source:expect(rawequal(metadata[key], nil), "it has the key %s twice", check.describe(key))
    metadata[key] = reader:value(reader:kind(), 0)
  end
  for i = 1, tensor_count do
    entries[i] = reader:entry()
  end
  local alignment = metadata["general.alignment"] or types.ALIGNMENT
  local is_power = Source.is_count(alignment) and math.frexp(alignment) == 0.5
  source:expect(is_power, "its alignment, %s, is not a power of two", check.describe(alignment))
  place_entries(source, entries, reader.at + -reader.at % alignment, alignment)
  return metadata, entries
end
