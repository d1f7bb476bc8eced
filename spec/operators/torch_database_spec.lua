-- The samples of PyTorch's own operator tests: results and gradients agree, and each float32 sample that is refused
-- is a difference that the manual lists. The CPU takes all float32 samples, and a few of other dtypes.
-- TYCHO_TEST_THOROUGH=1 takes them all on each device, and PyTorch's extreme ones too.
local description = require("tycho.help.description")
local devices = require("spec.support.devices")
local map_tensors = require("tycho.support.map_tensors")
local rows = require("spec.support.case").rows
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

if not (torch.available() and pcall(torch.eval, "import expecttest")) then
  return pending("PyTorch's samples: they need PyTorch and expecttest")
end

local names = torch.eval([[
  import sys
  sys.path.insert(0, "spec/support")
  sys.dont_write_bytecode = True
  import torch_database
  kept["database"] = torch_database
  torch_database.names() ]])

-- A pattern of the operator's name and message, and the words in docs/pytorch-differences.md that explain it.
local listed_refusals = {
  ["^to: .*at most 2 arguments"] = "`x.to(device, dtype, non_blocking, copy)`",
  ["^scatter: .*reduce"] = "`x.scatter(dim, index, src, reduce=...)`",
  ["dim must be a dimension's number.*got [tf]"] = "`x.std(False)`",
  ["^narrow: .*must be an integer"] = "A tensor where a number is wanted",
  ["^nn.functional.gaussian_nll_loss: .*differ in shape"] = "An element-wise loss with an input and a target of",
  ["linear_cross_entropy: .*weight must have 2"] = "`linear_cross_entropy` with a weight of more than two",
  ["^cat: .*%[0%] has no dimension"] = "`cat` of an empty vector",
  ["^gather: .*as many dimensions"] = "An index of `gather`",
  ["^tensordot: .*sizes of"] = "`tensordot` of a size of 1",
  ["^unfold: .*of float32%[%]"] = "`unfold` of a tensor without dimensions",
  ["^nn.functional.batch_norm: .*got float32%[0%]"] = "`batch_norm` of an empty vector",
}

-- The counterparts of WRAPPERS in torch_database.py.
local function product_of_factors(fn, a, b, options)
  local u, s, v = fn(a:matmul(b.mT), options)
  return (u * s:unsqueeze(-2)):matmul(v.mH), s
end

local wrappers = {
  ["svd_lowrank."] = product_of_factors,
  ["pca_lowrank."] = product_of_factors,
  ["linalg.pinv.singular"] = function(pinv, a, b)
    return pinv(a:matmul(b.mT))
  end,
  ["linalg.lstsq.grad_oriented"] = function(lstsq, ...)
    local solution, residuals = lstsq(...)
    return solution, residuals
  end,
  ["linalg.eigh."] = function(eigh, ...)
    local values, vectors = eigh(...)
    return values, vectors:abs()
  end,
  ["linalg.svd."] = function(svd, ...)
    local u, s, vh = svd(...)
    return u:narrow(-1, 1, s:size(-1)):abs(), s, vh:narrow(-2, 1, s:size(-1)):abs()
  end,
}

local function find(path)
  local value = ty
  for part in path:gmatch("[^.]+") do
    value = type(value) == "table" and value[part] or nil
  end
  if type(value) == "function" or path:find(".", 1, true) then
    return value
  end
  local member = ty.zeros(1, 1)[path] or ty[path .. "_"]
  return ty.is_tensor(member) and function(x)
    return x[path]
  end or member
end

local function positions_among_results(path)
  local is_position = { false }
  for _, row in ipairs(rows[path] or rows[path:match("[^.]*$")] or {}) do
    local place = 0
    for name in (row.returns or ""):gmatch("([%w_.]+)%s*%f[,%z]") do
      place = place + 1
      is_position[place] = is_position[place] or name == "positions"
    end
  end
  return is_position
end

local function placed(value, device, leaves)
  if type(value) ~= "table" then
    return value == "cpu" and device or value
  elseif not value.storage then
    local copy = {}
    for key, item in pairs(value) do
      copy[key] = placed(item, device, leaves)
    end
    return copy
  end
  local is_empty = (" " .. table.concat(value.size, " ")):find(" 0")
  local x = is_empty and value.storage:new_empty(value.size):to(device)
    or value.storage:to(device):as_strided(value.size, value.stride, value.offset):detach()
  if value.leaf then
    leaves[value.leaf] = x:requires_grad_()
  end
  return x
end

local function flat(value, list)
  for i = 1, table.maxn(value) do
    if type(value[i]) == "table" then
      flat(value[i], list)
    else
      list[#list + 1] = value[i]
    end
  end
  return list
end

local function run(fn, writes, call, device)
  local leaves = {}
  local args, options = placed(call.args, device, leaves), placed(call.options, device, leaves)
  local count = table.maxn(args) + (next(options) and 1 or 0)
  args[count] = next(options) and options or args[count]
  args[1] = writes and args[1]:clone() or args[1]
  local results, ends, seeds = flat({ fn(unpack(args, 1, count)) }, {}), {}, {}
  for i, seed in pairs(call.seeds) do
    if ty.is_tensor(results[i]) and results[i].requires_grad then
      ends[#ends + 1], seeds[#seeds + 1] = results[i], seed:to(device)
    end
  end
  local gradients = ends[1] and ty.grad(ends, leaves, seeds, { allow_unused = true }) or {}
  for i, leaf in ipairs(leaves) do
    gradients[i] = gradients[i] or ty.zeros_like(leaf)
  end
  ty.synchronize(device)
  return map_tensors({ results = results, gradients = gradients }, ty.cpu)
end

local function is_listed(refusal)
  for pattern in pairs(listed_refusals) do
    if refusal:find(pattern) then
      return true
    end
  end
end

local function faults_of(operator, device, dtype, limit, extremes)
  local calls = torch.eval(
    'kept["runs"], calls = kept["database"].prepare(number, forms, dtype, limit, extremes); calls',
    { number = operator.number, forms = operator.forms, dtype = dtype, limit = limit, extremes = extremes }
  )
  local outcomes = {}
  for i, call in ipairs(calls) do
    local ok, outcome = pcall(run, operator.fn, operator.writes, call, device)
    local refusal = not ok and operator.name .. ": " .. outcome:gsub("^%S+:%d+: ", "")
    outcomes[i] = ok and outcome or dtype == "float32" and not is_listed(refusal) and refusal
  end
  return torch.eval(
    [[
    faults = [(run, outcome if isinstance(outcome, str) else kept["database"].judge(run, outcome, positions))
              for run, outcome in zip(kept["runs"], outcomes) if outcome]
    "\n".join([f"{run}: {fault}" for run, fault in faults if fault][:3]) ]],
    { outcomes = outcomes, positions = operator.positions }
  )
end

local operators, found = {}, {}
for number, paths in ipairs(names) do
  for i = 3, #paths do
    local fn = find(paths[i])
    if type(fn) == "function" then
      local forms, wrapper = {}, wrappers[paths[2]]
      for k, form in ipairs(description(fn, paths[i]).forms) do
        forms[k] = form.parameters
      end
      operators[#operators + 1] = {
        number = number,
        name = paths[1],
        fn = wrapper and function(...)
          return wrapper(fn, ...)
        end or fn,
        forms = forms,
        writes = paths[i]:find("_$") or fn == ty[paths[i] .. "_"],
        positions = positions_among_results(paths[i]),
      }
      found[paths[1]] = true
      break
    end
  end
end

describe("PyTorch's database of operators", function()
  it("has at least 450 that Tycho has", function()
    local count = 0
    for _ in pairs(found) do
      count = count + 1
    end
    assert(count >= 450, count .. " were found")
  end)

  it("is refused only for what the manual lists", function()
    local page = shell.read("docs/pytorch-differences.md"):gsub("%s+", " ")
    for _, words in pairs(listed_refusals) do
      assert(page:find(words, 1, true), words)
    end
  end)
end)

devices.each("PyTorch's samples", function(device)
  local is_thorough, picked = os.getenv("TYCHO_TEST_THOROUGH"), os.getenv("TYCHO_TEST_OPERATORS")
  -- On a GPU nearly every sample costs a compilation.
  local limits = device == "cpu" and { float32 = 1e6, int64 = 2, bfloat16 = 2, complex64 = 3 }
    or { float32 = 3 }
  for _, operator in ipairs(operators) do
    if not picked or ("," .. picked .. ","):find("," .. operator.name:match("[^.]*$") .. ",", 1, true) then
      it(operator.name .. " agree", function()
        for _, dtype in ipairs({ "float32", "int64", "bfloat16", "complex64" }) do
          local limit = is_thorough and 1e6 or limits[dtype]
          local faults = limit and faults_of(operator, device, dtype, limit, false) or ""
          faults = is_thorough and faults == "" and faults_of(operator, device, dtype, limit, true) or faults
          assert(faults == "", faults)
        end
      end)
    end
  end
end)
