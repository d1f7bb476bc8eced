-- The emulator's libraries stand in for installations of every kind.
local gpu_process = require("spec.support.gpu_process")
local shell = require("spec.support.shell")

local attempt = gpu_process.lua([[
  print(pcall(function() return ty.full({ 8 }, 3, { device = "cuda" }):sum():item() end))
  print(ty.best_device(), ty.ones(2):sum():item())]])

describe("finding CUDA", function()
  local root, count = shell.folder(), 0
  local driver

  -- A new folder under `place` that holds the emulator's `library` under each of the names.
  local function folder_with(place, library, ...)
    count = count + 1
    local prefix = ("%s/[prefix] %d"):format(root, count)
    shell.run("mkdir -p " .. shell.quote(prefix .. place))
    for _, name in ipairs({ ... }) do
      shell.write(("%s%s/%s"):format(prefix, place, name), shell.read("build/emulator/" .. library))
    end
    return prefix .. place, prefix
  end

  local function nvrtc_in(place, ...)
    return folder_with(place, "libnvrtc.so.13", ...)
  end

  local function run(settings, folder)
    local path = shell.quote(driver .. ":" .. (folder or ""))
    local output, status = shell.run(
      ("tool/emulate env TYCHO_LOG=info TYCHO_CACHE=%s/cache%d TYCHO_CUDA_PATH=%s %s%s"):format(
        root,
        count,
        path,
        settings,
        attempt
      )
    )
    assert.equal(0, status, output)
    count = count + 1
    return output
  end

  local function assert_uses(path, output)
    assert.matches("true\t24\n", output)
    assert.matches("from " .. path .. "\n", output, 1, true)
  end

  setup(function()
    assert.same({ "", 0 }, { shell.run("tool/emulate true") })
    driver = folder_with("", "libcuda.so.1", "libcuda.so.1")
  end)

  it("takes the newest libraries that the driver can run", function()
    local both = nvrtc_in("", "libnvrtc.so.12", "libnvrtc.so.13")
    assert_uses(both .. "/libnvrtc.so.13", run("TYCHO_EMULATOR_DRIVER=13000", both))
    assert_uses(both .. "/libnvrtc.so.12", run("TYCHO_EMULATOR_DRIVER=12040", both))
  end)

  it("takes CUDA 12 under a newer driver", function()
    local older = nvrtc_in("", "libnvrtc.so.12")
    assert_uses(older .. "/libnvrtc.so.12", run("TYCHO_EMULATOR_DRIVER=13000", older))
  end)

  it("looks in the wheels of a Python environment", function()
    for _, wheel in ipairs({ { "cu13", "libnvrtc.so.13" }, { "cuda_nvrtc", "libnvrtc.so.12" } }) do
      local folder, prefix = nvrtc_in("/lib/python3.12/site-packages/nvidia/" .. wheel[1] .. "/lib", wheel[2])
      assert_uses(folder .. "/" .. wheel[2], run("VIRTUAL_ENV=" .. shell.quote(prefix)))
    end
  end)

  it("passes over a file that is damaged or is another library", function()
    local damaged = nvrtc_in("", "libnvrtc.so.13")
    shell.write(damaged .. "/libnvrtc.so.13", "not a library")
    local other = folder_with("", "libcudnn.so.9", "libnvrtc.so.13")
    local sound = nvrtc_in("", "libnvrtc.so.13")
    assert_uses(sound .. "/libnvrtc.so.13", run("", table.concat({ damaged, other, sound }, ":")))
  end)

  it("says what it wanted, what it found and where it looked", function()
    local newer = nvrtc_in("", "libnvrtc.so.13", "libnvrtc.so.11")
    local output = run("TYCHO_EMULATOR_DRIVER=12040", newer)
    if output:find("true\t24") then
      return pending("this machine has NVRTC 12, which cannot be hidden")
    end
    assert.matches("cannot load NVRTC: wanted libnvrtc.so.13 or libnvrtc.so.12", output, 1, true)
    assert.matches(newer .. "/libnvrtc.so.13 needs a driver for CUDA 13", output, 1, true)
    assert.matches(newer .. "/libnvrtc.so.11 is another major version", output, 1, true)
    assert.matches("pip install.*TYCHO_CUDA_PATH. Looked in .*\ncpu\t2\n$", output)
  end)

  it("runs on a driver and a GPU that are newer than any it knows", function()
    local folder = nvrtc_in("", "libnvrtc.so.13")
    assert_uses(
      folder .. "/libnvrtc.so.13",
      run("TYCHO_EMULATOR_DRIVER=15000 TYCHO_EMULATOR_CAPABILITY=15", folder)
    )
  end)

  it("names cuDNN when it is absent or of another major version, and goes on", function()
    if os.getenv("TYCHO_SANITIZE") then
      return pending("hiding cuDNN: a sanitizer must be loaded first")
    end
    local hider = shell.write(
      root .. "/hider.c",
      [[
      #include <dlfcn.h>
      #include <string.h>
      void *dlopen(const char *path, int mode) {
        void *(*next)(const char *, int) = (void *(*)(const char *, int))dlsym(RTLD_NEXT, "dlopen");
        return next(path && strstr(path, "libcudnn.so.9") ? "libcudnn-hidden.so" : path, mode);
      }]]
    )
    assert.same({ "", 0 }, { shell.run(("cc -D_GNU_SOURCE -shared -fPIC %s -o %s.so"):format(hider, hider)) })
    local older = folder_with("", "libcudnn.so.9", "libcudnn.so.8")
    local output = shell.run(
      ("tool/emulate env LD_PRELOAD=%s.so TYCHO_CUDA_PATH=%s"):format(
        hider,
        shell.quote("build/emulator:" .. older)
      )
        .. gpu_process.lua([[
          local x = ty.ones(1, 64, 4, 4)
          print(pcall(ty.nn.functional.conv2d, x:to("cuda"), x:to("cuda")))
          print(ty.nn.functional.conv2d(x, x):item())]])
    )
    assert.matches("cannot load cuDNN: wanted libcudnn.so.9", output, 1, true)
    assert.matches(older .. "/libcudnn.so.8 is another major version", output, 1, true)
    assert.matches("pip install.*Looked in .*\n1024\n$", output)
  end)

  it("passes over a cuDNN or NCCL that was built for a newer CUDA than the driver's", function()
    local marks = {
      ["libcudnn.so.9"] = "unsigned long cudnnGetCudartVersion(void) { return %d000; }",
      ["libnccl.so.2"] = 'const char banner[] = "NCCL version 2.28.9+cuda%d.0";',
    }
    local function built_for(cuda)
      local folder = nvrtc_in("", "libnvrtc.so.12")
      shell.write(folder .. "/libcublasLt.so.12", shell.read("build/emulator/libcublasLt.so.13"))
      for name, mark in pairs(marks) do
        local command = "cc -D_GNU_SOURCE -shared -fPIC -Icore -Icore/include spec/support/emulator/%s.c %s -o %s"
          .. " build/emulator/libcuda.so.1 -Wl,-rpath,$PWD/build/emulator"
        local source = shell.write(root .. "/mark.c", mark:format(cuda))
        assert.same(
          { "", 0 },
          { shell.run(command:format(name, source, shell.quote(folder .. "/" .. name))) }
        )
      end
      return folder
    end
    local newer, older = built_for(13), built_for(12)
    local path = shell.quote(table.concat({ driver, newer, older }, ":"))
    for version, folder in pairs({ [12040] = older, [13000] = newer }) do
      local command = "tool/emulate env TYCHO_EMULATOR_DRIVER=%d TYCHO_CUDA_PATH=%s tool/run doctor"
      local output = shell.run(command:format(version, path))
      for name in pairs(marks) do
        assert.matches(", " .. folder .. "/" .. name .. "\n", output, 1, true)
      end
    end
  end)

  it("asks for an older cuDNN when it has dropped the GPU", function()
    local output = shell.run("tool/emulate env TYCHO_EMULATOR_CAPABILITY=7" .. gpu_process.lua([[
      local x = ty.empty({ 1, 64, 1, 1 }, { device = "cuda" })
      print(pcall(ty.nn.functional.conv2d, x, x))]]))
    assert.matches("is cuDNN 9.19, and 9.11 dropped .* 'nvidia%-cudnn%-cu12<9.11'", output)
  end)

  it("asks for CUDA 12 when the compiler has dropped the GPU", function()
    local output = run("TYCHO_EMULATOR_CAPABILITY=7", (nvrtc_in("", "libnvrtc.so.13")))
    assert.matches(
      "libnvrtc.so.13 is too new for a GPU of compute capability 7.0; install .* CUDA 12",
      output
    )
  end)

  it("leaves the CPU usable when there is no GPU, or it is too old", function()
    local folder = nvrtc_in("", "libnvrtc.so.13")
    assert.matches("sees no GPU\ncpu\t2\n", run("TYCHO_EMULATOR_GPUS=0", folder))
    assert.matches(
      "compute capability 6.0, and Tycho needs 7.0.*\ncpu\t2\n",
      run("TYCHO_EMULATOR_CAPABILITY=6", folder)
    )
  end)
end)
