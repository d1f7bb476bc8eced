-- Builds a C program of spec/ against the core that this process has loaded.
local shell = require("spec.support.shell")

local COMPILER = shell.CC .. " -std=c11 -O1 -D_GNU_SOURCE"

local function core_folder()
  require("tycho")
  return assert(shell.read("/proc/self/maps"):match("(/[^\n]*)/libtycho%.so"))
end

-- Returns the program's path in `folder`, quoted for the shell.
return function(source, folder)
  local program, core = shell.quote(folder .. "/" .. source:match("([^/]+)%.c$")), shell.quote(core_folder())
  local output, status = shell.run(
    COMPILER
      .. (" -Icore -Icore/include %s -o %s -L%s -ltycho -lm -Wl,-rpath,%s"):format(
        shell.quote(source),
        program,
        core,
        core
      )
  )
  assert(status == 0, output)
  return program
end
