-- Wrong types, sizes and counts, for everything public. The calls are made in other processes, which may crash.
local devices = require("spec.support.devices")
local lfs = require("lfs")
local shell = require("spec.support.shell")

local folder = shell.folder()
local journal = folder .. "/journal"
local thorough = os.getenv("TYCHO_TEST_THOROUGH")

local function survives(command)
  local output, status = shell.run(command)
  assert.equal(
    0,
    status,
    ("last call: %s\n%s"):format(shell.read(journal):match("[^\n]*"), output:sub(-3000))
  )
  return output
end

devices.each("odd arguments", function(device)
  it("get a result or an error from every operator", function()
    local stride = device ~= "cpu" and (thorough and 20 or 1000) or thorough and 1 or 6
    local output = survives(
      ("luajit spec/faults/operator_calls.lua %s %s %d"):format(shell.quote(journal), device, stride)
    )
    assert.is_true(tonumber(output:match("(%d+) operators")) > 250, output)
  end)
end)

describe("odd arguments", function()
  it("get a result or one of Tycho's errors from every other function, class and method", function()
    local script = shell.quote(lfs.currentdir() .. "/spec/faults/function_calls.lua")
    local command = "cd %s && HF_HUB_OFFLINE=1 HF_HOME=. luajit %s journal %d </dev/null"
    survives(command:format(shell.quote(folder), script, thorough and 1000 or 30))
    local report = shell.read(folder .. "/report")
    assert.is_true((tonumber(report:match("^done: (%d+) functions")) or 0) > 300, report)
  end)
end)
