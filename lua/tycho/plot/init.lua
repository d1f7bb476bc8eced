---Lines, points, histograms, heat maps and images. A figure prints in the terminal and saves as SVG or PNG.
---
---    local figure = ty.plot.line(train_losses, { label = "train", title = "Loss", log_y = true })
---    figure:line(test_losses, { label = "test" })
---    print(figure)
---    figure:save("loss.svg")
local check = require("tycho.check")
local methods = require("tycho.support.methods")
local native = require("tycho.native")
local raster = require("tycho.plot.raster")
local series = require("tycho.plot.series")
local text = require("tycho.support.text")

---@class tycho.plot.Options
---@field title? string
---@field xlabel? string
---@field ylabel? string
---@field label? string The name of this line, scatter or histogram in the legend.
---@field log_x? boolean
---@field log_y? boolean
---@field bins? integer Of a histogram: 30 if absent.
---@field range? number[] The two ends of a histogram's bins, or of the colours of a heat map or image.

---@class tycho.plot.Figure: tycho.plot.Options
---@field series tycho.plot.Series[]
---@field raster? tycho.plot.Raster
local Figure = methods.of("figure")
Figure.__index = Figure

local TEXTS = " title? xlabel? ylabel?"
local CHART = " label? log_x? log_y?" .. TEXTS
local readers = {
  line = check.signature("ty.plot.line", "x y? *" .. CHART),
  scatter = check.signature("ty.plot.scatter", "x y? *" .. CHART),
  histogram = check.signature("ty.plot.histogram", "values bins? * range?" .. CHART, { bins = 30 }),
  heatmap = check.signature("ty.plot.heatmap", "values * range?" .. TEXTS),
  image = check.signature("ty.plot.image", "images * range?" .. TEXTS),
}

---Reads a call's arguments and checks its options.
---@param kind string
---@param ... any
---@return table<string, any>
local function read(kind, ...)
  local args, owner = readers[kind](...), "ty.plot." .. kind
  for _, name in ipairs({ "title", "xlabel", "ylabel", "label" }) do
    local value = args[name]
    check.that(
      not value or type(value) == "string" and native.is_utf8(value),
      owner .. ": " .. name,
      "UTF-8 text",
      value
    )
    args[name] = value and text.printable(value) or nil
  end
  if args.range then
    local range = series.numbers(owner .. ": range", args.range)
    local valid = #range == 2 and range[1] < range[2] and range[2] - range[1] < math.huge
    check.that(valid, owner .. ": range", "{ low, high }, finite and with low < high", args.range)
    args.range = range
  end
  return args
end

---@param figure tycho.plot.Figure
---@param args table<string, any>
---@param one? tycho.plot.Series
---@return tycho.plot.Figure
local function add(figure, args, one)
  if one and figure.raster then
    check.fail("ty.plot: a %s cannot be added to a heat map or an image; start another figure", one.kind)
  end
  figure.series[#figure.series + 1] = one
  for _, name in ipairs({ "title", "xlabel", "ylabel", "log_x", "log_y" }) do
    if args[name] ~= nil then
      figure[name] = args[name]
    end
  end
  return figure
end

---@param figure tycho.plot.Figure
---@param kind "line"|"scatter"
---@param ... any
---@return tycho.plot.Figure
local function add_points(figure, kind, ...)
  local args, owner = read(kind, ...), "ty.plot." .. kind
  for _, values in pairs({ args.x, args.y }) do
    local flat = not check.is_tensor(values) or values:squeeze():dim() <= 1
    check.that(flat, owner .. ": a tensor", "one row or column of values", values)
  end
  local x, y = {}, series.numbers(owner .. ": y", args.y or args.x)
  if args.y then
    x = series.numbers(owner .. ": x", args.x)
  else
    for i = 1, #y do
      x[i] = i
    end
  end
  if #x ~= #y then
    check.fail("%s: x has %d values but y has %d", owner, #x, #y)
  end
  return add(figure, args, { kind = kind, x = x, y = y, label = args.label })
end

---Adds a line, with the arguments of `ty.plot.line`.
---@param ... any
---@return tycho.plot.Figure self
function Figure:line(...)
  return add_points(self, "line", ...)
end

---Adds points, with the arguments of `ty.plot.scatter`.
---@param ... any
---@return tycho.plot.Figure self
function Figure:scatter(...)
  return add_points(self, "scatter", ...)
end

---Adds a histogram, with the arguments of `ty.plot.histogram`.
---@param ... any
---@return tycho.plot.Figure self
function Figure:histogram(...)
  local args = read("histogram", ...)
  check.positive_integer("ty.plot.histogram: bins", args.bins)
  check.range("ty.plot.histogram: bins", args.bins, 1, 10000)
  local edges, counts =
    series.count(series.numbers("ty.plot.histogram: values", args.values), args.bins, args.range)
  return add(self, args, { kind = "histogram", x = edges, y = counts, label = args.label })
end

---@param owner string
---@param args table<string, any>
---@param names string[]
---@param least integer
local function check_size(owner, args, names, least)
  for _, name in ipairs(names) do
    check.positive_integer(owner .. name, args[name])
    check.range(owner .. name, args[name], least, 8192)
  end
end

local read_screen = check.signature("figure:render", "* columns? rows? color?")

---The figure as text. By default it fits the terminal, and has colour there unless NO_COLOR is set.
---@param options? { columns?: integer, rows?: integer, color?: boolean }
---@return string
function Figure:render(options)
  local screen = read_screen(options)
  local columns, rows = native.terminal_size(io.stdout)
  if screen.color == nil then
    screen.color = columns ~= nil and (os.getenv("NO_COLOR") or "") == ""
  end
  screen.columns = screen.columns or math.min((columns or 80) - 1, 100)
  screen.rows = screen.rows or math.max(1, math.min((rows or 24) - 4, self.raster and 40 or 20))
  check_size("figure:render: ", screen, { "columns", "rows" }, 1)
  return require("tycho.plot.terminal")(self, screen)
end

---@return string
function Figure:__tostring()
  return self:render()
end

local PAGE = { width = 720, height = 440 }
local read_page = check.signature("figure:save", "path * width? height?", PAGE)

---@param figure tycho.plot.Figure
---@param format "svg"|"png"
---@param size { width: integer, height: integer }
---@return string
local function draw(figure, format, size)
  local canvas = require("tycho.plot." .. format)(size.width, size.height)
  return require("tycho.plot.page")(figure, canvas, size.width, size.height)
end

---What a notebook shows. SVG is sharper, but browsers are slow with many points; PNG needs Cairo.
---@return table<string, string>
function Figure:__display()
  local svg, has_png, png = draw(self, "svg", PAGE), pcall(draw, self, "png", PAGE)
  return {
    ["image/svg+xml"] = (#svg < 2 ^ 20 or not has_png) and svg or nil,
    ["image/png"] = has_png and png or nil,
  }
end

---Writes the figure as SVG or PNG, by the path's ending.
---@param path string
---@param options? { width?: integer, height?: integer } In pixels: 720 by 440 if absent.
function Figure:save(path, options)
  local args = read_page(path, options)
  local format = type(path) == "string" and path:lower():match("%.(%a+)$")
  check.that(
    format == "svg" or format == "png",
    "figure:save: path",
    "a name that ends in .svg or .png",
    path
  )
  check_size("figure:save: ", args, { "width", "height" }, 240)
  require("tycho.files.output").write(path, { draw(self, format, args) })
end

---@class tycho.plot
local plot = {}

---@param pixels? tycho.plot.Raster
---@return tycho.plot.Figure
local function new_figure(pixels)
  return setmetatable({ series = {}, raster = pixels }, Figure)
end

---Starts a figure with a line through the points. With `x` alone, those are the heights at 1, 2, 3 and so on.
---
---    print(ty.plot.line(ty.linspace(0, 6, 100):sin(), { title = "Sine" }))
---@param x tycho.Tensor|number[]
---@param y? tycho.Tensor|number[]|tycho.plot.Options
---@param options? tycho.plot.Options
---@return tycho.plot.Figure
function plot.line(x, y, options, ...)
  return new_figure():line(x, y, options, ...)
end

---Starts a figure with a dot at each point.
---
---    print(ty.plot.scatter(ty.randn(200), ty.randn(200)))
---@param x tycho.Tensor|number[]
---@param y? tycho.Tensor|number[]|tycho.plot.Options
---@param options? tycho.plot.Options
---@return tycho.plot.Figure
function plot.scatter(x, y, options, ...)
  return new_figure():scatter(x, y, options, ...)
end

---Starts a figure with the counts of the finite values in equal bins.
---
---    print(ty.plot.histogram(ty.randn(1000), { bins = 20 }))
---@param values tycho.Tensor|number[]
---@param options? tycho.plot.Options
---@return tycho.plot.Figure
function plot.histogram(values, options, ...)
  return new_figure():histogram(values, options, ...)
end

---Shows a matrix in colours, its first row at the top. NaN is grey.
---
---    print(ty.plot.heatmap(ty.randn(8, 16)))
---@param values tycho.Tensor|number[][]
---@param options? tycho.plot.Options
---@return tycho.plot.Figure
function plot.heatmap(values, options, ...)
  local args = read("heatmap", values, options, ...)
  return add(new_figure(raster.heatmap(args.values, args.range)), args)
end

---Shows an image, or a batch in a grid. Bytes span 0 to 255; other values 0 to 1 if they lie there, and
---otherwise their own range.
---
---    print(ty.plot.image(ty.rand(3, 16, 16)))
---@param images tycho.Tensor Shape [H, W], [C, H, W] or [N, C, H, W].
---@param options? tycho.plot.Options
---@return tycho.plot.Figure
function plot.image(images, options, ...)
  local args = read("image", images, options, ...)
  return add(new_figure(raster.image(args.images, args.range)), args)
end

return plot
