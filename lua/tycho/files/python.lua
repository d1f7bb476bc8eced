---What the names in a PyTorch file's pickle stand for: tensors, containers and NumPy's arrays. Any other name
---is refused. A storage's bytes may come after the pickle, so tensors are made only by `finish`.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local npy = require("tycho.files.npy")
local pickle = require("tycho.files.pickle")

local object, is_object, is_container = pickle.object, pickle.is_object, pickle.is_container

---@class tycho.files.Python
---@field source tycho.files.Source
---@field private budget number
local Python = {}
Python.__index = Python

---@param source tycho.files.Source
---@param size? integer Of the pickle, if that is packed.
---@return tycho.files.Python
function Python.new(source, size)
  return setmetatable({ source = source, budget = 4 * (source.size + (size or 0)) }, Python)
end

---A few bytes of a pickle can ask for a copy of anything earlier, so copies are counted.
---@param amount number
function Python:spend(amount)
  self.budget = self.budget - amount
  self.source:expect(self.budget >= 0, "its pickle repeats itself far more than a saved object does")
end

---@param ok any
---@param what string
function Python:expect(ok, what)
  self.source:expect(ok, "its pickle describes %s wrongly", what)
end

local function field(value, name)
  return is_object(value) and value[name] or nil
end

---The dtype that a storage class or a `torch.dtype` stands for.
---@param class any
---@return string
function Python:dtype(class)
  self:expect(field(class, "dtype"), "a type")
  return class.dtype
end

---@param storage any An object whose `elements(dtype?)` gives a flat tensor.
---@param offset any
---@param shape any
---@param strides any
---@param dtype? string In place of the storage's.
---@return tycho.files.PickleObject
function Python:tensor(storage, offset, shape, strides, dtype)
  self:expect(field(storage, "elements"), "a tensor")
  return object({
    make = function()
      return self.source:view(storage.elements(dtype), offset, shape, strides)
    end,
  })
end

---What calling each name gives.
---@type table<string, fun(python: tycho.files.Python, ...: any): any>
local callables = {}

local function define(names, call)
  for name in names:gmatch("%S+") do
    callables[name] = call
  end
end

---PyTorch saves a conjugate or a negated view as the original and a flag.
local function with_flags(tensor, flags)
  local make = tensor.make
  if is_container(flags) and (flags.neg or flags.conj) then
    function tensor.make()
      local x = make() ---@type any
      x = flags.conj and x:conj() or x
      return flags.neg and -x or x
    end
  end
  return tensor
end

define("torch._utils._rebuild_tensor torch._utils._rebuild_tensor_v2", function(python, ...)
  local storage, offset, shape, strides, _, _, flags = ...
  return with_flags(python:tensor(storage, offset, shape, strides), flags)
end)

define(
  "torch._utils._rebuild_tensor_v3",
  function(python, storage, offset, shape, strides, _, _, dtype, flags)
    return with_flags(python:tensor(storage, offset, shape, strides, python:dtype(dtype)), flags)
  end
)

define(
  "torch._utils._rebuild_parameter torch._utils._rebuild_parameter_with_state torch.nn.parameter.Parameter",
  function(python, tensor)
    python:expect(field(tensor, "make"), "a parameter")
    return tensor
  end
)

define("torch._tensor._rebuild_from_type_v2", function(python, rebuild, _, arguments)
  local name = field(rebuild, "name") or ""
  python:expect(name:find("^torch%._utils%.") and is_container(arguments), "a tensor")
  return callables[name](python, unpack(arguments, 1, 8))
end)

define("torch.Size builtins.set builtins.frozenset builtins.list builtins.tuple", function(python, items)
  python:expect(not items or is_container(items), "a list")
  return items or {}
end)

define("collections.OrderedDict builtins.dict", function(python, items)
  python:expect(not items or is_container(items), "a dictionary")
  local dictionary = {}
  for _, item in ipairs(items or {}) do
    python:spend(1)
    python:expect(is_container(item) and #item == 2 and item[1] == item[1], "a dictionary")
    dictionary[item[1]] = item[2]
  end
  return dictionary
end)

define("collections.defaultdict", function()
  return {}
end)

define("collections.Counter", callables["torch.Size"])

define("argparse.Namespace types.SimpleNamespace", function(python)
  local namespace = object({ value = {} })
  function namespace.set_state(state)
    python:expect(is_container(state), "a namespace")
    namespace.value = state
  end
  return namespace
end)

define("builtins.complex", function(python, re, im)
  python:expect(type(re) == "number" and type(im) == "number", "a complex number")
  return require("ffi").new("complex", re, im)
end)

define("torch.device", function(python, kind, index)
  python:expect(type(kind) == "string" and #kind < 100, "a device")
  return type(index) == "number" and kind .. ":" .. index or kind
end)

-- Checkpoints often note these beside the weights. A path is given as its parts, of which the first may be "/".
define("torch.torch_version.TorchVersion pathlib.PosixPath pathlib._local.PosixPath", function(python, ...)
  for _, part in ipairs({ ... }) do
    python:expect(type(part) == "string", "a path or version")
    python:spend(#part)
  end
  return (table.concat({ ... }, "/"):gsub("^//", "/"))
end)

-- Protocol 2 has no bytes, and writes them as text whose characters are all below 256.
define("_codecs.encode builtins.bytes builtins.bytearray", function(python, text, encoding)
  text = text or ""
  python:expect(type(text) == "string", "bytes")
  python:spend(#text)
  return not encoding and text
    or (
      text:gsub("[\194\195][\128-\191]", function(pair)
        return string.char(pair:byte(1) % 4 * 64 + pair:byte(2) % 64)
      end)
    )
end)

define("numpy.dtype", function(python, code)
  python:expect(type(code) == "string" and #code < 100, "a NumPy type")
  local dtype = object({ type = code })
  function dtype.set_state(state)
    dtype.type = is_container(state) and state[2] == ">" and ">" .. code or code
  end
  return dtype
end)

local function numpy_array(python, bytes, dtype, shape, fortran_order)
  python:expect(type(bytes) == "string" and field(dtype, "type"), "a NumPy array of numbers")
  python:spend(#bytes)
  local array = { type = dtype.type, shape = shape, fortran_order = fortran_order }
  return npy.array(Source.from_string(python.source.name, bytes), 0, array)
end

define("numpy.core.multiarray.scalar", function(python, dtype, bytes)
  return numpy_array(python, bytes, dtype, {}, false):item()
end)

define("numpy.core.numeric._frombuffer", function(python, bytes, dtype, shape, order)
  return numpy_array(python, bytes, dtype, shape, order == "F")
end)

define("numpy.core.multiarray._reconstruct", function(python)
  local array = object({})
  function array.set_state(state)
    python:expect(is_container(state), "a NumPy array")
    array.value = numpy_array(python, state[5], state[3], state[2], state[4] == true)
  end
  return array
end)

local storage_dtypes = {
  Bool = "bool",
  Byte = "uint8",
  Untyped = "uint8",
  Char = "int8",
  Short = "int16",
  Int = "int32",
  Long = "int64",
  Half = "float16",
  BFloat16 = "bfloat16",
  Float = "float32",
  Double = "float64",
  ComplexFloat = "complex64",
  ComplexDouble = "complex128",
}

---Classes that are named, but never called.
local function is_mention(name)
  return name == "numpy.ndarray"
    or name == "builtins.int"
    or name == "builtins.float"
    or name:find("^torch%.[%a.]*Tensor$")
end

local function refuse_import(source, name)
  local shown = check.describe(name)
  if name:find("^torch.*Storage$") or name:find("^torch%._utils%.") or name:find("^torch%.[%l%d_]+$") then
    source:fail(
      "it holds a kind of tensor that Tycho lacks (%s); save dense tensors of the usual dtypes",
      shown
    )
  end
  source:fail(
    "it needs the Python code %s, and Tycho reads only tensors and containers; in Python, save model.state_dict()",
    shown
  )
end

---@param name string
---@return tycho.files.PickleObject
function Python:import(name)
  name = name:gsub("^__builtin__%.", "builtins."):gsub("^numpy%._core%.", "numpy.core.")
  local found, call = object({ name = name, value = name }), callables[name]
  local named_dtype = name:match("^torch%.(%w+)$")
  found.dtype = storage_dtypes[name:match("^torch[%l.]*%.(%w+)Storage$")]
    or Source.widths[named_dtype] and named_dtype
  found.value = Source.widths[named_dtype] and named_dtype or name
  if not (call or found.dtype or is_mention(name)) then
    refuse_import(self.source, name)
  end
  found.call = call and function(...)
    return call(self, ...)
  end
  return found
end

---Reads the pickle at `offset` of `source`, whose persistent ids `resolve` knows.
---@param source tycho.files.Source
---@param offset integer
---@param resolve? fun(id: any): any
---@return any value For `finish`.
---@return integer offset Of what follows.
function Python:unpickle(source, offset, resolve)
  return pickle.read(source, offset, {
    import = function(name)
      return self:import(name)
    end,
    resolve = function(id)
      local found = resolve and resolve(id)
      self:expect(found, "a storage")
      return found
    end,
  })
end

local function finish(python, value, done, depth)
  if type(value) ~= "table" then
    return value
  elseif depth > Source.MAX_DEPTH then
    python.source:fail("its containers nest more than %d deep, the limit", Source.MAX_DEPTH)
  elseif is_object(value) then
    done[value] = done[value] or value.make and value.make() or value.elements and value.elements()
    return done[value] or finish(python, value.value, done, depth + 1)
  elseif not done[value] then
    local made = {}
    done[value] = made
    for key, item in pairs(value) do
      local made_key = finish(python, key, done, depth + 1)
      made[rawequal(made_key, nil) and "None" or made_key] = finish(python, item, done, depth + 1)
    end
  end
  return done[value]
end

---The Lua value for an unpickled one, once the storages can be read. `None` is nil.
---@param value any
---@return any
function Python:finish(value)
  return finish(self, value, {}, 0)
end

return Python
