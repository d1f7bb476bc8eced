local description = require("tycho.help.description")
local members = require("tycho.help.members")
local shell = require("spec.support.shell")
local ty = require("tycho")

describe("help", function()
  local function help(argument)
    local output, status = shell.lua(("local ty = require('tycho') ty.help(%s)"):format(argument))
    assert.equal(0, status, output)
    return output
  end

  it("shows each form of an operator, with dimensions counted from 1, and an example", function()
    assert.matches("^ty.split%(x, split_size, dim = 1%)\n.*\nty.split%(", help("ty.split"))
    assert.matches("^ty.exp%(x%)\n.*Example:\n  ty.exp%(", help("'exp'"))
    assert.matches("^x:sum%(dim%?", help("'x:sum'"))
  end)

  it("shows the arguments and defaults of layers and optimisers, from the class or an object", function()
    local linear = "^nn.Linear%(in_features, out_features, bias = true, { device%?, dtype%? }%)"
    assert.matches(linear, help("'Linear'"))
    assert.matches(linear, help("ty.nn.Linear(2, 3)"))
    assert.matches("^optim.AdamW%(params, lr = 0.001.*Example:", help("'AdamW'"))
  end)

  it("lists what a module holds, loaded or not, and a tensor's fields and methods", function()
    assert.matches("Conv2d.*functional", help("ty.nn"))
    assert.matches("%.shape.*Methods:.* matmul", help("ty.ones(1)"))
  end)

  it("shows the comments of the user's own functions", function()
    local path = os.tmpname()
    shell.write(path, "---Doubles it.\n---@param n number\nlocal function double(n) end\nreturn double")
    assert.matches("%(n%)\n  Doubles it.\n  n: number", help(("dofile(%q)"):format(path)))
    os.remove(path)
  end)

  it("describes every public name", function()
    for _, entry in ipairs(members.public()) do
      if members.is_callable(entry.value) then
        assert.equal(
          entry.name .. "(",
          description(entry.value, entry.name).forms[1].call:sub(1, #entry.name + 1)
        )
      end
    end
  end)

  it("makes up examples of element-wise operators that run", function()
    local environment, count = { ty = ty, F = ty.nn.functional }, 0
    for _, row in ipairs(require("tycho.native").operator_rows()) do
      local operator = ty[row.name] or environment.F[row.name]
      local example = row.elementwise and operator and description(operator, row.name).notes.example[1]
      if example and example:find("^%a+%." .. row.name .. "%(ty.tensor") then
        assert.is_true(ty.is_tensor(load("return " .. example, example, "t", environment)()), example)
        count = count + 1
      end
    end
    assert.is_true(count > 50)
  end)

  it("knows the fields that tensors have", function()
    local x = ty.ones(2, 2):requires_grad_()
    x:sum():backward()
    for _, field in ipairs(members.names(x)) do
      assert.is_not_nil((field == "imag" and x:cfloat() or x)[field], field)
    end
  end)
end)
