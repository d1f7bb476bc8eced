-- Every operator on an input whose elements lie over 2^31 apart. Only the pages that hold them are ever touched.
local Case = require("spec.support.case")
local checks = require("spec.support.operator_checks")
local devices = require("spec.support.devices")
local samples = require("spec.support.operator_specs").samples()
local ty = require("tycho")

local names = {}
for name, sample in pairs(samples) do
  local takes_half = ({ floats = true, numbers = true, all = true })[sample.dtypes or "floats"]
  -- The element-wise operators all share one loop.
  local is_distinct = not Case.rows[name][1].elementwise or name == "add" or name == "exp"
  names[#names + 1] = takes_half and is_distinct and sample.strided ~= false and name or nil
end
table.sort(names)

devices.each("with offsets beyond 2^31", function(device)
  local buffer

  setup(function()
    buffer = ty.empty({ 2 ^ 31 + 2 ^ 16 }, { dtype = "float16", device = device })
  end)

  for _, name in ipairs(names) do
    local case = Case.new(name, samples[name], 1)
    if #case.inputs > 0 and case.strided ~= false then
      it(name .. " gives the results of a dense input", function()
        checks.far_apart(case, buffer)
      end)
    end
  end
end)
