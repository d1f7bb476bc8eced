local RecordReader = require("tycho.data.records.reader")
local check = require("tycho.check")
local class = require("tycho.support.class")
local layout = require("tycho.data.records.layout")
local native = require("tycho.native")
local output = require("tycho.files.output")

---Writes a file of records. A binary record is a string, or anything that `ty.save` takes; a text record is a
---line. Each reaches the system before `write` returns, so a kill costs at most the record being written.
---
---    local writer = data.RecordWriter("train.rec", { append = true })
---@class tycho.data.RecordWriter
---@field path string
---@field format "binary"|"text" Default: that of the file appended to, else "binary".
---@field private file? file*
---@field private length integer Of the whole records.
---@overload fun(path: string, options?: { format?: "binary"|"text", append?: boolean }): tycho.data.RecordWriter
local RecordWriter = class()

local NAME = "data.RecordWriter"
local read_arguments = check.signature(NAME, "path * format? append?", { append = false })

---@param ... any The path, and options.
function RecordWriter:init(...)
  local args = read_arguments(...)
  check.one_of(NAME .. ": format", args.format or "binary", { "binary", "text" })
  check.type(NAME .. ": append", args.append, "boolean")
  local kind, size = native.describe_path(args.path)
  local earlier = args.append and kind and (size > 0 or kind ~= "file") and RecordReader(args.path)
  self.path, self.format = args.path, args.format or earlier and earlier.format or "binary"
  if not earlier then
    local header = self.format == "binary" and layout.FILE_HEADER or ""
    output.write(self.path, { header })
    self.length = #header
  elseif earlier.format ~= self.format then
    check.fail("%s: cannot append %s records: it holds %s ones", self.path, self.format, earlier.format)
  else
    self.length = size - earlier.torn
    native.truncate_file(self.path, self.length)
  end
  local file, reason = io.open(self.path, "a+b")
  self.file = file or check.fail("cannot write %s", reason)
  self.file:setvbuf("no")
  if self.format == "text" and self.file:seek("end", -1) and self.file:read(1) ~= "\n" then
    self:put("\n")
  end
end

---@private
---@param bytes string
function RecordWriter:put(bytes)
  if not self.file then
    check.fail("cannot write %s: its writer is closed", self.path)
  end
  local ok, reason = self.file:write(bytes)
  if not ok then
    native.truncate_file(self.path, self.length)
    check.fail("cannot write %s: %s", self.path, reason)
  end
  self.length = self.length + #bytes
end

---@param record any
---@param ... nil
function RecordWriter:write(record, ...)
  if rawequal(record, nil) or select("#", ...) > 0 then
    check.fail("write: takes one record; put several values in a table")
  elseif self.format == "binary" then
    return self:put(layout.encode(record))
  end
  local is_line = type(record) == "string" and not record:find("[%z\r\n]")
  check.that(is_line, "write: a text record", "a string without line breaks or zero bytes", record)
  self:put(record .. "\n")
end

---Waits until the records are on disk.
function RecordWriter:flush(...)
  check.no_more("flush", ...)
  native.sync_file(self.path)
end

---Flushes, and ends the writing.
function RecordWriter:close(...)
  check.no_more("close", ...)
  if self.file then
    self.file:close()
    self.file = nil
    self:flush()
  end
end

return RecordWriter
