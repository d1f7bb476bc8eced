---The safetensors format: the length of a JSON header, the header, then the tensors' bytes.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local native = require("tycho.native")
local output = require("tycho.files.output")
local structure = require("tycho.files.structure")

local json = require("cjson.safe").new()
json.decode_max_depth(Source.MAX_DEPTH + 1)

local safetensors = {}

local VERSION = 2 -- 1 had no checksums, and is still the form inside records, which have their own
local QUANTIZED_VERSION, COMPLEX_VERSION = 3, 4 -- only for files that need them, so that older releases open the others
local MAX_HEADER = 100e6 -- the format's own limit

---How a header with checksums starts, before the CRC-32 of the rest of it. No writer of JSON puts a space before a
---colon, so this also shows that no other program has changed the tensors and kept the metadata.
local SEAL = '{"__metadata__":{"tycho.header_crc32" :"'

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
  complex64 = "C64",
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

local function hexadecimal(crc)
  return ("%08x"):format(crc or 0)
end

---Quantised tensors are stored as their bytes, and the metadata has their dtypes.
local function as_stored(tensors, metadata)
  local stored, formats = {}, {}
  for _, name in ipairs(structure.sorted_keys(tensors)) do
    local x = tensors[name]
    local is_quantized = native.block_formats[x.dtype]
    stored[name] = is_quantized and native.operators.blocks_of(x) or x
    formats[#formats + 1] = is_quantized and json.encode(name) .. ":" .. json.encode(x.dtype) or nil
  end
  if formats[1] then
    metadata["tycho.version"] = tostring(QUANTIZED_VERSION)
    metadata["tycho.quantized"] = "{" .. table.concat(formats, ",") .. "}"
  end
  return stored
end

---The format has no complex128. That is stored as float64 with a last dimension of 2, and named in the metadata.
local function note_complex(tensors, metadata)
  local wide, any = {}, (metadata["tycho.structure"] or ""):find('"c:')
  for _, name in ipairs(structure.sorted_keys(tensors)) do
    any = any or tensors[name].dtype:find("^complex")
    wide[#wide + 1] = tensors[name].dtype == "complex128" and name or nil
  end
  metadata["tycho.version"] = any and tostring(COMPLEX_VERSION) or metadata["tycho.version"]
  metadata["tycho.complex128"] = wide[1] and json.encode(wide)
end

local function lay_out(tensors, metadata, has_checksums)
  tensors = as_stored(tensors, metadata)
  note_complex(tensors, metadata)
  local pieces = { "" } ---@type tycho.files.Piece[]
  local entries, crcs, fields, offset = { "" }, {}, {}, 0
  for i, name in ipairs(names_in_file_order(tensors)) do
    local x = tensors[name]
    local last = offset + output.length(x)
    local entry = '%s:{"dtype":"%s","shape":[%s],"data_offsets":[%.0f,%.0f]}'
    local code, shape = codes[x.dtype], { unpack(x.shape) }
    if x.dtype == "complex128" then
      code, shape[#shape + 1] = codes.float64, 2
    end
    entries[i + 1] = entry:format(json.encode(name), code, table.concat(shape, ","), offset, last)
    crcs[#crcs + 1] = has_checksums and last > offset and hexadecimal(output.crc32(x)) or nil
    pieces[i + 1], offset = x, last
  end
  metadata["tycho.crc32"] = has_checksums and table.concat(crcs) or nil
  for i, key in ipairs(structure.sorted_keys(metadata)) do
    fields[i] = json.encode(key) .. ":" .. json.encode(metadata[key])
  end
  entries[1] = table.concat(fields, ",") .. "}"
  local start = has_checksums and SEAL .. "00000000" or '{"__metadata__":{'
  local rest = (has_checksums and '",' or "") .. table.concat(entries, ",") .. "}"
  rest = rest .. (" "):rep(-(8 + #start + #rest) % 64)
  local header = (has_checksums and SEAL .. hexadecimal(native.crc32(rest)) or start) .. rest
  if #header > MAX_HEADER then
    check.fail(
      "cannot save: strings and numbers take %d bytes, and the limit is 100 MB; use tensors",
      #header
    )
  end
  pieces[1] = output.unsigned(#header, 8) .. header
  return pieces
end

local function pieces_of(value, version)
  local tensors, metadata = value, { format = "pt", ["tycho.version"] = tostring(version) }
  if not is_flat(value) then
    metadata["tycho.structure"], tensors = structure.encode(value)
  end
  return lay_out(tensors, metadata, version > 1)
end

---@param value any
---@return tycho.files.Piece[]
function safetensors.pieces(value)
  return pieces_of(value, VERSION)
end

---The same without checksums.
---@param value any
---@return tycho.files.Piece[]
function safetensors.record_pieces(value)
  return pieces_of(value, 1)
end

---Writes a plain safetensors file, atomically. Only a few megabytes of a GPU's tensors are on the host at a time.
---@param path string
---@param tensors table<string, tycho.Tensor|tycho.files.LazyTensor>
---@param metadata? table<string, string> Added to `format = "pt"`.
function safetensors.write(path, tensors, metadata)
  local fields = { format = "pt" }
  for key, text in pairs(metadata or {}) do
    local are_text = structure.is_tensor_name(key) and type(text) == "string" and native.is_utf8(text)
    check.that(are_text, "the metadata " .. check.describe(key), "UTF-8 text", text)
    fields[key] = text
  end
  for name in pairs(tensors) do
    check.that(structure.is_tensor_name(name), "a tensor's name", "UTF-8 text", name)
  end
  output.write(path, lay_out(tensors, fields))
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

local function check_entry(source, name, entry, is_complex128)
  local shown = check.describe(name)
  source:expect(type(entry) == "table" and type(entry.data_offsets) == "table", "%s has no offsets", shown)
  local dtype, first, last = dtypes[entry.dtype], entry.data_offsets[1], entry.data_offsets[2]
  if not dtype then
    source:fail("tensor %s has the unsupported dtype %s", shown, check.describe(entry.dtype))
  end
  if is_complex128 then
    local has_pairs = dtype == "float64" and type(entry.shape) == "table" and table.remove(entry.shape) == 2
    source:expect(has_pairs, "tensor %s is not pairs of float64", shown)
    dtype = "complex128"
  end
  local bytes = source:count(entry.shape) * Source.widths[dtype]
  local fits = Source.is_count(first) and Source.is_count(last) and last - first == bytes
  source:expect(fits, "the offsets of %s do not match its shape", shown)
  return { name = name, dtype = dtype, shape = entry.shape, first = first, last = last }
end

---A safetensors file whose header has been checked, from which tensors are read one at a time.
---@class tycho.files.Safetensors
---@field names string[] In the file's order, which is the quickest to read them in.
---@field entries table<string, { dtype: string, shape: integer[], first: integer, last: integer, crc?: string }>
---@field metadata table<string, string>
---@field formats table<string, string> The quantised dtypes of the tensors that are stored as bytes.
---@field has_checksums boolean
---@field source tycho.files.Source
---@field start integer Where the tensors' bytes begin.
local File = {}
File.__index = File

---Fails if a tensor has a checksum, and its bytes do not match that.
---@param name string
function File:verify(name)
  local source, entry = self.source, self.entries[name]
  local is_whole = not entry.crc
    or source.is_mapped
    or entry.crc == hexadecimal(source:crc32(self.start + entry.first, entry.last - entry.first))
  if not is_whole then
    source:check_unchanged()
    source:fail("damaged: the checksum of tensor %s is wrong", check.describe(name))
  end
end

---@param name string
---@param options? { device?: string, dtype?: string } Default: the CPU, and the file's dtype.
---@return tycho.Tensor
function File:read(name, options)
  local source, entry = self.source, self.entries[name]
  if not entry then
    source:fail("it has no tensor %s", check.describe(name))
  end
  local offset, format, wanted = self.start + entry.first, self.formats[name], options and options.dtype
  options = format and { device = options and options.device } or options
  self:verify(name)
  local x = source:tensor(offset, entry.dtype, entry.shape, options)
  source:check_unchanged()
  return format and native.operators.from_blocks(x, format):to(wanted or format) or x
end

---What `ty.load` gives.
---@return any
function File:value()
  local tensors, nesting = {}, self.metadata["tycho.structure"]
  for _, name in ipairs(self.names) do
    tensors[name] = self:read(name)
  end
  if not nesting then
    return tensors
  end
  self.source:expect(type(nesting) == "string", "its structure is not text")
  return structure.decode(self.source, parse(self.source, nesting, "structure"), tensors)
end

function File:close()
  self.source:close()
end

---The table that a field of the metadata holds as JSON.
local function listed(file, key, what)
  local text = file.metadata[key] or "{}"
  local list = type(text) == "string" and parse(file.source, text, what)
  file.source:expect(type(list) == "table", "its %s is not a table", what)
  return list
end

local function list_tensors(file, header)
  local source, entries, reached, is_complex128 = file.source, {}, 0, {}
  for _, name in ipairs(listed(file, "tycho.complex128", "list of complex tensors")) do
    is_complex128[tostring(name)] = true
  end
  for name, entry in pairs(header) do
    entries[#entries + 1] = name ~= "__metadata__" and check_entry(source, name, entry, is_complex128[name])
      or nil
  end
  table.sort(entries, function(a, b)
    return a.first < b.first or (a.first == b.first and a.last < b.last)
  end)
  source:check_range(file.start, #entries > 0 and entries[#entries].last or 0)
  local next_crc = tostring(file.metadata["tycho.crc32"]):gmatch("........")
  for i, entry in ipairs(entries) do
    source:expect(entry.first >= reached, "tensor %s overlaps another", check.describe(entry.name))
    entry.crc = file.has_checksums and entry.last > entry.first and (next_crc() or "") or nil
    file.names[i], file.entries[entry.name], reached = entry.name, entry, entry.last
  end
end

local function list_formats(file)
  local source = file.source
  file.formats = listed(file, "tycho.quantized", "list of quantised tensors")
  for name, dtype in pairs(file.formats) do
    local entry, format = file.entries[name], native.block_formats[dtype]
    local row = entry and entry.dtype == "uint8" and entry.shape[#entry.shape]
    local fits = format and row and row % format.bytes == 0
    source:expect(fits, "tensor %s is not blocks of %s", check.describe(name), check.describe(dtype))
  end
end

---@param source tycho.files.Source
---@return tycho.files.Safetensors
function safetensors.parse(source)
  if not safetensors.recognises(source:check_content()) then
    source:fail("not a safetensors file")
  end
  local length = source:unsigned(0, 8)
  if length > MAX_HEADER then
    source:fail("its header is too large: %.0f bytes, and the limit is 100 MB", length)
  end
  local text = source:string(8, length)
  local file = { source = source, start = 8 + length, names = {}, entries = {} }
  file.has_checksums = text:sub(1, #SEAL) == SEAL
  local is_whole = not file.has_checksums
    or text:sub(#SEAL + 1, #SEAL + 8) == hexadecimal(native.crc32(text:sub(#SEAL + 9)))
  source:expect(is_whole, "the checksum of its header is wrong")
  local header = parse(source, text, "header")
  file.metadata = type(header.__metadata__) == "table" and header.__metadata__ or {}
  local version = file.metadata["tycho.version"]
  if version and not (type(version) == "string" and version:find("^[1-" .. COMPLEX_VERSION .. "]$")) then
    local shown = check.describe(version)
    source:fail(
      "it has format version %s, and this Tycho reads up to %d; upgrade Tycho",
      shown,
      COMPLEX_VERSION
    )
  end
  list_tensors(file, header)
  list_formats(file)
  return setmetatable(file, File)
end

---Opens a file and reads only its header. Close it afterwards.
---@param path string
---@return tycho.files.Safetensors
function safetensors.open(path)
  return (Source.on_disk(path):attempt(safetensors.parse))
end

---@param source tycho.files.Source
---@return any
function safetensors.read(source)
  return safetensors.parse(source):value()
end

return safetensors
