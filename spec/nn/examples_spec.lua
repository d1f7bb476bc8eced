local description = require("tycho.help.description")
local members = require("tycho.help.members")
local ty = require("tycho")

local function run(source)
  local model = ty.nn.Linear(2, 2)
  local names = setmetatable({
    ty = ty,
    nn = ty.nn,
    F = ty.nn.functional,
    optim = ty.optim,
    model = model,
    opt = ty.optim.Adam(model:parameters()),
    loader = ty.data.Loader(ty.data.TensorDataset(ty.ones(4))),
  }, { __index = _G })
  return (load("return " .. source, source, "t", names) or assert(load(source, source, "t", names)))()
end

describe("the examples that help shows", function()
  it("exist and run, for every operator, layer, optimiser and schedule", function()
    local count = 0
    for _, entry in ipairs(members.public()) do
      local is_class = entry.name:find("^nn%.%u")
        or entry.name:find("^optim.*%.%u")
        or entry.name:find("^ty%.distributions")
      local found = members.is_callable(entry.value) and description(entry.value, entry.name)
      if found and (is_class or found.kind == "operator") and not entry.name:find("cuda$") then
        assert(found.notes.example[1], entry.name .. " has no example")
        run(table.concat(found.notes.example, "\n"))
        count = count + 1
      end
    end
    assert.is_true(count > 500)
  end)
end)
