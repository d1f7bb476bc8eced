local Dataset = require("tycho.data.dataset")
local Source = require("tycho.files.source")
local check = require("tycho.check")
local class = require("tycho.support.class")
local layout = require("tycho.data.records.layout")
local lines = require("tycho.data.records.lines")
local native = require("tycho.native")
local ty = require("tycho")

---Reads the records that a file holds when it is opened, in order or by position. It is a data set, and any
---number of workers can share it. Any text file is a file of records, one a line.
---
---    for record in data.RecordReader("train.rec"):iter() do end
---@class tycho.data.RecordReader: tycho.data.Dataset
---@field path string
---@field format "binary"|"text"
---@field torn integer The bytes after the last whole record.
---@field position integer Of the record that `read` gives next.
---@field private bytes? tycho.Tensor The whole file, or else
---@field private file? tycho.Tensor its handle.
---@field private index tycho.Tensor The offset and checksum of each record in turn, then the end of the last.
---@field private any_bytes boolean Whether lines need not be UTF-8.
---@overload fun(path: string, options?: { encoding?: string }): tycho.data.RecordReader
local RecordReader = class(Dataset)

---Files are read into memory, where nothing can disturb them, while they fit in this together. Others stay on disk.
local MAX_RESIDENT = 2 ^ 28

local resident = setmetatable({}, { __mode = "k" })

---FFI pointers cannot go to a worker with the reader, so each Lua state makes its own.
local cursors = setmetatable({}, { __mode = "k" })

local function fits_in_memory(size)
  for _, held in pairs(resident) do
    size = size + held
  end
  return size <= MAX_RESIDENT
end

---In a tensor, as there may be more records than a list can hold.
local function build_index(source, format)
  local index, count = ty.empty({ 1024 }, { dtype = "float64" }), 0
  local to, capacity = index:data_ptr(), #index
  local limit = format.index(source, function(offset, crc)
    if count + 3 > capacity then
      index = ty.cat({ index, ty.empty_like(index) })
      to, capacity = index:data_ptr(), #index
    end
    to[count], to[count + 1], count = offset, crc, count + 2
  end)
  to[count] = limit
  return index:narrow(1, 1, count + 1):clone()
end

local read_arguments = check.signature("data.RecordReader", "path * encoding?")

---@param ... any The path, and options. A text file's `encoding` is one of iconv's names, or "bytes" for none.
function RecordReader:init(...)
  ty.scope(false, self.open, self, read_arguments(...))
end

---@private
---@param args { path: string, encoding?: string }
function RecordReader:open(args)
  local on_disk = Source.on_disk(args.path)
  self.path, self.position, self.any_bytes = args.path, 1, args.encoding == "bytes"
  local source = on_disk:attempt(function(source)
    self.format = layout.is_binary(source) and "binary" or "text"
    if self.format == "text" and not self.any_bytes and (args.encoding or lines.is_wide(source)) then
      source = Source.text(self.path, args.encoding)
    elseif fits_in_memory(source.size) then
      source = source:in_memory()
    end
    self.index = build_index(source, self.format == "binary" and layout or lines)
    return source
  end)
  self.bytes, self.file, self.torn = source.bytes, source.file, source.size - self.index[-1]:item()
  if self.bytes then
    resident[self] = math.max(source.size, MAX_RESIDENT / 1024) -- which keeps the table short
    on_disk:close()
  end
end

---@return integer
function RecordReader:size()
  return (#self.index - 1) / 2
end

---@param i integer
---@return any
function RecordReader:get(i)
  self:check_position(i)
  if not cursors[self] then
    local source = self.bytes and Source.new(self.path, self.bytes) or Source.on_disk(self.path, self.file)
    cursors[self] = { source = source, index = self.index, entries = self.index:data_ptr() }
  end
  local source = cursors[self].source
  local entry, format = cursors[self].entries + 2 * (i - 1), self.format == "binary" and layout or lines
  local record = format.decode(source, entry[0], entry[2], entry[1], i)
  if rawequal(record, nil) then
    source:fail("another program has changed record %d since the file was opened", i)
  elseif format == lines and not self.any_bytes and not native.is_utf8(record) then
    source:fail('line %d is not UTF-8; pass the option `encoding`, such as "windows-1252", or "bytes"', i)
  end
  return record
end

---The next record, or nil after the last. A damaged one is an error, and the next call goes on after it.
---
---    local first = data.RecordReader("train.records"):read()
---@return any
function RecordReader:read()
  if self.position <= self:size() then
    self.position = self.position + 1
    return self:get(self.position - 1)
  end
end

---Iterates over the records from the current position.
---
---    for record in data.RecordReader("train.records"):iter() do print(record) end
---@return fun(): any
function RecordReader:iter()
  return function()
    return self:read()
  end
end

---Makes record `i` the next to be read.
---
---    data.RecordReader("train.records"):seek(1)
---@param i integer
function RecordReader:seek(i)
  check.positive_integer("seek: the position", i)
  check.range("seek: the position", i, 1, self:size() + 1)
  self.position = i
end

function RecordReader:rewind()
  self.position = 1
end

return RecordReader
