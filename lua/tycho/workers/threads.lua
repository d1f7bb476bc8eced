---Starts threads that each have a Lua state, and finds them the modules that only this state can.
---lua/binding/workers.c calls `set_up` and `find_module`.
local native = require("tycho.native")
local serializer = require("tycho.workers.serializer")

local threads = {}

---@class tycho.workers.Setup
---@field value table What each thread gets a copy of.
---@field root tycho.workers.Root
---@field runner string The module that turns that copy into the function that runs a job.
---@field uses_all_cores? boolean Otherwise each thread's kernels stay on that thread.

---@param count integer
---@param setup tycho.workers.Setup
---@return any workers The binding's handle.
function threads.start(count, setup)
  local preloaded = {}
  for name in pairs(package.preload) do
    preloaded[#preloaded + 1] = tostring(name)
  end
  local bytes, tensors = serializer.pack(setup.value, setup.root)
  local parts = { package.path, package.cpath, table.concat(preloaded, "\n"), setup.runner, bytes }
  return native.start_lua_workers(count, setup.uses_all_cores, table.concat(parts, "\0"), tensors)
end

---On a new thread.
---@param setup string
---@param tensors tycho.Tensor[]
---@return fun(job: string, tensors: tycho.Tensor[]): string, tycho.Tensor[], string?
function threads.set_up(setup, tensors)
  local runner, start = setup:match("^%Z*%z%Z*%z%Z*%z(%Z*)%z()")
  return require(runner)(serializer.unpack(setup:sub(start), tensors))
end

local function describe_loader(name, loader)
  if not debug.getupvalue(loader, 1) then -- as all of Tycho's own, which a thread may be asking for
    return debug.getinfo(loader, "S").what == "C" and loader
      or ("return loadstring(%q)"):format(string.dump(loader))
  end
  local bytes, tensors = serializer.pack({ loader = loader }, { owner = "require", name = name })
  return ("return require('tycho.workers.serializer').unpack(%q, ...).loader"):format(bytes), tensors
end

local function search(name)
  for _, searcher in ipairs(package.loaders) do
    local loader = searcher(name)
    if type(loader) == "function" then
      return describe_loader(name, loader)
    end
  end
  return "return nil"
end

---Answers a thread that has not found a module.
---@param name string
---@return string|function loader A C function that opens the module, or a chunk that returns what a searcher would.
---@return tycho.Tensor[]? tensors The chunk's argument.
function threads.find_module(name)
  local ok, loader, tensors = pcall(search, name)
  return ok and loader or ("error(%q, 0)"):format(tostring(loader)), tensors
end

return threads
