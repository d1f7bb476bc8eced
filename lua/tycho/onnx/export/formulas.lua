---Finds the formula by which a number follows the open sizes, from its series of values in all the traces: a sum of
---multiples of those sizes, or a multiple of a product of sizes that tensors have, plus a constant.
local values = require("tycho.onnx.export.values")

local op = values.op

---@class tycho.onnx.Size
---@field series number[]
---@field value tycho.onnx.Symbol The size as the graph reads it.

---@class tycho.onnx.Formulas
---@field private open tycho.onnx.Size[]
---@field private known tycho.onnx.Size[] The open ones, and others that tensors have had so far.
---@field private seen table<string, true>
---@field private found table<string, tycho.onnx.Symbol>
local Formulas = {}
Formulas.__index = Formulas

local MOST_FACTORS, MOST_SIZES = 3, 24

local function key_of(series)
  local words = {}
  for i, number in ipairs(series) do
    words[i] = type(number) == "number" and ("%.17g"):format(number) or tostring(number)
  end
  return table.concat(words, " ")
end

---@return tycho.onnx.Formulas
function Formulas.new()
  return setmetatable({ open = {}, known = {}, seen = {}, found = {} }, Formulas)
end

---Lets later formulas use a dimension of a value.
---@param series any[]
---@param value tycho.onnx.Symbol
---@param dim integer
---@param is_open? boolean
---@return tycho.onnx.Symbol? size
function Formulas:add_size(series, value, dim, is_open)
  local key = key_of(series)
  if self.seen[key] and not is_open or key:find("false") then
    return nil
  end
  local size = { series = series, value = op.Gather(op.Shape(value), dim - 1) }
  self.seen[key] = true
  table.insert(self.known, size)
  self.open[#self.open + 1] = is_open and size or nil
  if #self.known > MOST_SIZES + #self.open then
    table.remove(self.known, #self.open + 1)
  end
  return size.value
end

local function product_at(factors, index)
  local product = 1
  for _, factor in ipairs(factors) do
    product = product * factor.series[index]
  end
  return product
end

---A formula is a list of terms `{ coefficient, factors }`. This gives it the offset that fits, or gives nil.
local function completed(terms, series, tolerance)
  local function sum_at(index)
    local sum = 0
    for _, term in ipairs(terms) do
      sum = sum + term.coefficient * product_at(term.factors, index)
    end
    return sum
  end
  terms.offset = series[1] - sum_at(1)
  for index, number in ipairs(series) do
    local fits = not number or math.abs(sum_at(index) + terms.offset - number) <= tolerance * math.abs(number)
    if not fits then
      return nil
    end
  end
  return terms
end

---How the series changes with a product, between the base and the nearest trace where `counts` holds.
local function coefficient_of(factors, series, counts)
  for index, number in ipairs(series) do
    local change = product_at(factors, index) - product_at(factors, 1)
    if number and change ~= 0 and (not counts or counts(index)) then
      return (number - series[1]) / change
    end
  end
  return 0
end

---@private
function Formulas:as_sum(series, tolerance)
  local terms = {}
  for _, size in ipairs(self.open) do
    local coefficient = coefficient_of({ size }, series, function(index)
      for _, other in ipairs(self.open) do
        if other ~= size and other.series[index] ~= other.series[1] then
          return false
        end
      end
      return true
    end)
    terms[#terms + 1] = coefficient ~= 0 and { coefficient = coefficient, factors = { size } } or nil
  end
  return completed(terms, series, tolerance)
end

---@private
function Formulas:as_product(series, tolerance, factors, first, count)
  if #factors == count then
    local term = { coefficient = coefficient_of(factors, series), factors = factors }
    return completed({ term }, series, tolerance)
  end
  for k = first, #self.known do
    local terms = self:as_product(series, tolerance, { self.known[k], unpack(factors) }, k, count)
    if terms then
      return terms
    end
  end
end

local function written_out(terms)
  local dtype = terms.offset % 1 == 0 and "int64" or "float64"
  for _, term in ipairs(terms) do
    dtype = term.coefficient % 1 == 0 and dtype or "float64"
  end
  local sum = terms.offset ~= 0 and terms.offset or nil
  for _, term in ipairs(terms) do
    local product = term.factors[1].value
    for k = 2, #term.factors do
      product = product * term.factors[k].value
    end
    product = values.cast(product, dtype)
    product = term.coefficient == 1 and product or product * term.coefficient
    sum = sum and product + sum or product
  end
  return sum
end

---The graph's way to work out a number that varies, if there is one.
---@param series any[]
---@param dtype string
---@return tycho.onnx.Symbol?
function Formulas:find(series, dtype)
  local key = dtype .. key_of(series)
  if not self.found[key] and not (key:find("true") or key:find("LL")) then
    local tolerance = dtype == "float64" and 1e-12 or dtype:find("float") and 1e-6 or 0
    local terms = self:as_sum(series, tolerance)
    for count = 1, MOST_FACTORS do
      terms = terms or self:as_product(series, tolerance, {}, 1, count)
    end
    self.found[key] = terms and terms[1] and values.cast(written_out(terms), dtype) or nil
  end
  return self.found[key]
end

return Formulas
