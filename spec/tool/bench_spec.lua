local results = require("bench.results")
local shell = require("spec.support.shell")

describe("benchmark results", function()
  local folder = shell.folder()

  local function file_of(name, ...)
    local lines = { "a log line {not JSON}" }
    for i, row in ipairs({ ... }) do
      local format =
        '{"workload": "mlp", "device": "cpu", "system": "%s", "mode": "%s", "us": %g, "min_us": %g}'
      lines[i + 1] = format:format(unpack(row))
    end
    return shell.write(folder .. "/" .. name, table.concat(lines, "\r\n"))
  end

  it("take the median and keep the peers' fields", function()
    local line = results.encode(results.row("mlp", "cpu", "eager", { 5, 1.23456, 9 }))
    assert.equal(
      '{"workload": "mlp", "device": "cpu", "mode": "eager", "us": 5, "min_us": 1.235, "max_us": 9}',
      line
    )
  end)

  it("give the ratio to the fastest peer", function()
    local tycho, eager = { "tycho", "compile", 20, 19 }, { "pytorch", "eager", 90, 80 }
    local output =
      shell.run("tool/bench --ratios " .. file_of("run", tycho, eager, { "jax", "jax.jit", 30, 29 }))
    assert.matches("| compile | 20.0 +| jax jax.jit +| 30.0 +| 1.50 +| 4.50 ", output)
  end)

  it("flag a slowdown or a lost row, but not noise", function()
    local before = file_of("before", { "tycho", "eager", 100, 98 })
    for verdict, row in pairs({
      ["+20.0%% | SLOWER"] = { "tycho", "eager", 120, 110 },
      ["MISSING"] = { "tycho", "compile", 50, 50 },
      ["+20.0%% | ok"] = { "tycho", "eager", 120, 97 },
      ["+3.0%% +| ok"] = { "tycho", "eager", 103, 102 },
    }) do
      local output, status = shell.run(("tool/bench --compare %s %s"):format(before, file_of("after", row)))
      assert.matches(verdict, output)
      assert.equal(verdict:find("ok") and 0 or 1, status)
    end
    assert.matches("holds no results", (shell.run("tool/bench --ratios " .. file_of("empty"))))
  end)
end)

describe("tool/bench", function()
  it("prints a row for each workload, and goes on after one fails", function()
    local output, status = shell.run("TYCHO_PYTHON=false tool/bench --peers --modes eager startup dispatch")
    assert.matches('"startup".*"dispatch".*failed: startup in pytorch, dispatch in pytorch', output)
    assert.equal(1, status)
  end)

  it("holds a peer to AVX2, and ends Tycho's turns before those of one that needs more", function()
    local script = [[
      for turn in 1 2 3 4 5 6 7 8; do echo waiting; read -r _; done
      echo '{"workload": "dispatch", "device": "cpu", "mode": "'$ATEN_CPU_CAPABILITY'", "us": 1, "min_us": 1}'
    ]]
    local peer = shell.write(shell.folder() .. "/peer", "#!/bin/sh\n" .. script)
    local command =
      "chmod +x %s; TYCHO_PYTHON=%s tool/bench --peers --peer-modes eager --avx2 --alternate dispatch"
    local output, status = shell.run(command:format(peer, peer))
    assert.matches('"system": "tycho", "avx2": true.*"mode": "avx2"', output)
    assert.equal(0, status)
  end)
end)

describe("the workloads", function()
  local ty, workloads = require("tycho"), require("bench.workloads")

  local function results_of(name, compiled)
    ty.manual_seed(1)
    local step, x, y = workloads.make(name, { device = "cpu", batch_scale = 0.05, width_scale = 0.05 })
    local run = compiled and ty.compile(step) or step
    return { run(x, y):sum():item(), run(x, y):sum():item(), run(x, y):sum():item() }
  end

  for _, name in ipairs({ "mlp", "convnet", "lstm", "minigpt", "decode", "ragged", "chat" }) do
    it(name .. " does the same work eager and compiled", function()
      local eager = results_of(name, false)
      require("spec.support.expect").close(eager, results_of(name, true), 1e-4)
      assert.is_true(name == "decode" or name == "ragged" or name == "chat" or eager[3] < eager[1])
    end)
  end
end)

describe("a race", function()
  it("is held against the peer's fastest mode that reaches the target", function()
    local folder = shell.folder()
    local text = shell.write(folder .. "/text", ("to be or not "):rep(300))
    local python = shell.write(
      folder .. "/python",
      '#!/bin/sh\n[ "$4" = graph ] && echo 1.5 || { sleep 0.1; echo 1.4; }\n'
    )
    local command = "chmod +x %s && TYCHO_PYTHON=%s TYCHO_EMULATOR_DRY=1 tool/emulate tool/bench races "
      .. "--peers --peer-modes graph,eager --shakespeare %s"
    local output, status = shell.run(command:format(python, python, text))
    assert.matches('"mode": "graph", "caches": "warm", [^\n]* "result": 1.5000, "reached": false', output)
    assert.matches("shakespeare, cold caches: [^\n]* in PyTorch's eager mode; a ratio of %d", output)
    assert.equal(1, status)
  end)
end)
