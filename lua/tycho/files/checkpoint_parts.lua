---The files of a checkpoint that hold sharded tensors: one for each rank, beside the checkpoint's own file, which names
---them and is written last. docs/files.md describes the format.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local job = require("tycho.support.job")
local map_tensors = require("tycho.support.map_tensors")
local native = require("tycho.native")
local output = require("tycho.files.output")
local safetensors = require("tycho.files.safetensors")
local shards = require("tycho.support.shards")
local structure = require("tycho.files.structure")
local ty = require("tycho")

local operators = native.operators

local parts = {}

local NAME = "tycho.parts" -- the field that tells a reference from any other table

---One with only the name is for a tensor that is no part of a whole, yet differs from rank to rank.
---@alias tycho.files.PartReference { ["tycho.parts"]: string, dtype: string, shape: integer[], dim: integer }

local function path_of(checkpoint, rank)
  return ("%s.part-%d.safetensors"):format(checkpoint:gsub("%.safetensors$", ""), rank)
end

---@param name string Of a file.
---@return integer? number Of the checkpoint, if the file is a part of one.
---@return integer? rank
function parts.parse_name(name)
  local number, rank = name:match("^checkpoint%-(%d%d%d%d%d%d+)%.part%-(%d+)%.safetensors$")
  return tonumber(number), tonumber(rank)
end

---The header has the checksum of each tensor, so this stands for all of a file.
local function checksum_of(file)
  return file.has_checksums and native.crc32(file.source:string(0, file.start))
end

local function bytes_of(x)
  return native.block_formats[x.dtype] and operators.blocks_of(x) or x
end

-- ---- Saving ----

---A line for each tensor of the objects' states. Where ranks' lines differ, each rank must save its own tensor.
---@param states table
---@return string
function parts.summarize(states)
  local named, lines = select(2, structure.encode(states)), {}
  for i, name in ipairs(structure.sorted_keys(named)) do
    local x = named[name]
    local content = shards.layout(x) and "part"
      or ("%s %.0f"):format(check.describe(x), output.crc32(bytes_of(x)))
    lines[i] = ("%.0f %s\n"):format(native.crc32(name), content)
  end
  return table.concat(lines)
end

---@return table<integer, true> places
local function differing_lines(summaries)
  local first, differing = {}, {}
  for rank, summary in ipairs(summaries) do
    if summary:gsub(" [^\n]*", "") ~= summaries[1]:gsub(" [^\n]*", "") then
      check.fail("checkpoints:save: the states of ranks 0 and %d have different tensors", rank - 1)
    end
    local i = 0
    for line in summary:gmatch("[^\n]+") do
      i = i + 1
      first[i] = first[i] or line
      differing[i] = differing[i] or line ~= first[i] or nil
    end
  end
  return differing
end

---Takes the tensors that only this rank has out of the objects' states.
---@param states table
---@param summaries string[] Of all ranks.
---@return table states With references in their places.
---@return table<string, tycho.Tensor> tensors
function parts.extract(states, summaries)
  local named, differing, names, tensors =
    select(2, structure.encode(states)), differing_lines(summaries), {}, {}
  for i, name in ipairs(structure.sorted_keys(named)) do
    local x = named[name]
    if (shards.layout(x) or differing[i]) and not names[x] then
      names[x], tensors[name] = name, x
    end
  end
  local referring = map_tensors(states, function(x)
    local layout = shards.layout(x)
    return layout and { [NAME] = names[x], dtype = x.dtype, shape = layout.shape, dim = layout.dim }
      or names[x] and { [NAME] = names[x] }
      or x
  end)
  return referring, tensors
end

---@param checkpoint string The path of its own file.
---@param tensors table<string, tycho.Tensor>
---@return integer checksum
function parts.write(checkpoint, tensors)
  local path = path_of(checkpoint, job.rank())
  output.write(path, safetensors.pieces(tensors))
  local file = safetensors.open(path)
  local checksum = checksum_of(file)
  file:close()
  return checksum
end

-- ---- Restoring ----

---@class tycho.files.Parts
---@field source tycho.files.Source The checkpoint's own file.
---@field checksums integer[] By rank, from 1.
---@field files table<integer, tycho.files.Safetensors> Those that are open, by rank.
---@field references tycho.files.PartReference[]
local Parts = {}
Parts.__index = Parts

---@private
function Parts:file(rank)
  if not self.files[rank] then
    local path = path_of(self.source.name, rank)
    if not native.describe_path(path) then
      self.source:fail(
        "its part %s is missing; a checkpoint's %d parts must lie beside it",
        path,
        #self.checksums
      )
    end
    local file = ty.scope(false, safetensors.open, path)
    self.files[rank] = file
    if checksum_of(file) ~= self.checksums[rank + 1] then
      file.source:fail("it is not the part that was saved with %s", self.source.name)
    end
  end
  return self.files[rank]
end

---A quantised tensor is read and joined as its bytes.
local function as_stored(reference, shape)
  local format, stored = native.block_formats[reference.dtype], { unpack(shape) }
  if format then
    stored[#stored] = stored[#stored] / format.length * format.bytes
  end
  return stored, format and "uint8" or reference.dtype
end

local function from_stored(reference, x)
  return native.block_formats[reference.dtype] and operators.from_blocks(x, reference.dtype) or x
end

---@private
function Parts:layout_of(reference, rank)
  return shards.layout_for(reference.shape, reference.dim, rank, #self.checksums)
end

---Reads the elements that `wanted` names, from those files alone that have some.
---@private
---@param reference tycho.files.PartReference
---@param wanted tycho.shards.Layout
---@return tycho.Tensor # As stored.
function Parts:read(reference, wanted)
  local shape, dtype = as_stored(reference, shards.shape_of_part(wanted))
  local rows, dim = ty.empty(shape, { dtype = dtype }), reference.dim
  local along = wanted.dim == dim and wanted or shards.layout_for(reference.shape, dim, 0, 1)
  for rank = 0, #self.checksums - 1 do
    local held = self:layout_of(reference, rank)
    local first = math.max(held.first, along.first)
    local count = math.min(held.first + held.count, along.first + along.count) - first
    if count > 0 then
      ty.scope(function()
        local x = bytes_of(self:file(rank):read(reference[NAME])):narrow(dim, first - held.first + 1, count)
        x = wanted.dim == dim and x or x:narrow(wanted.dim, wanted.first, wanted.count)
        rows:narrow(dim, first - along.first + 1, count):copy_(x)
      end)
    end
  end
  return rows
end

---The whole tensor, without memory: a sharded model reads its own rows of it, and any other all.
---@private
function Parts:on_demand(reference)
  local shape, dtype = as_stored(reference, reference.shape)
  local strides, step = {}, 1
  for d = #shape, 1, -1 do
    strides[d], step = step, step * shape[d]
  end
  local all = shards.layout_for(reference.shape, reference.dim, 0, 1)
  local x = native.on_demand(shape, strides, ty.empty({ 1 }, { dtype = dtype }), function(converted, written)
    if written then
      check.fail("cannot write to a tensor that is still in a checkpoint's parts; use :clone() first")
    end
    local values = self:read(reference, all)
    return converted and values:to(converted) or values
  end)
  x = from_stored(reference, x)
  shards.stored[x] = function(wanted)
    return from_stored(reference, self:read(reference, wanted))
  end
  return x
end

local function check_reference(source, reference)
  local dtype, shape, dim = reference.dtype, reference.shape, reference.dim
  local format = native.block_formats[dtype]
  local fits = source:count(shape) > 0
    and Source.is_count(dim)
    and dim >= 1
    and dim <= math.max(#shape, 1)
    and (format and dim < #shape and shape[#shape] % format.length == 0 or Source.widths[dtype])
  source:expect(fits, "a reference to its parts is wrong")
end

---Replaces the references in an object's state. Sharded tensors are read when they are used.
---@param value any
---@param is_module boolean Its buffers, as in `DataParallel`, may be those of rank 0.
---@return any
function Parts:resolve(value, is_module)
  if type(value) ~= "table" then
    return value
  elseif not value[NAME] then
    for key, item in pairs(value) do
      value[key] = self:resolve(item, is_module)
    end
    return value
  end
  self.source:expect(type(value[NAME]) == "string", "a reference to its parts is wrong")
  if value.dim then
    check_reference(self.source, value)
    table.insert(self.references, value)
    return self:on_demand(value)
  elseif #self.checksums ~= job.size() and not is_module then
    local format =
      "nothing was restored: each rank had its own %s, so it needs %d ranks again; or leave that object out"
    self.source:fail(format, check.describe(value[NAME]), #self.checksums)
  end
  return self:file(#self.checksums == job.size() and job.rank() or 0):read(value[NAME])
end

---Checks this rank's share of the files, from end to end.
function Parts:verify()
  for rank = job.rank(), #self.checksums - 1, job.size() do
    local file = self:file(rank)
    for _, reference in ipairs(self.references) do
      local name, entry = reference[NAME], file.entries[reference[NAME]]
      local shape, dtype = as_stored(reference, shards.shape_of_part(self:layout_of(reference, rank)))
      local fits = entry
        and entry.dtype == dtype
        and table.concat(entry.shape, " ") == table.concat(shape, " ")
      file.source:expect(fits, "its part of %s is missing or of another shape", check.describe(name))
      file:verify(name)
    end
  end
end

function Parts:close()
  for _, file in pairs(self.files) do
    file:close()
  end
  self.files = {}
end

---@param source tycho.files.Source The checkpoint's own file.
---@param checksums any What it lists for its parts.
---@return tycho.files.Parts
function parts.open(source, checksums)
  source:expect(type(checksums) == "table" and checksums[1], "its list of parts is missing")
  return setmetatable({ source = source, checksums = checksums, files = {}, references = {} }, Parts)
end

return parts
