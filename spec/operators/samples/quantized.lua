local T = require("spec.support.sample")
local operators = require("tycho.native").operators
local ty = require("tycho")

local function there_and_back(bytes)
  return operators.blocks_of(operators.from_blocks(bytes:byte(), "q4_0")):to(bytes.dtype)
end

-- Q4_1 holds these sixteenths exactly, and so small a product of nine rows is not rounded to int8.
local function times_ramp(x)
  local ramp = (ty.arange(0, 64, { device = x.device }):float():view(2, 32) % 16) / 16
  return operators.quantized_matmul(x, operators.blocks_of(ramp:to("q4_1")), "q4_1")
end

local function times_centred(a, w)
  return operators.integer_matmul(a:byte(), w:char(), a:new_ones({}):byte(), w:select(2, 1):char())
end

local function to_nibbles(x)
  return operators.round_to_integers(x, 0.125, 3, -8, 7, "int8")
end

return {
  integer_matmul = {
    { T(3, 5), T(4, 5) },
    call = times_centred,
    torch = "(a.int() - 1) @ (b.int() - b[:, :1]).T",
    dtypes = { "uint8" },
    empty = false,
  },
  round_to_integers = {
    { T(3, 5) },
    call = to_nibbles,
    torch = "((a * 8).round() + 3).clamp(-8, 7).char()",
    dtypes = { "float32", "float64" },
  },
  blocks_of = { { T(3, 18) }, call = there_and_back, torch = "a", dtypes = { "uint8" } },
  from_blocks = { { T(2, 2, 36) }, call = there_and_back, torch = "a", dtypes = { "uint8" } },
  quantized_matmul = {
    { T(9, 32) },
    call = times_ramp,
    torch = "a @ (torch.arange(64).view(2, 32) % 16 / 16).to(a.dtype).T",
    tolerance = 4,
  },
}
