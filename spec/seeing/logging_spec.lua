local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

describe("ty.logging", function()
  local folder = shell.folder()

  local function run(source)
    return (shell.lua("local ty = require('tycho'); local logging = ty.logging; " .. source))
  end

  it("writes from the threshold up, and formats only with arguments", function()
    local output = run([[
      logging.debug("hidden"); logging.info("100%"); logging.warning("%d of %.1f", 1, ty.tensor(2.5))
      logging.configure({ level = "error" }); logging.warning("hidden"); logging.error("last")]])
    assert.equal("main info: 100%\nmain warning: 1 of 2.5\nmain error: last\n", output)
  end)

  it("sends a channel to standard error, a file or both", function()
    local path = folder .. "/both.log"
    local output = run(([[
      logging.channel("both", { file = %q }):info("one")
      logging.channel("quiet", { file = %q, stderr = false, level = "debug" }):debug("two")
      logging.channel("both", { file = false }):info("three")]]):format(path, path))
    assert.equal("both info: one\nboth info: three\n", output)
    assert.matches("^%d%d%d%d%-%d%d%-%d%dT[%d:]+Z both info: one\n%S+ quiet debug: two\n$", shell.read(path))
  end)

  it("sends lines that the file cannot take to standard error, and says why once", function()
    local output = run([[
      local log = logging.channel("quiet", { file = "/dev/full", stderr = false })
      log:info("one"); log:info("two")]])
    assert.matches(
      "^tycho error: [^\n]*/dev/full: No space[^\n]*\nquiet info: one\nquiet info: two\n$",
      output
    )
  end)

  it("holds no descriptor for a channel", function()
    local script =
      "for i = 1, 100 do require('tycho').logging.channel('c' .. i, { file = %q, stderr = false }):info('x') end"
    assert.equal(
      "",
      (shell.run("ulimit -n 32; luajit -e " .. shell.quote(script:format(folder .. "/many.log"))))
    )
  end)

  it("carries the core's messages", function()
    local path = folder .. "/core.log"
    local output = run(([[
      logging.channel("tycho", { level = "debug", file = %q, stderr = false })
      require("ffi").cdef("int setenv(const char *, const char *, int);")
      require("ffi").C.setenv("TYCHO_CPU_ISA", "unheard_of", 1)
      ty.ones(64, 64):exp()]]):format(path))
    assert.equal("", output)
    assert.matches("tycho warning: .*unheard_of", shell.read(path))
  end)

  it("refuses bad settings and keeps the old ones", function()
    local log = ty.logging.channel("careful", { level = "error" })
    expect.error(function()
      log:configure({ level = "debug", file = folder .. "/absent/x.log" })
    end, "logging_spec.lua", "absent/x.log", "No such file")
    expect.error(function()
      log:configure({ level = "loud" })
    end, "loud", "warning")
    expect.error(function()
      log:error("%d", "many")
    end, "cannot format")
    assert.is_false(log:enabled("warning"))
  end)
end)

describe("ty.timer", function()
  it("stands still while stopped", function()
    local timer = ty.timer()
    local seconds = timer:stop()
    assert.is_true(seconds > 0)
    assert.equal(seconds, timer:elapsed())
    timer:start()
    assert.is_true(timer:reset() > seconds)
  end)

  it("writes durations in a fitting unit", function()
    local cases =
      { [2.5e-7] = "250 ns", [0.0125] = "12.5 ms", [0.99999] = "1 s", [59.7] = "1:00", [3725] = "1:02:05" }
    for seconds, wanted in pairs(cases) do
      assert.equal(wanted, ty.timer.format(seconds))
    end
  end)
end)

describe("ty.progress", function()
  local function lines_of(total, options, work)
    options.file = io.tmpfile()
    local bar = ty.progress(total, options)
    work(bar)
    bar:close()
    options.file:seek("set")
    return options.file:read("*a")
  end

  it("prints plain lines with rate and time left when there is no terminal", function()
    local output = lines_of(8, { label = "run\27[2J", unit = "rows", interval = 0 }, function(bar)
      bar:update(2, { loss = ty.tensor(0.25) })
    end)
    assert.matches("^run %[2J  25%% 2/8, [%d.e+]+ rows/s, [^\n]+ left, loss 0.25\n", output)
    assert.not_matches("[\r\27]", output)
  end)

  it("prints once for quick work, and copes with no total or an empty one", function()
    assert.matches(
      "^3, [^\n]*\n$",
      lines_of(nil, {}, function(bar)
        bar:update(3)
      end)
    )
    assert.matches("^100%% 0/0", lines_of(0, {}, type))
  end)
end)
