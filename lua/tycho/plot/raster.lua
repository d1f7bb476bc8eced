---Heat maps and images as pixels.
local Axis = require("tycho.plot.axis")
local check = require("tycho.check")
local colors = require("tycho.plot.colors")
local ty = require("tycho")

local raster = {}

---@class tycho.plot.Raster
---@field width integer
---@field height integer
---@field pixels tycho.Tensor uint8 [height, width, 3] on the CPU.
---@field scale? tycho.plot.Axis What the colours of a heat map stand for.

---@param width integer
---@param height integer
---@param color_at fun(row: integer, column: integer): tycho.plot.Color Counts from 0.
---@return tycho.plot.Raster
local function paint(width, height, color_at)
  local pixels = ty.empty({ height, width, 3 }, { dtype = "uint8" })
  local bytes = pixels:data_ptr()
  for row = 0, height - 1 do
    for column = 0, width - 1 do
      local color, at = color_at(row, column), 3 * (row * width + column)
      bytes[at], bytes[at + 1], bytes[at + 2] = color[1], color[2], color[3]
    end
  end
  return { width = width, height = height, pixels = pixels }
end

---@param owner string
---@param value any A tensor or nested lists.
---@param wanted string
---@param most_dims integer
---@return tycho.Tensor values Dense float64 on the CPU.
local function as_doubles(owner, value, wanted, most_dims)
  local x = type(value) == "table" and ty.tensor(value, { dtype = "float64" }) or value
  check.that(check.is_tensor(x) and x:dim() >= 2 and x:dim() <= most_dims and x:numel() > 0, owner, wanted, x)
  x = x:detach():to("cpu"):to("float64")
  -- Read through a pointer, a NaN with all its bits set would be nil to LuaJIT.
  return x:masked_fill(x:isnan(), 0 / 0):contiguous()
end

---The least and greatest finite values.
---@param x tycho.Tensor
---@return number
---@return number
local function extent(x)
  local data, low, high = x:data_ptr(), math.huge, -math.huge
  for i = 0, x:numel() - 1 do
    if Axis.holds(data[i]) then
      low, high = math.min(low, data[i]), math.max(high, data[i])
    end
  end
  return low, high
end

---@param matrix any
---@param range? number[]
---@return tycho.plot.Raster
function raster.heatmap(matrix, range)
  local x = as_doubles("ty.plot.heatmap: values", matrix, "a matrix with elements", 2)
  local scale, width, data = Axis.new(unpack(range or { extent(x) })), x:size(2), x:data_ptr()
  local result = paint(width, x:size(1), function(row, column)
    local value = data[row * width + column]
    return value == value and colors.ramp(scale:share(value)) or colors.missing
  end)
  x:free()
  result.scale = scale
  return result
end

---One image, or a batch of them side by side.
---@param images any
---@param range? number[] The values of black and white.
---@return tycho.plot.Raster
function raster.image(images, range)
  local owner, wanted = "ty.plot.image: images", "[H, W], [C, H, W] or [N, C, H, W] with 1, 3 or 4 channels"
  local x = as_doubles(owner, images, wanted, 4)
  local channels, height, width = x:dim() > 2 and x:size(-3) or 1, x:size(-2), x:size(-1)
  check.that(channels == 1 or channels == 3 or channels == 4, owner, wanted, images)
  local low, high = extent(x)
  range = range
    or images.dtype == "uint8" and { 0, 255 }
    or low >= 0 and high <= 1 and { 0, 1 }
    or { low, high }
  local scale, data, plane = Axis.new(unpack(range)), x:data_ptr(), height * width
  local count = x:numel() / (channels * plane)
  local across = math.min(count, math.ceil(math.sqrt(2 * count)))
  local function level(at)
    return data[at] == data[at] and math.max(0, math.min(scale:share(data[at]), 1)) or 0
  end

  local color = {}
  local result = paint(
    across * (width + 1) - 1,
    math.ceil(count / across) * (height + 1) - 1,
    function(row, column)
      local index = math.floor(row / (height + 1)) * across + math.floor(column / (width + 1))
      row, column = row % (height + 1), column % (width + 1)
      if index >= count or row == height or column == width then
        return colors.paper
      end
      local at = index * channels * plane + row * width + column
      local opacity = channels == 4 and level(at + 3 * plane) or 1
      for i = 1, 3 do
        color[i] = 255 * (level(channels == 1 and at or at + (i - 1) * plane) * opacity + 1 - opacity) + 0.5
      end
      return color
    end
  )
  x:free()
  return result
end

---The colours of heat maps, highest at the top.
---@return tycho.plot.Raster
function raster.ramp()
  return paint(1, 128, function(row)
    return colors.ramp(1 - row / 127)
  end)
end

---The mean colour of the pixels under a cell, when the raster is stretched to `width` by `height` cells.
---@param source tycho.plot.Raster
---@param width integer
---@param height integer
---@return fun(row: integer, column: integer): tycho.plot.Color
function raster.sampler(source, width, height)
  local function span(index, cells, size)
    local first = math.floor(index * size / cells)
    return first, math.max(first, math.floor((index + 1) * size / cells) - 1)
  end
  return function(row, column)
    local top, bottom = span(row, height, source.height)
    local left, right = span(column, width, source.width)
    local bytes, color = source.pixels:data_ptr(), {}
    for i = 1, 3 do
      local sum = 0
      for y = top, bottom do
        for x = left, right do
          sum = sum + bytes[3 * (y * source.width + x) + i - 1]
        end
      end
      color[i] = math.floor(sum / ((bottom - top + 1) * (right - left + 1)) + 0.5)
    end
    return color
  end
end

---@param source tycho.plot.Raster
---@param width integer
---@param height integer
---@return tycho.plot.Raster
function raster.resize(source, width, height)
  return paint(width, height, raster.sampler(source, width, height))
end

return raster
