---A canvas that draws with Cairo and writes PNG.
local check = require("tycho.check")
local colors = require("tycho.plot.colors")
local ffi = require("ffi")
local raster = require("tycho.plot.raster")
local ty = require("tycho")

local cairo = require("tycho.support.foreign").open(
  { "libcairo.so.2", "cairo" },
  [[
  void *cairo_image_surface_create_for_data(void *, int, int, int, int);
  void cairo_surface_destroy(void *);
  void *cairo_create(void *);
  void cairo_destroy(void *);
  int cairo_status(void *);
  const char *cairo_status_to_string(int);
  void cairo_save(void *);
  void cairo_restore(void *);
  void cairo_translate(void *, double, double);
  void cairo_rotate(void *, double);
  void cairo_set_source_rgba(void *, double, double, double, double);
  void cairo_set_line_width(void *, double);
  void cairo_set_line_join(void *, int);
  void cairo_set_font_size(void *, double);
  void cairo_new_path(void *);
  void cairo_move_to(void *, double, double);
  void cairo_line_to(void *, double, double);
  void cairo_arc(void *, double, double, double, double, double);
  void cairo_rectangle(void *, double, double, double, double);
  void cairo_stroke(void *);
  void cairo_fill(void *);
  void cairo_text_extents(void *, const char *, double *);
  void cairo_text_path(void *, const char *);
]]
)

local FORMAT_RGB24, JOIN_ROUND, EXTENTS_ADVANCE = 1, 1, 4
local ANCHORS = { start = 0, middle = 0.5, ["end"] = 1 }

---@param width integer
---@param height integer
---@return tycho.plot.Canvas
return function(width, height)
  if not cairo then
    check.fail("ty.plot: saving as PNG needs Cairo (Debian's package libcairo2); SVG works without it")
  end
  ---@cast cairo -nil
  local sheet = ty.zeros({ height, width, 4 }, { dtype = "uint8" }) -- blue, green, red and a spare byte
  local surface =
    cairo.cairo_image_surface_create_for_data(sheet:data_ptr(), FORMAT_RGB24, width, height, 4 * width)
  local pen = ffi.gc(cairo.cairo_create(surface), cairo.cairo_destroy)
  cairo.cairo_surface_destroy(surface) -- the pen keeps it
  cairo.cairo_set_line_join(pen, JOIN_ROUND)
  local canvas = {}

  local function start(color, opacity)
    cairo.cairo_set_source_rgba(pen, color[1] / 255, color[2] / 255, color[3] / 255, opacity)
    cairo.cairo_new_path(pen)
  end

  function canvas.line(points, color, thickness)
    start(color, 1)
    for _, point in ipairs(points) do
      cairo.cairo_line_to(pen, point[1], point[2])
    end
    cairo.cairo_set_line_width(pen, thickness)
    cairo.cairo_stroke(pen)
  end

  function canvas.dot(x, y, radius, color, opacity)
    start(color, opacity)
    cairo.cairo_arc(pen, x, y, radius, 0, 2 * math.pi)
    cairo.cairo_fill(pen)
  end

  function canvas.box(box, color, opacity)
    start(color, opacity)
    cairo.cairo_rectangle(pen, box.left, box.top, box.width, box.height)
    cairo.cairo_fill(pen)
  end

  function canvas.text(x, y, s, style)
    local extents = ffi.new("double[6]")
    start(colors.ink, 1)
    cairo.cairo_save(pen)
    cairo.cairo_translate(pen, x, y)
    cairo.cairo_rotate(pen, style.upright and -math.pi / 2 or 0)
    cairo.cairo_set_font_size(pen, style.size)
    cairo.cairo_text_extents(pen, s, extents)
    cairo.cairo_move_to(pen, -ANCHORS[style.anchor] * extents[EXTENTS_ADVANCE], 0.35 * style.size)
    cairo.cairo_text_path(pen, s)
    cairo.cairo_fill(pen)
    cairo.cairo_restore(pen)
  end

  function canvas.pixels(box, source)
    local sized = raster.resize(source, math.ceil(box.width), math.ceil(box.height))
    local area =
      sheet:narrow(1, math.floor(box.top) + 1, sized.height):narrow(2, math.floor(box.left) + 1, sized.width)
    area:narrow(3, 1, 3):copy_(sized.pixels:flip(3))
  end

  function canvas.finish()
    local status = cairo.cairo_status(pen)
    if status ~= 0 then
      check.fail("ty.plot: Cairo failed: %s", ffi.string(cairo.cairo_status_to_string(status)))
    end
    return ty.image.encode(sheet:narrow(3, 1, 3):flip(3):permute(3, 1, 2), "png")
  end

  return canvas
end
