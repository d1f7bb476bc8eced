---`data.read_csv`. One pass finds what each column holds, and a second reads it into memory of the exact size.
local Source = require("tycho.files.source")
local check = require("tycho.check")
local find_layout = require("tycho.data.csv.layout")
local native = require("tycho.native")
local ty = require("tycho")

---@class tycho.data.CsvOptions
---@field delimiter? string One character; " " stands for any run of spaces and tabs.
---@field decimal? "."|","
---@field quote? string|false
---@field encoding? string One of iconv's names. Default: what a byte-order mark declares, or else UTF-8.
---@field skip? integer Lines above the table. Without it, titles are recognised.
---@field header? boolean
---@field names? string[] In place of the header's.
---@field columns? string[] Those to read.
---@field types? "text"|"number"|table<string, "text"|"number">
---@field missing? string[] What stands for an empty cell among numbers.
---@field ragged? "error"|"pad"|"skip"

local NAME = "data.read_csv"
local MAX_TEXT_ROWS = 1e8 -- LuaJIT's lists end near 2^27

local read_arguments = check.signature(
  NAME,
  "path * delimiter? decimal? quote? encoding? skip? header? names? columns? types? missing? ragged?",
  { quote = '"', ragged = "error", missing = { "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None" } }
)

local function check_strings(name, list)
  check.that(type(list) == "table" and #list == table.maxn(list), name, "a list of strings", list)
  for key, item in pairs(list) do
    check.that(type(key) == "number" and type(item) == "string", name, "a list of strings", item)
  end
end

local function read_options(...)
  local options = read_arguments(...)
  for name, pattern in pairs({ delimiter = "^[%p \t]$", quote = "^%p$" }) do
    local value = options[name]
    local fits = value == nil
      or type(value) == "string" and value:find(pattern)
      or name == "quote" and value == false
    check.that(fits, NAME .. ": " .. name, "one punctuation mark", value)
  end
  check.one_of(NAME .. ": decimal", options.decimal or ".", { ".", "," })
  Source.check_encoding(options.encoding)
  check.that(
    options.delimiter ~= options.quote,
    NAME .. ": quote",
    "different from the delimiter",
    options.quote
  )
  check.natural(NAME .. ": skip", options.skip or 0)
  check.type(NAME .. ": header", options.header or false, "boolean")
  check.one_of(NAME .. ": ragged", options.ragged, { "error", "pad", "skip" })
  for _, name in ipairs({ "names", "columns", "missing" }) do
    check_strings(NAME .. ": " .. name, options[name] or {})
  end
  for _, kind in pairs(type(options.types) == "table" and options.types or { options.types }) do
    check.one_of(NAME .. ": each of the types", kind, { "text", "number" })
  end
  local missing = {}
  for _, word in ipairs(options.missing) do
    missing[word] = true
    options.numbers_may_be_missing = options.numbers_may_be_missing or native.numeral_kind(word) ~= "text"
  end
  options.missing, options.finds_titles, options.skip = missing, not options.skip, options.skip or 0
  return options
end

---The columns in the file's order, and by name. One with neither a name nor a value is left out.
local function name_columns(options, layout, found)
  local list, by_name, header = {}, {}, layout.header or {}
  if options.names and (#options.names < layout.least or #options.names > layout.width) then
    check.fail("%s: it has %d columns, but `names` has %d", options.path, layout.width, #options.names)
  end
  for place, kinds in ipairs(found) do
    local name = (options.names or header)[place] or ""
    name = options.names and name or name:match("^%s*(.*%S)") or ""
    if name ~= "" or next(kinds) or (not layout.header and place < layout.width) then
      local is_index = name == "" and place == 1 and (header[2] or ""):find("%S") ~= nil and not options.names
      name = name == "" and "column" .. place or name
      if by_name[name] then
        local text = "%s: line %d, column %d: %s is also the name of column %d; pass the option `names`"
        check.fail(text, options.path, header.line or 1, place, check.describe(name), by_name[name].column)
      end
      by_name[name] = { name = name, column = place, kinds = kinds, is_index = is_index }
      list[#list + 1] = by_name[name]
    end
  end
  return list, by_name
end

local function column_named(path, all, by_name, name)
  if not by_name[name] then
    local names = {}
    for i, column in ipairs(all) do
      names[i] = column.name
    end
    local nearest = native.nearest_name(tostring(name), names)
    check.fail(
      "%s: it has no column %s; did you mean %s?",
      path,
      check.describe(name),
      check.describe(nearest)
    )
  end
  return by_name[name]
end

local function holds_numbers(column, types, by_quotes)
  local kinds, wanted = column.kinds, type(types) == "table" and types[column.name] or types
  if type(wanted) == "string" then
    return wanted == "number"
  elseif kinds.text or by_quotes and next(kinds) and not (kinds.unquoted or kinds.needs_quotes) then
    return false
  end
  local has_fractions = kinds.point or kinds.comma or kinds.doubtful_point or kinds.doubtful_comma
  return has_fractions or not kinds.code and (kinds.plain or not kinds.missing)
end

---Whether quotes mark text, as `write_csv`'s do. Other programs quote every name, or every value.
local function quotes_mean_text(layout, columns)
  local is_selective = #columns == 1
  for _, column in ipairs(columns) do
    is_selective = is_selective or column.kinds.unquoted
  end
  return is_selective and layout.header and layout.header.quoted < layout.header.filled
end

local function refuse_cell(path, column, cell, reason)
  local text =
    '%s: line %d, column %d (%s): %s %s; pass decimal = "." or ",", or make the column "text" in `types`'
  check.fail(text, path, cell.line, column.column, column.name, check.describe(cell.text), reason)
end

---The column's own cells tell its decimal mark, or else the other columns' do, or else the delimiter.
local function decimal_mark(path, column, others, delimiter)
  local kinds = column.kinds
  if kinds.point and kinds.comma then
    local earlier = kinds.point.line < kinds.comma.line and kinds.point or kinds.comma
    local reason = ("has another decimal mark than %s on line %d"):format(
      check.describe(earlier.text),
      earlier.line
    )
    refuse_cell(path, column, earlier == kinds.point and kinds.comma or kinds.point, reason)
  elseif kinds.point or kinds.comma or not (kinds.doubtful_point or kinds.doubtful_comma) then
    return kinds.comma and "," or "."
  elseif others.point and not others.comma then
    return "."
  elseif others.comma and not others.point and (delimiter ~= "," or not kinds.doubtful_point) then
    return ","
  elseif others.comma or kinds.doubtful_comma or delimiter == ";" then
    refuse_cell(
      path,
      column,
      kinds.doubtful_comma or kinds.doubtful_point,
      "may be a fraction or a whole number"
    )
  end
  return "."
end

local function choose_columns(options, layout, found)
  local all, by_name = name_columns(options, layout, found)
  local chosen, marks = options.columns and {} or all, {}
  for i, name in ipairs(options.columns or {}) do
    chosen[i] = column_named(options.path, all, by_name, name)
    check.that(not chosen[i].is_chosen, NAME .. ": each of the columns", "named once", name)
    chosen[i].is_chosen = true
  end
  for name in pairs(type(options.types) == "table" and options.types or {}) do
    column_named(options.path, all, by_name, name)
  end
  local by_quotes = quotes_mean_text(layout, all)
  for _, column in ipairs(all) do
    column.is_numeric = holds_numbers(column, options.types, by_quotes)
    if column.is_numeric then
      marks.point, marks.comma = marks.point or column.kinds.point, marks.comma or column.kinds.comma
    end
  end
  for _, column in ipairs(chosen) do
    if column.is_numeric then
      column.mark = options.decimal or decimal_mark(options.path, column, marks, layout.delimiter)
    end
  end
  return chosen
end

local function read(reader, options)
  local layout = find_layout(options.path, reader, options)
  reader:seek(layout.first_line, layout.delimiter, layout.quote)
  local rows, found = reader:survey(layout, options.missing, options.numbers_may_be_missing)
  local chosen, columns, names = choose_columns(options, layout, found), {}, {}
  for i, column in ipairs(chosen) do
    if not column.mark and rows > MAX_TEXT_ROWS then
      local text =
        "%s: too large: column %s has %d rows of text, and the limit is %d; leave it out of `columns`"
      check.fail(text, options.path, check.describe(column.name), rows, MAX_TEXT_ROWS)
    end
    column.values = column.mark and ty.empty({ rows }, { dtype = "float64" })
      or require("table.new")(rows + 1, 0)
    names[i], columns[column.name] = column.name, column.values
  end
  reader:seek(layout.first_line, layout.delimiter, layout.quote)
  reader:fill(layout, options.missing, options.numbers_may_be_missing, rows, chosen)
  return columns, names, chosen[1] and chosen[1].is_index and names[1]
end

local other_formats = {
  ["PK\3\4"] = "a zip archive or an .xlsx workbook; unpack it, or save it as CSV",
  ["\208\207\17\224"] = "an .xls workbook; save it as CSV",
  ["\31\139\8"] = "compressed; unpack it with gunzip",
  ["PAR1"] = "a Parquet file",
}

local function refuse_other_formats(path)
  local source = Source.on_disk(path)
  local start = source:string(0, math.min(source.size, 4))
  source:close()
  local format = other_formats[start] or other_formats[start:sub(1, 3)]
  return format and source:fail("not a CSV file: it is %s", format)
end

local csv = {}

---`read_csv`, which also finds the column of row labels that pandas and R write first, with no name above it.
---@param path string
---@param ... tycho.data.CsvOptions
---@return table<string, any> columns
---@return string[] names
---@return string|false index
---@nodoc
function csv.read_with_index(path, ...)
  local settings = read_options(path, ...)
  refuse_other_formats(path)
  local reader = native.open_csv(path, settings.encoding)
  local ok, columns, names, index = pcall(read, reader, settings)
  reader:close()
  if not ok then
    error(columns, 0)
  end
  return columns, names, index
end

---Reads a table of text. Returns its columns by name, numbers as float64 tensors and text as lists, and the list
---of names. The delimiter and decimal mark are found from the content.
---
---    local columns, names = data.read_csv("iris.csv")
---@param path string
---@param options? tycho.data.CsvOptions
---@param ... nil
---@return table<string, any> columns
---@return string[] names
function csv.read_csv(path, options, ...)
  local columns, names = csv.read_with_index(path, options, ...)
  return columns, names
end

return csv
