---The files of `torch.save`: a pickle whose tensors refer to storages kept beside it. They come as a zip archive
---(since PyTorch 1.6), as pickles and storages in a row (before), or as a tar archive (the first releases).
local Python = require("tycho.files.python")
local Source = require("tycho.files.source")
local check = require("tycho.check")
local pickle = require("tycho.files.pickle")
local zip = require("tycho.files.zip")

local pytorch = {}

local MAGIC_NUMBER = "\138\10\108\252\156\70\249\32\106\168\80\25" -- as a pickle writes it

---A storage whose `bytes`, a source, must be set before its elements are asked for.
local function new_storage(python, own_dtype, big_endian)
  local storage, by_dtype = pickle.object({ width = Source.widths[own_dtype] }), {}
  function storage.elements(dtype)
    dtype = dtype or own_dtype
    if not by_dtype[dtype] then
      python:expect(storage.bytes, "a storage")
      local count = math.floor(storage.bytes.size / Source.widths[dtype])
      by_dtype[dtype] = storage.bytes:tensor(0, dtype, { count }, { big_endian = big_endian })
    end
    return by_dtype[dtype]
  end
  return storage
end

---A part of another storage, which early releases could make.
local function storage_view(python, storage, offset, count)
  python:expect(storage, "a storage")
  return pickle.object({
    elements = function()
      return python.source:view(storage.elements(), offset, { count }, { 1 })
    end,
  })
end

---Resolves ids of the form { "storage", class, key, device, count, view? }.
local function resolver(python, storages, big_endian)
  return function(id)
    python:expect(pickle.is_container(id) and id[1] == "storage" and type(id[3]) == "string", "a storage")
    storages[id[3]] = storages[id[3]] or new_storage(python, python:dtype(id[2]), big_endian)
    local view = id[6]
    return pickle.is_container(view) and storage_view(python, storages[id[3]], view[2], view[3])
      or storages[id[3]]
  end
end

---The members by name, without the folder that they are all in; nil if the archive is not PyTorch's.
local function zip_members(source)
  local members = {}
  for _, entry in ipairs(zip.entries(source)) do
    members[entry.name:match("^[^/]*/(.*)") or ""] = entry
  end
  return members["data.pkl"] and members
end

local function read_zip(source)
  local members, storages = zip_members(source), {}
  if members["constants.pkl"] then
    source:fail("it is a TorchScript program; in Python, save its state_dict(), or export it to ONNX")
  end
  local big_endian = members.byteorder and zip.open(source, members.byteorder):has(0, "big")
  local program = zip.open(source, members["data.pkl"])
  if program.size > 100 * source.size then
    source:fail("too large: its pickle unpacks to more than 100 times the file")
  end
  local python = Python.new(source, program.size)
  local value = python:unpickle(program, 0, resolver(python, storages, big_endian))
  for key, storage in pairs(storages) do
    source:expect(members["data/" .. key], "storage %s is missing", check.describe(key))
    storage.bytes = zip.open(source, members["data/" .. key])
  end
  return python:finish(value)
end

---Reads a count and that many elements into `storage`, and returns the offset of what follows.
local function fill_storage(source, at, storage)
  local length = source:unsigned(at, 8) * storage.width
  storage.bytes = source:part(at + 8, length)
  return at + 8 + length
end

local function read_row(source)
  local python, storages, at = Python.new(source), {}, 0
  for _ = 1, 3 do -- the magic number, the format's version and facts about the machine
    at = select(2, python:unpickle(source, at))
  end
  local value, keys
  value, at = python:unpickle(source, at, resolver(python, storages))
  keys, at = python:unpickle(source, at)
  python:expect(pickle.is_container(keys), "its storages")
  for _, key in ipairs(keys) do
    python:expect(storages[key], "its storages")
    at = fill_storage(source, at, storages[key])
  end
  return python:finish(value)
end

local function tar_members(source)
  local members, at = {}, 0
  while not source:has(at, "\0") and at < source.size do
    local name = source:string(at, 100):match("^%Z*")
    local size = tonumber(source:string(at + 124, 12):match("^ *([0-7]+)") or "", 8)
    source:expect(size, "a tar header has no size")
    members[name] = source:part(at + 512, size)
    at = at + 512 + size + -size % 512
  end
  if not (members.storages and members.tensors and members.pickle) then
    source:fail("a tar archive, but not PyTorch's, or truncated")
  end
  return members
end

---Calls `read(header, offset)`, which returns the next offset, for each item of a member that starts with a count.
local function each_item(python, member, read)
  local count, at = python:unpickle(member, 0)
  python:expect(Source.is_count(count), "a count")
  for _ = 1, count do
    local header, after = python:unpickle(member, at)
    python:expect(pickle.is_container(header) and Source.is_count(header[1]), "a storage or tensor")
    at = read(header, after)
  end
  return at
end

local function read_tar(source)
  local python, members, known = Python.new(source), tar_members(source), {}
  local after_storages = each_item(python, members.storages, function(header, at)
    known[header[1]] = new_storage(python, python:dtype(header[3]))
    return fill_storage(members.storages, at, known[header[1]])
  end)
  local views = python:unpickle(members.storages, after_storages)
  python:expect(pickle.is_container(views), "its storages")
  for _, view in ipairs(views) do
    python:expect(pickle.is_container(view) and Source.is_count(view[1]), "a storage")
    local whole = known[view[2]]
    known[view[1]] = storage_view(python, whole and whole.bytes and whole, view[3], view[4])
  end
  each_item(python, members.tensors, function(header, at)
    local rank, shape, strides = members.tensors:unsigned(at, 4), {}, {}
    python:expect(rank <= 64, "a tensor")
    for d = 1, rank do
      shape[d], strides[d] =
        members.tensors:unsigned(at + 8 * d, 8), members.tensors:unsigned(at + 8 * (rank + d), 8)
    end
    at = at + 8 + 16 * rank
    known[header[1]] = python:tensor(known[header[2]], members.tensors:unsigned(at, 8), shape, strides)
    return at + 8
  end)
  return python:finish((python:unpickle(members.pickle, 0, function(id)
    return known[tonumber(id)]
  end)))
end

local function reader_for(source)
  if zip.recognises(source) then
    return zip_members(source) and read_zip
  elseif source:has(0, "\128") then -- from protocol 4 on, a frame's length comes first
    return (source:has(2, MAGIC_NUMBER) or source:has(11, MAGIC_NUMBER)) and read_row
  end
  return source:has(257, "ustar") and read_tar
end

---@param source tycho.files.Source
---@return boolean
function pytorch.recognises(source)
  return reader_for(source) and true or false
end

---@param source tycho.files.Source
---@return any
function pytorch.read(source)
  return reader_for(source)(source)
end

return pytorch
