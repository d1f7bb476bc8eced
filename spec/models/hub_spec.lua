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
    set({ HUGGINGFACE_HUB_CACHE = false, HUGGING_FACE_HUB_TOKEN = false, TRANSFORMERS_OFFLINE = false })
    set({ HF_HUB_DISABLE_IMPLICIT_TOKEN = false, HF_HUB_DISABLE_SYMLINKS = false })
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
    assert.is_nil(download("test/plain", "b", { optional = true, retries = 0 }))
  end)

  for _, variable in ipairs({ "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE" }) do
    it("makes no request under " .. variable, function()
      local path = download("test/plain", "a")
      shell.write(log, "")
      set({ [variable] = "1" })
      assert.equal(path, download("test/plain", "a"))
      fails("test/plain", "b", "unset " .. variable)
      assert.equal("", shell.read(log))
    end)
  end

  it("sends the stored token only where that is allowed", function()
    local function sent(token)
      shell.write(log, "")
      download("test/plain", "a", { token = token })
      return shell.read(log):match("Bearer (%S+)") or "none"
    end
    set({ HUGGING_FACE_HUB_TOKEN = "stored" })
    assert.same({ "stored", "none" }, { sent(nil), sent(false) })
    set({ HF_HUB_DISABLE_IMPLICIT_TOKEN = "1" })
    assert.same({ "none", "stored", "given" }, { sent(nil), sent(true), sent("given") })
    fails("test/plain", "status-401-GatedRepo", "accept its terms", "unset HF_HUB_DISABLE_IMPLICIT_TOKEN")
  end)

  it("finds the cache by its older variable, and expands variables in it", function()
    set({ HUGGINGFACE_HUB_CACHE = "${HF_HOME}/older" })
    assert.equal(1, download("test/plain", "a"):find(home .. "/older/models--", 1, true))
    set({ HF_HUB_CACHE = "$HF_HOME/newer" })
    assert.equal(1, download("test/plain", "a"):find(home .. "/newer/models--", 1, true))
  end)

  it("keeps a cache without links, and does not download its files again", function()
    set({ HF_HUB_DISABLE_SYMLINKS = "1" })
    local path = download("test/plain", "a")
    assert.equal("", (shell.run("cd " .. shell.quote(home) .. " && rm hub/*/blobs/* && find . -type l")))
    assert.equal(content, shell.read(download("test/plain", "a")))
    assert.equal(1, select(2, shell.read(log):gsub("GET", "")))
    shell.write(path, "cut")
    assert.equal(content, shell.read(download("test/plain", "a")))
  end)

  it("waits as long as the server asks, within reason", function()
    local cache, waits = require("tycho.hub.cache"), {}
    local pause, warning = cache.pause, ty.logging.warning
    finally(function()
      cache.pause, ty.logging.warning = pause, warning
    end)
    ty.logging.warning = function() end
    cache.pause = function(seconds)
      waits[#waits + 1] = seconds
    end
    for _, name in ipairs({ "retry-seconds", "retry-date", "rate-limit" }) do
      assert.equal(content, shell.read(download("test/" .. name, "a")))
    end
    expect.error(function()
      download("test/retry-tomorrow", "a")
    end, "HTTP 429", "try again in 86400 s")
    assert.same({ 7, 7, 7, 7, 7, 7 }, waits)
  end)

  it("takes no other refusal for a missing file", function()
    download("test/plain", "a")
    for _, refusal in ipairs({ "503", "500", "429", "401", "403", "404-RevisionNotFound", "404-RepoNotFound" }) do
      expect.error(function()
        download("test/plain", "status-" .. refusal, { optional = true, retries = 0 })
      end, "cannot get status-" .. refusal)
    end
  end)

  local function open(name, options)
    shell.write(log, "")
    local found = ty.hub.snapshot(function()
      return { download(name, "a"), download(name, "b"), download(name, "absent", { optional = true }) }
    end, options)
    assert.equal(2, #found)
    return select(2, shell.read(log):gsub("\n", ""))
  end

  for _, name in ipairs({ "test/plain", "test/mirror" }) do
    it("opens the cached " .. name .. " with one request or none", function()
      assert.same({ 4, 1, 0 }, { open(name), open(name), open(name, { refresh = false }) })
    end)
  end

  it("opens a cached model with one request when the hub is down", function()
    assert.same({ 4, 1 }, { open("test/goes-down"), open("test/goes-down") })
  end)

  it("follows a branch that has moved, but not in the middle of a snapshot", function()
    open("test/plain")
    local older = ("01d"):rep(13) .. "0"
    local script = "cd %s/hub/models--test--plain && mv snapshots/* snapshots/%s && printf %s >refs/main"
    shell.run(script:format(shell.quote(home), older, older))
    assert.is_false(pcall(ty.hub.snapshot, error, { refresh = false }))
    ty.hub.snapshot(function()
      assert.matches(older, download("test/plain", "a"))
      assert.matches(older, download("test/plain", "c"))
    end, { refresh = false })
    assert.equal(2, open("test/plain"))
    assert.equal(COMMIT, shell.read(home .. "/hub/models--test--plain/refs/main"))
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
