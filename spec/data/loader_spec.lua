local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

local data = ty.data

local function set_of(size, get)
  return {
    size = function()
      return size
    end,
    get = function(_, i)
      return (get or tonumber)(i)
    end,
  }
end

local function numbers(count)
  return data.TensorDataset(ty.arange(1, count + 1))
end

-- The first result of each batch of one epoch.
local function epoch(loader)
  local batches = {}
  for x in loader:iter() do
    batches[#batches + 1] = x:totable()
  end
  return batches
end

local function joined(batches)
  local list = {}
  for _, batch in ipairs(batches) do
    for _, item in ipairs(batch) do
      list[#list + 1] = item
    end
  end
  return list
end

local function sorted(list)
  table.sort(list)
  return list
end

describe("data.Loader", function()
  it("gives batches in order, the last short or dropped", function()
    for _, set in ipairs({ numbers(5), set_of(5) }) do
      local whole, dropping =
        data.Loader(set, { batch_size = 2 }), data.Loader(set, { batch_size = 2, drop_last = true })
      assert.same({ 3, { { 1, 2 }, { 3, 4 }, { 5 } } }, { whole:size(), epoch(whole) })
      assert.same({ 2, { { 1, 2 }, { 3, 4 } } }, { dropping:size(), epoch(dropping) })
    end
    assert.same({}, epoch(data.Loader(set_of(0), { shuffle = true, workers = 2 })))
  end)

  it("shuffles anew in each epoch, by its seed or else by ty.manual_seed", function()
    local function orders(seed)
      local loader = data.Loader(numbers(50), { batch_size = 7, shuffle = true, seed = seed })
      return { joined(epoch(loader)), joined(epoch(loader)) }
    end
    local first = orders(1)
    assert.same(first, orders(1))
    assert.are_not.same(first, orders(2))
    assert.are_not.same(first[1], first[2])
    assert.same(ty.arange(1, 51):totable(), sorted(first[2]))
    ty.manual_seed(3)
    first = orders()
    ty.manual_seed(3)
    assert.same(first, orders())
  end)

  it("joins tensors, numbers, booleans, strings and tables", function()
    local set = set_of(2, function(i)
      return ty.full({ 2 }, i), { label = i, weight = i / 2, name = "n" .. i, ok = i == 1 }
    end)
    for workers = 0, 1 do
      local x, about = data.Loader(set, { batch_size = 2, workers = workers }):iter()()
      assert.same({ { { 1, 1 }, { 2, 2 } }, { "n1", "n2" } }, { x:totable(), about.name })
      assert.same({ "int64", "float32", "bool" }, { about.label.dtype, about.weight.dtype, about.ok.dtype })
      assert.same({ { 1, 2 }, { 0.5, 1 } }, { about.label:totable(), about.weight:totable() })
    end
  end)

  it("pads sequences, or says how to", function()
    local set = set_of(2, function(i)
      return ty.full({ i }, 7), i
    end)
    local options = { batch_size = 2, workers = 1, collate = data.pad_collate({ padding_value = -1 }) }
    local x, y, lengths = data.Loader(set, options):iter()()
    assert.same(
      { { { 7, -1 }, { 7, 7 } }, { 1, 2 }, { 1, 2 } },
      { x:totable(), y:totable(), lengths:totable() }
    )
    assert.same({ { 7, 7 }, { 0, 7 } }, data.pad_sequence({ (set:get(1)), (set:get(2)) }):totable())
    expect.error(data.Loader(set, { batch_size = 2 }):iter(), "samples 1, 2", "float32[2]", "pad_collate")
  end)

  it("gives the lengths of the sequence whose name comes first", function()
    for first in ("abcdefgh"):gmatch(".") do
      local sample = { [first] = ty.ones(1), source = ty.ones(2), target = ty.ones(3) }
      assert.same({ 1 }, select(2, data.pad_collate()({ sample })):totable())
    end
  end)

  it("pads each named field with its own value", function()
    local samples = { { ids = ty.ones(1), labels = ty.ones(1) }, { ids = ty.ones(2), labels = ty.ones(2) } }
    local batch = data.pad_collate({ padding_value = { ids = 5, labels = -100 } })(samples)
    assert.same({ { 1, 5 }, { 1, -100 } }, { batch.ids[1]:totable(), batch.labels[1]:totable() })
    expect.error(function()
      data.pad_collate({ padding_value = { ids = 5, label = -100 } })(samples)
    end, 'no value for sample["labels"]')
  end)

  it("gives a worker a compiled block as a module", function()
    local model = ty.nn.Sequential(ty.compile(ty.nn.Dropout(1)))
    local set = data.map(set_of(1), function()
      return model:eval()(ty.ones(2)), model[1].p, model[1]:recording_count()
    end)
    local y, p, count = data.Loader(set, { workers = 1 }):iter()()
    assert.same({ { { 1, 1 } }, 1, 1 }, { y:totable(), p:item(), count:item() })
  end)

  it("takes the user's collation", function()
    local function collate(samples)
      return table.concat(samples, "+"), #samples
    end
    assert.same(
      { "1+2+3", 3 },
      { data.Loader(set_of(3), { batch_size = 3, collate = collate, workers = 1 }):iter()() }
    )
  end)

  it("samples by weight", function()
    local sampler = data.WeightedRandomSampler({ 1, 0, 3 }, 4000)
    local drawn =
      ty.tensor(joined(epoch(data.Loader(numbers(3), { batch_size = 1000, sampler = sampler, seed = 1 }))))
    assert.same({ 4000, 0 }, { #drawn, drawn:eq(2):sum():item() })
    assert.near(3000, drawn:eq(3):sum():item(), 140) -- five deviations
  end)

  it("saved on an epoch's last batch, still ends that epoch", function()
    local function wrapped(next_batch)
      return function()
        local x = next_batch()
        return x
      end
    end
    for _, options in ipairs({ { batch_size = 2 }, { batch_size = 2, drop_last = true } }) do
      local loader, inside, through = data.Loader(numbers(5), options), nil, nil
      for _ in loader:iter() do
        inside = loader:state_dict()
      end
      local after = loader:state_dict()
      for _ in wrapped(loader:iter()) do
        through = loader:state_dict()
      end
      for state, wanted in pairs({ [inside] = { 1, 0 }, [after] = { 2, #loader }, [through] = { 2, 0 } }) do
        local resumed = data.Loader(numbers(5), options)
        resumed:load_state_dict(state)
        assert.same(wanted, { resumed.epoch, #epoch(resumed) })
        assert.equal(#loader, #epoch(resumed))
      end
    end
  end)

  it("takes over the saved run's unseeded split, or refuses samples that were chosen otherwise", function()
    local function start(seed, options)
      ty.manual_seed(seed)
      local train, valid = data.split(numbers(20), { 0.5, 0.5 }, options)
      return data.Loader(train:map(ty.clone)), data.Loader(valid)
    end
    local train, valid = start(1)
    local state, wanted = train:state_dict(), { epoch(train), epoch(valid) }
    train, valid = start(2)
    train:load_state_dict(state)
    assert.same(wanted, { epoch(train), epoch(valid) })
    train = start(3)
    train.set:get(1)
    local seed = select(2, pcall(train.load_state_dict, train, state)):match("{ seed = (%d+) }")
    train = start(3, { seed = tonumber(seed) })
    train:load_state_dict(state)
    assert.same(wanted[1], epoch(train))
    expect.error(function()
      data.Loader(numbers(20):subset(ty.range(1, 10))):load_state_dict(state)
    end, "another subset")
  end)

  it("and Tycho's data sets have a length, and refuse to be taken for lists", function()
    local set = ty.scope(numbers, 10)
    local loader = data.Loader(set, { batch_size = 4 })
    assert.same({ 10, 3, 20, 10 }, { #set, #loader, #data.concat(set, set:map(print)), set:get(10):item() })
    assert.equal(7, #data.WeightedRandomSampler({ 1, 2 }, 7))
    assert.is_false(pcall(ipairs, loader))
    expect.error(function()
      return set[2]
    end, "set:get(2)")
    expect.error(function()
      set:subset(ty.ones(10):to("uint8"))
    end, "mask", ":long()")
  end)

  it("keeps a field's dtype for the whole run, or says how to", function()
    local values = { 0.5, 2, 3, 4, 5, 6 }
    local set = set_of(6, function(i)
      return values[i], i
    end)
    for workers = 0, 1 do
      local loader, resumed = data.Loader(set, { workers = workers }), data.Loader(set)
      for y, label in loader:iter() do
        assert.same({ "float32", "int64" }, { y.dtype, label.dtype })
        if label:item() == 2 then
          resumed:load_state_dict(loader:state_dict())
        end
      end
      assert.equal("float32", resumed:iter()().dtype)
      expect.error(function()
        epoch(data.Loader(data.subset(set, { 2, 1 }), { workers = workers }))
      end, "sample[1] has fractions", "ty.tensor(number)")
    end
  end)

  it("ends the workers of loaders that were dropped, with no call of the collector", function()
    local script = [[
      local data, most = require("tycho").data, 0
      collectgarbage("stop")
      for _ = 1, 12 do
        data.Loader({ size = function() return 99 end, get = function() return 1 end }, { workers = 4 }):iter()
        most = math.max(most, #require("tycho.native").list_folder("/proc/self/task"))
      end
      print(most)]]
    assert.is_true(tonumber((shell.run("OMP_NUM_THREADS=1 luajit -e " .. shell.quote(script)))) < 36)
  end)

  local folder = shell.folder()

  it("gives workers the program's own layers, and what it has added to libraries", function()
    local script = [[
      local ty = require("tycho")
      local Gain = ty.nn.Module:extend("Gain")
      function Gain:forward(x) return x * ty.gain end
      function ty.nn.Identity:forward(x) return x + 100 end
      function string.twice(text) return text .. text end
      ty.gain, math.shift = 3, 20
      local model, twice = ty.nn.Sequential(Gain(), ty.nn.Identity()), string.twice
      local set = { size = function() return 1 end }
      function set.get() return model(ty.ones(1)) + math.shift + #twice(("a"):twice()) end
      io.write(ty.data.Loader(set, { workers = 1 }):iter()():item(), " ")
    ]]
    assert.equal("127 ", (shell.lua(script)))
  end)

  it("gives workers the program's modules as they are now", function()
    shell.write(
      folder .. "/settings.lua",
      [[local ffi, offset, M = require("ffi"), 0, { scale = 1, gone = 1, nested = { shift = 0 } }
      local cell = ffi.new("double[1]", 1000)
      function M.set_offset(value) offset = value end
      function M.apply(i) return i * M.scale + offset + M.nested.shift + (M.gone or 0) + cell[0] end
      return M]]
    )
    shell.write(folder .. "/late.lua", "return { value = 0 }")
    shell.write(
      folder .. "/old.lua",
      "module(..., package.seeall) value = 0 function read() return value end"
    )
    local script = ([[
      package.path = %q .. "/?.lua;" .. package.path
      local data, settings, old = require("tycho").data, require("settings"), require("old")
      settings.scale, settings.gone, settings.nested.shift, require("late").value, old.value = 5, nil, 20, 7, 8
      settings.set_offset(300)
      package.loaded.made, GLOBAL = { value = 6 }, 9
      local set = { size = function() return 1 end }
      function set.get(_, i)
        return { settings.apply(i), require("late").value, old.read(), _G["GLO" .. "BAL"], require("made").value }
      end
      for _, x in ipairs(data.Loader(set, { workers = 1 }):iter()()) do io.write(x:item(), " ") end]]):format(
      folder
    )
    assert.equal("1325 7 8 9 6 ", (shell.lua(script)))
  end)

  it("goes on from its state, with another batch size too", function()
    local loader = data.Loader(numbers(10), { batch_size = 3, shuffle = true })
    epoch(loader)
    local next_batch = loader:iter()
    next_batch()
    local state = loader:state_dict()
    local rest = joined({ next_batch():totable(), next_batch():totable(), next_batch():totable() })
    local at_the_end, resumed =
      loader:state_dict(), data.Loader(set_of(10), { batch_size = 2, shuffle = true, workers = 2 })
    resumed:load_state_dict(state)
    assert.same(rest, joined(epoch(resumed)))
    resumed:load_state_dict(at_the_end)
    assert.same(joined(epoch(loader)), joined(epoch(resumed)))
    expect.error(function()
      data.Loader(numbers(11)):load_state_dict(state)
    end, "10 samples, not 11")
  end)

  it("gives ranks equally many steps, and between them each sample once, in one process's order", function()
    for count = 3, 20 do
      for _, drop_last in ipairs({ false, true }) do
        local options, shares = { batch_size = 6, shuffle = true, seed = 1, drop_last = drop_last }, {}
        local wanted, got = joined(epoch(data.Loader(numbers(count), options))), {}
        for rank = 0, 2 do
          options.batch_size, options.rank, options.world_size = 2, rank, 3
          local loader = data.Loader(numbers(count), options)
          shares[rank] = epoch(loader)
          assert.same({ #shares[0], #shares[0] }, { #shares[rank], loader:size() })
        end
        for step = 1, #shares[0] do
          got[step] = joined({ shares[0][step], shares[1][step], shares[2][step] })
        end
        assert.same(wanted, joined(got))
      end
    end
  end)

  it("refuses wrong options at the caller's line", function()
    for text, options in pairs({
      batch_size = { batch_size = 0 },
      ['"shuffle"'] = { shufle = true },
      rank = { rank = 1 },
    }) do
      expect.error(function()
        data.Loader(numbers(1), options)
      end, "loader_spec.lua", text)
    end
  end)

  it("says how it is looped over", function()
    local loader = data.Loader(numbers(5), { batch_size = 2 })
    expect.error(loader, "loader:iter()")
    expect.error(loader.iter, "loader:iter()")
    assert.equal("Loader: 3 batches of 2, epoch 1", tostring(loader))
  end)

  describe("with workers", function()
    local noisy = set_of(24, function(i)
      for _ = 1, i % 5 * 20000 do -- threads finish out of order
        math.random()
      end
      return ty.tensor({ ty.rand(1):item(), math.random() })
    end)

    it("draws differently for each sample and epoch, and the same with any number of them", function()
      local function two_epochs(workers)
        local loader = data.Loader(noisy, { batch_size = 2, shuffle = true, seed = 1, workers = workers })
        return joined(joined(joined({ epoch(loader), epoch(loader) })))
      end
      local draws = two_epochs(4)
      assert.same(draws, two_epochs(4))
      assert.same(draws, two_epochs(1))
      assert.same(draws, two_epochs(0))
      assert.equal(96, #select(2, data.categories(draws)))
    end)

    it("leaves the program's own generators alone", function()
      ty.manual_seed(1)
      math.randomseed(1)
      local wanted = { ty.rand(1):item(), math.random() }
      ty.manual_seed(1)
      math.randomseed(1)
      epoch(data.Loader(noisy, { batch_size = 24, shuffle = true, seed = 1 }))
      assert.same(wanted, { ty.rand(1):item(), math.random() })
    end)

    it(
      "takes along values, tables and functions by copy, tensors without one, and modules by name",
      function()
        local shared, settings, bit = ty.zeros(4), { scale = 10, calls = 0 }, require("bit")
        local layer = ty.nn.Linear(1, 1)
        settings.self = settings
        local function factorial(n)
          return n == 0 and 1 or n * factorial(n - 1)
        end
        local set = set_of(4, function(i)
          shared[i], settings.calls = layer(ty.ones(1))[1], settings.calls + 1
          return bit.bor(factorial(i) * settings.self.scale, 1)
        end)
        assert.same({ { 11, 21 }, { 61, 241 } }, epoch(data.Loader(set, { batch_size = 2, workers = 2 })))
        assert.equal(0, settings.calls)
        expect.close(layer(ty.ones(4, 1)):reshape(4), shared)
      end
    )

    it("takes along whole modules", function()
      local model = ty.nn.Sequential(ty.nn.Linear(1, 1), ty.nn.Dropout(1))
      local set = set_of(1, function()
        return ty.cat({ model:eval()(ty.zeros(1)), model:parameters()[2] })
      end)
      local bias = model[1].bias:item()
      assert.same({ { { bias, bias } } }, epoch(data.Loader(set, { workers = 1 })))
    end)

    it("takes along the globals that a function reads", function()
      local printed = shell.lua([[
        ty = require("tycho")
        function double(x) return 2 * x end
        local set = ty.data.TensorDataset(ty.ones(1)):map(function(x) return double(x) end)
        print(ty.data.Loader(set, { workers = 1 }):iter()():item())]])
      assert.equal("2\n", printed)
    end)

    it("names the variable that cannot cross, and runs without workers", function()
      for kind, value in pairs({
        ["an open file"] = io.tmpfile(),
        ["a coroutine"] = coroutine.create(function() end),
      }) do
        local resources = { handle = value }
        local set = set_of(1, function()
          return resources.handle and 1
        end)
        expect.error(function()
          epoch(data.Loader(set, { workers = 2 }))
        end, "variable 'resources'.handle is " .. kind, "workers = 0")
        assert.same({ { 1 } }, epoch(data.Loader(set)))
      end
    end)

    it("raises a sample's error in the caller, after the batches before it, and can be used again", function()
      local set = set_of(9, function(i)
        return i ~= 5 and i or error("no such photo")
      end)
      for _, workers in ipairs({ 0, 3 }) do
        local loader = data.Loader(set, { batch_size = 2, workers = workers })
        for _ = 1, 2 do
          local next_batch = loader:iter()
          assert.same({ { 1, 2 }, { 3, 4 } }, { next_batch():totable(), next_batch():totable() })
          expect.error(next_batch, "sample 5", "loader_spec.lua", "no such photo")
        end
      end
    end)

    it("starts and ends its threads 1,000 times without growth", function()
      local printed = shell.lua([[
        local ty = require("tycho")
        local set = { size = function() return 8 end, get = function(_, i) return i end }
        local function status(field)
          collectgarbage()
          os.execute("sleep 0.2") -- the kernel counts a thread for a moment after it is joined
          return tonumber(io.open("/proc/self/status"):read("*a"):match(field .. ":%s*(%d+)"))
        end
        local threads, early
        for turn = 1, 1000 do
          local loader = ty.data.Loader(set, { workers = 2 })
          if turn % 10 == 0 then loader:iter()() else loader:iter() end
          if turn % 3 > 0 then loader:close() end
          if turn == 200 then threads, early = status("Threads"), status("VmRSS") end
        end
        print(status("Threads") - threads, status("VmRSS") - early)]])
      local threads, kibibytes = printed:match("^(%S+)\t(%S+)\n$")
      assert.equal("0", threads, printed)
      assert.is_true(os.getenv("TYCHO_SANITIZE") ~= nil or tonumber(kibibytes) < 32 * 1024, printed)
    end)
  end)

  devices.each("delivers", function(device)
    local rows = ty.arange(0, 64 * 4096):float():reshape(64, 4096)
    for title, case in pairs({
      ["gathered rows"] = { data.TensorDataset(rows), 0 },
      ["rows of a strided tensor"] = { data.TensorDataset(rows:t():contiguous():t()), 0 },
      ["samples made on the caller's thread"] = { data.TensorDataset(rows):map(ty.clone), 0 },
      ["samples made by workers"] = { data.TensorDataset(rows):map(ty.clone), 3 },
    }) do
      it(title .. " whole, while the device is busy with earlier ones", function()
        local loader = data.Loader(case[1], { batch_size = 2, workers = case[2], device = device })
        local kept, busy = {}, ty.ones({ device == "cpu" and 1 or 2 ^ 20 }, { device = device })
        for x in loader:iter() do
          assert.equal(device, x.device)
          busy:mul_(1):sqrt_()
          kept[#kept + 1] = x * busy[1]
          x:free()
        end
        assert.is_true(ty.cat(kept):to("cpu"):eq(rows):all():item())
      end)
    end

    it("rows of tensors that are on the device already", function()
      local set = data.TensorDataset(ty.arange(1, 6, { device = device }))
      assert.same(
        epoch(data.Loader(numbers(5), { shuffle = true, seed = 1 })),
        epoch(data.Loader(set, { shuffle = true, seed = 1 }))
      )
    end)
  end)
end)
