---The objects in a file of Torch7's `torch.save`. Tensors and storages become tensors, and objects of other
---classes tables whose metatable has `__typename` and `__version`. Functions are skipped.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local stream = require("tycho.files.t7_stream")
local ty = require("tycho")

local reader = {}

local NIL, NUMBER, STRING, TABLE, OBJECT, BOOLEAN, OLDEST_FUNCTION, OLD_FUNCTION, FUNCTION =
  0, 1, 2, 3, 4, 5, 6, 7, 8

local MAX_DEPTH = 2000 -- a graph nests three deep for each node of its longest path

local dtypes = {
  Byte = "uint8",
  Char = "int8",
  Short = "int16",
  Int = "int32",
  Long = "int64",
  Half = "float16",
  Float = "float32",
  Double = "float64",
}

local function dtype_of(prefix)
  return prefix == "Cuda" and "float32" or prefix and dtypes[(prefix:gsub("^Cuda", ""))]
end

local Parser = {}
Parser.__index = Parser

function Parser:count(value)
  self.source:expect(
    Source.is_count(value),
    "it has the size %s before byte %d",
    tostring(value),
    self.input.at
  )
  return value
end

function Parser:string()
  return self.input:characters(self:count(self.input:int()))
end

function Parser:pairs_into(value, count)
  for _ = 1, self:count(count) do
    local key, item = self:value(), self:value()
    if not rawequal(key, nil) and key == key then -- nil is a skipped function
      rawset(value, key, item)
    end
  end
  return value
end

function Parser:tensor(dtype)
  local rank, shape, strides = self:count(self.input:int()), {}, {}
  for _, list in ipairs({ shape, strides }) do
    for d = 1, rank do
      list[d] = self.input:long()
    end
  end
  local first, storage = self.input:long(), self:value()
  if rank == 0 or self.source:count(shape) == 0 then -- to Torch7, no dimensions means no elements
    return ty.empty(rank == 0 and { 0 } or shape, { dtype = dtype })
  end
  self.source:expect(self.storages[storage] == dtype, "a tensor has no storage of its type")
  return self.source:view(storage, first - 1, shape, strides)
end

function Parser:storage(dtype)
  local storage = self.input:elements(dtype, self:count(self.input:long()))
  self.storages[storage] = dtype
  return storage
end

function Parser:fields_into(object, class)
  local fields = self:value()
  if type(fields) ~= "table" or self.unpacked[fields] then
    self.source:fail(
      "it holds a %s, a class with an encoding of its own that Tycho lacks",
      check.describe(class)
    )
  end
  ---@cast fields table
  self.unpacked[fields] = true
  for key, item in pairs(fields) do
    object[key] = item
  end
  return object
end

function Parser:object(index)
  local class = self:string()
  local version = tonumber(class:match("^V (%d+)$"))
  class = version and self:string() or class
  local tensor, storage =
    dtype_of(class:match("^torch%.(%a+)Tensor$")), dtype_of(class:match("^torch%.(%a+)Storage$"))
  if tensor or storage then
    return tensor and self:tensor(tensor) or self:storage(storage)
  end
  local object = setmetatable({}, { __typename = class, __version = version or 0 })
  self.known[index] = object
  if class == "tds.Hash" then
    return self:pairs_into(object, self.input:long())
  elseif class == "tds.Vec" then
    for i = 1, self:count(self.input:long()) do
      object[i] = self:value()
    end
    return object
  elseif class == "nn.DataParallelTable" and (version or 0) >= 2 then
    self:value() -- which GPUs it used
  end
  return self:fields_into(object, class)
end

---Passes over the bytecode. What the function captured must be read, as later objects may refer to it.
function Parser:skip_function()
  self:string()
  self:value()
end

function Parser:numbered(kind)
  local index = self.input:int()
  if not rawequal(self.known[index], nil) then
    return self.known[index] or nil
  end
  self.known[index] = kind == TABLE and {} or false
  if kind == TABLE then
    self:pairs_into(self.known[index], self.input:int())
  elseif kind == OBJECT then
    self.known[index] = self:object(index)
  else
    self:skip_function()
  end
  return self.known[index] or nil
end

function Parser:value()
  local kind, value = self.input:int(), nil
  if self.depth == MAX_DEPTH then
    self.source:fail("its objects nest more than %d deep, the limit", MAX_DEPTH)
  end
  self.depth = self.depth + 1
  if kind == NUMBER then
    value = self.input:double()
  elseif kind == STRING then
    value = self:string()
  elseif kind == BOOLEAN then
    value = self.input:int() == 1
  elseif kind == OLDEST_FUNCTION then
    self:skip_function()
  elseif kind == TABLE or kind == OBJECT or kind == OLD_FUNCTION or kind == FUNCTION then
    value = self:numbered(kind)
  else
    self.source:expect(kind == NIL, "it has the unknown type %d before byte %d", kind, self.input.at)
  end
  self.depth = self.depth - 1
  return value
end

local function parse(input)
  local parser = { source = input.source, input = input, known = {}, storages = {}, unpacked = {}, depth = 0 }
  local value = setmetatable(parser, Parser):value()
  local left = input.source.size - input.at
  if left > 2 or (left > 0 and input.source:string(input.at, left):find("%S")) then
    input.source:fail("not a Torch7 file, or damaged: %d bytes follow its one object", left)
  end
  return value
end

local function is_ascii(source)
  return source:string(0, math.min(source.size, 3)):find("^[1-8]\r?\n") ~= nil
end

---@param source tycho.files.Source
---@return boolean
function reader.recognises(source)
  return is_ascii(source) or source:has(1, "\0\0\0") and source:string(0, 1):find("[\1-\8]") ~= nil
end

---@param source tycho.files.Source
---@return any
function reader.read(source)
  if is_ascii(source) then
    return parse(stream.ascii(source))
  end
  local ok, value = pcall(parse, stream.binary(source, 8))
  if ok then
    return value
  end
  -- Nothing in a file says that it comes from Windows or a 32-bit machine, where a long has four bytes.
  local narrow, retried = pcall(parse, stream.binary(source, 4))
  if not narrow then
    error(value, 0)
  end
  return retried
end

return reader
