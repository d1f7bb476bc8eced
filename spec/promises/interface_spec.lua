local annotation = require("tycho.help.annotation")
local ffi = require("ffi")
local promises = require("tool.lib.promises")
local shell = require("spec.support.shell")

describe("the public interface", function()
  local promised = annotation.lines(promises.path)

  it("keeps every promised Lua name, option, C declaration, flag and variable", function()
    if not io.open("core/include/tycho/tycho.h") or not io.open("core/dispatch/table.c") then
      pending("the public interface: this is not a checkout")
    end
    assert.is_true(#promised > 1000)
    assert.same({}, promises.broken(promised, promises.current()))
  end)

  it("exports every promised C function", function()
    require("tycho")
    local core, count = ffi.load(shell.read("/proc/self/maps"):match("/[^\n]*/libtycho%.so[^\n]*")), 0
    for _, line in ipairs(promised) do
      local name = not line:find("^c static")
        and not line:find("^c typedef")
        and line:match("^c .-(ty_[%w_]+)%(")
      if name then
        ffi.cdef(('void promised_%s(void) asm("%s");'):format(name, name))
        count = count + (core["promised_" .. name] and 1)
      end
    end
    assert.is_true(count > 15)
  end)

  it("exports nothing else, but what the Lua module uses, under a private version", function()
    require("tycho")
    local maps = shell.read("/proc/self/maps")
    local function symbols(option, file)
      return shell.run(("nm -D --with-symbol-versions %s %s"):format(option, shell.quote(maps:match(file))))
    end
    local exported, status = symbols("--defined-only", "/[^\n]*/libtycho%.so[^\n]*")
    if status == 127 then
      pending("exports: nm is not installed")
    end
    local used = symbols("--undefined-only", "/[^\n]*/tycho/native%.so")
    local headers, public = shell.run("cat core/include/tycho/*.h"), 0
    for kind, name, version in exported:gmatch("(%a) ([%w_.]+)@*([%w_.]*)\n") do
      if version == "TYCHO_0" and kind ~= "A" then
        assert(headers:find(name .. "(", 1, true), name .. " is in no public header")
        public = public + 1
      elseif kind ~= "A" then
        assert.equal("TYCHO_PRIVATE_" .. require("tycho").version, version, name)
        assert(used:find(" " .. name .. "@", 1, true), name .. " is not used")
      end
    end
    assert.is_true(public > 15)
  end)

  it("may grow, but not lose, rename, reorder or re-default a parameter", function()
    local old = { "lua f(x, sizes = { 1, 2 }, { eps? })" }
    local function keeps(line)
      return #promises.broken(old, { [line] = true }) == 0
    end
    assert.is_true(keeps("lua f(x, sizes = { 1, 2 }, dim?, { bias = true, eps? })"))
    assert.is_true(keeps("lua f(x, sizes = { 1, 2 }, eps?)"))
    for _, line in ipairs({
      "lua g(x, sizes = { 1, 2 }, { eps? })",
      "lua f(x, sizes = { 1, 2 })",
      "lua f(x, sizes = { 1, 3 }, { eps? })",
      "lua f(x, { sizes = { 1, 2 }, eps? })",
      "lua f(x, dim?, sizes = { 1, 2 }, { eps? })",
      "lua f(x, sizes = { 1, 2 }, { eps?, needed })",
    }) do
      assert.is_false(keeps(line), line)
    end
  end)
end)
