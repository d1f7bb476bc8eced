---Text as a cell of a CSV file, which `read_csv` reads back as it was.
---@param text string
---@param must_quote? boolean
---@return string
return function(text, must_quote)
  if text:find("^[ ']*[=+@\t\r\n-]") then -- a spreadsheet would run it as a formula
    text = "'" .. text
  end
  -- Every usual delimiter is quoted, as the program that opens the file may split at another than ours.
  local needs_quotes = text:find('[",;|\t\r\n\26]') or text:find("^[ #\194]") or text:find("[ \160]$")
  return (must_quote or needs_quotes) and '"' .. text:gsub('"', '""') .. '"' or text
end
