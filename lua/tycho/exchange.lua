---Sharing memory with other libraries, without a copy.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")

local exchange = {}

-- "float *" or "float [6]" for a pointer or an array, "void *" for a light userdata, and "" for anything else.
local function type_name(value)
  if type(value) == "userdata" and not debug.getmetatable(value) then
    return "void *"
  end
  local name = type(value) == "cdata" and not tostring(value):find("^ctype") and tostring(ffi.typeof(value))
    or ""
  return name:match("^ctype<([%w_ ]+ %*)>$") or name:match("^ctype<([%w_ ]+ %[[%d?]*%])>$") or ""
end

local function address_of(pointer)
  return ffi.cast("int64_t", ffi.cast("const void *", pointer))
end

-- Of the pointers that have passed through here.
local consumed, versioned = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "k" })

local read_export = check.signature("to_dlpack", "x * versioned?", { versioned = false })

---A `DLManagedTensor *`, as a `void *`, over the tensor's own elements. Whoever is given it must call its deleter
---once, as every `from_dlpack` does; until then the memory stays. `versioned` makes it a `DLManagedTensorVersioned *`.
---
---    ty.from_dlpack(ty.to_dlpack(ty.ones(3)))
---@overload fun(x: tycho.Tensor, options?: { versioned?: boolean }): ffi.cdata*
function exchange.to_dlpack(...)
  local args = read_export(...)
  check.tensor("to_dlpack: x", args.x)
  check.type("to_dlpack: versioned", args.versioned, "boolean")
  local pointer = ffi.cast("void *", ffi.cast("uintptr_t", native.to_dlpack(args.x, args.versioned)))
  versioned[pointer] = args.versioned
  return pointer
end

local read_import = check.signature("from_dlpack", "pointer * versioned?")

---A tensor over the elements of a `DLManagedTensor *`, whose deleter runs when the last view of them has gone.
---`versioned` says that it is a `DLManagedTensorVersioned *`, where the pointer's type does not.
---
---    local twin = ty.from_dlpack(ty.to_dlpack(ty.ones(3)))
---@overload fun(pointer: ffi.cdata*|lightuserdata, options?: { versioned?: boolean }): tycho.Tensor
function exchange.from_dlpack(...)
  local args = read_import(...)
  local pointer = args.pointer
  local name = type_name(pointer)
  check.that(
    name == "void *" or name:find("^struct"),
    "from_dlpack: its argument",
    "a DLManagedTensor *",
    pointer
  )
  check.type("from_dlpack: versioned", args.versioned or false, "boolean")
  if consumed[pointer] then
    check.fail("from_dlpack: this DLManagedTensor was already taken")
  end
  local is_versioned = args.versioned or versioned[pointer] or name:find("DLManagedTensorVersioned")
  local x = native.from_dlpack(address_of(pointer), is_versioned)
  consumed[pointer] = name:find("*$") and type(pointer) == "cdata" or nil -- other addresses can come again
  return x
end

local dtypes = {
  bool = "bool",
  -- LuaJIT calls one of these just "char": the signed one on x86-64, and the other on Arm.
  ["unsigned char"] = "uint8",
  ["signed char"] = "int8",
  char = ffi.new("char[1]", -1)[0] < 0 and "int8" or "uint8",
  short = "int16",
  int = "int32",
  int64_t = "int64",
  float = "float32",
  double = "float64",
  ["complex float"] = "complex64",
  complex = "complex128",
}

local function check_counts(name, list)
  check.that(
    type(list) == "table" and #list <= Source.MAX_RANK and (list[1] or not next(list)),
    name,
    "a list of at most 8 integers",
    list
  )
  check.list(name, list)
  for _, count in ipairs(list) do
    check.that(Source.is_count(count), name, "of integers of 0 or more", count)
  end
end

local function span(shape, strides)
  local count, reach = 1, 1
  for d, size in ipairs(shape) do
    count, reach = count * size, reach + (strides and strides[d] * (size - 1) or 0)
  end
  return strides and count > 0 and reach or count
end

local read_blob = check.signature("from_blob", "pointer shape * strides? dtype? device? read_only? owner?")

---A tensor over memory that the program owns. The pointer, and `owner` if given, stay alive as long as any view.
---The dtype follows the pointer's type unless given, and a pointer to const gives a read-only tensor.
---
---    ty.from_blob(require("ffi").new("float[6]"), { 2, 3 })
---@overload fun(pointer: ffi.cdata*|lightuserdata, shape: integer[], options?: { strides?: integer[], dtype?: string, device?: string, read_only?: boolean, owner?: any }): tycho.Tensor
function exchange.from_blob(...)
  local args = read_blob(...)
  local pointer, shape, strides = args.pointer, args.shape, args.strides
  local name = type_name(pointer)
  check.that(name ~= "", "from_blob: pointer", "an FFI pointer or array", pointer)
  check_counts("from_blob: shape", shape)
  if strides ~= nil then
    check_counts("from_blob: strides", strides)
    check.that(#strides == #shape, "from_blob: the number of strides", "that of the sizes", #strides)
  end
  check.type("from_blob: read_only", args.read_only or false, "boolean")
  local dtype = args.dtype or dtypes[name:gsub("^const ", ""):match("^[%w_ ]*[%w_]")]
  check.that(Source.widths[dtype], "from_blob: dtype", "a dtype, when the pointer is a " .. name, dtype)
  local is_array, bytes = name:find("]$"), span(shape, strides) * Source.widths[dtype]
  if is_array and bytes > ffi.sizeof(pointer) then
    check.fail(
      "from_blob: %s[%s] needs %.0f bytes, and the array has %d",
      dtype,
      table.concat(shape, ", "),
      bytes,
      ffi.sizeof(pointer)
    )
  end
  check.that(
    not is_array or (args.device or "cpu") == "cpu",
    "from_blob: the device of an FFI array",
    '"cpu"',
    args.device
  )
  local read_only = args.read_only or name:find("^const ")
  return native.wrap_memory(
    address_of(pointer),
    dtype,
    shape,
    strides,
    args.device,
    read_only,
    { pointer, args.owner }
  )
end

return exchange
