local expect = require("spec.support.expect")
local public_data = require("spec.support.public_data")
local shell = require("spec.support.shell")
local ty = require("tycho")

local data = ty.data

local function samples(set)
  local list = {}
  for i = 1, set:size() do
    list[i] = set:get(i):item()
  end
  return list
end

local function numbers(first, last)
  return data.TensorDataset(ty.range(first, last))
end

describe("data sets", function()
  local folder = shell.folder()

  it("are mapped, filtered, picked from and joined", function()
    assert.same({ -1, -2 }, samples(numbers(1, 2):map(ty.neg)))
    local odd = numbers(1, 5):filter(function(x)
      return x % 2
    end)
    assert.same({ 1, 3, 5 }, samples(odd))
    assert.same({ 5, 1, 5 }, samples(odd:subset({ 3, 1, 3 })))
    assert.same({ 5, 1 }, data.Loader(odd:subset({ 3, 1 }), { batch_size = 2 }):iter()():totable())
    assert.same({ 1, 3, 5, 8, 9 }, samples(data.concat(odd, odd:subset({}), numbers(8, 9))))
  end)

  it("are not joined if they give one class two labels", function()
    local all, some, others = numbers(1, 3), numbers(1, 2), numbers(1, 2)
    all.classes, some.classes, others.classes =
      { "ant", "bee", "cat" }, { "ant", "cat" }, { "crane", "crane" }
    expect.error(function()
      data.concat(all, some:subset({ 2 }))
    end, '"cat" has the label 2 in set 2 but 3')
    assert.same({ 5, 7 }, { #data.concat(all, some:map(ty.neg)), #data.concat(all, others, others) })
  end)

  it("are split into parts that share no sample", function()
    local a, b = numbers(1, 11):split({ 0.7, 0.3 }, { seed = 1 })
    assert.same({ 8, 3 }, { a:size(), b:size() })
    assert.same(samples(a), samples((numbers(1, 11):split({ 8, 3 }, { seed = 1 }))))
    local all = samples(a:concat(b))
    assert.are_not.same(ty.range(1, 11):totable(), all)
    table.sort(all)
    assert.same(ty.range(1, 11):totable(), all)
    assert.same({ 3 }, samples(select(2, numbers(1, 3):split({ 2, 1 }, { shuffle = false }))))
  end)

  it("refuse positions and lengths that do not fit", function()
    local set = numbers(1, 3)
    for _, case in ipairs({
      { "no sample 0", set.get, 0 },
      { "item 2 is 4", set.subset, { 1, 4 } },
      { "item 1 is nan", set.subset, ty.full({ 1 }, 0 / 0) },
      { 'has the key "seed"', set.split, { 0.5, 0.5, seed = 1 } },
      { "add up to 4", set.split, { 2, 2 } },
    }) do
      expect.error(function()
        case[2](set, case[3])
      end, case[1])
    end
    expect.error(function()
      data.TensorDataset(ty.ones(3), ty.ones(2))
    end, "has 2 rows")
  end)

  describe("of text", function()
    it("give windows and what follows them", function()
      local set = data.TextDataset(ty.range(1, 8):to("uint8"), 3, { stride = 2 })
      local x, y = set:get(3)
      assert.same({ 3, { 5, 6, 7 }, { 6, 7, 8 }, "int64" }, { set:size(), x:totable(), y:totable(), x.dtype })
    end)

    it("have an id for each of more than 256 symbols", function()
      local characters = {}
      for i = 1, 600 do
        characters[i] = string.char(196 + math.floor(i / 64), 128 + i % 64)
      end
      local set = data.TextDataset(shell.write(folder .. "/wide.txt", table.concat(characters)), 599)
      local x, y = set:get(1)
      assert.equal(600, y:amax():item())
      assert.equal(table.concat(characters, "", 1, 599), set.tokenizer:decode(x:totable()))
    end)

    it("take any bytes as Latin-1, and any line end as a line feed", function()
      local path = shell.write(folder .. "/bytes.txt", string.char(unpack(ty.range(0, 255):totable())))
      assert.matches("`encoding`", select(2, pcall(data.TextDataset, path, 1)))
      local set = data.TextDataset(path, 1, { encoding = "latin1" })
      assert.same({ 256, 255, "ÿ" }, { #set.ids, set.ids:amax():item(), set.tokenizer.symbols[255] })
      assert.same(set.ids:totable(), set.tokenizer:encode(set.tokenizer:decode(set.ids:totable())))
    end)

    public_data.it("read Shakespeare", function()
      local path = public_data.path("text/tinyshakespeare.txt")
      local set = data.TextDataset(path, 64)
      assert.same(
        { 1115394, 65, 40000 },
        { #set.ids, #set.tokenizer.symbols, data.RecordReader(path):size() }
      )
    end)
  end)

  describe("of well-known files", function()
    it("read MNIST's, plain or packed, and name one that is cut", function()
      shell.run(
        ("luajit spec/tool/small_fashion_mnist.lua %s/mnist; gzip %s/mnist/t10k*"):format(folder, folder)
      )
      local train, test = data.mnist(folder .. "/mnist")
      local image, label = test:get(3)
      assert.same({ 500, 100, { 1, 28, 28 }, 4 }, { train:size(), test:size(), image.shape, label:item() })
      expect.close({ 0, 131 / 255 }, image[{ 1, { 6, 7 }, 1 }], 1e-7)
      for _, name in ipairs({ "t10k-images-idx3-ubyte.gz", "train-images-idx3-ubyte" }) do
        local path = folder .. "/mnist/" .. name
        shell.write(path, shell.read(path):sub(1, -100))
        expect.error(function()
          data.mnist(folder .. "/mnist")
        end, path, "truncated")
      end
    end)

    it("read CIFAR's", function()
      local pixels = ("\255"):rep(1024) .. ("\0"):rep(2048)
      for _, name in ipairs({
        "data_batch_1",
        "data_batch_2",
        "data_batch_3",
        "data_batch_4",
        "data_batch_5",
        "test_batch",
      }) do
        shell.write(("%s/%s.bin"):format(folder, name), "\0" .. pixels .. "\1" .. pixels)
      end
      shell.write(folder .. "/batches.meta.txt", "airplane\nautomobile\n\n")
      local train, test = data.cifar10(folder)
      local image, label = test:get(2)
      assert.same(
        { 10, "automobile", { 1, 0, 0 } },
        { train:size(), test.classes[label:item()], image:mean({ 2, 3 }):totable() }
      )
      shell.write(folder .. "/train.bin", "\0\1" .. pixels)
      shell.write(folder .. "/test.bin", "\1\0" .. pixels)
      shell.write(folder .. "/fine_label_names.txt", "apple\nfish\n")
      assert.equal(2, select(2, data.cifar100(folder):get(1)):item())
    end)

    it("read Fashion-MNIST where it is installed, and say how to get it", function()
      expect.error(function()
        data.fashion_mnist(folder .. "/absent")
      end, "apt install dataset-fashion-mnist")
      local found, train, test = pcall(data.fashion_mnist)
      if not found then
        return pending("Fashion-MNIST is not installed")
      end
      local images, labels = unpack(test.tensors)
      assert.same({ 60000, { 10000, 1, 28, 28 }, "float32" }, { train:size(), images.shape, images.dtype })
      assert.same({ 0, 1, 1000 * 55 }, { images:amin():item(), images:amax():item(), labels:sum():item() })
      assert.equal("Ankle boot", test.classes[labels[1]:item()])
    end)
  end)
end)
