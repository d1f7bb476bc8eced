---`data.write_csv`.
local check = require("tycho.check")
local ffi = require("ffi")
local native = require("tycho.native")
local structure = require("tycho.files.structure")
local text_cell = require("tycho.data.csv.text_cell")
local ty = require("tycho")

local NAME = "data.write_csv"
local CELLS_AT_ONCE = 2 ^ 16

local narrow = ffi.new("float[1]")

---The shortest of a few forms that reads back as the same number.
local function spell_number(value, is_narrow)
  if value ~= value then
    return ""
  end
  local text
  for digits = is_narrow and 6 or 15, is_narrow and 9 or 17 do
    text = ("%." .. digits .. "g"):format(value)
    narrow[0] = tonumber(text)
    if (is_narrow and narrow[0] or tonumber(text)) == value then
      break
    end
  end
  if value % 1 == 0 and math.abs(value) <= 2 ^ 53 then
    return ("%.0f"):format(value)
  end
  return text:find("^-?%d+$") and text .. ".0" or text -- or it would be read as an identifier
end

local function spell(value, column, row, options)
  if type(value) == "string" and not value:find("%z") and native.is_utf8(value) then
    return text_cell(value, row > 0 and column.is_numeric_text)
  elseif type(value) == "number" then
    local text = spell_number(value, column.is_narrow)
    -- 1.234 alone could be a thousand and more.
    text = (options.delimiter == ";" or options.decimal == ",")
        and text:gsub("^-?[1-9]%d?%d?%.%d%d%d$", "%00")
      or text
    return options.decimal == "," and text:gsub("%.", ",") or text
  elseif type(value) == "boolean" then
    return value and "1" or "0"
  elseif ffi.istype("int64_t", value) then
    return tostring(value):match("^-?%d+")
  end
  local text = "%s: row %d of column %s must be a number, a boolean or UTF-8 text, got %s"
  check.fail(text, NAME, row, check.describe(column.name), check.describe(value))
end

---Whether a list holds strings that would all be read back as numbers.
local function is_numeric_text(values)
  for _, value in pairs(values) do
    if type(value) ~= "string" or value ~= "" and native.numeral_kind(value) == "text" then
      return false
    end
  end
  return true
end

local function list_columns(columns, names)
  local list = {}
  for i, name in ipairs(names) do
    local values, shown = columns[name], ("%s: column %s"):format(NAME, check.describe(name))
    local is_tensor = check.is_tensor(values)
    check.that(type(name) == "string" and name ~= "", NAME .. ": each column's name", "a string", name)
    check.that(
      is_tensor and values:dim() == 1 or type(values) == "table",
      shown,
      "a list or a tensor of one dimension",
      values
    )
    list[i] = { name = name, values = is_tensor and values:detach():to("cpu") or values }
    list[i].is_narrow = is_tensor and values.dtype ~= "float64" and values.dtype:find("float")
    list[i].is_numeric_text = not is_tensor and is_numeric_text(values)
    list[i].rows = is_tensor and #values or table.maxn(values)
    if list[i].rows ~= list[1].rows then
      check.fail("%s has %d rows, but %s has %d", shown, list[i].rows, check.describe(names[1]), list[1].rows)
    end
  end
  check.that(#list > 0, NAME .. ": columns", "at least one column, by name", columns)
  return list
end

local function spell_rows(list, first, count, options)
  local lines = {}
  for row = 1, count do
    lines[row] = {}
  end
  for place, column in ipairs(list) do
    local is_tensor = ty.is_tensor(column.values)
    local values = is_tensor and column.values:narrow(1, first, count):totable() or column.values
    for row = 1, count do
      lines[row][place] =
        spell(values[is_tensor and row or first + row - 1], column, first + row - 1, options)
    end
  end
  for row, cells in ipairs(lines) do
    local line = table.concat(cells, options.delimiter)
    lines[row] = (#line < #cells and '""' or "") .. line .. "\n" -- quotes tell it from a blank row
  end
  return table.concat(lines)
end

local read_arguments =
  check.signature(NAME, "names? * delimiter? decimal? bom?", { decimal = ".", bom = false })

---Writes columns, given by name as lists or tensors, as UTF-8 and atomically. NaN is an empty cell. Text that a
---spreadsheet would run as a formula gets an apostrophe before it, which `read_csv` takes off again.
---
---    data.write_csv("scores.csv", { name = names, score = scores }, { "name", "score" })
---@param path string
---@param columns table<string, tycho.Tensor|any[]>
---@param ... any The names in order, sorted by default; then the options delimiter, decimal and bom.
local function write_csv(path, columns, ...)
  local options = read_arguments(...)
  check.type(NAME .. ": columns", columns, "table")
  check.list(NAME .. ": names", options.names or {})
  check.one_of(NAME .. ": decimal", options.decimal, { ".", "," })
  options.delimiter = options.delimiter or options.decimal == "," and ";" or ","
  check.one_of(
    NAME .. ": delimiter",
    options.delimiter,
    { ";", "\t", "|", options.decimal == "." and "," or nil }
  )
  local list, header = list_columns(columns, options.names or structure.sorted_keys(columns)), {}
  for i, column in ipairs(list) do
    header[i] = spell(column.name, column, 0, options)
  end
  local done, step = nil, math.ceil(CELLS_AT_ONCE / #list)
  native.write_file(path, function()
    if not done then
      done = 0
      return (options.bom and "\239\187\191" or "") .. table.concat(header, options.delimiter) .. "\n"
    end
    local count = math.min(step, list[1].rows - done)
    done = done + count
    return count > 0 and spell_rows(list, done - count + 1, count, options) or nil
  end)
end

return write_csv
