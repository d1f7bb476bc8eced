local assert = require("luassert")
local shell = require("spec.support.shell")

-- Makes a function that runs an example on the device, checks its exit status, and returns what it printed.
return function(device)
  return function(example, arguments, wanted_status)
    local output, status =
      shell.run(("luajit examples/%s.lua --device %s %s"):format(example, device, arguments))
    assert.equal(wanted_status or 0, status, output)
    return output
  end
end
