local expect = require("spec.support.expect")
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
