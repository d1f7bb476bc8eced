local environment = require("spec.models.environment")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

local download = ty.hub.download
local COMMIT = ("c0ffee"):rep(6) .. "0123"

if not pcall(require, "socket") then
  return pending("ty.hub: no LuaSocket to serve the downloads")
end
local socket = require("socket")

describe("ty.hub", function()
  local folder, set = shell.folder(), environment()
  local home, log, lines = folder .. "/home", folder .. "/log", {}
  for i = 1, 20000 do
    lines[i] = ("%09d\n"):format(i)
  end
  local content = table.concat(lines)
  local server, port

  setup(function()
    local served = shell.write(folder .. "/served", content)
    server = assert(io.popen(("luajit spec/models/hub_server.lua %s %s"):format(served, log)))
    port = server:read("*n")
  end)

  teardown(function()
    assert(socket.connect("127.0.0.1", port)):send("GET /stop HTTP/1.1\r\n\r\n")
    server:close()
  end)

  before_each(function()
    shell.run("rm -rf " .. shell.quote(home))
    shell.write(log, "")
    set({ HF_HOME = home, HF_ENDPOINT = "http://127.0.0.1:" .. port, no_proxy = "127.0.0.1" })
    set({ HF_HUB_CACHE = false, HF_TOKEN = false, HF_TOKEN_PATH = false, HF_HUB_OFFLINE = false })
  end)

  local function lose_network()
    local closed = assert(socket.tcp4()) -- bound, so that the port stays ours, but not listening
    assert(closed:bind("127.0.0.1", 0))
    set({ HF_ENDPOINT = "http://127.0.0.1:" .. select(2, closed:getsockname()) })
    finally(function()
      closed:close()
    end)
  end

  local function fails(name, filename, ...)
    expect.error(function()
      download(name, filename, { retries = 0 })
    end, ...)
  end

  it("lays files out as the standard cache does, and downloads them once", function()
    local path, shelf = download("test/plain", "sub/a b.txt"), home .. "/hub/models--test--plain"
    assert.equal(("%s/snapshots/%s/sub/a b.txt"):format(shelf, COMMIT), path)
    assert.equal(content, shell.read(path))
    assert.equal(COMMIT, shell.read(shelf .. "/refs/main"))
    assert.matches("^%.%./%.%./%.%./blobs/%x+\n$", (shell.run("readlink " .. shell.quote(path))))
    assert.equal(path, download("test/plain", "sub/a b.txt"))
    assert.equal(path, download("test/plain", "sub/a b.txt", { revision = COMMIT }))
    assert.equal("hub HEAD - -\nhub GET - -\nhub HEAD - -\n", shell.read(log))
  end)

  it("keeps the token from the store that it is redirected to", function()
    set({ HF_TOKEN = "secret" })
    assert.equal(content, shell.read(download("test/large", "a")))
    assert.equal("hub HEAD - Bearer secret\nhub GET - Bearer secret\nstore GET - -\n", shell.read(log))
  end)

  it("reads the token from the file that HF_TOKEN_PATH names", function()
    set({ HF_TOKEN_PATH = shell.write(folder .. "/token", "secret\r\n") })
    download("test/plain", "a")
    assert.matches("^hub HEAD %- Bearer secret\n", shell.read(log))
  end)

  it("takes the token along when a model was renamed", function()
    set({ HF_TOKEN = "secret" })
    assert.equal(content, shell.read(download("test/renamed", "a")))
    assert.is_nil(shell.read(log):find("- -\n", 1, true))
  end)

  it("downloads a file once when several processes want it together", function()
    local fetch = [[luajit -e 'print(require("tycho").hub.download("test/large", "a"))']]
    local paths = shell.run(("%s & %s & %s; wait"):format(fetch, fetch, fetch))
    assert.equal((download("test/large", "a") .. "\n"):rep(3), paths)
    assert.equal(1, select(2, shell.read(log):gsub("store GET", "")))
  end)

  it("resumes a cut download", function()
    assert.equal(content, shell.read(download("test/cut", "a")))
    assert.matches("hub GET bytes=50000- ", shell.read(log), 1, true)
  end)

  for name, title in pairs({
    ["no-ranges"] = "cannot resume",
    busy = "is busy at first",
    ["cut-then-busy"] = "is busy when the download resumes",
    compressing = "compresses unless it is told not to",
  }) do
    it("gets the file from a server that " .. title, function()
      assert.equal(content, shell.read(download("test/" .. name, "a")))
    end)
  end

  it("reports a download that stays cut, and goes on with it later", function()
    for _, bytes in ipairs({ 50000, 100000, 150000 }) do
      fails("test/always-cut", "a", ("cut after %d of 200000 bytes"):format(bytes), "try again")
    end
    assert.equal(content, shell.read(download("test/always-cut", "a")))
  end)

  it("discards what does not match its hash", function()
    fails("test/corrupt", "a", "size and hash")
    assert.equal("", (shell.run("find " .. shell.quote(home) .. "/hub/models* -type f -o -type l")))
  end)

  it("says what to do about an unknown model or file", function()
    fails("test/unknown", "a", "test/unknown", "check the spelling", "HF_TOKEN")
    fails("test/plain", "absent", "no such file")
    assert.is_nil(download("test/plain", "absent", { optional = true }))
  end)

  it("uses the cache without a network, and otherwise says what to do", function()
    local path = download("test/plain", "a")
    lose_network()
    assert.equal(path, download("test/plain", "a"))
    fails("test/plain", "b", "check the network", "local folder")
    assert.is_nil(download("test/plain", "b", { optional = true }))
  end)

  it("makes no request when offline", function()
    local path = download("test/plain", "a")
    shell.write(log, "")
    set({ HF_HUB_OFFLINE = "1" })
    assert.equal(path, download("test/plain", "a"))
    fails("test/plain", "b", "unset HF_HUB_OFFLINE")
    assert.equal("", shell.read(log))
  end)

  it("lets no name from the user or the server leave the cache", function()
    for _, filename in ipairs({ "../a", "/a", "a/../../b", "", "a\0b" }) do
      fails("test/plain", filename, "filename must be a relative path")
    end
    for _, name in ipairs({ "../absent", "a/b/c", "a--b", "a/b?c" }) do
      fails(name, "a", "a folder that exists, or a model")
    end
    expect.error(function()
      download("test/plain", "a", { revision = "../../x" })
    end, "revision must be")
    fails("test/bad-hash", "a", "HF_ENDPOINT")
    fails("test/bad-commit", "a", "HF_ENDPOINT")
    assert.equal(1, select(2, shell.run("test -e " .. shell.quote(home))))
  end)

  it("refuses endless redirects, and those to files", function()
    fails("test/loop", "a", "redirects more than")
    fails("test/to-file", "a", "unsafe redirect")
  end)

  it("takes a folder in place of a name", function()
    shell.write(folder .. "/config.json", '\239\187\191{"width": 3, "depth": null}')
    assert.same({ width = 3 }, ty.hub.read_json(folder, "config.json"))
    fails(folder, "absent", "has no absent")
    assert.equal("", shell.read(log))
  end)
end)
