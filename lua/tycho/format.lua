---Tensors as readable text. Of a large one, only the edges are read and shown.
local native = require("tycho.native")
local ty = require("tycho")

local MOST_IN_FULL = 1000
local MOST_SHOWN = 2000
local LINE_WIDTH = 100

---The elements to show, on the CPU, and for each shortened dimension how many lie before its gap.
---@param x tycho.Tensor
---@return tycho.Tensor, table<integer, integer>
local function edges(x)
  local shape, gaps = x.shape, {}
  if x:numel() <= MOST_IN_FULL then
    return x:to("cpu"), gaps
  end
  -- Inner dimensions have the first claim on the space.
  local shown = 1
  for d = #shape, 1, -1 do
    local edge = shown * 6 <= MOST_SHOWN / 8 and 3 or 1
    gaps[d] = shape[d] > 2 * edge and edge or nil
    shown = shown * math.min(shape[d], 2 * edge)
  end
  ---Both ends of a dimension are views, so that only the corners are ever copied.
  local function corners(part, d)
    if d > #shape then
      return part:to("cpu")
    elseif not gaps[d] then
      return corners(part, d + 1)
    end
    local head, tail = part:narrow(d, 1, gaps[d]), part:narrow(d, -gaps[d], gaps[d])
    return ty.cat({ corners(head, d + 1), corners(tail, d + 1) }, d)
  end
  return corners(x, 1), gaps
end

---One format for all the values, so that their points line up.
---@param values number[]
---@return string
local function float_format(values)
  local smallest, largest, whole = math.huge, 0, true
  for _, value in ipairs(values) do
    local size = math.abs(value)
    if size > 0 and size < math.huge then
      smallest, largest, whole = math.min(smallest, size), math.max(largest, size), whole and size % 1 == 0
    end
  end
  if largest >= 1e8 or (not whole and largest < 1e-2) or smallest < 5e-5 then
    return "%.4e"
  end
  return whole and "%.0f" or "%.4f"
end

---@param value number|boolean|ffi.cdata*
---@param format string
---@return string
local function number_text(value, format)
  if type(value) ~= "number" then
    return (tostring(value):gsub("LL$", ""))
  end
  return value ~= value and "nan" or format:format(value)
end

---The elements in row-major order, as texts of one width.
---@param x tycho.Tensor
---@return string[]
local function cells_of(x)
  local is_complex, flat = x:is_complex(), x:reshape(-1)
  local values = (is_complex and flat:view_as_real():reshape(-1) or flat):totable()
  local format = (is_complex or x:is_floating_point()) and float_format(values) or "%.0f"
  local cells, width = {}, 0
  for i = 1, #flat do
    cells[i] = number_text(values[is_complex and 2 * i - 1 or i], format)
    if is_complex then
      cells[i] = cells[i] .. number_text(values[2 * i], format):gsub("^[^-]", "+%0") .. "i"
    end
    width = math.max(width, #cells[i])
  end
  for i, cell in ipairs(cells) do
    cells[i] = (" "):rep(width - #cell) .. cell
  end
  return cells
end

---@param items string[]
---@param indent string
---@return string
local function wrapped(items, indent)
  local per_line, lines = math.max(math.floor((LINE_WIDTH - #indent) / (#items[1] + 2)), 1), {}
  for first = 1, #items, per_line do
    lines[#lines + 1] = table.concat(items, ", ", first, math.min(first + per_line - 1, #items))
  end
  return table.concat(lines, ",\n" .. indent)
end

---@param x tycho.Tensor At least one dimension and one element.
---@return string
local function nested(x)
  local shown, gaps = edges(x)
  local shape, cells, used = shown.shape, cells_of(shown), 0
  local function block(d)
    if d > #shape then
      used = used + 1
      return cells[used]
    end
    local items, indent = {}, (" "):rep(d)
    for i = 1, shape[d] do
      items[#items + 1] = block(d + 1)
      items[#items + 1] = i == gaps[d] and "..." or nil
    end
    local separator = (d == #shape - 1 and ",\n" or ",\n\n") .. indent
    return "{" .. (d == #shape and wrapped(items, indent) or table.concat(items, separator)) .. "}"
  end
  return block(1)
end

---The values, then the dtype, shape and whatever else is not the default.
---@param x tycho.Tensor
---@return string
return function(x)
  local summary = ("%s[%s]%s%s"):format(
    x.dtype,
    table.concat(x.shape, ", "),
    x.device == "cpu" and "" or " on " .. x.device,
    x.requires_grad and ", requires_grad" or ""
  )
  local samples = native.all_samples(x)
  x, summary = samples or x, samples and "under vmap, each " .. summary or summary
  x = native.block_formats[x.dtype] and x:float() or x
  local values = x:numel() == 0 and "{}" or x:dim() == 0 and cells_of(x:detach())[1] or nested(x:detach())
  return ("%s%s(%s)"):format(values, values:find("\n") and "\n" or " ", summary)
end
