-- Every sample of every operator is exported, and must then give the same in ONNX Runtime and imported again.
local Case = require("spec.support.case")
local expect = require("spec.support.expect")
local operator_specs = require("spec.support.operator_specs")
local operators = require("tycho.native").operators
local rules = require("tycho.onnx.export.rules")
local runtime = require("spec.onnx.runtime")
local shell = require("spec.support.shell")
local ty = require("tycho")

local path = shell.folder() .. "/operator.onnx"

local function compare(wanted, got, where)
  assert.equal(#wanted, #got, where)
  for i, y in ipairs(wanted) do
    assert.equal(y.dtype, got[i].dtype, where)
    expect.close(y, got[i], 2e-5, where)
  end
end

local function check(case)
  local dtype = case.dtypes == "integral" and "int64" or "float32"
  local function model(...)
    local args, options = case:arguments({ ... })
    args[table.maxn(args) + 1] = next(options) and options or nil
    return (case.call or operators[case.name])(unpack(args, 1, table.maxn(args)))
  end
  -- With the batch left open where that can be, so that the arithmetic on sizes is checked too.
  local exported, message = pcall(ty.onnx.export, model, case:tensors(dtype), path)
  if not exported then
    exported, message = pcall(ty.onnx.export, model, case:tensors(dtype), path, { batch_dim = false })
  end
  if not exported then
    assert.is_truthy(message:find("no ONNX form") or message:find("in a trace"), message)
    return 0
  end
  local wanted, random = case:results(case:tensors(dtype), "cpu"), case.random or case.name:find("empty")
  if wanted[1].dtype == "bfloat16" then -- which NumPy lacks
    return compare(wanted, { ty.onnx.load(path)(unpack(case:tensors(dtype))) }, "imported") or 1
  end
  local in_runtime = runtime.run(path, case:tensors(dtype))
  if random then
    assert.same(wanted[1].shape, in_runtime[1].shape)
  else
    compare(wanted, in_runtime, "in ONNX Runtime")
    compare(wanted, { ty.onnx.load(path)(unpack(case:tensors(dtype))) }, "imported")
  end
  return 1
end

describe("an exported operator", function()
  local samples = operator_specs.samples()
  local names = {}
  samples.cuda = nil -- its sample moves a tensor between devices, which a trace refuses
  for name in pairs(Case.rows) do
    names[#names + 1] = (rules[name] or rules[name:gsub("_$", "")]) and samples[name] and name or nil
  end
  table.sort(names)

  it("has a rule only if it exists", function()
    for name in pairs(rules) do
      assert.is_table(Case.rows[name], name)
    end
  end)

  for _, name in ipairs(names) do
    runtime.it(name .. " gives what it does in Tycho", function()
      local exported = 0
      for index = 1, #samples[name] do
        local ok, result = pcall(check, Case.new(name, samples[name], index))
        assert(ok, ("case %d: %s"):format(index, type(result) == "table" and result.message or result))
        exported = exported + result
      end
      -- The samples of this one all ask for positions.
      assert.is_true(exported > 0 or name == "adaptive_max_pool3d", "no case could be exported")
    end)
  end
end)
