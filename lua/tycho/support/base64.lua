local DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

---@param bytes string
---@return string
return function(bytes)
  return (
    bytes:gsub("..?.?", function(group)
      local a, b, c = group:byte(1, 3)
      local number, digits = a * 65536 + (b or 0) * 256 + (c or 0), ""
      for i = 1, 4 do
        local digit = math.floor(number / 64 ^ (4 - i)) % 64 + 1
        digits = digits .. (i > #group + 1 and "=" or DIGITS:sub(digit, digit))
      end
      return digits
    end)
  )
end
