---Lays a figure out on a canvas, which is an SVG or a PNG in the making.
local Axis = require("tycho.plot.axis")
local colors = require("tycho.plot.colors")
local raster = require("tycho.plot.raster")
local series = require("tycho.plot.series")
local text = require("tycho.support.text")

---@alias tycho.plot.Box { left: number, top: number, width: number, height: number }
---@alias tycho.plot.TextStyle { anchor: "start"|"middle"|"end", size: number, upright?: boolean }

---@class tycho.plot.Canvas Measures in pixels from the top left. Text is centred on its `y`.
---@field line fun(points: number[][], color: tycho.plot.Color, thickness: number)
---@field dot fun(x: number, y: number, radius: number, color: tycho.plot.Color, opacity: number)
---@field box fun(box: tycho.plot.Box, color: tycho.plot.Color, opacity: number)
---@field text fun(x: number, y: number, s: string, style: tycho.plot.TextStyle)
---@field pixels fun(box: tycho.plot.Box, source: tycho.plot.Raster)
---@field finish fun(): string The bytes of the file.

local FONT, CHARACTER_WIDTH, INSET = 12, 7.6, 6
local START, MIDDLE, END =
  { anchor = "start", size = FONT }, { anchor = "middle", size = FONT }, { anchor = "end", size = FONT }

---@param ticks { label: string }[]
---@return number
local function widest(ticks)
  local width = 0
  for _, tick in ipairs(ticks) do
    width = math.max(width, text.width(tick.label or "") * CHARACTER_WIDTH)
  end
  return width
end

---@param box tycho.plot.Box
---@return fun(x: number, y: number): number, number
local function placer(box)
  return function(x, y)
    return box.left + x * box.width, box.top + (1 - y) * box.height
  end
end

---@param canvas tycho.plot.Canvas
---@param at fun(x: number, y: number): number, number
---@param color tycho.plot.Color
---@param opacity number Of bars.
---@return tycho.plot.Pen
local function pen_for(canvas, at, color, opacity)
  local pen = {}
  function pen.line(points)
    for i, point in ipairs(points) do
      points[i] = { at(unpack(point)) }
    end
    canvas.line(points, color, 1.6)
  end
  function pen.point(x, y)
    x, y = at(x, y)
    canvas.dot(x, y, 2.5, color, 0.7)
  end
  function pen.bar(from, to, height)
    local left, top = at(from, height)
    local right, bottom = at(to, 0)
    local gap = right - left > 4 and 1 or 0
    canvas.box({ left = left, top = top, width = right - left - gap, height = bottom - top }, color, opacity)
  end
  return pen
end

---@param canvas tycho.plot.Canvas
---@param figure tycho.plot.Figure
---@param left number
---@param top number
local function draw_legend(canvas, figure, left, top)
  for index, one in ipairs(figure.series) do
    if one.label then
      canvas.box({ left = left, top = top, width = 10, height = 10 }, colors.series(index), 1)
      canvas.text(left + 16, top + 5, one.label, START)
      top = top + 20
    end
  end
end

---@param canvas tycho.plot.Canvas
---@param figure tycho.plot.Figure
---@param box tycho.plot.Box Shrunk to the area inside the axes.
local function draw_chart(canvas, figure, box)
  local x, y = series.axes(figure)
  box.height = box.height - 20
  local y_ticks, legend =
    y:ticks(math.max(2, box.height / 45)), math.min(widest(figure.series), box.width / 3)
  local margin = widest(y_ticks) + 2 * INSET
  box.left, box.width = box.left + margin, box.width - margin - (legend > 0 and legend + 34 or 12)
  local at, right, bottom = placer(box), box.left + box.width, box.top + box.height
  for _, tick in ipairs(y_ticks) do
    local _, level = at(0, tick.share)
    canvas.line({ { box.left - INSET, level }, { right + INSET, level } }, colors.grid, 1)
    canvas.text(box.left - 2 * INSET, level, tick.label, END)
  end
  for _, tick in ipairs(x:ticks(math.max(2, box.width / 80))) do
    local place = at(tick.share, 0)
    canvas.line({ { place, box.top - INSET }, { place, bottom + INSET } }, colors.grid, 1)
    canvas.text(place, bottom + INSET + 11, tick.label, MIDDLE)
  end
  local corner = { box.left - INSET, bottom + INSET }
  canvas.line({ { corner[1], box.top - INSET }, corner, { right + INSET, corner[2] } }, colors.ink, 1)
  for index, one in ipairs(figure.series) do
    series.draw(
      one,
      x,
      y,
      2 * box.width,
      pen_for(canvas, at, colors.series(index), #figure.series > 1 and 0.6 or 1)
    )
  end
  draw_legend(canvas, figure, right + 18, box.top)
end

---Draws the pixels with rows and columns numbered from 1, and a key to the colours.
---@param canvas tycho.plot.Canvas
---@param source tycho.plot.Raster
---@param box tycho.plot.Box Shrunk to the area of the pixels.
local function draw_heatmap(canvas, source, box)
  box.height = box.height - 20
  local most = math.max(2, box.height / 45)
  local row_ticks, key_ticks = Axis.new(0.5, source.height + 0.5):ticks(most, 1), source.scale:ticks(most)
  local margin = widest(row_ticks) + INSET
  box.left, box.width = box.left + margin, box.width - margin - widest(key_ticks) - 32
  canvas.pixels(box, source)
  local at, right = placer(box), box.left + box.width
  for _, tick in ipairs(row_ticks) do
    canvas.text(box.left - INSET, box.top + tick.share * box.height, tick.label, END)
  end
  for _, tick in ipairs(Axis.new(0.5, source.width + 0.5):ticks(math.max(2, box.width / 50), 1)) do
    canvas.text(at(tick.share, 0), box.top + box.height + 12, tick.label, MIDDLE)
  end
  canvas.pixels({ left = right + 12, top = box.top, width = 14, height = box.height }, raster.ramp())
  for _, tick in ipairs(key_ticks) do
    canvas.text(right + 32, box.top + (1 - tick.share) * box.height, tick.label, START)
  end
end

---@param canvas tycho.plot.Canvas
---@param source tycho.plot.Raster
---@param box tycho.plot.Box
local function draw_image(canvas, source, box)
  local zoom = math.min(box.width / source.width, box.height / source.height)
  zoom = zoom >= 1 and math.floor(zoom) or zoom
  local width, height = source.width * zoom, source.height * zoom
  local left, top =
    math.floor(box.left + (box.width - width) / 2), math.floor(box.top + (box.height - height) / 2)
  canvas.pixels({ left = left, top = top, width = width, height = height }, source)
end

---@param figure tycho.plot.Figure
---@param canvas tycho.plot.Canvas
---@param width integer
---@param height integer
---@return string bytes
return function(figure, canvas, width, height)
  canvas.box({ left = 0, top = 0, width = width, height = height }, colors.paper, 1)
  local left, top = figure.ylabel and 32 or 12, figure.title and 42 or 18
  local box = {
    left = left,
    top = top,
    width = width - left - 12,
    height = height - top - (figure.xlabel and 32 or 12),
  }
  if not figure.raster then
    draw_chart(canvas, figure, box)
  elseif figure.raster.scale then
    draw_heatmap(canvas, figure.raster, box)
  else
    draw_image(canvas, figure.raster, box)
  end
  local middle = box.left + box.width / 2
  if figure.title then
    canvas.text(middle, 19, figure.title, { anchor = "middle", size = 15 })
  end
  if figure.xlabel then
    canvas.text(middle, height - 16, figure.xlabel, MIDDLE)
  end
  if figure.ylabel then
    canvas.text(
      15,
      box.top + box.height / 2,
      figure.ylabel,
      { anchor = "middle", size = FONT, upright = true }
    )
  end
  return canvas.finish()
end
