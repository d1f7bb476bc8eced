local c_program = require("spec.support.c_program")
local shell = require("spec.support.shell")

describe("the CPU's threads", function()
  local folder = shell.folder()

  local function threads_after(work)
    local source = ([[
      local ty = require("tycho")
      ty.set_num_threads(3)
      %s
      print(io.open("/proc/self/status"):read("*a"):match("Threads:%%s*(%%d+)"))]]):format(work)
    local output = shell.lua(source)
    return assert(tonumber(output), output)
  end

  it("run each share once, for two callers, when nested, after sleeping and after a fork", function()
    assert.equal("done\n", (shell.run(c_program("spec/cpu/pool.c", folder))))
  end)

  it("give the same bits whichever of them takes a piece", function()
    local output = shell.lua([[
      local ty = require("tycho")
      ty.set_num_threads(4)
      local nn = ty.nn
      local model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(6272, 64))
      local x, first = ty.randn(24, 8, 16, 16), nil
      for _ = 1, 10 do
        local gradients = ty.grad(model(x):tanh():sum(), model:parameters())
        first = first or gradients
        for i, gradient in ipairs(gradients) do
          assert(gradient:equal(first[i]))
        end
      end
      print("same")]])
    assert.equal("same\n", output)
  end)

  it("give the same bits when one takes rows off another's matmul, with its epilogue and sums", function()
    local output = shell.lua([[
      local ty = require("tycho")
      ty.set_num_threads(3)
      local nn = ty.nn
      local model = nn.Sequential(nn.Linear(90, 601), nn.GELU(), nn.Linear(601, 131))
      local step = ty.compile(function(x)
        return ty.grad(model(x):tanh():sum(), model:parameters())
      end)
      local x, first = ty.randn(703, 90), nil
      step(x)
      for _ = 1, 20 do
        local all = step(x)
        first = first or all
        for i, gradient in ipairs(all) do
          assert(gradient:equal(first[i]))
        end
      end
      print("same")]])
    assert.equal("same\n", output)
  end)

  it("are not started for small work", function()
    assert.equal(1, threads_after("local x = ty.randn(16, 16); x:matmul(x):relu():softmax(2):sum()"))
  end)

  it("are one pool for loops, OpenBLAS and oneDNN", function()
    local work = [[
      local x = ty.randn(300, 300):double()
      x:matmul(x)
      ty.nn.functional.conv2d(ty.randn(6, 32, 30, 30), ty.randn(32, 8, 3, 3), nil, { groups = 4 })]]
    assert.equal(3, threads_after(work))
  end)

  it("follow OMP_NUM_THREADS, and the cores where it makes no sense", function()
    local function threads_with(value)
      return tonumber(
        (
          shell.run(
            ("OMP_NUM_THREADS=%s luajit -e 'print(require(\"tycho\").get_num_threads())'"):format(value)
          )
        )
      )
    end
    assert.same({ 7, 5, 1024 }, { threads_with("7"), threads_with("5,2"), threads_with("99999999999") })
    local cores = threads_with("''")
    assert.is_true(cores >= 1)
    assert.same({ cores, cores }, { threads_with("-2"), threads_with("many") })
  end)
end)
