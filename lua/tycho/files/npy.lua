---NumPy's .npy format: a Python dictionary that describes one array, then its elements.
local check = require("tycho.check")
local output = require("tycho.files.output")

local npy = {}

local MAGIC = "\147NUMPY"
local MAX_HEADER = 65535

local codes = {
  bool = "b1",
  uint8 = "u1",
  int8 = "i1",
  int16 = "i2",
  int32 = "i4",
  int64 = "i8",
  float16 = "f2",
  float32 = "f4",
  float64 = "f8",
  complex64 = "c8",
  complex128 = "c16",
}
local dtypes = { u2 = "uint16", u4 = "uint32", u8 = "uint64" }
for dtype, code in pairs(codes) do
  dtypes[code] = dtype
end

local refused = {
  c32 = "complex256",
  f16 = "float128",
  O = "Python objects",
  S = "bytes",
  U = "text",
  M = "datetime64",
  m = "timedelta64",
  V = "raw records",
}

---The array that NumPy describes by a type such as "<f4", a shape and an order.
---@param source tycho.files.Source
---@param offset integer
---@param array { type: string, shape: any, fortran_order: boolean }
---@return tycho.Tensor
function npy.array(source, offset, array)
  local order, code = array.type:match("^([<>|=]?)(.*)$")
  if not dtypes[code] then
    local name = refused[code] or refused[code:sub(1, 1)] or "an unknown type"
    source:fail("it holds %s (%s), for which Tycho has no dtype", name, check.describe(array.type))
  end
  source:count(array.shape)
  local rank, shape, dims = #array.shape, {}, {}
  for d = 1, rank do
    dims[d] = array.fortran_order and rank + 1 - d or d
    shape[d] = array.shape[dims[d]]
  end
  local x = source:tensor(offset, dtypes[code], shape, { big_endian = order == ">" })
  return array.fortran_order and rank > 1 and x:permute(dims) or x
end

---@param source tycho.files.Source
---@return boolean
function npy.recognises(source)
  return source:has(0, MAGIC)
end

local function parse_header(source, header)
  local function field(name, pattern)
    return header:match("['\"]" .. name .. "['\"]%s*:%s*" .. pattern)
  end
  if field("descr", "%[") then
    source:fail("it holds a structured array, with named fields; save each field as an array of its own")
  end
  local descr, order = field("descr", "['\"]([^'\"]*)"), field("fortran_order", "(%a+)")
  local sizes, shape = field("shape", "%(([%d%s,L]*)%)"), {}
  source:expect(descr and sizes and (order == "True" or order == "False"), "its header cannot be read")
  for size in sizes:gmatch("%d+") do
    shape[#shape + 1] = tonumber(size)
  end
  return { type = descr, shape = shape, fortran_order = order == "True" }
end

---@param source tycho.files.Source
---@return tycho.Tensor
function npy.read(source)
  local version = source:unsigned(6, 1)
  if version < 1 or version > 3 then
    source:fail("it has version %d of NumPy's format, and Tycho reads 1 to 3", version)
  end
  local start = version == 1 and 10 or 12
  local length = source:unsigned(8, start - 8)
  if length > MAX_HEADER then
    source:fail("its header is too large: %d bytes, and the limit is %d", length, MAX_HEADER)
  end
  return npy.array(source, start + length, parse_header(source, source:string(start, length)))
end

---@param x any
---@param name? string What to call it in messages.
---@return tycho.files.Piece[]
function npy.pieces(x, name)
  name = name or "the value for an .npy file"
  check.that(check.is_tensor(x), "ty.save: " .. name, "a tensor (.safetensors holds anything)", x)
  if not codes[x.dtype] then
    check.fail("ty.save: %s is %s, which NumPy lacks; use :float(), or a .safetensors file", name, x.dtype)
  end
  local code, sizes = codes[x.dtype], table.concat(x.shape, ", ") .. (x:dim() == 1 and "," or "")
  local header = ("{'descr': '%s%s', 'fortran_order': False, 'shape': (%s), }"):format(
    code:sub(2) == "1" and "|" or "<",
    code,
    sizes
  )
  header = header .. (" "):rep(-(#header + 11) % 64) .. "\n"
  return { MAGIC .. "\1\0" .. output.unsigned(#header, 2) .. header, x }
end

return npy
