-- Builds a C program of spec/ against the core that this process has loaded: the library that users get or, if the
-- program includes one of the core's own headers, its twin that exports everything.
local shell = require("spec.support.shell")

local COMPILER = shell.CC .. " -std=c11 -O1 -D_GNU_SOURCE"

local function core_folder()
  require("tycho")
  return assert(shell.read("/proc/self/maps"):match("(/[^\n]*)/libtycho%.so"))
end

-- Returns the program's path in `folder`, quoted for the shell.
return function(source, folder)
  local program, core = shell.quote(folder .. "/" .. source:match("([^/]+)%.c$")), shell.quote(core_folder())
  local library = shell.read(source):gsub('#include "tycho/', ""):find('#include "%l+/') and "tycho_testing"
    or "tycho"
  local output, status = shell.run(
    COMPILER
      .. (" -Icore -Icore/include %s -o %s -L%s -l%s -lm -Wl,-rpath,%s"):format(
        shell.quote(source),
        program,
        core,
        library,
        core
      )
  )
  assert(status == 0, output)
  return program
end
