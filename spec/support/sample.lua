-- Samples of operators. Each file in spec/operators/samples/ returns a table with one for each operator name:
--
--     local T = require("spec.support.sample")
--     return {
--       log = { { T.positive(3, 4) }, dtypes = "all" },
--       sum = { { T(3, 4) }, { T(2, 3, 4), { 1, 3 }, keepdim = true }, dtypes = "all" },
--       gather = { { T(3, 4), 2, T.positions(4, 3, 2) } },
--       shift = { { T(3, 4), 2 }, torch = "a.roll(b, 0)" },
--     }
--
-- A sample is a list of cases. A case is the arguments of one call, counted from 1, with its options by name.
-- The first case also goes through every dtype and through strided, expanded and empty inputs. Keep shapes small.
--
-- These fields may be on the sample or on a case:
--     dtypes     "floats" (the default), "numbers" (no bool), "integral" (no floats), "all", or a list
--     torch      Python for the reference, of the positional arguments a, b, c, d, e, f, g, h (or `args`) and the
--                `options`. Dimensions, positions and T.positions arrive counted from 0, and results that the row
--                names `positions` gain 1. The default calls the function of the same name. False: it has none
--     call       a Lua function to call in place of the operator
--     grad       false if a float result has no gradient, 1 if fused kernels may refuse a second derivative
--     gradcheck  false to skip finite differences, for a case that sits on a kink or a tie on purpose
--     random     true if values are drawn: only shapes and dtypes are compared with PyTorch's
--     empty      false if PyTorch is no guide for an empty first dimension
--     strided    false if the result depends on the strides by definition
--     tolerance  a factor on the usual tolerances, for long sums
local sample = {}

local Input = {}

local function input(fields)
  return setmetatable(fields, Input)
end

function sample.is_input(value)
  return getmetatable(value) == Input
end

-- Distinct values between `low` and `high`, in the dtype under test.
function sample.within(low, high, ...)
  return input({ low = low, high = high, shape = { ... } })
end

function sample.positive(...)
  return sample.within(1, 4, ...)
end

-- int64 positions, labels or ids from 1 to `count`, with repeats.
function sample.positions(count, ...)
  return input({ count = count, dtype = "int64", shape = { ... } })
end

-- The same, but no two of any `count` in a row are equal.
function sample.distinct(count, ...)
  return input({ count = count, distinct = true, dtype = "int64", shape = { ... } })
end

-- Complex numbers. The checks see their parts, as they do a complex result's: a last dimension of 2.
function sample.complex(...)
  local described = sample.within(-3, 3, ...)
  described.is_complex, described.shape[#described.shape + 1] = true, 2
  return described
end

function sample.mask(...)
  return input({ low = 0, high = 1, dtype = "bool", shape = { ... } })
end

-- Given values, in the dtype under test unless one is named. They reach PyTorch unchanged.
function sample.of(values, dtype)
  return input({ values = values, dtype = dtype })
end

-- An input that takes no gradient, such as a target or a running mean.
function sample.constant(described)
  described.constant = true
  return described
end

-- T(3, 4) is distinct values between -3 and 3.
return setmetatable(sample, {
  __call = function(_, ...)
    return sample.within(-3, 3, ...)
  end,
})
