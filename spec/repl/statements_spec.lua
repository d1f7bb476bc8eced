local Scope = require("tycho.repl.scope")
local statements = require("tycho.repl.statements")

describe("a cell", function()
  it("returns its last expression, and otherwise means what it does in Lua", function()
    for source, wanted in pairs({
      ["1 + 1"] = { 2 },
      ["local a = 3\na * 2 -- doubled\n"] = { 6 },
      ["local a = 3; a, -a"] = { 3, -3 },
      ["local a = 3\nmath.max(a,\n4)"] = { 4 },
      ["local a = 3\n(a + 1) * 2"] = { 8 },
      ["local a = 3\n('%d'):format(a)"] = { "3" },
      ["local a = 3\n{ a }"] = { { 3 } },
      ["local a = 3\n\n-- a comment\n#{ a }"] = { 1 },
      ["  local a = 3\r\n  a\r\n"] = { 3 },
      ["local a = 3\n- 1"] = {},
      ["local a = 3\n- 1\na"] = { 2 },
      ["local a = nil\nor 4\na"] = { 4 },
      ["local a = 3 -- first; tostring(a)"] = {},
      ["local a = [[\ntostring(1)\n]]\n#a"] = { 12 },
      ["local a = 3\nreturn\ntostring(a)"] = { "3" },
      ["local a = 3\nif a then return 5 end\na"] = { 5 },
      ["local a = 0\n::again::\na = a + 1\nif a < 3 then goto again end\nreturn a"] = { 3 },
      ["goto done\nlocal a = 1\n::done::"] = {},
      ["for i = 1, 2 do\ntostring(i)\nend"] = {},
      [""] = {},
    }) do
      assert.same(wanted, { assert(Scope.new():load(statements.returning(source), "=cell"))() }, source)
    end
  end)

  it("keeps the locals that came before an error, which has its line", function()
    local scope = Scope.new()
    local source = "local a = 1 -- one\nlocal function f()\nreturn a\nend\nlocal b = 2; a = b\nf() + nil\n"
    assert.matches("^cell:6: ", select(2, pcall(scope:load(statements.returning(source), "=cell"))))
    assert.same({ 2, 2, 2 }, { scope:load("return a, b, f()", "=next")() })
  end)
end)
