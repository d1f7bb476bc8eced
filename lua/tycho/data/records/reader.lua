local Dataset = require("tycho.data.dataset")
local Source = require("tycho.files.source")
local check = require("tycho.check")
local class = require("tycho.support.class")
local layout = require("tycho.data.records.layout")
local native = require("tycho.native")

---Reads the records that a file holds when it is opened, in order or by position. It is a data set, and any
---number of workers can share it. Any text file is a file of records, one a line.
---
---    for record in data.RecordReader("train.rec"):iter() do end
---@class tycho.data.RecordReader: tycho.data.Dataset
---@field path string
---@field format "binary"|"text"
---@field torn integer The bytes after the last whole record.
---@field position integer Of the record that `read` gives next.
---@field private bytes tycho.Tensor
---@field private offsets tycho.Tensor
---@overload fun(path: string): tycho.data.RecordReader
local RecordReader = class(Dataset)

local read_arguments = check.signature("data.RecordReader", "path")

---@param ... string The path.
function RecordReader:init(...)
  self.path = read_arguments(...).path
  self.bytes = native.read_file(self.path)
  self.format = layout.is_binary(self.bytes) and "binary" or "text"
  self.offsets = layout.index(Source.new(self.path, self.bytes))
  self.torn, self.position = #self.bytes - self.offsets[-1]:item(), 1
end

---@return integer
function RecordReader:size()
  return #self.offsets - 1
end

---@param i integer
---@return any
function RecordReader:get(i)
  self:check_position(i)
  local source, offsets = Source.new(self.path, self.bytes), self.offsets:data_ptr()
  local first, limit = offsets[i - 1], offsets[i]
  if self.format == "binary" then
    return layout.decode(source, first, limit, i)
  elseif limit - first > layout.MAX_RECORD then
    source:fail("line %d is too large: the limit is 1 GiB", i)
  end
  for _, ending in ipairs({ "\n", "\r" }) do
    limit = limit > first and source:has(limit - 1, ending) and limit - 1 or limit
  end
  return source:string(first, limit - first)
end

---The next record, or nil after the last. A damaged one is an error, and the next call goes on after it.
---@return any
function RecordReader:read()
  if self.position <= self:size() then
    self.position = self.position + 1
    return self:get(self.position - 1)
  end
end

---Iterates over the records from the current position.
---@return fun(): any
function RecordReader:iter()
  return function()
    return self:read()
  end
end

---Makes record `i` the next to be read.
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
