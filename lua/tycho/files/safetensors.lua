---The safetensors format: the length of a JSON header, the header, then the tensors' bytes.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local output = require("tycho.files.output")
local structure = require("tycho.files.structure")

local json = require("cjson.safe").new()
json.decode_max_depth(Source.MAX_DEPTH + 1)

local safetensors = {}

local VERSION = 1
local MAX_HEADER = 100e6 -- the format's own limit

local codes = {
  bool = "BOOL",
  uint8 = "U8",
  int8 = "I8",
  int16 = "I16",
  int32 = "I32",
  int64 = "I64",
  float16 = "F16",
  bfloat16 = "BF16",
  float32 = "F32",
  float64 = "F64",
}
local dtypes = { U16 = "uint16", U32 = "uint32", U64 = "uint64" }
for dtype, code in pairs(codes) do
  dtypes[code] = dtype
end

local function is_flat(value)
  if type(value) ~= "table" or (getmetatable(value) and type(value.state_dict) == "function") then
    return false
  end
  for key, item in pairs(value) do
    if not (check.is_tensor(item) and structure.is_tensor_name(key)) then
      return false
    end
  end
  return true
end

---Wider elements come first, which leaves every tensor aligned without gaps.
local function names_in_file_order(tensors)
  local names = structure.sorted_keys(tensors)
  table.sort(names, function(a, b)
    local width_a, width_b = Source.widths[tensors[a].dtype], Source.widths[tensors[b].dtype]
    return width_a > width_b or (width_a == width_b and a < b)
  end)
  return names
end

---@param value any
---@return tycho.files.Piece[]
function safetensors.pieces(value)
  local tensors, metadata = value, ('"format":"pt","tycho.version":"%d"'):format(VERSION)
  if not is_flat(value) then
    local nesting
    nesting, tensors = structure.encode(value)
    metadata = metadata .. ',"tycho.structure":' .. json.encode(nesting)
  end
  local pieces = { "" } ---@type tycho.files.Piece[]
  local entries, offset = { '"__metadata__":{' .. metadata .. "}" }, 0
  for _, name in ipairs(names_in_file_order(tensors)) do
    local x = tensors[name]
    local last = offset + output.length(x)
    local entry = '%s:{"dtype":"%s","shape":[%s],"data_offsets":[%.0f,%.0f]}'
    entries[#entries + 1] =
      entry:format(json.encode(name), codes[x.dtype], table.concat(x.shape, ","), offset, last)
    pieces[#pieces + 1], offset = x, last
  end
  local header = "{" .. table.concat(entries, ",") .. "}"
  header = header .. (" "):rep(-(#header + 8) % 64)
  if #header > MAX_HEADER then
    check.fail(
      "cannot save: strings and numbers take %d bytes, and the limit is 100 MB; use tensors",
      #header
    )
  end
  pieces[1] = output.unsigned(#header, 8) .. header
  return pieces
end

---@param source tycho.files.Source
---@return boolean
function safetensors.recognises(source)
  return source:has(4, "\0\0\0\0{") and source:unsigned(0, 4) >= #"{}"
end

local function parse(source, text, what)
  local value, reason = json.decode(text)
  source:expect(not rawequal(value, nil), "its %s is not valid JSON (%s)", what, reason)
  return value
end

local function check_entry(source, name, entry)
  local shown = check.describe(name)
  source:expect(type(entry) == "table" and type(entry.data_offsets) == "table", "%s has no offsets", shown)
  local dtype, first, last = dtypes[entry.dtype], entry.data_offsets[1], entry.data_offsets[2]
  if not dtype then
    source:fail("tensor %s has the unsupported dtype %s", shown, check.describe(entry.dtype))
  end
  local bytes = source:count(entry.shape) * Source.widths[dtype]
  local fits = Source.is_count(first) and Source.is_count(last) and last - first == bytes
  source:expect(fits, "the offsets of %s do not match its shape", shown)
  return { name = name, dtype = dtype, shape = entry.shape, first = first, last = last }
end

local function read_tensors(source, header, start)
  local entries, tensors, reached = {}, {}, 0
  for name, entry in pairs(header) do
    entries[#entries + 1] = name ~= "__metadata__" and check_entry(source, name, entry) or nil
  end
  table.sort(entries, function(a, b)
    return a.first < b.first or (a.first == b.first and a.last < b.last)
  end)
  source:pointer(start, #entries > 0 and entries[#entries].last or 0)
  for _, entry in ipairs(entries) do
    source:expect(entry.first >= reached, "tensor %s overlaps another", check.describe(entry.name))
    tensors[entry.name], reached = source:tensor(start + entry.first, entry.dtype, entry.shape), entry.last
  end
  return tensors
end

---@param source tycho.files.Source
---@return any
function safetensors.read(source)
  local length = source:unsigned(0, 8)
  if length > MAX_HEADER then
    source:fail("its header is too large: %.0f bytes, and the limit is 100 MB", length)
  end
  local header = parse(source, source:string(8, length), "header")
  local metadata = type(header.__metadata__) == "table" and header.__metadata__ or {}
  local version, nesting = metadata["tycho.version"], metadata["tycho.structure"]
  if version and version ~= tostring(VERSION) then
    source:fail(
      "it has format version %s, and this Tycho reads %d; upgrade Tycho",
      check.describe(version),
      VERSION
    )
  end
  local tensors = read_tensors(source, header, 8 + length)
  if not nesting then
    return tensors
  end
  source:expect(type(nesting) == "string", "its structure is not text")
  return structure.decode(source, parse(source, nesting, "structure"), tensors)
end

return safetensors
