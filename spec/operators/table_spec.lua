local Case = require("spec.support.case")
local samples = require("spec.support.operator_specs").samples()

describe("the operator table", function()
  it("has a sample for every operator, and an operator for every sample", function()
    local unmatched = {}
    for name in pairs(samples) do
      unmatched[#unmatched + 1] = not Case.rows[name] and name or nil
    end
    for name in pairs(Case.rows) do
      unmatched[#unmatched + 1] = not (samples[name] or samples[name:match("(.*)_$")]) and name or nil
    end
    table.sort(unmatched)
    assert.equal("", table.concat(unmatched, " "))
  end)
end)
