---Colours, as lists of red, green and blue from 0 to 255.
local colors = {}

---@alias tycho.plot.Color integer[]

colors.ink, colors.grid = { 40, 40, 40 }, { 226, 226, 226 }
colors.paper, colors.missing = { 255, 255, 255 }, { 190, 190, 190 }

-- Okabe and Ito's palette, which colour-blind readers can tell apart.
local SERIES = {
  { 0, 114, 178 },
  { 213, 94, 0 },
  { 0, 158, 115 },
  { 204, 121, 167 },
  { 230, 159, 0 },
  { 86, 180, 233 },
}

-- Five samples of van der Walt and Smith's viridis, whose lightness rises evenly.
local RAMP = { { 68, 1, 84 }, { 59, 82, 139 }, { 33, 145, 140 }, { 94, 201, 98 }, { 253, 231, 37 } }

---@param index integer
---@return tycho.plot.Color
function colors.series(index)
  return SERIES[(index - 1) % #SERIES + 1]
end

---@param share number From 0 to 1.
---@return tycho.plot.Color
function colors.ramp(share)
  local place = math.max(0, math.min(share, 1)) * (#RAMP - 1)
  local below = math.min(math.floor(place), #RAMP - 2)
  local color = {}
  for i = 1, 3 do
    local from, to = RAMP[below + 1][i], RAMP[below + 2][i]
    color[i] = math.floor(from + (to - from) * (place - below) + 0.5)
  end
  return color
end

return colors
