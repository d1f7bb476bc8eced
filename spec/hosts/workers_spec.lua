local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

local nn = ty.nn

-- Holds a worker until the gate is opened.
local function wait_for(gate)
  while gate:item() == 0 and not ty.interrupted() do
    require("ffi").C.usleep(200)
  end
  return "through"
end

local function gated_worker()
  return ty.Worker(function(gate)
    require("ffi").cdef("int usleep(unsigned);")
    return wait_for(gate)
  end)
end

devices.each("a worker", function(device)
  it("runs a model on its own weights, which it shares", function()
    local model, x = nn.Linear(3, 2):to(device), ty.randn(4, 3):to(device)
    local worker = ty.Worker(model)
    expect.close(model(x), worker:submit(x):wait())
    model.bias:detach():add_(1)
    local y = worker:submit(x):wait()
    expect.close(model(x), y)
    assert.same({ x.device, false }, { y.device, y.requires_grad })
  end)

  it("runs a compiled function, and a model that has generated before", function()
    local x, config = ty.randn(3):to(device), { n_layer = 1, n_embd = 8, n_head = 1, vocab_size = 9 }
    config.model_type = "gpt2"
    local compiled, model = ty.compile(nn.Linear(3, 2):to(device)), ty.models.from_config(config):to(device)
    local function run()
      return compiled(x), model:generate({ 1, 2 }, { max_new_tokens = 4 })
    end
    local y, ids = run()
    local task = ty.Worker(run):submit()
    expect.close(y, (task:wait()))
    assert.same(ids, select(2, task:wait()))
  end)

  it("trains, and keeps its variables from call to call", function()
    local w, steps = ty.zeros({ 1 }, { device = device, requires_grad = true }), 0
    local worker = ty.Worker(function()
      local opt = ty.optim.SGD({ w }, { lr = 0.25 })
      opt:zero_grad();
      (w - 4):square():sum():backward()
      opt:step()
      steps = steps + 1
      return steps
    end)
    worker:submit()
    assert.same({ 2, 0, 3 }, { worker:submit():wait(), steps, w:item() })
  end)
end)

describe("a worker", function()
  it("passes arguments and results whole, in order", function()
    local worker, tasks = ty.Worker(select), {}
    for i = 1, 20 do
      tasks[i] = worker:submit(1, nil, { i = i }, nil)
    end
    for i = 20, 1, -1 do
      assert.same({ 3, nil, { i = i } }, { select("#", tasks[i]:wait()), tasks[i]:wait() })
    end
  end)

  it("is polled or awaited while the caller goes on", function()
    local gate = ty.zeros(1)
    local task = gated_worker():submit(gate)
    local resume = coroutine.wrap(task.await)
    assert.same({ nil, nil, false }, { resume(task), resume(), task:done() })
    expect.error(function()
      task:await()
    end, "no coroutine")
    assert.equal("through", task:await(gate.fill_, gate, 1))
    assert.same({ "through", true }, { resume(), task:done() })
  end)

  it("raises a call's error for that task alone", function()
    local worker = ty.Worker(function(value)
      return value == 1 and "fine" or value == 2 and io.tmpfile() or error(value, 0)
    end)
    local long = ("long "):rep(1000)
    local tasks = { worker:submit({ code = 7 }), worker:submit(long), worker:submit(2), worker:submit(1) }
    assert.equal("fine", tasks[4]:wait())
    assert.same({ false, { code = 7 } }, { pcall(tasks[1].wait, tasks[1]) })
    assert.same({ false, long }, { pcall(tasks[2].wait, tasks[2]) })
    expect.error(function()
      tasks[3]:wait()
    end, "results[1] is an open file")
    expect.error(function()
      worker:submit(coroutine.create(print))
    end, "workers_spec.lua:", "arguments[1] is a coroutine")
    assert.equal("fine", worker:submit(1):wait())
  end)

  it("tells a running call that it is being closed, and fails those that wait", function()
    local worker = gated_worker()
    local finished = worker:submit(ty.ones(1))
    finished:wait()
    worker:submit(ty.zeros(1))
    local waiting = worker:submit(ty.ones(1))
    worker:close()
    worker:close()
    assert.equal("through", finished:wait())
    expect.error(function()
      waiting:wait()
    end, "closed before")
    expect.error(function()
      worker:submit()
    end, "is closed")
  end)

  it("draws the same numbers after the same seed, and others otherwise", function()
    local function draw()
      return ty.Worker(ty.rand):submit(1):wait():item()
    end
    ty.manual_seed(1)
    local first, second = draw(), draw()
    ty.manual_seed(1)
    assert.same({ true, false }, { first == draw(), first == second })
  end)

  it("has all cores, unlike a loader's", function()
    local before = ty.get_num_threads()
    ty.set_num_threads(3)
    local threads = ty.Worker(ty.get_num_threads):submit():wait()
    ty.set_num_threads(before)
    assert.equal(3, threads)
  end)

  it("leaves the caller's globals alone", function()
    rawset(_G, "tally", 1)
    ty.Worker(load("tally = tally + 1; return function() return tally end")):submit():wait()
    assert.equal(1, rawget(_G, "tally"))
  end)
end)

describe("a data set that yields", function()
  it(
    "leaves the program its threads and generators, in whatever order its callers end or are dropped",
    function()
      local function start()
        local set = { size = load("return 1"), get = load("coroutine.yield() return 1") }
        local resume = coroutine.wrap(ty.data.Loader(set, { seed = 1 }):iter())
        resume()
        return resume
      end
      local function state()
        return { ty.get_num_threads(), ty.rand(1):item(), math.random() }
      end
      ty.set_num_threads(3)
      ty.manual_seed(1)
      math.randomseed(1)
      local wanted = state()
      ty.manual_seed(1)
      math.randomseed(1)
      local callers = { start(), start(), start() }
      callers[1]()
      callers[3]()
      table.remove(callers, 2)
      collectgarbage()
      collectgarbage()
      assert.same(wanted, state())
    end
  )
end)

describe("the modules of a host", function()
  local function on_worker(name)
    return ty.Worker(function(...)
      return require(...).answer
    end)
      :submit(name)
      :wait()
  end

  local files = { lazy = "return { answer = 5 }", eager = "return { double = function(i) return 2 * i end }" }
  local function searcher(name)
    return name == "broken" and error("cannot compile it") or files[name] and load(files[name], "@" .. name)
  end

  setup(function()
    table.insert(package.loaders, searcher)
  end)

  teardown(function()
    assert.equal(searcher, table.remove(package.loaders))
  end)

  it("reach a worker from package.preload, with their variables and before any file", function()
    local x = ty.ones(3)
    package.preload.argparse = function()
      return { answer = x:sum():item() }
    end
    local answer = on_worker("argparse")
    package.preload.argparse = nil
    assert.equal(3, answer)
  end)

  it("reach a worker from a searcher", function()
    assert.same({ 5 }, { on_worker("lazy"), package.loaded.lazy })
    for name, message in pairs({ absent = "module 'absent' not found", broken = "cannot compile it" }) do
      expect.error(function()
        on_worker(name)
      end, message)
    end
  end)

  it("reach each of a loader's workers, whether they are loaded or not", function()
    local eager, seen = require("eager"), {}
    local set = { size = load("return 6") }
    function set.get(_, i)
      return eager.double(i) + require("lazy").answer
    end
    for batch in ty.data.Loader(set, { workers = 3 }):iter() do
      seen[#seen + 1] = batch:item()
    end
    assert.same({ 7, 9, 11, 13, 15, 17 }, seen)
  end)

  it("may be where Tycho itself is, and modules in C", function()
    local output = shell.lua(
      [[
      local path, cpath = package.path, package.cpath
      package.path, package.cpath = "", ""
      table.insert(package.loaders, function(name)
        local lua, c = package.searchpath(name, path), package.searchpath(name, cpath)
        return lua and loadfile(lua) or c and package.loadlib(c, "luaopen_" .. name:gsub("%.", "_"))
      end)
      local ty = require("tycho")
      print(ty.Worker(function(x) return require("cjson").encode(x:totable()) end):submit(ty.ones(2)):wait())]]
    )
    assert.equal("[1,1]\n", output)
  end)

  it("are not waited for by a worker that is being closed", function()
    local worker = ty.Worker(require)
    local task = worker:submit("lazy")
    worker:close()
    assert.is_true(task:done())
  end)
end)
