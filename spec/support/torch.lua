-- PyTorch as a reference: one Python process for each spec file, which evaluates snippets on its CPU.
--
--     torch.it("agrees with PyTorch", function()
--       local y, dx = torch.eval("y = F.gelu(x); y.sum().backward(); y, x.grad", { x = x })
--     end)
--
-- The interpreter is TYCHO_PYTHON, else python3. torch_server.py describes the wire format.
local busted = require("busted")
local ffi = require("ffi")
local ty = require("tycho")

local torch = {}

local server_script = debug.getinfo(1, "S").source:match("^@(.*)torch%.lua$") .. "torch_server.py"

local function quoted(word)
  return "'" .. word:gsub("'", "'\\''") .. "'"
end

-- tool/test keeps a Python with its imports done, which forks a server for each line in this pipe.
local function fork_server(queue)
  local pipes = os.tmpname()
  os.execute(("mkfifo %s.requests %s.replies"):format(quoted(pipes), quoted(pipes)))
  local asking = assert(io.open(queue, "w"))
  asking:write(pipes, "\n")
  asking:close()
  local requests = assert(io.open(pipes .. ".requests", "wb"))
  local replies = assert(io.open(pipes .. ".replies", "rb"))
  for _, suffix in ipairs({ "", ".requests", ".replies" }) do
    os.remove(pipes .. suffix)
  end
  return { requests = requests, replies = replies }
end

local function start_server()
  local python, fifo = os.getenv("TYCHO_PYTHON") or "python3", os.tmpname()
  os.remove(fifo)
  os.execute("mkfifo " .. quoted(fifo))
  local script = 'exec >%s; python=$(command -v %s) && exec "$python" %s'
  local command = script:format(quoted(fifo), quoted(python), quoted(server_script))
  local server = { requests = assert(io.popen(command, "w")), replies = assert(io.open(fifo, "rb")) }
  os.remove(fifo)
  return server
end

local function start()
  local queue = os.getenv("TYCHO_TEST_PYTHON_QUEUE")
  local server = queue and fork_server(queue) or start_server()
  server.ready = server.replies:read("*l") == "ready"
  return server
end

-- Kept in the registry, because busted forgets modules between spec files.
local function connect()
  local registry = debug.getregistry()
  registry["spec.torch"] = registry["spec.torch"] or start()
  return registry["spec.torch"]
end

local function byte_count(x)
  return x:numel() * (tonumber(x.dtype:match("%d+")) or 8) / 8
end

local function encode(parts, value)
  local kind = type(value)
  if ty.is_tensor(value) then
    local host = ty.empty(value.shape, { dtype = value.dtype }):copy_(value:detach())
    local shape = table.concat(value.shape, " ")
    table.insert(parts, ("tensor %s %s %s\n"):format(value.dtype, tostring(value.requires_grad), shape))
    table.insert(parts, host:numel() > 0 and ffi.string(host:data_ptr(), byte_count(host)) or "")
    host:free()
  elseif kind == "number" then
    table.insert(parts, ("number %.17g\n"):format(value))
  elseif ffi.istype("complex", value) then
    table.insert(parts, ("complex %.17g %.17g\n"):format(value.re, value.im))
  elseif kind == "string" then
    table.insert(parts, ("string %d\n"):format(#value) .. value)
  elseif kind == "table" and (#value > 0 or next(value) == nil) then
    table.insert(parts, ("list %d\n"):format(table.maxn(value)))
    for i = 1, table.maxn(value) do
      encode(parts, value[i])
    end
  elseif kind == "table" then
    for key, item in pairs(value) do
      table.insert(parts, "field\n")
      encode(parts, key)
      encode(parts, item)
    end
    table.insert(parts, "end\n")
  else
    assert(kind == "boolean" or kind == "nil", "cannot send a " .. kind .. " to Python")
    table.insert(parts, tostring(value) .. "\n")
  end
end

local function read_tensor(pipe, header)
  local dtype, sizes = header:match("^(%S+) %S+(.*)")
  local shape = {}
  for size in sizes:gmatch("%d+") do
    shape[#shape + 1] = tonumber(size)
  end
  local x = ty.empty(shape, { dtype = dtype })
  if x:numel() > 0 then
    ffi.copy(x:data_ptr(), pipe:read(byte_count(x)), byte_count(x))
  end
  return x
end

-- A value and, for a list, its length.
local function read(pipe)
  local tag, rest = assert(pipe:read("*l"), "the PyTorch process ended"):match("^(%S+) ?(.*)")
  if tag == "tensor" then
    return read_tensor(pipe, rest)
  elseif tag == "number" then
    return tonumber(rest)
  elseif tag == "string" then
    return rest == "0" and "" or pipe:read(tonumber(rest))
  elseif tag == "list" then
    local list = {}
    for i = 1, tonumber(rest) do
      list[i] = read(pipe)
    end
    return list, tonumber(rest)
  elseif tag == "field" then
    local fields = {}
    repeat
      local key = read(pipe)
      fields[key] = read(pipe)
    until pipe:read("*l") == "end"
    return fields
  end
  return ({ ["true"] = true, ["false"] = false })[tag]
end

function torch.available()
  return connect().ready
end

-- Runs Python statements and returns the value of the last, a tuple as several results. `variables` are in
-- scope, as are torch, nn, F, math and `kept`, a dict that lasts between calls. Tensors travel by value and
-- arrive on the CPU; those that require gradients become leaves that do. Whole numbers become ints.
function torch.eval(code, variables)
  local server = connect()
  assert(server.ready, "PyTorch is not available")
  local request = {} -- whole or not at all, or both sides would wait for the other
  encode(request, { code, variables or {} })
  server.requests:write(table.concat(request))
  server.requests:flush()
  local failure = read(server.replies)
  if failure then
    error("PyTorch: " .. failure, 2)
  end
  local results, count = read(server.replies)
  return unpack(results, 1, count)
end

-- As `it`, but reports a skip where there is no PyTorch.
function torch.it(title, body)
  if torch.available() then
    busted.it(title, body)
  else
    busted.pending(title .. ": no PyTorch; set TYCHO_PYTHON to an interpreter that has it")
  end
end

return torch
