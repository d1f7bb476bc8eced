---Finds how a CSV file is laid out, from its first rows: the delimiter, any title, the header, the width.
local check = require("tycho.check")
local native = require("tycho.native")

---@class tycho.data.CsvRow
---@field [integer] string
---@field line integer
---@field next_line integer
---@field filled integer The cells up to the last that is not empty.
---@field quoted integer The cells in quotes.
---@field spaced integer Those after a delimiter and a space, as in a sentence.

---@class tycho.data.CsvLayout
---@field delimiter string
---@field quote string
---@field header? tycho.data.CsvRow
---@field first_line integer Of the data.
---@field least integer The cells that a row must have.
---@field width integer The cells that it may fill.
---@field ragged string

local DELIMITERS = { ",", ";", "\t", "|" }
local LEAST_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 4, 200
local MAX_SAMPLE_BYTES = 2 ^ 19
local MAX_TITLE_ROWS, MAX_SCORED_COLUMNS = 20, 256

local function is_number(cell)
  return cell ~= nil and native.numeral_kind(cell) ~= "text"
end

local function count_numbers(row)
  local count = 0
  for _, cell in ipairs(row) do
    count = count + (is_number(cell) and 1 or 0)
  end
  return count
end

---The first rows as one delimiter splits them, the width that most have, and how many have it.
local function take_sample(file, line, delimiter)
  local sample, votes, cells = { delimiter = delimiter, width = 1, agreeing = 0, numbers = 0 }, {}, 0
  file.reader:seek(line, delimiter, file.quote)
  while #sample < file.sample_rows do
    local ok, row = pcall(file.reader.row, file.reader)
    if not (ok and row) then
      sample.failure = row
      break
    end
    sample[#sample + 1], cells = row, cells + #row
    votes[#row] = (votes[#row] or 0) + 1
    if #row > 1 and votes[#row] >= sample.agreeing then
      sample.width, sample.agreeing = #row, votes[#row]
    end
    sample.numbers = sample.numbers + count_numbers(row)
  end
  sample.numbers = sample.numbers / math.max(cells, 1)
  return sample
end

---Whether the lines under a lone name are all numbers, some with a comma in them, and no such line is above it.
local function is_column_of_numbers(sample, options)
  local first, has_comma = #sample + 1, false
  while first > 1 and #sample[first - 1] == 1 do
    local cell = sample[first - 1][1]
    if not (is_number(cell) or options.missing[cell] or cell == "") then
      break
    end
    first, has_comma = first - 1, has_comma or cell:find(",") ~= nil
  end
  for above = 1, first - 2 do
    if #sample[above] == 1 and is_number(sample[above][1]) and sample[above][1]:find(",") then
      return false
    end
  end
  local name = first > 1 and #sample[first - 1] == 1 and sample[first - 1][1]
  return has_comma and name and options.header ~= false and not name:find('[,\t|"]')
end

---Whether the delimiter splits the first row, or else every row from some early one on.
local function is_table(sample)
  local first = #sample + 1
  while first > 1 and #sample[first - 1] > 1 do
    first = first - 1
  end
  local is_titled = first <= MAX_TITLE_ROWS + 1 and first < #sample or sample.agreeing > #sample / 2
  return sample.agreeing > 0 and (#sample[1] > 1 or is_titled)
end

---Above 0 if sample `a` is the likelier reading: more of its rows agree, or else more of its cells are numbers.
local function lead(a, b)
  return a.agreeing ~= b.agreeing and a.agreeing - b.agreeing or a.numbers - b.numbers
end

local function choose_delimiter(file, line)
  local samples, tables = {}, {}
  for _, delimiter in ipairs(DELIMITERS) do
    samples[delimiter] = take_sample(file, line, delimiter)
    tables[#tables + 1] = is_table(samples[delimiter]) and samples[delimiter] or nil
  end
  table.sort(tables, function(a, b)
    return lead(a, b) > 0
  end)
  local best, rival = tables[1], tables[2]
  if is_column_of_numbers(samples[";"], file.options) then
    return samples[";"]
  elseif rival and lead(best, rival) == 0 then
    local text = "%s: line %d, column 1: both %s and %s could separate its cells; pass the option `delimiter`"
    check.fail(
      text,
      file.path,
      best[#best].line,
      check.describe(best.delimiter),
      check.describe(rival.delimiter)
    )
  end
  return best or samples[","]
end

---How many rows to look at: the same for each delimiter, so that their counts can be compared.
local function count_sample_rows(reader)
  local count, bytes = 1, 0
  while count < LEAST_SAMPLE_ROWS or count < MAX_SAMPLE_ROWS and bytes < MAX_SAMPLE_BYTES do
    local row = reader:row()
    count, bytes = count + 1, bytes + (row and #row[1] or 0)
  end
  return count
end

---Excel reads a first line "sep=;" as naming the delimiter.
local function sample_of(file)
  local line, delimiter = file.options.skip + 1, file.options.delimiter
  file.reader:seek(line, "\n", "") -- whole lines
  local first = file.reader:row()
  file.sample_rows = count_sample_rows(file.reader)
  local named = first and first[1]:match('^"?sep=([%p\t]?)"?[,;]*$')
  if named then
    line, delimiter = first.next_line, delimiter or (named == "" and "\t" or named)
  end
  return delimiter and take_sample(file, line, delimiter) or choose_delimiter(file, line)
end

---A cell with its digits left out, so that numbers are alike, and so are dates or times.
local function shape_of(cell, has_years)
  if is_number(cell) then
    return has_years and cell:find("^[12][890]%d%d$") and "year 0" or "0"
  end
  return (cell:gsub("%d+", "0"))
end

---Whether the numbers of a row are several rising years, which head the columns of many tables.
local function names_years(row)
  local last = 0
  for _, cell in ipairs(row) do
    if is_number(cell) then
      if shape_of(cell, true) == "0" or tonumber(cell) <= last then
        return false
      end
      last = tonumber(cell)
    end
  end
  return count_numbers(row) > 1
end

---How many more cells of the row at `place` look like names than like the values below them. A name stands above
---at least `least` numbers and has a letter; a value has the shape of some below it.
local function header_score(file, sample, place, least)
  local score, row = 0, sample[place]
  local has_years = names_years(row)
  for column = 1, math.min(#row, MAX_SCORED_COLUMNS) do
    local shape, values, numbers, alike = shape_of(row[column], has_years), 0, 0, 0
    local is_missing = file.options.missing[row[column]] or row[column] == "?"
    for i = place + 1, row[column] == "" and 0 or #sample do
      local cell = sample[i][column] or ""
      if cell ~= "" and not file.options.missing[cell] then
        values, numbers = values + 1, numbers + (is_number(cell) and 1 or 0)
        alike = alike + (shape_of(cell, has_years) == shape and 1 or 0)
      end
    end
    if alike > values / 20 or is_missing and numbers > values / 2 then
      score = score - 1
    elseif numbers >= least and numbers > values / 2 and shape:find("[%a\128-\255]") then
      score = score + 1
    end
  end
  return score
end

---Whether blank lines part the row at `place` from the next.
local function has_gap_after(sample, place)
  return sample[place + 1] ~= nil and sample[place + 1].line > sample[place].next_line
end

---Whether `row` is a title, if the table starts at place `first` of the sample.
local function is_title(file, sample, row, first)
  local top, above = sample[first], sample[first - 1]
  local numbers, is_lone = count_numbers(top), row.filled <= 1 and not is_number(row[1])
  if is_lone and #row == 1 and #top > 1 then
    return true
  elseif file.options.header == false then
    return row[1]:find("^#") and numbers > 0
  elseif is_lone and top.filled > 1 then
    return numbers < top.filled and not is_number(top[1])
  end
  -- A row of several cells could be the header of a ragged table, so it takes two signs.
  local is_unlike = row.filled < top.filled or row[1]:find("^#")
  local stands_apart = has_gap_after(sample, first - 1) or above.filled == 0
  if numbers > 0 and not names_years(top) or not (is_unlike or stands_apart) then
    return false
  end
  local score = header_score(file, sample, first, stands_apart and 1 or 2)
  local is_prose = (count_numbers(row) > 0 or row.spaced > 0 and top.spaced == 0)
    and not has_gap_after(sample, first)
  return score > 0 or score == 0 and stands_apart and (is_unlike or is_prose)
end

---The place in the sample of the table's first row.
local function skip_titles(file, sample)
  for first = file.options.finds_titles and math.min(#sample, MAX_TITLE_ROWS + 1) or 1, 2, -1 do
    local titles = 0
    while titles + 1 < first and is_title(file, sample, sample[titles + 1], first) do
      titles = titles + 1
    end
    if titles + 1 == first then
      return first
    end
  end
  return 1
end

local function refuse_doubt(file, line, other)
  local text =
    "%s: line %d, column 1: the header may be this line or line %d; pass skip = %d or %d to say which"
  check.fail(text, file.path, other, line, other - 1, line - 1)
end

---Refuses a header that may be data, or a title, or the second row.
local function check_header(file, sample, first)
  local header, above, below = sample[first], sample[first - 1], sample[first + 1]
  local score = header_score(file, sample, first, 1)
  local is_lone_data = not below and count_numbers(header) > 0 and not names_years(header)
  if score < 0 or score == 0 and count_numbers(header) == header.filled or is_lone_data then
    local text = "%s: line %d, column 1: the row looks like data, not names; pass header = false, or true"
    check.fail(text, file.path, header.line)
  elseif below and count_numbers(below) == 0 and header_score(file, sample, first + 1, 2) > 0 then
    refuse_doubt(file, header.line, below.line)
  elseif score > 0 or not file.options.finds_titles then
    return
  elseif has_gap_after(sample, first) and sample[first + 2] and not has_gap_after(sample, first + 1) then
    if count_numbers(below) == 0 and header_score(file, sample, first + 1, 1) >= 0 then
      refuse_doubt(file, header.line, below.line)
    end
  elseif above and #above == 1 and not has_gap_after(sample, first - 1) and above[1]:find("^[%w_]+$") then
    if sample.delimiter:find("[;|]") and not file.options.delimiter then -- which one column of text may hold
      refuse_doubt(file, above.line, header.line)
    end
  end
end

---@param path string
---@param reader any From `native.open_csv`.
---@param options table
---@return tycho.data.CsvLayout
return function(path, reader, options)
  local file = { path = path, reader = reader, options = options, quote = options.quote or "" }
  local sample = sample_of(file)
  if #sample == 0 and sample.failure then
    error(sample.failure, 0)
  elseif #sample == 0 then
    check.fail("%s: the file is empty%s", path, options.skip > 0 and " after the skipped lines" or "")
  end
  local first = skip_titles(file, sample)
  local top, has_header = sample[first], options.header ~= false
  if options.header == nil then
    check_header(file, sample, first)
  end
  return {
    delimiter = sample.delimiter,
    quote = file.quote,
    header = has_header and top or nil,
    first_line = has_header and top.next_line or top.line,
    least = has_header and top.filled or math.max(top.filled, #top - 1),
    width = #top,
    ragged = options.ragged,
  }
end
