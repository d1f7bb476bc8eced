local gpu_process = require("spec.support.gpu_process")
local shell = require("spec.support.shell")

local work = gpu_process.lua([[print("sum " .. ty.full({ 8 }, 3, { device = "cuda" }):sum():item())]])
local kernels = 2

describe("the kernel cache", function()
  local root, count = shell.folder(), 0
  local cache

  before_each(function()
    count = count + 1
    cache = ("%s/a cache %d"):format(root, count)
  end)

  local function command(wrapper)
    return ("%sTYCHO_LOG=debug TYCHO_CACHE=%s %s%s"):format(
      gpu_process.prefix,
      shell.quote(cache),
      wrapper or "",
      work
    )
  end

  -- Returns how many kernels the run compiled, and what it printed.
  local function run()
    local output, status = shell.run(command())
    assert.equal(0, status, output)
    assert.matches("sum 24\n", output)
    return select(2, output:gsub("compiled ty_", "")), output
  end

  local function entries()
    local list = {}
    for path in shell.run("find " .. shell.quote(cache) .. " -type f"):gmatch("[^\n]+") do
      list[#list + 1] = path
    end
    return list
  end

  it("spares a second process both compiling and loading the compiler", function()
    assert.equal(kernels, (run()))
    local compiled, output = run()
    assert.equal(0, compiled)
    assert.not_matches("NVRTC", output)
  end)

  it("replaces entries that are empty, cut short, altered or another kernel's", function()
    run()
    local first, second = unpack(entries())
    local sound = shell.read(first)
    local altered = sound:sub(1, 59) .. string.char((sound:byte(60) + 1) % 256) .. sound:sub(61)
    for _, damage in ipairs({ { "", sound }, { altered, shell.read(second):sub(1, -9) } }) do
      shell.write(first, damage[1])
      shell.write(second, damage[2])
      assert.equal(kernels, (run()))
    end
    assert.equal(0, (run()))
  end)

  it("warns once when its folder cannot be written, and goes on", function()
    cache = shell.write(root .. "/a file", "") .. "/cache"
    local _, output = run()
    assert.equal(1, select(2, output:gsub("cannot write to " .. cache:gsub("%p", "%%%0"), "")))
    assert.matches("TYCHO_CACHE", output)
  end)

  it("keeps no part of an entry whose writer ran out of room or was killed", function()
    -- A write past this limit is cut short, as on a full disk.
    assert.matches("cannot write to.*sum 24", (shell.run(command("prlimit --fsize=100 "))))
    assert.same({}, entries())
    run()
    -- A writer that dies before its last step leaves a draft beside no entry.
    local entry = entries()[1]
    shell.write(entry .. ".a1B2c3", shell.read(entry):sub(1, 50))
    os.remove(entry)
    assert.equal(1, (run()))
  end)

  it("drops the entries unused the longest once it holds 1 GiB, and no other file", function()
    local function name(digit)
      return ("kernels/00000000-%s"):format(digit:rep(16))
    end
    local function leave(path, year) -- a file of holes, which takes no room
      local script = "mkdir -p %s/kernels && cd %s && truncate -s 300M %s && touch -d %d-01-01 %s"
      assert.same(
        { "", 0 },
        { shell.run(script:format(shell.quote(cache), shell.quote(cache), path, year, path)) }
      )
    end
    local function large_files()
      return (shell.run(("cd %s && find . -size +1M -printf '%%P\\n' | sort"):format(shell.quote(cache))))
    end
    leave("kernels/weights", 2000)
    leave(name("a") .. ".safetensors", 2000)
    leave(name("b"), 2004)
    leave(name("c") .. ".a1B2c3", 2001)
    leave(name("d"), 2002)
    local before = large_files()
    run()
    assert.equal(before, large_files())

    shell.run(("find %s -type f -size -1000k -delete"):format(shell.quote(cache)))
    leave(name("e"), 2003)
    run()
    local kept = { name("a") .. ".safetensors", name("b"), name("e"), "kernels/weights\n" }
    assert.equal(table.concat(kept, "\n"), large_files())
  end)

  it("keeps a choice of algorithm only if there was room to time it", function()
    local function choices_after(limit)
      local source = [[
        local x = ty.ones({ 1024, 256 }, { device = "cuda", dtype = "float64" })
        ty.set_memory_limit("cuda", %s)
        print(ty.compile(function()
          local y = x:cumsum(2) -- a trial needs a copy of it for each factor
          return y:narrow(2, 1, 8):t():matmul(y):sum():reshape(1):cumsum(1)
        end)():item())]]
      local prefix = "tool/emulate env TYCHO_CACHE=" .. shell.quote(cache)
      assert.equal(
        1024 * 36 * 128 * 257 .. "\n",
        (shell.run(prefix .. gpu_process.lua(source:format(limit))))
      )
      return select(2, table.concat(entries()):gsub("/cublaslt/", ""))
    end
    assert.equal(0, choices_after("5.5 * 2 ^ 20"))
    assert.equal(1, choices_after("nil"))
  end)

  it("serves several processes that start at once", function()
    local output = shell.run(("for i in 1 2 3 4; do %s & done; wait"):format(command()))
    assert.equal(4, select(2, output:gsub("sum 24\n", "")), output)
    assert.equal(kernels, #entries())
    assert.equal(0, (run()))
  end)
end)
