-- Loops over rows of any length, which may lie apart, against the same loops over one dense vector.
local support = require("spec.cpu.checks.support")
local ty = require("tycho")

local MARGIN = 3

-- Its rows, with 99 on both sides of each, and the tensor that holds it all.
local function set_apart(x)
  local shape = x.shape
  local whole = ty.full({ shape[1], shape[2], shape[3] + 2 * MARGIN }, 99, { dtype = x.dtype })
  return whole:narrow(3, 1 + MARGIN, shape[3]):copy_(x), whole
end

local function flat(x, shape)
  return x:expand(shape):reshape(-1):clone()
end

-- More arrays than a chain has registers for.
local function many(a, b, c)
  local terms, total = { a * b, a - c, b + c, a:abs():sqrt(), a:maximum(c), b:floor(), -c }, 0
  for _, term in ipairs(terms) do
    total = total + term
  end
  return total, unpack(terms)
end

-- stylua: ignore
local formulas = {
  function(a, b) return a - b end,
  function(a, b, c) return a:lerp(b, 0.3):addcmul(b, c) end,
  function(a, b, c) return ty.where(a:gt(b), c, a):clamp(-1, 1), a:le(c) end,
  function(a, b, c) return (a * b):tanh() + c end,
  function(a, b, c) return ((a + b):double() * c:double()):float():sigmoid() end,
  many,
}

local shapes = {
  { 2, 3, 16 },
  { 3, 50, 49 },
  { 2, 7, 65 },
  { 9, 2, 200 },
  { 70, 3, 25 },
  { 1, 9, 1023 },
  { 2, 2, 1030 },
  { 1, 3, 8195 },
}
for _, dtype in ipairs({ "float32", "float64", "bfloat16" }) do
  for _, shape in ipairs(shapes) do
    local what = ("%s of %s"):format(table.concat(shape, " x "), dtype)
    local x = ty.randn(shape):to(dtype)
    local of_columns, of_rows = ty.randn(shape[1], 1, shape[3]):to(dtype), ty.randn(1, shape[2], 1):to(dtype)
    for i, formula in ipairs(formulas) do
      for _, run in ipairs({ formula, dtype ~= "bfloat16" and ty.compile(formula) or nil }) do
        local wanted = { run(flat(x, shape), flat(of_columns, shape), flat(of_rows, shape)) }
        for k, got in ipairs({ run(set_apart(x), of_columns, of_rows) }) do
          -- A product that varies less than its sum is rounded by itself.
          local tolerance = dtype == "float64" and 1e-14 or dtype == "float32" and 1e-6 or 0
          support.agree(
            wanted[k]:view(shape),
            got:expand(shape),
            ("formula %d on %s"):format(i, what),
            tolerance
          )
        end
      end
    end

    local rows, whole = set_apart(x)
    rows:mul_(of_columns):sub_(of_rows)
    support.agree(
      select(2, set_apart((flat(x, shape) * flat(of_columns, shape) - flat(of_rows, shape)):view(shape))),
      whole,
      "in place on " .. what
    )

    local counts = support.integers(shape, dtype == "bfloat16" and "int32" or dtype)
    for _, dims in ipairs({ { 1 }, { 2 }, { 3 }, { 1, 3 }, { 2, 3 }, { 1, 2, 3 } }) do
      local moved = counts:movedim(dims, { unpack({ 1, 2, 3 }, 1, #dims) }):flatten(1, #dims)
      for name, join in pairs({ sum = ty.add, amin = ty.minimum }) do
        local parts = moved
        while #parts > 1 do
          local half = math.floor(#parts / 2)
          local joined = join(parts:narrow(1, 1, half), parts:narrow(1, half + 1, half))
          parts = ty.cat({ joined, parts:narrow(1, 2 * half + 1, #parts % 2) })
        end
        support.agree(
          parts[1],
          ty[name](set_apart(counts), dims),
          ("%s over %s of %s"):format(name, table.concat(dims), what)
        )
      end
    end
  end
end

-- A NaN decides its row's extremes, wherever it stands.
for _, dtype in ipairs({ "float32", "float64" }) do
  for _, length in ipairs({ 8, 21, 43 }) do
    local x = ty.randn(length + 1, length):to(dtype)
    x:diagonal():fill_(0 / 0)
    for _, extremes in ipairs({ x:amax(2), x:amin(2) }) do
      assert(extremes:isnan():equal(ty.range(0, length):lt(length)), "extremes of " .. dtype)
    end
  end
end
