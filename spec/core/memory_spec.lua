local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")
local nn = ty.nn

local MiB = 2 ^ 20

-- Runs `source` in a new process, with `ty`, `device`, `megabytes(n)` and `collections()` at hand, and returns
-- the numbers that it prints.
local function measured(device, source)
  local output, status = shell.lua(([[
    local ty, device, count = require("tycho"), %q, 0
    local function megabytes(n) return ty.empty({ n * 250000 }, { device = device }) end
    local function watch() getmetatable(newproxy(true)).__gc = function() count = count + 1; watch() end end
    local function collections() return count end
    watch()
    %s]]):format(device, source))
  assert.equal(0, status, output)
  local numbers = {}
  for word in output:gmatch("%S+") do
    numbers[#numbers + 1] = assert(tonumber(word), output)
  end
  return unpack(numbers)
end

devices.each("memory", function(device)
  local function live()
    collectgarbage()
    collectgarbage()
    return ty.memory_stats(device).live
  end

  local function mebibytes(count, options)
    return ty.ones(
      { count * MiB / 4 },
      { device = device, requires_grad = options and options.requires_grad }
    )
  end

  after_each(function()
    ty.set_memory_limit(device)
  end)

  it("levels off below 16 MiB over 100,000 dropped tensors of 4 MB", function()
    local held = measured(
      device,
      [[for _ = 1, 1e5 do megabytes(4) end
        local stats = ty.memory_stats(device)
        print(math.max(stats.peak, stats.live + stats.cached))]]
    )
    assert.is_true(held < 16 * MiB, held)
  end)

  it("stays below 16 MiB beside a million Lua rows, and collects rarely", function()
    local peak, collections = measured(
      device,
      [[local rows = {}
        for i = 1, 1e6 do rows[i] = { i, i } end
        local before = collections()
        for _ = 1, 2000 do megabytes(4) end
        print(ty.memory_stats(device).peak, collections() - before, #rows)]]
    )
    assert.is_true(peak < 16 * MiB, peak)
    assert.is_true(collections <= 2000 / 50, collections)
  end)

  it("does not collect for each allocation when most of the memory is live", function()
    local collections = measured(
      device,
      [[ty.set_memory_limit(device, 1200e6)
        local model, rows = megabytes(1000), {}
        for i = 1, 1e5 do rows[i] = { i } end
        local before = collections()
        for _ = 1, 2000 do megabytes(4) end
        print(collections() - before, #rows, #model)]]
    )
    assert.is_true(collections <= 2000 / 10, collections)
  end)

  it("levels off although the sizes never repeat", function()
    local held = measured(
      device,
      [[local most = 0
        for i = 1, 600 do
          ty.empty({ 1e5 + i * 2e4 }, { device = device })
          local stats = ty.memory_stats(device)
          most = math.max(most, stats.live + stats.cached)
        end
        print(most)]]
    )
    assert.is_true(held < 1024 * MiB, held)
  end)

  it("takes back dead tensors and cached blocks before it gives up", function()
    ty.set_memory_limit(device, live() + 10 * MiB)
    collectgarbage("stop")
    for size = 1, 9 do
      assert.equal(size * MiB / 4, mebibytes(size):numel())
    end
    collectgarbage("restart")
  end)

  it("takes back dead tensors for the scratch memory of a layer's kernels too", function()
    local conv, lstm = nn.Conv2d(64, 8, 3):to(device), nn.LSTM(4, 16):to(device)
    local x = ty.randn({ 1, 64, 6, 6 }, { device = device })
    local function gradient()
      return ty.grad(lstm(conv(x)[1]):sum(), conv.weight)[1]:abs():sum():item()
    end
    local wanted, limit = gradient(), live() + 64 * MiB
    ty.empty_cache(device)
    ty.set_memory_limit(device, limit)
    local ballast, size = {}, 2 ^ 23
    while size >= 1 do -- until no block of any size is left
      local fits, block = pcall(ty.empty, { size }, { device = device })
      ballast[#ballast + 1], size = fits and block or nil, fits and size or size / 2
    end
    expect.error(gradient, "out of memory")
    require("table.clear")(ballast)
    expect.close(wanted, gradient())
  end)

  it("says what was asked for, live and cached when it runs out, and goes on", function()
    local before = live()
    ty.set_memory_limit(device, before + 10 * MiB)
    local x = mebibytes(6)
    expect.error(function()
      x:exp()
    end, "memory_spec.lua:", "exp: out of memory on " .. device, "asked for 6.0 MiB", " live", " cached")
    assert.equal(before + 6 * MiB, live())
    assert.equal(6 * MiB / 4, x:sum():item())
  end)

  it("says what the memory holds when it runs out, and what would help", function()
    finally(function()
      ty.set_memory_limit(device, nil)
    end)
    collectgarbage()
    local layer = ty.nn.Linear(1024, 1024, false):to(device)
    local opt = ty.optim.AdamW(layer:parameters())
    layer(ty.ones({ 1, 1024 }, { device = device })):sum():backward()
    opt:step()
    collectgarbage()
    ty.set_memory_limit(device, ty.memory_stats(device).live)
    expect.error(function()
      ty.zeros({ 2 ^ 18 }, { device = device })
    end, "4.0 MiB of weights", "4.0 MiB of gradients", "8.0 MiB of optimiser state", "less state")
    expect.error(function()
      ty.zeros({ 2 ^ 24 }, { device = device })
    end, "smaller batch")
    opt:zero_grad()
  end)

  it("leaks nothing when a layer or its backward pass runs out", function()
    local model = nn.Sequential(nn.Conv2d(4, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
      :to(device)
    local x = ty.randn({ 4, 4, 34, 34 }, { device = device })
    local function step()
      model(x):square():mean():backward()
    end
    step()
    model:zero_grad()
    local before, failures = live(), 0
    for quarters = 1, 8 do
      ty.set_memory_limit(device, before + quarters * MiB / 4)
      local ok, message = pcall(step)
      failures = failures + (ok and 0 or 1)
      assert(ok or message:find("out of memory"), message)
      model:zero_grad()
      assert.equal(before, live())
    end
    assert.is_true(failures >= 3)
    ty.set_memory_limit(device)
    step()
  end)

  it("reuses large blocks from step to step", function()
    local function addresses()
      local small, large = mebibytes(4), ty.empty({ 10 * MiB }, { device = device })
      return { tostring(small:data_ptr()), tostring(large:data_ptr()) }
    end
    live()
    ty.empty_cache(device)
    local first = addresses()
    live()
    assert.is_true(ty.memory_stats(device).cached >= 44 * MiB)
    assert.same(first, addresses())
    live()
    ty.empty_cache(device)
    assert.equal(0, ty.memory_stats(device).cached)
  end)

  it("allocates no gradients for forward passes", function()
    local model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256)):to(device)
    local x = ty.ones({ 4, 256 }, { device = device })
    ty.no_grad(model, x)
    local before = live()
    for _ = 1, 3 do
      model(x)
    end
    assert.equal(before, live())
    for _, parameter in ipairs(model:parameters()) do
      assert.is_nil(parameter.grad)
    end
  end)

  it("frees what backward needed, although the loss is still held", function()
    local x = mebibytes(1, { requires_grad = true })
    local before = live()
    local loss = x:sin():cos():exp():sum()
    assert.is_true(live() >= before + 2 * MiB)
    loss:backward()
    x.grad = nil
    assert.is_true(live() < before + 1024)
    assert.is_true(loss:item() > 0)
  end)

  it("frees a dropped graph whose operators saved their own results", function()
    local before = live()
    local function build()
      local y = mebibytes(1, { requires_grad = true }):exp():sigmoid():softmax(1)
      y:retain_grad()
      y[{ { 1, 4 } }]:mul_(2)
    end
    build()
    assert.equal(before, live())
  end)

  it("frees at once on request, and refuses the tensor afterwards", function()
    local before, x = live(), mebibytes(1)
    local view = x[{ { 1, 2 } }]
    x:free()
    x:free()
    assert.equal("a freed tensor", tostring(x))
    expect.error(function()
      return x + 1
    end, "freed")
    assert.same({ 1, 1 }, view:totable())
    view:free()
    assert.equal(before, ty.memory_stats(device).live)
  end)

  describe("ty.scope", function()
    it("frees temporaries, but not results, also after an error", function()
      local before, temporary = live(), nil
      local sum, nested = ty.scope(function(size)
        temporary = mebibytes(size)
        return temporary:sum(), { inner = { temporary:mean() } }
      end, 2)
      assert.is_true(ty.memory_stats(device).live < before + 1024)
      assert.same({ 2 * MiB / 4, 1 }, { sum:item(), nested.inner[1]:item() })
      expect.error(function()
        temporary:sum()
      end, "freed", "ty.keep")
      expect.error(function()
        ty.scope(function()
          temporary = mebibytes(2)
          error("stop")
        end)
      end, "stop")
      assert.is_true(ty.memory_stats(device).live < before + 1024)
    end)

    it("ends while the collector is finalizing its tensors", function()
      local x = ty.ones({ 1 }, { device = device })
      for count = 1, 600 do
        assert.equal(
          count,
          ty.scope(function()
            return #x:expand(count):unbind()
          end)
        )
      end
    end)

    it("lets dropped tensors go during a long loop", function()
      ty.set_memory_limit(device, live() + 100 * MiB)
      local turns = ty.scope(function()
        for turn = 1, math.huge do
          ty.empty({ MiB }, { device = device })
          if turn == 300 then
            return turn
          end
        end
      end)
      assert.equal(300, turns)
    end)

    it("spares a model, gradients and optimiser state that were made inside", function()
      local function train(wrap)
        ty.manual_seed(1)
        local model, opt, scaler, average
        for _ = 1, 3 do
          wrap(function()
            model = model or nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)):to(device)
            opt = opt or ty.optim.Adam(model:parameters(), { lr = 0.1 })
            scaler = scaler or ty.amp.GradScaler()
            average = average or ty.optim.swa_utils.AveragedModel(model)
            scaler:scale(model(ty.randn({ 4, 3 }, { device = device })):sin():sum()):backward()
            scaler:step(opt)
            scaler:update()
            average:update_parameters(model)
          end)
        end
        return average.module[1].weight, model[1].weight.grad, opt:state_dict().state[1].exp_avg
      end
      local wanted = { train(ty.enable_grad) }
      for i, x in ipairs({ train(ty.scope) }) do
        expect.close(wanted[i], x, 0)
      end
    end)
  end)
end)

describe("memory", function()
  it("keeps the process flat over millions of views", function()
    local heap, early, late = measured(
      "cpu",
      [[local function resident() return tonumber(io.open("/proc/self/statm"):read("*a"):match(" (%d+)")) * 4096 end
        local x = ty.ones(4, 4)
        for _ = 1, 2e5 do local _ = x[1] end
        local early = resident()
        for _ = 1, os.getenv("TYCHO_TEST_THOROUGH") and 3e7 or 2e6 do local _ = x[1] end
        print(collectgarbage("count") * 1024, early, resident())]]
    )
    assert.is_true(heap < 8 * MiB, heap)
    assert.is_true(os.getenv("TYCHO_SANITIZE") ~= nil or late - early < 8 * MiB, late - early)
  end)

  for name, link in pairs({
    additions = function(y)
      return y + 1
    end,
    views = function(y)
      return y:view(1)
    end,
    ["writes in place"] = function(y)
      return y:add_(1)
    end,
  }) do
    it("differentiates, and drops, a chain of 100,000 " .. name, function()
      local x = ty.ones({ 1 }, { requires_grad = true })
      local y = x * 3
      for _ = 1, 1e5 do
        y = link(y)
      end
      y:backward({ retain_graph = true })
      assert.equal(3, x.grad:item())
      y:free()
      collectgarbage()
    end)
  end
end)
