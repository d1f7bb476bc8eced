-- The libraries that are opened on first use, as the source names them. NVIDIA's are in spec/cuda/discovery_spec.lua.
local shell = require("spec.support.shell")

-- Every Linux has libc, and the core is linked to zlib.
local files = {}
for file in
  shell
    .run([[grep -rhoE --exclude=*.cmake '"lib[a-z0-9-]+\.so\.[0-9.]+"' core/cpu core/io core/text lua]])
    :gmatch('"(.-)"')
do
  files[file] = not file:find("^lib[cz]%.") and not file:find("gnutls") or nil
end

describe("a library that is opened on first use", function()
  it("is installed by tool/run, and is in the rock's notes and in the bundle or the Docker files", function()
    local packages, rock = shell.read("tool/packages.txt"), shell.read("rocks/tycho-scm-1.rockspec")
    local bundled = shell.read("tool/bundle"):match("loaded_libraries='^lib%((.-)%)")
    assert.is_true(files["libzmq.so.5"])
    for file in pairs(files) do
      local name = file:match("^lib(.-)%.so")
      local package = name == "crypto" and "libssl" or "lib" .. name
      assert.matches(" " .. package, packages, 1, true)
      assert.matches("lib" .. name, rock, 1, true)
      for _, image in
        ipairs(("|" .. bundled .. "|"):find("|" .. name .. "|", 1, true) and {} or { "cpu", "cuda" })
      do
        assert.matches(" " .. package, shell.read("tool/docker/run-" .. image .. ".Dockerfile"), 1, true)
      end
    end
  end)

  describe("and is missing", function()
    local folder = shell.folder()
    for file in pairs(files) do
      shell.write(folder .. "/" .. file, "") -- the loader stops at the first file of the name
    end
    for _, file in ipairs({ "libcurl-gnutls.so.4", "libedit.so", "libcairo.so" }) do
      shell.write(folder .. "/" .. file, "")
    end
    local function without_them(arguments)
      return shell.run(("LD_LIBRARY_PATH=%s luajit %s"):format(shell.quote(folder), arguments))
    end
    -- A bundle's own libraries come before LD_LIBRARY_PATH.
    local when_hidden = package.cpath:find("/runtime/lua/", 1, true) and pending or it

    when_hidden("has a line with its remedy in `tycho doctor`, which finds no fault", function()
      local output, status = without_them("lua/bin/tycho doctor")
      assert.equal(0, status, output)
      for line in output:gmatch("\nmissing[^\n]*") do
        assert.is_truthy(line:lower():find("install") or line:find("build"), line)
      end
      for name in ("cairo curl edit mpg123 pcre2 sndfile soxr ssl utf8proc webpdemux zmq"):gmatch("%S+") do
        assert.matches("\nmissing[^\n]*install[^\n]*lib" .. name, output)
      end
    end)

    when_hidden("costs only its own feature, whose error has the remedy", function()
      local script = shell.write(
        folder .. "/uses.lua",
        [[
        local ty, folder = require("tycho"), ...
        local model = ty.nn.Sequential(ty.nn.Conv2d(4, 4, 3, { groups = 2 }), ty.nn.Flatten(), ty.nn.Linear(16, 2))
        model(ty.randn(2, 4, 4, 4)):sum():backward()
        ty.save(folder .. "/model.safetensors", model:state_dict())
        for _, use in ipairs({
          function() ty.image.encode(ty.zeros(3, 2, 2), "webp") end,
          function() ty.audio.save(folder .. "/a.flac", ty.zeros(1, 100), 8000) end,
          function() ty.audio.resample(ty.zeros(1, 100), 8000, 16000) end,
          function() require("tycho.nn.lora.regex") end,
          function() require("tycho.hub.http") end,
          function() require("tycho.notebook.zmq") end,
          function() require("tycho.notebook.wire") end,
        }) do
          print((select(2, pcall(use))))
        end]]
      )
      local output, status = without_them(shell.quote(script) .. " " .. shell.quote(folder))
      assert.equal(0, status, output)
      for name in ("webpdemux sndfile soxr pcre2 curl zmq ssl"):gmatch("%S+") do
        assert.matches("need[^\n]*lib" .. name, output)
      end
    end)
  end)
end)
