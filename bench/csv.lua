---The time and peak memory of data.read_csv on files of growing size. Run it with tool/run.
local argparse = require("argparse")
local json = require("cjson")
local ty = require("tycho")

local parser = argparse("csv.lua", "Times data.read_csv, and prints a JSON line for each size.")
parser:argument("megabytes", "Sizes of file; by default 100 and 1000.", nil, tonumber):args("*")
local sizes = parser:parse().megabytes

local COLUMNS = 12

---About 1 MB of rows: whole numbers, prices, measurements of seven digits, and a few empty cells.
---@return string
local function make_rows()
  local rows, forms = {}, { "%.0f", "%.2f", "%.7g" }
  for row = 1, 12000 do
    local cells = {}
    for column = 1, COLUMNS do
      cells[column] = math.random(100) == 1 and ""
        or forms[column % 3 + 1]:format((math.random() - 0.3) * 2e4)
    end
    rows[row] = table.concat(cells, ",") .. "\n"
  end
  return table.concat(rows)
end

---@param path string
---@param bytes number
---@return integer
local function write_file(path, bytes)
  local file, rows = assert(io.open(path, "wb")), make_rows()
  for column = 1, COLUMNS do
    file:write("x", column, column < COLUMNS and "," or "\n")
  end
  for _ = 1, math.ceil(bytes / #rows) do
    assert(file:write(rows))
  end
  local size = assert(file:seek())
  file:close()
  return size
end

---The most memory that the process has held.
---@return number
local function peak_bytes()
  local status = assert(io.open("/proc/self/status"))
  local kibibytes = status:read("*a"):match("VmHWM:%s*(%d+)")
  status:close()
  return kibibytes * 1024
end

table.sort(sizes) -- the peak only rises
for _, megabytes in ipairs(#sizes > 0 and sizes or { 100, 1000 }) do
  local path = os.tmpname()
  local bytes, timer = write_file(path, megabytes * 1e6), ty.timer()
  local rows = #ty.data.read_csv(path).x1
  local seconds, tensor_bytes = timer:stop(), rows * COLUMNS * 8
  os.remove(path)
  print(json.encode({
    file_mb = bytes / 1e6,
    seconds = seconds,
    mb_per_s = bytes / 1e6 / seconds,
    tensors_mb = tensor_bytes / 1e6,
    peak_over_tensors = peak_bytes() / tensor_bytes,
  }))
  collectgarbage()
  ty.empty_cache("cpu")
end
