local c_program = require("spec.support.c_program")
local devices = require("spec.support.devices")
local shell = require("spec.support.shell")

if select(2, shell.run("command -v cc && pkg-config --exists luajit")) ~= 0 then
  return pending("the C examples: no C compiler, or no headers of LuaJIT")
end

devices.each("the C program", function(device)
  local folder = shell.folder()

  it("learns the spirals, and reports an unknown device", function()
    local program = c_program("examples/c/spirals.c", folder)
    local output, status = shell.run(program .. " " .. device)
    assert.equal(0, status, output)
    assert.is_true(tonumber(output:match(".*accuracy ([%d.]+)")) > 98, output)
    assert.matches("tpu", (shell.run(program .. " tpu")))
    assert.matches("^Usage", (shell.run(program .. " --help")))
  end)
end)

describe("the C host", function()
  local folder = shell.folder()

  it("gets the sine from its Lua model, and reports a script's error", function()
    local build = shell.CC
      .. " -std=c11 examples/c/host.c $(pkg-config --cflags --libs luajit) -lm -o %s/host && %s/host"
    local output, status = shell.run(build:format(folder, folder))
    assert.equal(0, status, output)
    local answers = 0
    for x, y in output:gmatch("sin%((.-)%).-says +(%S+)") do
      assert.near(math.sin(tonumber(x)), tonumber(y), 0.02)
      answers = answers + 1
    end
    assert.equal(5, answers)
    local script =
      shell.write(folder .. "/bad.lua", "return { fit = function() require('tycho').ones(2)[3]() end }")
    output, status = shell.run(("%s/host %s"):format(folder, script))
    assert.matches("bad.lua:1:", output)
    assert.equal(1, status)
  end)
end)

describe("the C interface", function()
  local folder = shell.folder()

  it("keeps its promises", function()
    assert.same({ "", 0 }, { shell.run(c_program("spec/examples/c_api.c", folder)) })
  end)
end)
