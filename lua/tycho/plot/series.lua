---Lines, points and bars: read from the user's data, and laid on a pair of axes.
local Axis = require("tycho.plot.axis")
local check = require("tycho.check")

local series = {}

---@class tycho.plot.Series
---@field kind "line"|"scatter"|"histogram"
---@field x number[] For a histogram, the edges of its bins.
---@field y number[]
---@field label? string

---Copies a list of numbers or one-element tensors, or a tensor of any shape.
---@param name string
---@param values any
---@return number[]
function series.numbers(name, values)
  if check.is_tensor(values) then
    return values:detach():to("cpu"):to("float64"):reshape(values:numel()):totable()
  end
  check.that(type(values) == "table", name, "a tensor or a list of numbers", values)
  check.list(name, values)
  local numbers = {}
  for i, value in ipairs(values) do
    numbers[i] = check.is_tensor(value) and tonumber(value:item()) or value
    if type(numbers[i]) ~= "number" then
      check.that(false, ("%s[%d]"):format(name, i), "a number", value)
    end
  end
  return numbers
end

---@param list number[]
---@param log? boolean
---@param low? number
---@param high? number
---@return number low
---@return number high
local function widen(list, log, low, high)
  low, high = low or math.huge, high or -math.huge
  for _, value in ipairs(list) do
    if Axis.holds(value, log) then
      low, high = math.min(low, value), math.max(high, value)
    end
  end
  return low, high
end

---Counts values in equal bins. The last bin includes its upper edge.
---@param values number[]
---@param bins integer
---@param range? number[]
---@return number[] edges
---@return number[] counts
function series.count(values, bins, range)
  local axis, edges, counts = Axis.new(unpack(range or { widen(values) })), {}, {}
  for i = 1, bins + 1 do
    local share = (i - 1) / bins
    edges[i], counts[i] = axis.low * (1 - share) + axis.high * share, i <= bins and 0 or nil
  end
  for _, value in ipairs(values) do
    if value >= axis.low and value <= axis.high then
      local bin = math.min(math.floor(axis:share(value) * bins) + 1, bins)
      counts[bin] = counts[bin] + 1
    end
  end
  return edges, counts
end

---Axes that hold every series.
---@param figure tycho.plot.Figure
---@return tycho.plot.Axis x
---@return tycho.plot.Axis y
function series.axes(figure)
  local left, right, bottom, top
  for _, one in ipairs(figure.series) do
    left, right = widen(one.x, figure.log_x, left, right)
    bottom, top = widen(one.y, figure.log_y, bottom, top)
    if one.kind == "histogram" then
      bottom = math.min(bottom, figure.log_y and 0.5 or 0)
    end
  end
  return Axis.new(left, right, figure.log_x), Axis.new(bottom, top, figure.log_y)
end

---Of consecutive points within one column, a line needs only the first, lowest, highest and last.
---@param run number[][]
---@param columns integer
---@return number[][]
local function thin(run, columns)
  local kept, first = {}, 1
  while first <= #run do
    local column, last, low, high = math.floor(run[first][1] * columns), first, first, first
    while run[last + 1] and math.floor(run[last + 1][1] * columns) == column do
      last = last + 1
      low, high = run[last][2] < run[low][2] and last or low, run[last][2] > run[high][2] and last or high
    end
    for _, i in ipairs({ first, math.min(low, high), math.max(low, high), last }) do
      kept[#kept + 1] = kept[#kept] ~= run[i] and run[i] or nil
    end
    first = last + 1
  end
  return kept
end

---@class tycho.plot.Pen Draws in shares of the axes.
---@field line fun(points: number[][])
---@field point fun(x: number, y: number)
---@field bar fun(left: number, right: number, top: number)

---Draws a series. A value with no place on its axis, such as NaN, leaves a gap.
---@param one tycho.plot.Series
---@param x tycho.plot.Axis
---@param y tycho.plot.Axis
---@param columns integer How finely the pen draws.
---@param pen tycho.plot.Pen
function series.draw(one, x, y, columns, pen)
  local run = {}
  local function end_run()
    if #run == 1 then
      pen.point(unpack(run[1]))
    elseif #run > 1 then
      pen.line(thin(run, columns))
    end
    run = {}
  end
  for i, value in ipairs(one.y) do
    if not (Axis.holds(one.x[i], x.log) and Axis.holds(value, y.log)) then
      end_run()
    elseif one.kind == "line" then
      run[#run + 1] = { x:share(one.x[i]), y:share(value) }
    elseif one.kind == "scatter" then
      pen.point(x:share(one.x[i]), y:share(value))
    elseif value > 0 then
      pen.bar(x:share(one.x[i]), x:share(one.x[i + 1]), y:share(value))
    end
  end
  end_run()
end

return series
