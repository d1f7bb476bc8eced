---What the writers of file formats share.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")
local recording = require("tycho.recording")
local ty = require("tycho")

local output = {}

---A tensor that is made only when its turn comes to be written.
---@alias tycho.files.LazyTensor { dtype: string, shape: integer[], make: fun(): tycho.Tensor }

---@alias tycho.files.Piece string|tycho.Tensor|tycho.files.LazyTensor

local CHUNK = 2 ^ 22 -- elements that pass through the host's memory at a time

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

---@param piece tycho.files.Piece
---@return integer
function output.length(piece)
  if type(piece) == "string" then
    return #piece
  end
  local length = Source.widths[piece.dtype]
  for _, size in ipairs(piece.shape) do
    length = length * size
  end
  return length
end

local function make(lazy)
  local x = lazy.make()
  local fits = x.dtype == lazy.dtype and table.concat(x.shape, ",") == table.concat(lazy.shape, ",")
  check.that(fits, "a tensor to save", "of the dtype and shape that were stated", x)
  return x
end

---Iterates over the bytes of pieces: strings, and row-major CPU tensors that each last until the next step.
---@param pieces tycho.files.Piece[]
---@return fun(): (string|tycho.Tensor)?
local function chunks(pieces)
  if recording.active() then
    check.fail("cannot save inside a compiled function; do that outside, on what it returns")
  end
  local number, flat, done, chunk = 0, nil, 0, nil
  return function()
    if chunk then
      chunk:free()
    end
    while not flat or done == #flat do
      number = number + 1
      local piece = pieces[number]
      if type(piece) == "string" or not piece then
        return piece
      end
      local x = check.is_tensor(piece) and piece or make(piece)
      flat, done = x:detach():reshape(x:numel()), 0
    end
    chunk = flat:narrow(1, done + 1, math.min(CHUNK, #flat - done)):to("cpu"):contiguous()
    chunk = native.is_on_demand(chunk) and chunk:clone() or chunk
    done = done + #chunk
    return chunk
  end
end

---Continues the CRC-32 `so_far` over a piece.
---@param piece tycho.files.Piece
---@param so_far? integer
---@return integer
function output.crc32(piece, so_far)
  for bytes in chunks({ piece }) do
    so_far = native.crc32(bytes, so_far)
  end
  return so_far or 0
end

---@param pieces tycho.files.Piece[]
---@return string
function output.string(pieces)
  local parts = {}
  for bytes in chunks(pieces) do
    parts[#parts + 1] = type(bytes) == "string" and bytes
      or ffi.string(bytes:data_ptr(), output.length(bytes))
  end
  return table.concat(parts)
end

---Replaces a file, atomically, with the pieces one after another.
---@param path string
---@param pieces tycho.files.Piece[]
function output.write(path, pieces)
  native.write_file(path, chunks(pieces))
end

---A handle for `native.append_to_file`, which outlives any enclosing `ty.scope`.
---@param path string
---@return tycho.Tensor
function output.open_to_append(path)
  return ty.scope(false, native.open_file, path, true)
end

---Makes a folder and those above it.
---@param path string
function output.make_folder(path)
  for last in path:gmatch("[^/]+()") do
    native.make_folder(path:sub(1, last - 1))
  end
end

return output
