---Keeps the small updates that half precision would round away.
---
---Beside a half-precision value lies an int16: what rounding took from it, in units of 2^-23 of the value's size.
---The two are as exact as a float32. Because it is relative, a compensation that has outlived its value, as when
---weights are loaded or pruned, moves the new one by no more than rounding would.
local compensation = {}

compensation.DTYPE = "int16"

-- Below these sizes the unit stops shrinking: float16's spacing does too, and float32 must still hold the unit.
local smallest = { float16 = "6.103515625e-5", bfloat16 = "1e-30" }

---@param dtype string?
---@return boolean
function compensation.is_half(dtype)
  return smallest[dtype] ~= nil
end

---Wraps a formula's body so that it changes the compensated value. The result also sets `compensation`.
---@param body string
---@param name string The half-precision input that `body` reads and sets.
---@param dtype string Its dtype.
---@return string
function compensation.around(body, name, dtype)
  local unit = "(min(max(abs($value), $smallest), 3e38) * 1.1920928955078125e-7)"
  local text = (
    "$value = $value + compensation * UNIT; $body; exact = $value; $value = $dtype(exact); "
    .. "compensation = min(max(round((exact - $value) / UNIT), -32767), 32767)"
  ):gsub("UNIT", unit)
  return (text:gsub("%$(%a+)", { value = name, body = body, dtype = dtype, smallest = smallest[dtype] }))
end

return compensation
