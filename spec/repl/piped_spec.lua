local shell = require("spec.support.shell")

describe("the tycho command", function()
  local folder = shell.folder()

  local function tycho(arguments, input)
    return shell.run(
      ("luajit lua/bin/tycho %s < %s"):format(arguments, shell.write(folder .. "/input", input or ""))
    )
  end

  local function repl(input)
    return tycho("", input)
  end

  it("prints expressions with no prompt, and keeps the last in _", function()
    assert.same({ "3\n30\n1\tnil\ttwo\n", 0 }, { repl("1 + 2\n_ * 10\nx = 5\n1, nil, 'two'\n") })
  end)

  it("has ty, nn, optim, data and F ready", function()
    local input = "nn == ty.nn, optim == ty.optim, data == ty.data, F.relu(ty.tensor(-1)):item()"
    assert.equal("true\ttrue\ttrue\t0\n", (repl(input)))
  end)

  it("keeps locals as true upvalues", function()
    local input = "local n = 1\nfunction get() return n end\nn = n + 1\nget()\nlocal n = 9\nget(), n, _G.n"
    assert.equal("2\n2\t9\tnil\n", (repl(input)))
    assert.equal("nil\n", (repl("do local inner = 1 end\ninner")))
  end)

  it("reads statements, strings and expressions that span lines, with either line end", function()
    local input = "function f(a)\n  return a *\n 2\nend\nf(1 +\n 2)\n#[[a\nb]]\n"
    assert.equal("6\n3\n", (repl(input)))
    assert.equal("6\n3\n", (repl((input:gsub("\n", "\r\n")))))
  end)

  it("prints tables readably, and shortens large values", function()
    local input = "t = { 1, 'a', b = { ty.zeros(2, 3) }, [true] = 0 }; t.me = t\nt"
    assert.equal('{ 1, "a", [true] = 0, b = { <float32[2, 3]> }, me = <cycle> }\n', (repl(input)))
    assert.matches("29, 30, ... 99970 more }", repl("ty.range(1, 100000):totable()"), 1, true)
    for _, large in ipairs({ "ty.zeros(1000, 1000)", "('x'):rep(1e6)", "('x\\n'):rep(1000)" }) do
      assert.is_true(#repl(large) < 5000, large)
    end
    assert.matches("Linear.*4 %-> 2", (repl("nn.Linear(4, 2)")))
  end)

  it("shows an error with the user's frames alone, goes on, and fails at the end", function()
    local output, status =
      repl("function f(x) local y = nn.Linear(4, 2)(x); return y end\ny = f(ty.ones(3))\n'alive'")
    assert.matches("^input 1:1: [^\n]*\n  at input 1:1 in f\n  at input 2:1\nalive\n$", output)
    assert.equal(1, status)
  end)

  it("survives syntax errors, odd error values, failing printers and overflows", function()
    local output = repl(table.concat({
      "1 +* 2",
      "error({ code = 7 })",
      "setmetatable({}, { __tostring = error })",
      "function f() return 1 + f() end f()",
      "'alive'",
      "if true then",
    }, "\n"))
    assert.matches("unexpected symbol.*code = 7.*stack overflow.*alive\n.*'end' expected", output)
  end)

  it("names the input's line after a tail call, and suggests a spelling", function()
    assert.matches("^input 2:1: zeros: ", (repl("function f() return ty.zeros(-1) end\nf()")))
    assert.matches("did you mean ty.zeros%?.*did you mean x:sum%?", (repl("ty.zeroz(1)\nty.ones(1):summ()")))
  end)

  it("shows classes and Tycho's modules in a word", function()
    assert.equal("{ <class Linear>, <module tycho.nn>, <function> }\n", (repl("{ nn.Linear, nn, print }")))
  end)

  it("ends at exit or quit, unless they are variables", function()
    assert.same({ "1\n", 0 }, { repl("quit = 1\nquit\nexit()\n2") })
  end)

  it("times a call and returns its results", function()
    assert.matches("^took [%d.]+ %a+\n3\n$", (repl("time(function(a, b) return a + b end, 1, 2)")))
  end)

  it("lists tensors and modules by size", function()
    local output = repl("small = ty.zeros(3)\nlocal big = ty.zeros(512, 512)\nnet = nn.Linear(255, 2)\nwho()")
    assert.matches(
      "^big +float32%[512, 512%] +cpu +1.0 MiB\nnet +Linear +cpu +2.0 KiB\nsmall .* 12 B\ncpu: ",
      output
    )
  end)

  it("answers ?name with or without a prefix", function()
    assert.matches("ty.matmul(", repl("?matmul"), 1, true)
    assert.matches("in_features", repl("?nn.Linear"), 1, true)
    assert.matches("matmul", repl("?matmull"), 1, true)
    assert.matches("^nn.Module:load_state_dict%(", (repl("?load_state_dict")))
    assert.matches("who()", repl("?"), 1, true)
  end)

  it("runs a script with its arguments, and reports its failure", function()
    local script =
      shell.write(folder .. "/s.lua", "#!/usr/bin/env tycho\nlocal a = ...\nprint(arg[2])\nassert(a, 'no a')")
    assert.same({ "two\n", 0 }, { tycho(script .. " one two") })
    assert.same({ "two\none\n", 0 }, { tycho("-i " .. script .. " one two", "a") })
    for _, flag in ipairs({ "", "-i " }) do
      local output, status = tycho(flag .. script)
      assert.matches("no a", output)
      assert.equal(1, status)
      assert.matches("absent.lua", (tycho(flag .. "absent.lua")))
    end
    assert.matches("unknown option %-%-wat\nUsage", (tycho("--wat")))
  end)

  it("has a doctor that tries every device", function()
    local output, status = tycho("doctor")
    assert.equal(0, status, output)
    for _, device in ipairs(require("tycho").devices()) do
      assert.matches(device .. " convolution +correct", output)
    end
    assert.matches("OpenBLAS.*CUDA driver", output)
  end)
end)
