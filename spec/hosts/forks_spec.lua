local gpu_process = require("spec.support.gpu_process")
local shell = require("spec.support.shell")

-- `in_child(fn)` runs fn in a forked process and waits for it. One that hangs or fails is reported.
local PRELUDE = [[
  local ffi, ty = require("ffi"), require("tycho")
  ffi.cdef("int fork(void); int waitpid(int, int *, int); void _exit(int); unsigned alarm(unsigned);")
  io.stdout:setvbuf("no")
  local function in_child(fn)
    local pid, status = ffi.C.fork(), ffi.new("int[1]")
    if pid == 0 then
      ffi.C.alarm(30)
      local ok, message = pcall(fn)
      io.write(ok and "" or message .. "\n")
      ffi.C._exit(0)
    end
    ffi.C.waitpid(pid, status, 0)
    assert(status[0] == 0, "the child ended with the status " .. status[0])
  end
]]

local function printed(source)
  return (shell.lua(PRELUDE .. source))
end

describe("a forked child", function()
  it("draws numbers of its own, unless the program chose a seed", function()
    local output = printed([[
      local compiled = ty.compile(function() return ty.rand(1) end)
      local function draw() print(ty.rand(1):item(), compiled():item()) end
      compiled()
      in_child(draw) in_child(draw) draw()
      ty.manual_seed(1)
      in_child(draw) draw()]])
    local seen, distinct = {}, 0
    for number in output:gmatch("%S+") do
      distinct, seen[assert(tonumber(number), output)] = distinct + (seen[tonumber(number)] and 0 or 1), true
    end
    assert.equal(8, distinct)
    assert.matches("\n([^\n]+\n)%1$", output)
  end)

  it("goes on with an epoch whose workers stayed behind, and starts others", function()
    local output = printed([[
      local set = { size = function() return 9 end, get = function(_, i) return i end }
      local loader = ty.data.Loader(set, { workers = 2 })
      local function finish(batches) for x in batches do io.write(x:item()) end print() end
      local batches = loader:iter()
      batches()
      in_child(function() finish(batches) finish(loader:iter()) end)
      in_child(function() loader, batches = nil collectgarbage() collectgarbage() end)
      finish(batches)]])
    assert.equal("23456789\n123456789\n23456789\n", output)
  end)

  it("gets a new thread for a worker, but not its parent's tasks", function()
    local output = printed([[
      local worker = ty.Worker(function(i) return i + 1 end)
      local task = worker:submit(1)
      in_child(function() print(worker:submit(5):wait()) task:wait() end)
      print(task:wait())]])
    assert.matches("^6\nty.Worker: [^\n]*forked[^\n]*\n2\n$", output)
  end)

  it("finds no lock held by a busy thread", function()
    local output = printed([[
      local function work() return ty.ones(2000):softmax(1):sum():item() end
      local worker = ty.Worker(function(is_long)
        repeat work() ty.memory_stats() until not is_long or ty.interrupted()
      end)
      worker:submit():wait()
      worker:submit(true)
      for _ = 1, 60 do in_child(work) end
      worker:close()]])
    assert.equal("", output)
  end)

  it("is told that its parent's GPU is lost to it, which the parent still has", function()
    local output = shell.run(gpu_process.prefix .. gpu_process.lua(PRELUDE .. [[
      in_child(function() print(ty.ones(2):to("cuda"):cpu():sum():item()) end)
      local x = ty.ones(2):to("cuda")
      in_child(function() return x:cpu() end)
      in_child(function() return x + 1 end)
      in_child(function() return ty.ones(2):to("cuda") end)
      in_child(function() x = nil collectgarbage() print(ty.best_device(), ty.ones(3):sum():item()) end)
      print(x:cpu():sum():item())]]))
    local refusal = "[^\n]*forked from one that had used the GPU[^\n]*\n"
    assert.matches("^2\n" .. refusal:rep(4) .. "cpu\t3\n2\n$", output)
  end)
end)
