-- The manual's limits on files. Each refusal is made in a process with little memory and processor time.
local expect = require("spec.support.expect")
local native = require("tycho.native")
local output = require("tycho.files.output")
local shell = require("spec.support.shell")
local t7 = require("spec.files.t7_writer")
local ty = require("tycho")
local zip = require("tycho.files.zip")

local unsigned = output.unsigned

local function nested(depth)
  local value = { 1 }
  for _ = 2, depth do
    value = { value }
  end
  return value
end

describe("a file past a limit is refused cheaply:", function()
  local folder = shell.folder()
  local path = folder .. "/file"

  local function refused(call, cause)
    local script = ([[local ty = require("tycho"); ty.set_memory_limit("cpu", 2 ^ 26); local path = %q
      print(pcall(function() %s end)); print(io.open("/proc/self/status"):read("*a"))]]):format(
      path,
      call
    )
    local printed = shell.run("ulimit -t 20; luajit -e " .. shell.quote(script))
    assert.matches("^false[^\n]*" .. cause, printed)
    local most = os.getenv("TYCHO_SANITIZE") and math.huge or 200e3
    assert.is_true(tonumber(printed:match("VmHWM:%s*(%d+)")) < most, printed)
  end

  local function sparse(start, size)
    native.truncate_file(shell.write(path, start), size)
  end

  -- An archive whose one member is what gzip makes of a command's output, and claims to unpack to `size`.
  local function write_deflated(name, command, size)
    shell.run(("%s | gzip -n1 >%s"):format(command, shell.quote(path)))
    local packed = shell.read(path):sub(11, -9)
    local archive = table.concat(zip.pieces({ { name = name, pieces = { packed } } }))
    local entry = archive:match("^.*()PK\1\2")
    local sizes = entry + 46 + #name + 4
    archive = archive:sub(1, entry + 9)
      .. unsigned(8, 2)
      .. archive:sub(entry + 12, entry + 15)
      .. unsigned(0, 4)
      .. archive:sub(entry + 20, sizes - 1)
      .. unsigned(size, 8)
      .. archive:sub(sizes + 8)
    shell.write(path, archive)
  end

  it("the header of an .npy file", function()
    sparse("\147NUMPY\2\0" .. unsigned(2 ^ 30, 4), 2 ^ 31)
    refused("ty.load(path)", "file: its header is too large")
  end)

  it("the header of a safetensors file", function()
    sparse(unsigned(2 ^ 30, 8) .. "{", 2 ^ 31)
    refused("ty.load(path)", "file: its header is too large")
  end)

  it("a member that claims more than it can unpack to, or than there is memory for", function()
    write_deflated("x.npy", "echo", 2 ^ 40)
    refused("ty.load(path)", "cannot unpack to")
    write_deflated("x.npy", "head -c 20000000 /dev/zero", 8e7)
    refused("ty.load(path)", "memory")
  end)

  it("a pickle that unpacks to far more than its archive", function()
    write_deflated("archive/data.pkl", "head -c 20000000 /dev/zero | tr '\\0' N", 2e7)
    refused("ty.load(path)", "more than 100 times the file")
  end)

  it("an image's bytes", function()
    sparse("\137PNG", 2 ^ 30 + 1)
    refused("ty.image.load(path)", "file: too large")
  end)

  it("an image's pixels, but not those of a 200-megapixel camera", function()
    local png = ty.image.encode(ty.zeros(1, 2, 2), "png")
    local function claim(width, height)
      local header = "IHDR"
        .. unsigned(width, 4):reverse()
        .. unsigned(height, 4):reverse()
        .. png:sub(25, 29)
      shell.write(
        path,
        png:sub(1, 12) .. header .. unsigned(native.crc32(header), 4):reverse() .. png:sub(34)
      )
    end
    claim(2 ^ 14, 2 ^ 14 + 1)
    refused("ty.image.load(path)", "file: too large")
    claim(16320, 12240)
    refused("ty.image.load(path)", "memory")
  end)

  it("the scans of a progressive JPEG", function()
    local jpeg = ty.image.encode(ty.zeros(1, 8, 8), "jpeg")
    local start = jpeg:match("^(.-)\255\218"):gsub("\255\192", "\255\194")
    local scan = "\255\218\0\8\1\1\0\0\0\0" .. "\63" -- of the first coefficient alone, which is 0
    assert.same({ 1, 8, 8 }, ty.image.decode(start .. scan:rep(256) .. "\255\217").shape)
    shell.write(path, start .. scan:rep(257) .. "\255\217")
    refused("ty.image.load(path)", "more than 256 scans")
  end)

  it("a file larger than memory", function()
    local header = ('{"x":{"dtype":"U8","shape":[%.0f],"data_offsets":[0,%.0f]}}'):format(2 ^ 43, 2 ^ 43)
    if not pcall(sparse, unsigned(#header, 8) .. header, 8 + #header + 2 ^ 43) then
      return pending("the file system has no files of 8 TiB")
    end
    refused("ty.load(path)", "pass mmap = true")
  end)

  it("a record", function()
    local header = "\243R\138C" .. unsigned(0, 4) .. unsigned(2 ^ 30 + 1, 8) .. unsigned(0, 4)
    sparse("\137TYREC\r\n" .. unsigned(1, 8) .. header .. unsigned(native.crc32(header), 4), 2 ^ 31)
    refused("ty.data.RecordReader(path)", "record 1 is too large")
    refused("ty.data.RecordWriter(path):write(ty.ones(1):expand(2 ^ 28 + 1))", "at most 1 GiB")
  end)

  it("a row of a CSV file", function()
    shell.run(("head -c 70000000 /dev/zero | tr '\\0' x >%s"):format(shell.quote(path)))
    refused("ty.data.read_csv(path)", "the limit for a row is 64 MiB")
  end)

  it("the rows of a column of text", function()
    if not os.getenv("TYCHO_TEST_THOROUGH") then
      return pending("it takes a file of 200 MB; set TYCHO_TEST_THOROUGH")
    end
    shell.run(("yes x | head -n 100000002 >%s"):format(shell.quote(path)))
    refused("ty.data.read_csv(path)", "100000001 rows of text")
  end)

  it("nesting, one level past what works", function()
    ty.save(path, nested(100))
    assert.same(nested(100), ty.load(path))
    expect.error(function()
      ty.save(path, nested(101))
    end, "more than 100 deep")
    shell.write(path, t7.encode(nested(1999)))
    assert.is_table(ty.load(path, { device = "cpu" }))
    shell.write(path, t7.encode(nested(2000)))
    refused("ty.load(path)", "nest more than 2000")
  end)
end)
