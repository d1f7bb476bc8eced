---Draws a figure as text: charts in Braille dots, and pixels as coloured half blocks or shades.
local bit = require("bit")
local colors = require("tycho.plot.colors")
local raster = require("tycho.plot.raster")
local series = require("tycho.plot.series")
local text = require("tycho.support.text")

local DOTS = { [0] = { [0] = 0x01, 0x02, 0x04, 0x40 }, { [0] = 0x08, 0x10, 0x20, 0x80 } }
local SHADES = " .:-=+*#%@"
local RESET = "\27[0m"

---@class tycho.plot.Screen
---@field columns integer
---@field rows integer
---@field color boolean

---@param layer 38|48 The foreground or the background.
---@param color tycho.plot.Color
---@return string
local function escape(layer, color)
  return ("\27[%d;2;%d;%d;%dm"):format(layer, color[1], color[2], color[3])
end

---@param s string
---@param index integer
---@param screen tycho.plot.Screen
---@return string
local function in_series_color(s, index, screen)
  return screen.color and escape(38, colors.series(index)) .. s .. RESET or s
end

---@param s string
---@param width integer
---@return string
local function centred(s, width)
  return (" "):rep((width - text.width(s)) / 2) .. text.clip(s, width)
end

---@param plot fun(x: number, y: number) Sets a dot.
---@param width integer In dots.
---@param height integer
---@return tycho.plot.Pen
local function dot_pen(plot, width, height)
  local pen = { point = plot }
  function pen.line(points)
    for i = 2, #points do
      local x, y = unpack(points[i - 1])
      local across, up = points[i][1] - x, points[i][2] - y
      local steps = math.ceil(math.max(math.abs(across) * width, math.abs(up) * height, 1))
      for step = 0, steps do
        plot(x + across * step / steps, y + up * step / steps)
      end
    end
  end
  function pen.bar(left, right, top)
    for x = left, right, 0.5 / width do
      pen.line({ { x, 0 }, { x, top } })
    end
  end
  return pen
end

---@param figure tycho.plot.Figure
---@param x tycho.plot.Axis
---@param y tycho.plot.Axis
---@param screen tycho.plot.Screen The area inside the axes.
---@return string[] lines
local function draw_series(figure, x, y, screen)
  local width, height, dots, owners = 2 * screen.columns, 4 * screen.rows, {}, {}
  for index, one in ipairs(figure.series) do
    local function plot(across, up)
      local column, row = math.floor(across * (width - 1) + 0.5), math.floor((1 - up) * (height - 1) + 0.5)
      local cell = math.floor(row / 4) * screen.columns + math.floor(column / 2)
      dots[cell], owners[cell] = bit.bor(dots[cell] or 0, DOTS[column % 2][row % 4]), index
    end
    series.draw(one, x, y, width, dot_pen(plot, width, height))
  end
  local lines = {}
  for row = 1, screen.rows do
    local cells = {}
    for column = 1, screen.columns do
      local cell = (row - 1) * screen.columns + column - 1
      local code = dots[cell]
      local braille = code and string.char(0xE2, 0xA0 + bit.rshift(code, 6), 0x80 + code % 64)
      cells[column] = braille and in_series_color(braille, owners[cell], screen) or " "
    end
    lines[row] = table.concat(cells)
  end
  return lines
end

---@param axis tycho.plot.Axis
---@param margin integer
---@param columns integer
---@return string rule
---@return string labels
local function draw_x_axis(axis, margin, columns)
  local rule, labels = {}, ""
  for column = 1, columns do
    rule[column] = "─"
  end
  for _, tick in ipairs(axis:ticks(math.max(2, columns / 10))) do
    local column = math.floor((tick.share * (2 * columns - 1) + 0.5) / 2) + 1
    local gap = margin + math.min(column - math.ceil(#tick.label / 2), columns - #tick.label) - #labels
    if gap > 0 then
      rule[column], labels = "┬", labels .. (" "):rep(gap) .. tick.label
    end
  end
  return (" "):rep(margin - 1) .. "└" .. table.concat(rule), labels
end

---@param figure tycho.plot.Figure
---@param screen tycho.plot.Screen
---@param lines string[]
local function draw_chart(figure, screen, lines)
  local x, y = series.axes(figure)
  local rows, labels, margin = math.max(4, screen.rows - 4), {}, 2
  for _, tick in ipairs(y:ticks(math.max(2, rows / 2.5))) do
    labels[math.floor(((1 - tick.share) * (4 * rows - 1) + 0.5) / 4) + 1] = tick.label
    margin = math.max(margin, #tick.label + 2)
  end
  local columns = math.max(8, screen.columns - margin)
  lines[#lines + 1] = figure.ylabel
  for row, line in ipairs(draw_series(figure, x, y, { columns = columns, rows = rows, color = screen.color })) do
    lines[#lines + 1] = text.pad(labels[row] and labels[row] .. " ┤" or "│", margin, true) .. line
  end
  lines[#lines + 1], lines[#lines + 2] = draw_x_axis(x, margin, columns)
  lines[#lines + 1] = figure.xlabel and (" "):rep(margin) .. centred(figure.xlabel, columns)
  local legend = {}
  for index, one in ipairs(figure.series) do
    legend[#legend + 1] = one.label and in_series_color("■ ", index, screen) .. one.label
  end
  lines[#lines + 1] = #legend > 0 and (" "):rep(margin) .. table.concat(legend, "   ") or nil
end

---A character for two pixels, one above the other.
---@param upper tycho.plot.Color
---@param lower tycho.plot.Color
---@param screen tycho.plot.Screen
---@return string
local function pixel_pair(upper, lower, screen)
  if screen.color then
    return escape(38, upper) .. escape(48, lower) .. "▀" .. RESET
  end
  local light = 0.15 * (upper[1] + lower[1]) + 0.295 * (upper[2] + lower[2]) + 0.055 * (upper[3] + lower[3])
  local shade = math.floor(light / 256 * #SHADES) + 1
  return SHADES:sub(shade, shade)
end

---@param figure tycho.plot.Figure
---@param screen tycho.plot.Screen
---@param lines string[]
local function draw_raster(figure, screen, lines)
  local source = figure.raster --[[@as tycho.plot.Raster]]
  local zoom = math.min(screen.columns / source.width, 2 * math.max(1, screen.rows - 2) / source.height)
  zoom = zoom >= 1 and math.floor(zoom) or zoom
  local columns, height =
    math.max(1, math.floor(source.width * zoom)), math.max(1, math.floor(source.height * zoom))
  local color_at = raster.sampler(source, columns, height)
  lines[#lines + 1] = figure.ylabel
  for row = 0, height - 1, 2 do
    local cells = {}
    for column = 0, columns - 1 do
      cells[column + 1] =
        pixel_pair(color_at(row, column), color_at(math.min(row + 1, height - 1), column), screen)
    end
    lines[#lines + 1] = table.concat(cells)
  end
  lines[#lines + 1] = figure.xlabel and centred(figure.xlabel, math.max(columns, text.width(figure.xlabel)))
  if source.scale then
    local ramp = {}
    for i = 0, 15 do
      ramp[i + 1] = pixel_pair(colors.ramp(i / 15), colors.ramp(i / 15), screen)
    end
    lines[#lines + 1] = ("%.4g %s %.4g"):format(source.scale.low, table.concat(ramp), source.scale.high)
  end
end

---@param figure tycho.plot.Figure
---@param screen tycho.plot.Screen
---@return string
return function(figure, screen)
  local lines = { figure.title and (figure.raster and figure.title or centred(figure.title, screen.columns)) }
  local draw = figure.raster and draw_raster or draw_chart
  draw(figure, screen, lines)
  return (table.concat(lines, "\n"):gsub(" +\n", "\n"))
end
