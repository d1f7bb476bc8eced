-- Defines the specs that take operators' samples through the generic checks. The files in spec/operators/table/
-- share the samples among them, so that they can run side by side. TYCHO_TEST_OPERATORS=exp,sort picks operators.
local Case = require("spec.support.case")
local busted = require("busted")
local checks = require("spec.support.operator_checks")
local devices = require("spec.support.devices")
local torch = require("spec.support.torch")

local operator_specs = {}

local folder = debug.getinfo(1, "S").source:match("^@(.*/)") .. "../operators/samples/"

-- The samples of every operator, by name.
function operator_specs.samples()
  local samples = {}
  for file in require("lfs").dir(folder) do
    for name, sample in pairs(file:find("%.lua$") and dofile(folder .. file) or {}) do
      assert(not samples[name], name .. " has two samples")
      samples[name] = sample
    end
  end
  return samples
end

local samples = operator_specs.samples()

local dtype_sets = {
  floats = "float32 float64 float16 bfloat16",
  numbers = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8",
  all = "float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool",
  integral = "int64 int32 int16 int8 uint8 bool",
}

-- Each dtype costs a GPU a compilation, and narrow ones share their loads and stores. So there an operator
-- takes the wide dtypes and two narrow ones, which rotate, unless TYCHO_TEST_THOROUGH is set.
local function dtypes_of(case, device, turn)
  local wide, narrow = {}, {}
  local set = case.dtypes or "floats"
  for dtype in (dtype_sets[set] or table.concat(set, " ")):gmatch("%S+") do
    table.insert((dtype == "float32" or dtype:find("64")) and wide or narrow, dtype)
  end
  for i, dtype in ipairs(narrow) do
    if device == "cpu" or os.getenv("TYCHO_TEST_THOROUGH") or (i + turn) % math.ceil(#narrow / 2) == 0 then
      wide[#wide + 1] = dtype
    end
  end
  return wide
end

local function for_each(list, fn)
  return function()
    for _, item in ipairs(list) do
      local ok, failure = pcall(fn, item)
      if not ok then
        local label = type(item) == "table" and "case " .. item.index or item
        error(label .. ": " .. tostring(type(failure) == "table" and failure.message or failure), 0)
      end
    end
  end
end

local function filtered(list, keep)
  local kept = {}
  for _, item in ipairs(list) do
    kept[#kept + 1] = keep(item) and item or nil
  end
  return kept
end

local function describe_operator(name, device, turn)
  local cases = {}
  for index in ipairs(samples[name]) do
    cases[index] = Case.new(name, samples[name], index)
  end
  local first, row = cases[1], Case.rows[name][1]
  local dtypes = dtypes_of(first, device, turn)
  local function usual_dtype(case)
    return dtypes_of(case, device, turn)[1]
  end
  local function check(title, list, fn, define)
    if #list > 0 then
      (define or busted.it)(name .. " " .. title, for_each(list, fn))
    end
  end

  check("agrees across dtypes", dtypes, function(dtype)
    checks.dtype(first, device, dtype)
  end)
  check(
    "takes strided and expanded inputs",
    { #first.inputs > 0 and first.strided ~= false and first or nil },
    function()
      checks.layouts(first, device, dtypes[1])
    end
  )
  check("broadcasts", { row.elementwise and #first.inputs > 1 and first or nil }, function()
    checks.broadcasting(first, device, dtypes[1])
  end)
  local smooth = filtered(cases, function(case)
    return case.grad ~= false
      and case.gradcheck ~= false
      and #case.inputs > 0
      and usual_dtype(case):find("float")
  end)
  smooth = device == "cpu" and smooth or { smooth[1] }
  check("has the gradient that finite differences give", smooth, function(case)
    checks.first_derivative(case, device)
  end)
  check("has a second derivative, or says that it has none", smooth, function(case)
    checks.second_derivative(case, device)
  end)
  check("notices, or does not mind, an overwritten value", smooth, function(case)
    checks.overwriting(case, device, usual_dtype(case))
  end)
  check("works in place", { Case.rows[name .. "_"] and not samples[name .. "_"] and first or nil }, function()
    checks.in_place(first, device, dtypes[1])
  end)
  check("can be compiled", device == "cpu" and cases or { first }, function(case)
    checks.compiled(case, device, usual_dtype(case))
  end)
  check("can be mapped", device == "cpu" and cases or { first }, function(case)
    checks.batched(case, device, usual_dtype(case), device == "cpu" and case == first)
  end)
  check("can be mapped in reverse and differentiated forwards", { smooth[1] }, function(case)
    checks.transposed(case, device, usual_dtype(case))
  end)

  local known = filtered(cases, function(case)
    return case.torch ~= false
  end)
  check("agrees with PyTorch", known, function(case)
    checks.torch(case, device, usual_dtype(case))
  end, torch.it)
  check("has PyTorch's results in every dtype", first.torch ~= false and dtypes or {}, function(dtype)
    checks.torch_dtype(first, device, dtype)
  end, torch.it)
  local complex = {}
  for _, case in ipairs(device == "cpu" and cases or { first }) do
    complex[#complex + 1] = usual_dtype(case):find("float") and case:on_complex_numbers() or nil
  end
  check("is right on complex numbers, or refuses them", complex, function(case)
    checks.complex(case, device)
  end, torch.it)
  check(
    "stays finite where PyTorch does",
    filtered(smooth, function(case)
      return case.torch ~= false and not case.random
    end),
    function(case)
      checks.finite(case, device)
    end,
    torch.it
  )
  local has_batch = #first.inputs > 0 and first.inputs[1].shape and first.inputs[1].shape[1]
  check(
    "takes an empty input as PyTorch does",
    { has_batch and first.torch ~= false and first or nil },
    function()
      checks.empty(first, device, dtypes[1])
    end,
    torch.it
  )
end

-- Every `count`-th operator in alphabetical order, from the `first`.
function operator_specs.share(first, count)
  local names, picked = {}, os.getenv("TYCHO_TEST_OPERATORS")
  for name in pairs(samples) do
    names[#names + 1] = Case.rows[name] and name or nil
  end
  table.sort(names)
  devices.each("operator", function(device)
    for i = first, #names, count do
      if not picked or ("," .. picked .. ","):find("," .. names[i] .. ",", 1, true) then
        describe_operator(names[i], device, i)
      end
    end
  end)
end

return operator_specs
