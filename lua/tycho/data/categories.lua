local check = require("tycho.check")
local structure = require("tycho.files.structure")
local ty = require("tycho")

local NAME = "data.categories"
local ROWS_AT_ONCE = 2 ^ 16

---Calls `visit(row, value)` for each row. A tensor is read in pieces, as it may be longer than a list can be.
local function each(column, visit)
  for first = 1, #column, ROWS_AT_ONCE do
    local count = math.min(ROWS_AT_ONCE, #column - first + 1)
    local piece = check.is_tensor(column) and column:narrow(1, first, count):totable()
    for i = 1, count do
      visit(first + i - 1, (piece or column)[piece and i or first + i - 1])
    end
  end
end

local function check_value(what, place, value)
  if value ~= value then
    check.fail("%s: %s %d is NaN, as an empty cell is; fill it in, or leave the row out", NAME, what, place)
  elseif type(value) ~= "string" and type(value) ~= "number" and type(value) ~= "boolean" then
    check.fail(
      "%s: %s %d must be a string, a boolean or a number up to 2^53, got %s",
      NAME,
      what,
      place,
      check.describe(value)
    )
  end
end

local function sorted_levels(column)
  local seen = {}
  each(column, function(row, value)
    check_value("row", row, value)
    seen[value] = true
  end)
  return structure.sorted_keys(seen)
end

---Turns a column into class labels. Give a test set the training set's levels.
---
---    local labels, species = data.categories(columns.species)
---@param column tycho.Tensor|any[]
---@param levels? any[] Default: the column's values, sorted.
---@param ... nil
---@return tycho.Tensor codes For each row, the int64 position of its value among the levels.
---@return any[] levels
local function categories(column, levels, ...)
  local is_column = type(column) == "table" or check.is_tensor(column) and column:dim() == 1
  check.that(is_column, NAME .. ": column", "a list or a tensor of one dimension", column)
  check.list(NAME .. ": column", check.is_tensor(column) and {} or column)
  check.that(select("#", ...) == 0, NAME .. ": a third argument", "absent", (...))
  levels = levels or sorted_levels(column)
  check.list(NAME .. ": levels", levels)
  local code_of, codes = {}, ty.empty({ #column }, { dtype = "int64" })
  for i, level in ipairs(levels) do
    check_value("level", i, level)
    check.that(not code_of[level], NAME .. ": each level", "given once", level)
    code_of[level] = i
  end
  local to = codes:data_ptr()
  each(column, function(row, value)
    if not code_of[value] then
      check_value("row", row, value)
      check.fail(
        "%s: row %d is %s, which is not among the %d levels",
        NAME,
        row,
        check.describe(value),
        #levels
      )
    end
    to[row - 1] = code_of[value]
  end)
  return codes, levels
end

return categories
