---`tycho kernel`: registers the Jupyter kernel, or runs it.
local argparse = require("argparse")
local ffi = require("ffi")
local json = require("tycho.notebook.json")
local output = require("tycho.files.output")
local system = require("tycho.notebook.system")

local function target_of(link)
  local path = ffi.new("char[4096]")
  return ffi.string(path, math.max(tonumber(system.readlink(link, path, 4096)) --[[@as integer]], 0))
end

---Jupyter starts a kernel in the notebook's folder, where `./?.lua` should still mean that folder.
local function absolute(path)
  return (path:find("^/") or path:find("^%./%?")) and path or target_of("/proc/self/cwd") .. "/" .. path
end

local function variable(name)
  return os.getenv(name) ~= "" and os.getenv(name) or nil
end

local function data_folder()
  local home = variable("XDG_DATA_HOME") or variable("HOME") and variable("HOME") .. "/.local/share"
  return variable("JUPYTER_DATA_DIR")
    or home and home .. "/jupyter"
    or error("set JUPYTER_DATA_DIR or HOME", 0)
end

local function install()
  require("tycho.notebook.zmq") -- a missing library is better reported here than in Jupyter's log
  require("tycho.notebook.wire")
  local environment =
    { LUA_PATH = package.path, LUA_CPATH = package.cpath, TYCHO_DATA = variable("TYCHO_DATA") }
  for name, paths in pairs(environment) do
    environment[name] = paths:gsub("[^;]+", absolute):gsub("%$", "$$") -- Jupyter expands variables
  end
  local folder = data_folder() .. "/kernels/tycho"
  local description = json.encode({
    argv = { target_of("/proc/self/exe"), absolute(arg[-1]), "kernel", "{connection_file}" },
    env = environment,
    display_name = "Tycho",
    language = "lua",
    metadata = { supported_encryption = "curve" },
  })
  output.make_folder(folder)
  output.write(folder .. "/kernel.json", { description:gsub("\\/", "/") .. "\n" })
  print("Installed the kernel in " .. folder)
end

---@param ... string
---@return boolean ok
return function(...)
  local parser = argparse("tycho kernel", "Tycho's kernel for Jupyter notebooks.")
  parser:flag(
    "--install",
    "Registers it as `tycho`, in JUPYTER_DATA_DIR or else in Jupyter's folder for this user."
  )
  parser:argument("connection_file", "Where to listen. Jupyter passes this."):args("?")
  parser:option("-f", "The same, as other kernels take it."):target("file"):argname("<connection_file>")
  local options = parser:parse({ ... })
  local path = options.connection_file or options.file
  if (path == nil) == (options.install == nil) then
    parser:error("give either --install or a connection file")
  end
  local ok, message = pcall(function()
    return options.install and install() or path and require("tycho.notebook")(path)
  end)
  if not ok then
    io.stderr:write("tycho kernel: ", tostring(message):gsub("^[^\n]-bin/tycho:%d+: ", ""), "\n")
  end
  return ok
end
