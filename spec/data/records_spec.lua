local expect = require("spec.support.expect")
local native = require("tycho.native")
local shell = require("spec.support.shell")
local ty = require("tycho")

local data = ty.data

describe("record files", function()
  local path = shell.folder() .. "/train.rec"
  local function write(records, options)
    local writer = data.RecordWriter(path, options)
    for _, record in ipairs(records) do
      writer:write(record)
    end
    writer:close()
    return shell.read(path)
  end
  local function read()
    local records = {}
    for record in data.RecordReader(path):iter() do
      records[#records + 1] = record
    end
    return records
  end
  local function damage(content, at)
    shell.write(path, content:sub(1, at - 1) .. string.char(255 - content:byte(at)) .. content:sub(at + 1))
  end

  for _, format in ipairs({ "binary", "text" }) do
    it("in " .. format .. " are created, appended to, read in order or by position, and rewound", function()
      write({ "old" }, { format = format })
      write({}, { format = format })
      assert.same({}, read())
      write({ "one", "" }, { format = format, append = true })
      write({ "three" }, { append = true })
      local reader = data.RecordReader(path)
      assert.same({ format, 3, "three" }, { reader.format, reader:size(), reader:get(3) })
      assert.same({ "one", "", "three" }, { reader:read(), reader:read(), reader:read(), (reader:read()) })
      reader:rewind()
      assert.equal("one", reader:read())
      reader:seek(3)
      assert.equal("three", reader:read())
      expect.error(function()
        reader:get(4)
      end, "no sample 4")
    end)
  end

  it("hold tensors and tables, which can be changed without harm to the record", function()
    write({ { x = ty.ones(2), label = 3 }, "\0\255\n" })
    local reader = data.RecordReader(path)
    reader:get(1).x:zero_()
    assert.same(
      { { 1, 1 }, 3, "\0\255\n" },
      { reader:get(1).x:totable(), reader:get(1).label, reader:get(2) }
    )
  end)

  it("feed a loader's workers", function()
    local records = {}
    for i = 1, 2000 do
      records[i] = tostring(i)
    end
    write(records)
    local total = 0
    for batch in data.Loader(data.RecordReader(path):map(tonumber), { batch_size = 500, workers = 2 }):iter() do
      total = total + batch:sum():item()
    end
    assert.equal(2000 * 2001 / 2, total)
  end)

  it("lose only a last record that is torn, and can be appended to after it", function()
    local first, whole = #write({ "one" }), write({ "one", "second" })
    for length = first + 1, #whole - 1 do
      for _, zeros in ipairs({ 0, #whole - length, 100 }) do -- a crash can leave zeros where data was due
        shell.write(path, whole:sub(1, length) .. ("\0"):rep(zeros))
        assert.same({ "one" }, read())
      end
      write({ "three" }, { append = true })
      assert.same({ "one", "three" }, read())
    end
  end)

  it("report damage to an earlier record, and are then not cut", function()
    local first, whole = #write({}), write({ "one", "two" })
    for at = first + 1, first + 27 do
      damage(whole, at)
      expect.error(read, path, "damaged", "record 1")
      pcall(write, { "three" }, { append = true })
      assert.is_truthy(shell.read(path):find("two"))
    end
    assert.equal("two", data.RecordReader(path):get(2))
  end)

  it("say so when a second writer has replaced the first one's file", function()
    local first = data.RecordWriter(path)
    write({ "second" })
    first:write("lost")
    expect.error(function()
      first:close()
    end, path, "replaced")
  end)

  it("stay whole when the disk fills", function()
    write({ "one" })
    local script = ([[
      local writer = require("tycho").data.RecordWriter(%q, { append = true })
      print(pcall(writer.write, writer, ("x"):rep(1e6)))
      writer:write("two")]]):format(path)
    assert.matches(
      "cannot write .*train.rec",
      (shell.run("trap '' XFSZ; ulimit -f 8; luajit -e " .. shell.quote(script)))
    )
    assert.same({ "one", "two" }, read())
  end)

  it("of text come from any editor", function()
    shell.write(path, "\239\187\191one\r\n\r\nthree")
    assert.same({ "one", "", "three" }, read())
    write({ "four" }, { append = true })
    assert.same({ "one", "", "three", "four" }, read())
    expect.error(function()
      write({ "a\nb" }, { format = "text" })
    end, "line breaks")
  end)

  it("of text have any line end and any encoding, or an error that names the option", function()
    local long = ("x"):rep(2 ^ 18 - 1) -- so that a CRLF spans two pieces
    shell.write(path, long .. "\r\na\rb\r\r\nc\n\rd\r")
    assert.same({ long, "a", "b", "", "c", "", "d" }, read())
    shell.write(path, "\255\254\233\0\r\0\n\0b\0")
    assert.same({ "é", "b" }, read())
    expect.error(function()
      write({ "c" }, { append = true })
    end, "encoding")
    shell.write(path, "a\n\233\n")
    expect.error(read, path, "line 2", "`encoding`")
    assert.equal("й", data.RecordReader(path, { encoding = "windows-1251" }):get(2))
    assert.equal("\233", data.RecordReader(path, { encoding = "bytes" }):get(2))
  end)

  it("are appended to without reading the earlier records", function()
    local function bytes_read()
      return tonumber(shell.read("/proc/self/io"):match("rchar: (%d+)"))
    end
    for _, format in ipairs(native.describe_path("/proc/self/io") and { "binary", "text" } or {}) do
      local records = {}
      for i = 1, 400 do
        records[i] = ("x"):rep(10000)
      end
      write(records, { format = format })
      local before = bytes_read()
      data.RecordWriter(path, { append = true }):close()
      assert.is_true(bytes_read() - before < 400e3)
    end
  end)

  it("do not take a record within a torn record for the last", function()
    local inner = write({ "a", "b" })
    local first, whole = #write({ "one" }), write({ "one", inner .. "tail" })
    assert.same({ "one", inner .. "tail" }, read())
    for length = first + 1, #whole - 1, 4 do
      shell.write(path, whole:sub(1, length))
      write({ "two" }, { append = true })
      assert.same({ "one", "two" }, read())
    end
  end)

  for _, format in ipairs({ "binary", "text" }) do
    it("in " .. format .. " give what they held when opened or, left on disk, an error", function()
      local other, whole =
        write({ "uno", "dos" }, { format = format }), write({ "one", "two" }, { format = format })
      local readers = {}
      repeat -- until one no longer fits in memory
        readers[#readers + 1] = data.RecordReader(path)
      until readers[#readers].file
      local small, large = readers[1], readers[#readers]
      write({ "three" }, { append = true })
      assert.same({ "one", "two" }, data.Loader(large, { batch_size = 2, workers = 1 }):iter()())
      for content, cause in pairs({ [other] = "has changed record 2", [whole:sub(1, -3)] = "truncated" }) do
        shell.write(path, whole)
        large = data.RecordReader(path)
        shell.write(path, content)
        assert.equal("two", small:get(2))
        expect.error(function()
          large:get(2)
        end, path, cause)
      end
      readers, small, large = nil, nil, nil -- luacheck: no unused
      collectgarbage()
    end)
  end

  it("need few descriptors, however many are dropped or kept", function()
    write({ "one" })
    local script = ([[
      local data, path, kept = require("tycho").data, %q, {}
      collectgarbage("stop")
      for _ = 1, 200 do data.RecordWriter(path, { append = true }):write("two") end
      for i = 1, 1300 do kept[i] = data.RecordReader(path) end
      print(kept[1300]:size(), kept[1300]:get(201), io.open(path) ~= nil)]]):format(path)
    assert.equal("201\ttwo\ttrue\n", (shell.run("ulimit -n 64; luajit -e " .. shell.quote(script))))
  end)

  it("of JSON Lines give a value for each line that is not blank", function()
    shell.write(path, '\239\187\191{"a": [1, null, "é"], "b": null}\r\n \r\n{"a": 2}\n{"a":\n\n')
    local set = data.JsonLinesDataset(path)
    assert.same({ 3, { a = { 1, false, "é" } }, { a = 2 } }, { set:size(), set:get(1), set:get(2) })
    assert.same({ 2 }, data.Loader(set:subset({ 2 }), { workers = 1 }):iter()().a:totable())
    expect.error(function()
      set:get(3)
    end, path, "line 4", "JSON")
  end)

  it("are not confused with other files", function()
    ty.save(path, ty.ones(3))
    expect.error(read, path, "neither a record file nor UTF-8 text")
    shell.run("truncate -s 3G " .. path) -- a size that string functions would take for a negative one
    expect.error(read, path, "neither a record file nor UTF-8 text")
    damage(write({ "one" }), 9)
    expect.error(read, path, "upgrade Tycho")
    shell.write(path, write({}):sub(1, 5))
    expect.error(read, path, "truncated")
    write({ "one" })
    expect.error(function()
      write({ "two" }, { append = true, format = "text" })
    end, path, "binary")
  end)
end)
