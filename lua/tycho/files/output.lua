---What the writers of file formats share.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")

local output = {}

---@alias tycho.files.Piece string|tycho.Tensor

---A whole number as little-endian bytes.
---@param value integer
---@param width integer
---@return string
function output.unsigned(value, width)
  local digits = {}
  for i = 1, width do
    digits[i] = value % 256
    value = math.floor(value / 256)
  end
  return string.char(unpack(digits))
end

---A piece as the bytes that go into the file: a tensor becomes row-major on the CPU.
---@param piece tycho.files.Piece
---@return tycho.files.Piece
function output.bytes(piece)
  if check.is_tensor(piece) then
    ---@cast piece tycho.Tensor
    return piece:detach():to("cpu"):contiguous()
  end
  return piece
end

---@param piece tycho.files.Piece
---@return integer
function output.length(piece)
  return type(piece) == "string" and #piece or piece:numel() * Source.widths[piece.dtype]
end

---@param piece tycho.files.Piece
---@return string
function output.string(piece)
  local bytes = output.bytes(piece)
  return type(bytes) == "string" and bytes or ffi.string(bytes:data_ptr(), output.length(bytes))
end

---Replaces a file, atomically, with the pieces one after another.
---@param path string
---@param pieces tycho.files.Piece[]
function output.write(path, pieces)
  local written = 0
  native.write_file(path, function()
    written = written + 1
    return output.bytes(pieces[written])
  end)
end

---Makes a folder and those above it.
---@param path string
function output.make_folder(path)
  for last in path:gmatch("[^/]+()") do
    native.make_folder(path:sub(1, last - 1))
  end
end

return output
