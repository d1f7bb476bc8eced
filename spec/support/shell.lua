-- Child processes and temporary files for specs.
local shell = {}

-- The C compiler, for programs that load the core: they need its sanitizers too.
shell.CC = "cc ${TYCHO_SANITIZE:+-fsanitize=$TYCHO_SANITIZE}"

function shell.quote(word)
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

-- Returns what the command printed on either stream, and its exit status.
function shell.run(command)
  local child = assert(io.popen(("(%s) 2>&1; echo $?"):format(command)))
  local output, status = child:read("*a"):match("^(.-)(%d+)\n$")
  child:close()
  return output, tonumber(status)
end

-- Runs Lua source in a new process.
function shell.lua(source)
  return shell.run("luajit -e " .. shell.quote(source))
end

-- A new folder that lasts as long as the enclosing `describe`.
function shell.folder()
  local path = shell.run("mktemp -d"):match("[^\n]+")
  require("busted").teardown(function()
    shell.run("rm -rf " .. shell.quote(path))
  end)
  return path
end

function shell.read(path)
  local file = assert(io.open(path, "rb"))
  local content = file:read("*a")
  file:close()
  return content
end

function shell.write(path, content)
  local file = assert(io.open(path, "wb"))
  file:write(content)
  file:close()
  return path
end

return shell
