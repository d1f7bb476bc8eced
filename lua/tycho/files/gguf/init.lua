---Reads GGUF, the format of llama.cpp. A large model may be split into several files.
local check = require("tycho.check")
local native = require("tycho.native")
local read_header = require("tycho.files.gguf.header")
local Source = require("tycho.files.source")
local types = require("tycho.files.gguf.types")

local gguf = {}

local MAX_PARTS = 999

---All the parts of a file, with their headers checked.
---@class tycho.files.Gguf
---@field path string
---@field metadata table<string, any>
---@field entries tycho.files.GgufEntry[] In the files' order.
---@field by_name table<string, tycho.files.GgufEntry>
---@field opened tycho.files.Source[]
local File = {}
File.__index = File

function File:close()
  for _, source in ipairs(self.opened) do
    source:close()
  end
end

---@param entry tycho.files.GgufEntry
---@param options? { device?: string, dtype?: string } A quantised tensor keeps its dtype.
---@return tycho.Tensor
function gguf.tensor(entry, options)
  local source, block = entry.source, native.block_formats[entry.dtype]
  local x
  if block then
    local shape = { unpack(entry.shape) }
    shape[#shape] = shape[#shape] / block.length * block.bytes
    local bytes = source:tensor(entry.first, "uint8", shape, { device = options and options.device })
    x = native.operators.from_blocks(bytes, entry.dtype)
    bytes:free()
  else
    x = source:tensor(entry.first, entry.dtype, entry.shape, options)
  end
  source:check_unchanged()
  return x
end

---The entry of one matrix in a stack of them.
---@param entry tycho.files.GgufEntry
---@param index integer
---@return tycho.files.GgufEntry
function gguf.slice(entry, index)
  local shape, block = { unpack(entry.shape, 2) }, assert(types.block_of(entry.dtype))
  local bytes = entry.source:count(shape) / block.length * block.bytes
  local first = entry.first + (index - 1) * bytes
  return {
    name = entry.name,
    dtype = entry.dtype,
    shape = shape,
    first = first,
    bytes = bytes,
    source = entry.source,
  }
end

---The names of all the parts of a split file, or else just the name.
---@param name string
---@return string[]
function gguf.part_names(name)
  local stem, count = name:match("^(.*)%-%d%d%d%d%d%-of%-(%d%d%d%d%d)%.gguf$")
  local names = { name }
  for i = 1, stem and tonumber(count) <= MAX_PARTS and tonumber(count) or 0 do
    names[i] = ("%s-%05d-of-%s.gguf"):format(stem, i, count)
  end
  return names
end

local function add_entries(file, entries)
  for _, entry in ipairs(entries) do
    entry.source:expect(
      not file.by_name[entry.name],
      "it has the tensor %s twice",
      check.describe(entry.name)
    )
    file.entries[#file.entries + 1], file.by_name[entry.name] = entry, entry
  end
end

local function add_parts(file, given, count)
  local names = gguf.part_names(given.name)
  if #names ~= count then
    given:fail(
      "it is one of %s parts, which must keep names such as model-00001-of-00003.gguf",
      check.describe(count)
    )
  end
  for i, name in ipairs(names) do
    if native.describe_path(name) ~= "file" then
      given:fail("its part %s is missing", name)
    end
    local source = Source.on_disk(name)
    file.opened[i], source.device = source, given.device
    local metadata, entries = read_header(given.is_mapped and source:mapped() or source)
    source:expect(
      metadata["split.no"] == i - 1 and metadata["split.count"] == count,
      "it is not part %d of %d",
      i,
      count
    )
    file.metadata = i == 1 and metadata or file.metadata
    add_entries(file, entries)
  end
  local stated = file.metadata["split.tensors.count"]
  given:expect(
    stated == #file.entries,
    "its parts have %d tensors, not %s",
    #file.entries,
    check.describe(stated)
  )
end

---Calls `use` with the checked file, and closes any further parts afterwards.
---@param source tycho.files.Source
---@param use fun(file: tycho.files.Gguf): any, any
---@return any, any
local function with_parts(source, use)
  local metadata, entries = read_header(source)
  local file =
    setmetatable({ path = source.name, metadata = metadata, entries = {}, by_name = {}, opened = {} }, File)
  local ok, first, second = pcall(function()
    local count = metadata["split.count"] or 1
    if count == 0 or count == 1 then
      add_entries(file, entries)
    else
      add_parts(file, source, count)
    end
    return use(file)
  end)
  file:close()
  if not ok then
    error(first, 0)
  end
  return first, second
end

---Gives what `use` does for the file at a path, of which only the headers have been read.
---@param path string
---@param use fun(file: tycho.files.Gguf): any, any
---@return any, any
function gguf.with_file(path, use)
  local source = Source.on_disk(path)
  local first, second = source:attempt(function()
    return with_parts(source, use)
  end)
  source:close()
  return first, second
end

---@param source tycho.files.Source
---@return boolean
function gguf.recognises(source)
  return source:has(0, "GGUF")
end

---@param source tycho.files.Source
---@return table<string, tycho.Tensor> tensors
---@return table<string, any> metadata
function gguf.read(source)
  return with_parts(source, function(file)
    local tensors = {}
    for _, entry in ipairs(file.entries) do
      tensors[entry.name] = gguf.tensor(entry)
    end
    return tensors, file.metadata
  end)
end

return gguf
