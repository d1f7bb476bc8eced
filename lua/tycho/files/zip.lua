---Zip archives, which NumPy's and PyTorch's files are. libzip does not tell where a member lies, which reading it on
---several threads, to a GPU in chunks, or mapped all need: it reads 3.5 GB/s in all, and this 2.3 on each thread.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local native = require("tycho.native")
local output = require("tycho.files.output")

local zip = {}

local MEMBER, ENTRY, END, END64, LOCATOR = "PK\3\4", "PK\1\2", "PK\5\6", "PK\6\6", "PK\6\7"
local STORED, DEFLATED = 0, 8
local SEE_ZIP64 = 0xffffffff

---@class tycho.files.ZipEntry
---@field name string
---@field flags integer
---@field method integer
---@field crc integer
---@field size integer
---@field packed integer
---@field offset integer

---@param source tycho.files.Source
---@return boolean
function zip.recognises(source)
  return source:has(0, MEMBER) or source:has(0, END)
end

---The number of entries, and where they start.
local function find_directory(source)
  for at = source.size - 22, math.max(source.size - 22 - 0xffff, 0), -1 do
    if source:has(at, END) and at + 22 + source:unsigned(at + 20, 2) <= source.size then
      if not source:has(at - 20, LOCATOR) then
        return source:unsigned(at + 10, 2), source:unsigned(at + 16, 4)
      end
      local wide = source:unsigned(at - 12, 8)
      source:expect(source:has(wide, END64), "its zip directory is not where it says")
      return source:unsigned(wide + 32, 8), source:unsigned(wide + 48, 8)
    end
  end
  source:fail("truncated: the end of the zip archive is missing")
end

local function read_zip64_fields(source, entry, at, limit)
  while at + 4 <= limit and source:unsigned(at, 2) ~= 1 do
    at = at + 4 + source:unsigned(at + 2, 2)
  end
  for _, field in ipairs({ "size", "packed", "offset" }) do
    if entry[field] == SEE_ZIP64 and at + 12 <= limit then
      entry[field], at = source:unsigned(at + 4, 8), at + 8
    end
  end
end

---The archive's members, in order.
---@param source tycho.files.Source
---@return tycho.files.ZipEntry[]
function zip.entries(source)
  local count, at = find_directory(source)
  local entries, total = {}, 0
  for i = 1, count do
    source:expect(source:has(at, ENTRY), "entry %d of its zip directory is missing", i)
    local extra = at + 46 + source:unsigned(at + 28, 2)
    local comment = extra + source:unsigned(at + 30, 2)
    entries[i] = {
      name = source:string(at + 46, extra - at - 46),
      flags = source:unsigned(at + 8, 2),
      method = source:unsigned(at + 10, 2),
      crc = source:unsigned(at + 16, 4),
      packed = source:unsigned(at + 20, 4),
      size = source:unsigned(at + 24, 4),
      offset = source:unsigned(at + 42, 4),
    }
    read_zip64_fields(source, entries[i], extra, comment)
    at, total = comment + source:unsigned(at + 32, 2), total + entries[i].packed
  end
  source:expect(total <= source.size, "its members are larger than the file")
  return entries
end

---What a member holds, after its checksum has been checked.
---@param source tycho.files.Source
---@param entry tycho.files.ZipEntry
---@return tycho.files.Source
function zip.open(source, entry)
  local shown, at = check.describe(entry.name), entry.offset
  source:expect(source:has(at, MEMBER), "member %s is not where the directory says", shown)
  local start = at + 30 + source:unsigned(at + 26, 2) + source:unsigned(at + 28, 2)
  local member = source:part(start, entry.packed, ("%s, member %s"):format(source.name, shown))
  if entry.flags % 2 == 1 then
    member:fail("it is encrypted")
  elseif entry.method == DEFLATED then
    member = Source.new(member.name, native.inflate(member.name, member:in_memory().bytes, false, entry.size))
    member.device = source.device
  elseif entry.method ~= STORED then
    member:fail("compression method %d is not supported; only deflate is", entry.method)
  end
  -- PyTorch can be told to leave checksums out.
  member:expect(entry.crc == 0 or entry.crc == member:crc32(0, member.size), "its checksum is wrong")
  return member
end

---Little-endian numbers, given as value, width, value, width...
local function numbers(...)
  local list, parts = { ... }, {}
  for i = 1, #list, 2 do
    parts[#parts + 1] = output.unsigned(list[i], list[i + 1])
  end
  return table.concat(parts)
end

local VERSION, UTF8_NAMES, JANUARY_1980 = 45, 0x800, 0x21

---An uncompressed Zip64 archive. Each member's content starts at a multiple of 64 bytes.
---@param members { name: string, pieces: tycho.files.Piece[] }[]
---@return tycho.files.Piece[]
function zip.pieces(members)
  local pieces, directory, offset = {}, {}, 0
  for i, member in ipairs(members) do
    local header, name, crc, size = #pieces + 1, member.name, 0, 0
    pieces[header] = ""
    for k, piece in ipairs(member.pieces) do
      pieces[header + k], crc, size = piece, output.crc32(piece, crc), size + output.length(piece)
    end
    local facts = numbers(VERSION, 2, UTF8_NAMES, 2, STORED, 2, 0, 2, JANUARY_1980, 2, crc, 4)
      .. numbers(SEE_ZIP64, 4, SEE_ZIP64, 4, #name, 2)
    local gap = -(offset + 30 + #name + 24) % 64
    local extra = numbers(1, 2, 16, 2, size, 8, size, 8, 0xffff, 2, gap, 2) .. ("\0"):rep(gap)
    pieces[header] = MEMBER .. facts .. numbers(#extra, 2) .. name .. extra
    directory[i] = (ENTRY .. numbers(VERSION, 2) .. facts .. numbers(28, 2, 0, 10, SEE_ZIP64, 4) .. name)
      .. numbers(1, 2, 24, 2, size, 8, size, 8, offset, 8)
    offset = offset + #pieces[header] + size
  end
  local listing, count = table.concat(directory), #members
  if count > 0 then -- NumPy knows an empty archive by its first bytes
    pieces[#pieces + 1] = listing
      .. (END64 .. numbers(44, 8, VERSION, 2, VERSION, 2, 0, 8, count, 8, count, 8, #listing, 8, offset, 8))
      .. (LOCATOR .. numbers(0, 4, offset + #listing, 8, 1, 4))
  end
  count = math.min(count, 0xffff)
  pieces[#pieces + 1] = END
    .. numbers(
      0,
      4,
      count,
      2,
      count,
      2,
      math.min(#listing, SEE_ZIP64),
      4,
      math.min(offset, SEE_ZIP64),
      4,
      0,
      2
    )
  return pieces
end

return zip
