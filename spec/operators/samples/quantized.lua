local T = require("spec.support.sample")
local operators = require("tycho.native").operators
local ty = require("tycho")

local function there_and_back(bytes)
  return operators.blocks_of(operators.from_blocks(bytes:byte(), "q4_0")):to(bytes.dtype)
end

-- Q4_1 holds these sixteenths exactly, and nine rows are too many to be rounded to int8.
local function times_ramp(x)
  local ramp = (ty.arange(0, 64, { device = x.device }):float():view(2, 32) % 16) / 16
  return operators.quantized_matmul(x, operators.blocks_of(ramp:to("q4_1")), "q4_1")
end

return {
  blocks_of = { { T(3, 18) }, call = there_and_back, torch = "a", dtypes = { "uint8" } },
  from_blocks = { { T(2, 2, 36) }, call = there_and_back, torch = "a", dtypes = { "uint8" } },
  quantized_matmul = {
    { T(9, 32) },
    call = times_ramp,
    torch = "a @ (torch.arange(64).view(2, 32) % 16 / 16).to(a.dtype).T",
    tolerance = 4,
  },
}
