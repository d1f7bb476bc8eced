-- Drives the REPL through a real terminal, as a user's keys would.
local shell = require("spec.support.shell")

if select(2, shell.run("command -v tmux")) ~= 0 or not require("tycho.repl.editor").available then
  return pending("the REPL in a terminal: needs tmux and libedit")
end

describe("the REPL in a terminal", function()
  local folder = shell.folder()
  local command = "luajit " .. shell.quote(shell.run("pwd"):match("[^\n]+") .. "/lua/bin/tycho")
  local servers = 0

  local function tmux(...)
    local words = { ... }
    for i, word in ipairs(words) do
      words[i] = shell.quote(word)
    end
    local format = "cd %s && TYCHO_HISTORY=history tmux -u -f /dev/null -S socket%d %s"
    return (shell.run(format:format(folder, servers, table.concat(words, " "))))
  end

  local function screen()
    return (tmux("capture-pane", "-p", "-J"):gsub(" +\n", "\n"):gsub("%s+$", ""))
  end

  local function wait_for(pattern)
    for _ = 1, 600 do
      if screen():find(pattern) then
        return screen()
      end
      shell.run("sleep 0.03")
    end
    error(("%q never appeared in:\n%s"):format(pattern, screen()), 2)
  end

  local function keys(...)
    tmux("send-keys", ...)
  end

  local function type_in(text)
    keys("-l", "--", text)
  end

  -- Types a line, and waits for the prompt after an output that matches `pattern`.
  local function enter(line, pattern)
    type_in(line)
    keys("Enter")
    return wait_for((pattern or "") .. "\ntycho>$")
  end

  local function start(arguments)
    tmux("kill-server")
    servers = servers + 1
    tmux(
      "new-session",
      "-d",
      "-x",
      "100",
      "-y",
      "60",
      ("%s %s; echo status $?; cat"):format(command, arguments or "")
    )
    wait_for("tycho>$")
  end

  before_each(function()
    os.remove(folder .. "/history")
    start()
  end)
  after_each(function()
    tmux("kill-server")
  end)

  it("evaluates, edits the line, and quits on Ctrl-D", function()
    type_in("0 * 2x")
    keys("BSpace", "C-a")
    enter("4", "\n80")
    enter("'größe'", "\ngröße")
    keys("C-d")
    assert.matches("status 0", wait_for("status %d"))
  end)

  it("prompts for the rest of a statement, and drops it on Ctrl-C", function()
    type_in("for i = 1, 3 do")
    keys("Enter")
    wait_for("%.%.%.>$")
    type_in("half typed")
    keys("C-c")
    wait_for("%^C\ntycho>$")
    assert.not_matches("expected", enter("6 * 7", "\n42"))
  end)

  it("keeps the history for the next session, and searches it", function()
    enter("1000 + 234", "\n1234")
    enter("5 * 5", "\n25")
    start()
    keys("Up")
    enter("", "\n25")
    keys("C-r")
    type_in("234")
    wait_for("1000 %+ 234")
    assert.matches("\n1234\n", enter("", "\n1234"))
  end)

  it("completes globals, locals, fields, methods and paths", function()
    shell.run(("mkdir %s/weights && touch %s/weights/best.safetensors"):format(folder, folder))
    enter("local my_tensor = ty.ones(2); print('set')", "\nset")
    for typed, completed in pairs({
      ["my_te"] = "my_tensor",
      ["y = ty.manual_s"] = "y = ty.manual_seed",
      ["nn.Sequen"] = "nn.Sequential",
      ["my_tensor:totab"] = "my_tensor:totable",
      ["my_tensor.dty"] = "my_tensor.dtype",
      ['ty.load("wei'] = 'ty.load("weights/',
      ['ty.load("weights/b'] = 'ty.load("weights/best.safetensors',
    }) do
      type_in(typed)
      wait_for(typed:gsub("%p", "%%%0") .. "$")
      keys("Tab")
      wait_for("> " .. completed:gsub("%p", "%%%0") .. "$")
      keys("C-a", "C-k")
    end
    type_in("ty.zeros")
    keys("Tab")
    assert.matches("zeros +zeros_like", wait_for("zeros_like.*ty%.zeros$"))
  end)

  it("takes a paste with tabs, continued lines and a last expression", function()
    tmux("set-buffer", "local total = 0\nfor i = 1, 4 do\n\ttotal = total\n\t\t+ i\nend\ntotal\n  * 10")
    tmux("paste-buffer", "-p")
    wait_for("%* 10$")
    assert.matches("\n100\n", enter("", "\n%d+"))
  end)

  it("stops a typed loop on Ctrl-C and keeps the variables", function()
    type_in("n = 0; print('looping'); while true do n = n + 1 end")
    keys("Enter")
    wait_for("\nlooping")
    keys("C-c")
    wait_for("interrupted\ntycho>$")
    assert.matches("\ntrue\n", enter("n > 0", "\n%a+"))
  end)

  it("stops a script's compiled loop at its next Tycho call", function()
    local script = "local x = require('tycho').ones(4)\nfunction spin()\n"
      .. "for i = 1, math.huge do x:add_(1); if i == 20000 then print('hot') end end end"
    start("-i " .. shell.write(folder .. "/spin.lua", script))
    type_in("spin()")
    keys("Enter")
    wait_for("\nhot")
    keys("C-c")
    wait_for("spin.lua:3: interrupted.*\ntycho>$")
    assert.matches("\ntrue\n", enter("x[1]:item() > 20000", "\n%a+"))
  end)

  it("redraws a progress bar on one line", function()
    local line = "bar = ty.progress(4, { interval = 0 }); for i = 1, 4 do bar:update() end; bar:close()"
    local shown = enter(line, "4/4[^\n]*")
    assert.matches("\n100%% █", shown)
    assert.not_matches("3/4", shown)
  end)
end)
