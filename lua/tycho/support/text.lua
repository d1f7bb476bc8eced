---UTF-8 text for terminals. Every character counts as one column.
local text = {}

local CHARACTER = "[^\128-\191][\128-\191]*"

---@param s string
---@return integer
function text.width(s)
  return (select(2, s:gsub(CHARACTER, "")))
end

---Cuts `s` to `width` columns, ending with an ellipsis if anything is lost.
---@param s string
---@param width integer
---@return string
function text.clip(s, width)
  local count, last = 0, 0
  for start in s:gmatch("()[^\128-\191]") do
    count = count + 1
    if count == width then
      last = start - 1
    elseif count > width then
      return s:sub(1, last) .. "…"
    end
  end
  return s
end

---@param s string
---@param width integer
---@param right? boolean Whether to align to the right.
---@return string
function text.pad(s, width, right)
  local spaces = (" "):rep(width - text.width(s))
  return right and spaces .. s or s .. spaces
end

---Replaces control characters, which would act on the terminal, with spaces.
---@param s string
---@return string
function text.printable(s)
  return (s:gsub("[%z\1-\31\127]", " "):gsub("\194[\128-\159]", " "))
end

---Lines up rows of cells. `alignment` has a letter for each column, "l" or "r".
---@param rows string[][]
---@param alignment string
---@return string
function text.columns(rows, alignment)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for i, cell in ipairs(row) do
      widths[i] = math.max(widths[i] or 0, text.width(cell))
    end
  end
  for n, row in ipairs(rows) do
    local cells = {}
    for i, cell in ipairs(row) do
      cells[i] = text.pad(cell, widths[i], alignment:sub(i, i) == "r")
    end
    lines[n] = table.concat(cells, "  "):gsub(" +$", "")
  end
  return table.concat(lines, "\n")
end

---@param bytes number
---@return string text Such as "1.5 GiB".
function text.bytes(bytes)
  local units, unit = { "B", "KiB", "MiB", "GiB", "TiB" }, 1
  while bytes >= 1024 and unit < #units do
    bytes, unit = bytes / 1024, unit + 1
  end
  return (unit == 1 and "%d %s" or "%.1f %s"):format(bytes, units[unit])
end

return text
