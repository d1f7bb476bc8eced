local Dataset = require("tycho.data.dataset")
local RecordReader = require("tycho.data.records.reader")
local check = require("tycho.check")
local class = require("tycho.support.class")
local ty = require("tycho")

local json = require("cjson.safe").new()

---The values of a JSON Lines file, one on each line that is not blank. Each is parsed when it is asked for. A
---field that is `null` is absent; in a list, `null` is false.
---
---    local chats = data.JsonLinesDataset("chats.jsonl")
---@class tycho.data.JsonLinesDataset: tycho.data.Dataset
---@field private reader tycho.data.RecordReader
---@field private lines tycho.Tensor The number of each sample's line.
---@overload fun(path: string, options?: { encoding?: string }): tycho.data.JsonLinesDataset
local JsonLinesDataset = class(Dataset)

local read_arguments = check.signature("data.JsonLinesDataset", "path * encoding?")

---@param ... any The path, and options.
function JsonLinesDataset:init(...)
  local args = read_arguments(...)
  self.reader = RecordReader(args.path, { encoding = args.encoding })
  if self.reader.format ~= "text" then
    check.fail("%s: not JSON Lines: it is a binary record file; read it with data.RecordReader", args.path)
  end
  local lines, count = ty.empty({ self.reader:size() }, { dtype = "int64" }), 0
  local to = lines:data_ptr()
  for line = 1, #lines do
    if self.reader:get(line):find("[^%s\26]") then
      to[count], count = line, count + 1
    end
  end
  self.lines = lines:narrow(1, 1, count)
end

---@return integer
function JsonLinesDataset:size()
  return #self.lines
end

local function without_nulls(value)
  for key, item in pairs(type(value) == "table" and value or {}) do
    if item == json.null and type(key) == "string" then
      value[key] = nil
    else
      value[key] = without_nulls(item)
    end
  end
  return value ~= json.null and value
end

---@param i integer
---@return any
function JsonLinesDataset:get(i)
  self:check_position(i)
  local line = self.lines[i]:item()
  local value, reason = json.decode(self.reader:get(line))
  if reason then
    check.fail("%s: line %d is not one whole JSON value (%s)", self.reader.path, line, reason)
  end
  return without_nulls(value)
end

return JsonLinesDataset
