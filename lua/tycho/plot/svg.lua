---A canvas that writes SVG.
local base64 = require("tycho.support.base64")
local colors = require("tycho.plot.colors")
local raster = require("tycho.plot.raster")
local ty = require("tycho")

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }

---@param color tycho.plot.Color
---@return string
local function hex(color)
  return ("#%02x%02x%02x"):format(unpack(color))
end

---@param box tycho.plot.Box
---@return string
local function place(box)
  return ('x="%.1f" y="%.1f" width="%.1f" height="%.1f"'):format(box.left, box.top, box.width, box.height)
end

---@param width integer
---@param height integer
---@return tycho.plot.Canvas
return function(width, height)
  local canvas, parts = {}, {}
  local function add(format, ...)
    parts[#parts + 1] = format:format(...)
  end
  add('<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d"', width, height)
  add(
    '  viewBox="0 0 %d %d" font-family="sans-serif" stroke-linejoin="round" fill="%s">',
    width,
    height,
    hex(colors.ink)
  )

  function canvas.line(points, color, thickness)
    local pairs = {}
    for i, point in ipairs(points) do
      pairs[i] = ("%.1f,%.1f"):format(point[1], point[2])
    end
    add(
      '<polyline fill="none" stroke="%s" stroke-width="%g" points="%s"/>',
      hex(color),
      thickness,
      table.concat(pairs, " ")
    )
  end

  function canvas.dot(x, y, radius, color, opacity)
    add('<circle cx="%.1f" cy="%.1f" r="%g" fill="%s" fill-opacity="%g"/>', x, y, radius, hex(color), opacity)
  end

  function canvas.box(box, color, opacity)
    add('<rect %s fill="%s" fill-opacity="%g"/>', place(box), hex(color), opacity)
  end

  function canvas.text(x, y, s, style)
    local transform = ("translate(%.1f %.1f)%s"):format(x, y, style.upright and " rotate(-90)" or "")
    local format = '<text transform="%s" dy="0.35em" font-size="%d" text-anchor="%s">%s</text>'
    add(format, transform, style.size, style.anchor, (s:gsub("[&<>]", ENTITIES)))
  end

  -- Viewers blur what they enlarge, so the pixels are stored at the size they are shown.
  function canvas.pixels(box, source)
    local sized = raster.resize(source, math.ceil(box.width), math.ceil(box.height))
    local png = base64(ty.image.encode(sized.pixels:permute(3, 1, 2), "png"))
    add('<image %s preserveAspectRatio="none" href="data:image/png;base64,%s"/>', place(box), png)
  end

  function canvas.finish()
    return table.concat(parts, "\n") .. "\n</svg>\n"
  end

  return canvas
end
