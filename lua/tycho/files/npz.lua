---NumPy's .npz format: a zip archive of .npy files.
local check = require("tycho.check")
local npy = require("tycho.files.npy")
local structure = require("tycho.files.structure")
local zip = require("tycho.files.zip")

local npz = { recognises = zip.recognises }

local MAX_NAME = 65000

---@param source tycho.files.Source
---@return table<string, tycho.Tensor>
function npz.read(source)
  local tensors = {}
  for _, entry in ipairs(zip.entries(source)) do
    local name = entry.name:match("^(.*)%.npy$")
    if not name then
      source:fail("a zip archive, but neither NumPy's nor PyTorch's: it holds %s", check.describe(entry.name))
    end
    local member = zip.open(source, entry)
    member:expect(npy.recognises(member), "it is not an array")
    tensors[name] = npy.read(member)
  end
  return tensors
end

---@param tensors any By name, or a list, whose items are named as `numpy.savez` names them.
---@return tycho.files.Piece[]
function npz.pieces(tensors)
  check.that(type(tensors) == "table", "ty.save: the value for an .npz file", "a table of tensors", tensors)
  local members = {}
  for i, key in ipairs(structure.sorted_keys(tensors)) do
    local name = key == i and "arr_" .. i - 1 or key
    local fits = structure.is_tensor_name(name) and #name <= MAX_NAME and (name == key or not tensors[name])
    check.that(fits, "ty.save: each key for an .npz file", "a name of its own", key)
    members[i] = { name = name .. ".npy", pieces = npy.pieces(tensors[key], check.describe(name)) }
  end
  return zip.pieces(members)
end

return npz
