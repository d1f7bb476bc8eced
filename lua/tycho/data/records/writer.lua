local Source = require("tycho.files.source")
local check = require("tycho.check")
local class = require("tycho.support.class")
local layout = require("tycho.data.records.layout")
local lines = require("tycho.data.records.lines")
local native = require("tycho.native")
local output = require("tycho.files.output")

---Writes a file of records. A binary record is a string, or anything that `ty.save` takes; a text record is a
---line. Each reaches the system before `write` returns, so a kill costs at most the record being written.
---
---    local writer = data.RecordWriter("train.rec", { append = true })
---@class tycho.data.RecordWriter
---@field path string
---@field format "binary"|"text" Default: that of the file appended to, else "binary".
---@field private file? tycho.Tensor Its handle.
---@overload fun(path: string, options?: { format?: "binary"|"text", append?: boolean }): tycho.data.RecordWriter
local RecordWriter = class(nil, "writer")

local NAME = "data.RecordWriter"
local read_arguments = check.signature(NAME, "path * format? append?", { append = false })

---Cuts off a torn record, and returns what must come before a new one.
local function prepare_append(writer, source)
  local format = layout.is_binary(source) and "binary" or "text"
  if format ~= (writer.format or format) then
    source:fail("cannot append %s records: it holds %s ones", writer.format, format)
  end
  writer.format = format
  if format == "binary" then
    local length = layout.whole_length(source)
    if length < source.size then
      source:check_unchanged() -- or the torn record is one that another writer is still at
      native.truncate_file(writer.path, length)
    end
    return ""
  elseif lines.is_wide(source) then
    source:fail("cannot append UTF-8 lines: it has another encoding")
  end
  lines.piece(source:part(0, math.min(source.size, 4096)), 0) -- refuses what is not text
  local is_ended = source:has(source.size - 1, "\n") or source.size == 3 and source:has(0, "\239\187\191")
  return is_ended and "" or "\n"
end

---@param ... any The path, and options.
function RecordWriter:init(...)
  local args = read_arguments(...)
  check.one_of(NAME .. ": format", args.format or "binary", { "binary", "text" })
  check.type(NAME .. ": append", args.append, "boolean")
  local kind, size = native.describe_path(args.path)
  self.path, self.format = args.path, args.format
  local start = ""
  if args.append and kind and (size > 0 or kind ~= "file") then
    local source = Source.on_disk(self.path)
    start = source:attempt(function()
      return prepare_append(self, source)
    end)
    source:close()
  else
    self.format = self.format or "binary"
    output.write(self.path, { self.format == "binary" and layout.FILE_HEADER or "" })
  end
  self.file = output.open_to_append(self.path)
  self:put(start)
end

---@private
---@param bytes string
function RecordWriter:put(bytes)
  if not self.file then
    check.fail("cannot write %s: its writer is closed", self.path)
  end
  native.append_to_file(self.file, bytes)
end

---@param record any
---@param ... nil
function RecordWriter:write(record, ...)
  if rawequal(record, nil) or select("#", ...) > 0 then
    check.fail("write: takes one record; put several values in a table")
  elseif self.format == "binary" then
    return self:put(layout.encode(record))
  end
  local is_line = type(record) == "string" and not record:find("[%z\r\n]") and native.is_utf8(record)
  check.that(is_line, "write: a text record", "UTF-8 without line breaks or zero bytes", record)
  self:put(record .. "\n")
end

---Waits until the records are on disk.
---
---    data.RecordWriter("train.records"):flush()
function RecordWriter:flush(...)
  check.no_more("flush", ...)
  if self.file then
    native.sync_file(self.file)
  end
end

---Flushes, and ends the writing.
---
---    data.RecordWriter("train.records"):close()
function RecordWriter:close(...)
  check.no_more("close", ...)
  if self.file then
    local file = self.file --[[@as tycho.Tensor]]
    self.file = nil
    native.sync_file(file)
    file:free()
  end
end

return RecordWriter
