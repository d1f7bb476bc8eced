local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local native = require("tycho.native")
local output = require("tycho.files.output")
local safetensors = require("tycho.files.safetensors")
local saved = require("spec.files.saved_value")
local shell = require("spec.support.shell")
local ty = require("tycho")

local function plain(value)
  if ty.is_tensor(value) then
    return { value.dtype, value.shape, value:totable() }
  elseif type(value) ~= "table" then
    return type(value) == "cdata" and tostring(value) or value
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = plain(item)
  end
  return copy
end

describe("ty.save and ty.load", function()
  local folder = shell.folder()
  local path = folder .. "/file.safetensors"
  local function refuses(content, ...)
    os.remove(path)
    shell.write(path, content)
    expect.error(function()
      ty.load(path)
    end, path, ...)
  end
  local function with_header(header, content)
    return output.unsigned(#header, 8) .. header .. (content or "")
  end

  it("keep nested tables exactly", function()
    for _, value in ipairs({
      saved.value(),
      ty.ones(2, 0),
      "text",
      0.1,
      {},
      { a = { b = ty.ones(1) }, ["a.b"] = ty.zeros(1) },
    }) do
      ty.save(path, value)
      assert.same(plain(value), plain(ty.load(path)))
    end
    ty.save(path, { 0 / 0, -1 / math.huge, false })
    local got = ty.load(path)
    assert.same({ true, -math.huge, false }, { got[1] ~= got[1], 1 / got[2], got[3] })
  end)

  it("open the files of every earlier version", function()
    assert.same(plain(saved.value()), plain(ty.load("spec/files/saved/nested-1.safetensors")))
    assert.same(plain(saved.value()), plain(ty.load("spec/files/saved/nested-2.safetensors")))
    assert.same({ 1, 2 }, ty.load("spec/files/saved/flat-1.safetensors").weight:totable())
    local records = ty.data.RecordReader("spec/files/saved/records-1.rec")
    assert.same({ "bytes\0", plain(saved.value()) }, { records:get(1), plain(records:get(2)) })
  end)

  it("tell the format from the content", function()
    ty.save(folder .. "/x.npy", ty.ones(1))
    os.rename(folder .. "/x.npy", path)
    assert.same({ 1 }, ty.load(path):totable())
  end)

  for _, ending in ipairs({ "safetensors", "npy", "npz" }) do
    it(
      "keep what was loaded from ." .. ending .. " when another program rewrites or shortens the file",
      function()
        local file = folder .. "/large." .. ending
        ty.save(file, ending == "npz" and { x = ty.ones(2 ^ 20) } or ty.ones(2 ^ 20))
        local x = ty.load(file)
        x = ending == "npz" and x.x or x
        shell.write(file, ("\0"):rep(2 ^ 22))
        assert.equal(2 ^ 20, x:sum():item())
        shell.write(file, "")
        assert.equal(2 ^ 20, x:sum():item())
      end
    )
  end

  it("map a file on request, which neither a write to a tensor nor a later save disturbs", function()
    ty.save(path, ty.ones(2 ^ 20))
    collectgarbage()
    local live = ty.memory_stats("cpu").live
    local first, second = ty.load(path, { mmap = true }), ty.load(path, { mmap = true })
    assert.is_true(ty.memory_stats("cpu").live - live < 2 ^ 10)
    first:zero_()
    assert.equal(2 ^ 20, ty.load(path):sum():item())
    ty.save(path, first)
    assert.same({ 2 ^ 20, 0 }, { second:sum():item(), ty.load(path):sum():item() })
  end)

  it("read and check tensors of odd sizes on several threads", function()
    local threads, tensors = ty.get_num_threads(), {}
    finally(function()
      ty.set_num_threads(threads)
    end)
    ty.set_num_threads(3)
    for _, bytes in ipairs({ 1, 4097, 2 ^ 17 + 1, 2 ^ 21 - 1, 2 ^ 21, 3 * 2 ^ 21 + 5 }) do
      tensors["x" .. bytes] = ty.randint(0, 255, { bytes }):to("uint8")
    end
    ty.save(path, tensors)
    for name, x in pairs(ty.load(path)) do
      assert.is_true(x:equal(tensors[name]), name)
    end
  end)

  it("hold only the tensors that are kept, and no descriptor", function()
    ty.save(path, { large = ty.ones(2 ^ 20), small = ty.ones(2 ^ 8) })
    collectgarbage()
    local live, descriptors = ty.memory_stats("cpu").live, #native.list_folder("/proc/self/fd")
    local small = ty.load(path).small
    assert.is_false(pcall(ty.load, "README.md"))
    assert.equal(descriptors, #native.list_folder("/proc/self/fd"))
    collectgarbage()
    assert.equal(4 * small:numel(), ty.memory_stats("cpu").live - live)
  end)

  it("never give other values than were saved, whichever bit is flipped", function()
    local value = { x = ty.tensor({ 1.5, 2 }), none = ty.ones(0), y = ty.tensor({ true }), step = 7 }
    ty.save(path, value)
    local whole = shell.read(path)
    for at = 1, #whole do
      local flipped = string.char(bit.bxor(whole:byte(at), 2 ^ (at % 8)))
      local ok, got = pcall(ty.load, shell.write(path, whole:sub(1, at - 1) .. flipped .. whole:sub(at + 1)))
      if ok then
        assert.same(plain(value), plain(got))
      end
    end
    refuses(whole:sub(1, -2) .. "\0", 'the checksum of tensor "y" is wrong')
  end)

  it("open a file whose tensors another program has changed, keeping the metadata", function()
    ty.save(path, { x = ty.ones(2) })
    local file = safetensors.open(path)
    safetensors.write(path, { x = ty.zeros(2) }, file.metadata)
    file:close()
    assert.same({ 0, 0 }, ty.load(path).x:totable())
  end)

  it("refuse a file that changes while it is read", function()
    safetensors.write(path, { x = ty.ones(2) })
    local file = safetensors.open(path)
    shell.write(path, shell.read(path) .. " ")
    expect.error(function()
      file:read("x")
    end, path, "another program changed it")
    shell.write(path, "")
    expect.error(function()
      file:read("x")
    end, path, "truncated")
  end)

  devices.each("single tensors", function(device)
    it("are written and read in chunks, to any device and dtype", function()
      local long = (ty.arange(0, 2 ^ 22 + 5, { device = device }) % 251):to("bfloat16")
      local lazy = { dtype = "int32", shape = { 1, 2 } }
      function lazy.make()
        return ty.tensor({ { 3, 4 } }, { dtype = "int32", device = device })
      end
      safetensors.write(path, { long = long, lazy = lazy, none = ty.ones(0, 2) }, { note = "é" })
      local file = safetensors.open(path)
      assert.same(
        { { "lazy", "none", "long" }, { format = "pt", note = "é" } },
        { file.names, file.metadata }
      )
      assert.same({ "bfloat16", long.shape }, { file.entries.long.dtype, file.entries.long.shape })
      assert.is_true(file:read("long", { device = device }):equal(long))
      assert.is_true(file:read("long", { device = device, dtype = "float32" }):equal(long:float()))
      assert.same({ { 3, 4 } }, file:read("lazy", { device = device }):totable())
      assert.same({ 0, 2 }, file:read("none", { device = device, dtype = "float16" }).shape)
      file:close()
    end)
  end)

  it("save a model at the size of its parameters, whatever it has computed", function()
    local model = ty.nn.Linear(100, 100)
    model(ty.randn(10000, 100)):sum():backward()
    ty.save(path, model:state_dict())
    assert.is_true(#shell.read(path) < 101 * 100 * 4 + 512)
    ty.save(path, ty.zeros(1000, 100)[1])
    assert.is_true(#shell.read(path) < 100 * 4 + 512)
  end)

  devices.each("tensors", function(device)
    it("load on the CPU, in a process without a GPU too, unless a device is named", function()
      ty.save(path, { x = ty.tensor({ { 1, 2 }, { 3, 4 } }, { device = device, requires_grad = true }):t() })
      local script = ("local x = require('tycho').load(%q).x print(x.device, x[1][2]:item())"):format(path)
      assert.equal("cpu\t3\n", (shell.run("CUDA_VISIBLE_DEVICES= luajit -e " .. shell.quote(script))))
      local x = ty.load(path, { device = device }).x
      assert.same({ device, false, { { 1, 3 }, { 2, 4 } } }, { x.device, x.requires_grad, x:totable() })
    end)
  end)

  it("say what cannot be saved, and where it is", function()
    local loop = {}
    loop.self = loop
    for _, case in ipairs({
      { { run = { hook = print } }, "run.hook" },
      { loop, "contains itself" },
      { { model = ty.nn.Linear(1, 1) }, "state_dict()" },
    }) do
      expect.error(function()
        ty.save(path, case[1])
      end, "save_spec.lua", case[2])
    end
    expect.error(function()
      ty.save(folder .. "/absent/x", 1)
    end, folder .. "/absent/x", "No such file")
  end)

  describe("leave the earlier file whole", function()
    local own = shell.folder()
    local target = own .. "/model.safetensors"
    before_each(function()
      ty.save(target, "earlier")
    end)
    after_each(function()
      assert.equal("earlier", ty.load(target))
    end)
    local script = ("local ty = require('tycho') print(pcall(ty.save, %q, ty.ones(1e6)))"):format(target)

    it("when the disk fills", function()
      local printed = shell.run("trap '' XFSZ; ulimit -f 8; luajit -e " .. shell.quote(script))
      assert.matches("^false.*cannot write .*model.safetensors", printed)
      assert.equal("model.safetensors\n", (shell.run("ls " .. own)))
    end)

    it("when the process is killed halfway", function()
      local _, status =
        shell.run("ulimit -c 0; ulimit -f 8; luajit -e " .. shell.quote(script) .. "; exit $?")
      assert.equal(128 + 25, status) -- SIGXFSZ, at the first byte past the limit
    end)
  end)

  it("keep a file's permissions, and a link to it", function()
    ty.save(path, 1)
    shell.run(("chmod 600 %s; ln -s %s %s/link"):format(path, path, folder))
    ty.save(folder .. "/link", 2)
    assert.same({ 2, "600\n" }, { ty.load(path), (shell.run("stat -c %a " .. path)) })
  end)

  it("call a file that is cut anywhere truncated", function()
    ty.save(path, { x = ty.ones(3), step = 1 })
    local whole = shell.read(path)
    for length = 1, #whole - 1 do
      refuses(whole:sub(1, length), "truncated")
    end
  end)

  it("name the cause for a file that is empty, foreign, too large or from the future", function()
    refuses("", "empty")
    refuses("<!DOCTYPE html><html>", "not a safetensors", "<!DOCTYPE")
    refuses("version https://git-lfs.github.com/spec/v1\n", "git lfs pull")
    refuses(output.unsigned(2e8, 8) .. "{}", "too large", "100 MB")
    refuses(with_header('{"__metadata__":{"tycho.version":"5"}}'), "upgrade Tycho")
    expect.error(function()
      ty.load(folder)
    end, folder, "a folder")
  end)

  it("refuse a header that does not fit its data", function()
    local entry = '"%s":{"dtype":"%s","shape":%s,"data_offsets":[0,%s]}'
    for cause, header in pairs({
      ["do not match"] = entry:format("x", "F32", "[2]", 4),
      ["truncated"] = entry:format("x", "F32", "[1e12]", "4e12"),
      ["too large"] = entry:format("x", "F32", "[0,1e15,1e15]", 0),
      ["size -1"] = entry:format("x", "F32", "[-1]", 4),
      ["F8_E4M3"] = entry:format("x", "F8_E4M3", "[4]", 4),
      ["overlaps"] = entry:format("x", "F32", "[1]", 4) .. "," .. entry:format("y", "F32", "[1]", 4),
      ["the limit is 8"] = entry:format("x", "F32", "[1,1,1,1,1,1,1,1,1]", 4),
      ["nested"] = '"x":' .. ("["):rep(1e5),
    }) do
      refuses(with_header("{" .. header .. "}", "\0\0\0\0"), cause)
    end
  end)
end)

describe("strings of bytes", function()
  local place = shell.folder()

  it("are what the files hold", function()
    local x = ty.range(1, 6):view(2, 3):t()
    for format, value in pairs({ safetensors = { x = x, step = 7 }, npy = x, npz = { x = x } }) do
      ty.save(place .. "/saved." .. format, value)
      local bytes = shell.read(place .. "/saved." .. format)
      assert.equal(bytes, ty.encode(value, format))
      local read = ty.decode(bytes)
      assert.same(x:totable(), (format == "npy" and read or read.x):totable())
    end
  end)

  it("are read in every format that files are", function()
    for _, path in ipairs({ "spec/fuzz/seeds/zipped.pt", "spec/files/saved/quantized-3.safetensors" }) do
      assert.equal(ty.encode(ty.load(path)), ty.encode(ty.decode(shell.read(path))))
    end
  end)

  it("are refused when damaged, or given as a path", function()
    local bytes = ty.encode(ty.ones(9))
    for message, call in pairs({
      ["ty.decode: truncated"] = { ty.decode, bytes:sub(1, -2) },
      empty = { ty.decode, "" },
      ["use decode"] = { ty.load, bytes },
    }) do
      expect.error(function()
        call[1](call[2])
      end, message)
    end
  end)
end)
