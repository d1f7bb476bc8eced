local shell = require("spec.support.shell")

describe("the Jupyter kernel", function()
  local folder = shell.folder()
  local python = shell.quote(os.getenv("TYCHO_PYTHON") or "python3")
  local tycho = ("JUPYTER_DATA_DIR=%s luajit lua/bin/tycho kernel "):format(shell.quote(folder))

  it("serves Jupyter's own client, and runs the tutorial", function()
    assert.same(
      { ("Installed the kernel in %s/kernels/tycho\n"):format(folder), 0 },
      { shell.run(tycho .. "--install") }
    )
    local output, status = shell.run(
      ("env -u LUA_PATH -u LUA_CPATH JUPYTER_DATA_DIR=%s %s spec/notebook/client.py"):format(folder, python)
    )
    if output:find("No module named") then
      return pending("Python lacks jupyter_client or nbclient")
    end
    assert.equal(0, status, output)
  end)

  it("refuses a connection file that leaves open where to listen or how to sign", function()
    for message, change in pairs({
      ["ip must say where"] = { ip = "" },
      ["hb_port must be from 1"] = { hb_port = 0 },
      ["key must be"] = { key = false },
      ["transport must be"] = { transport = "udp" },
      ['scheme "hmac%-none" is unknown'] = { signature_scheme = "hmac-none" },
      ["cannot listen on ipc://"] = { ip = folder .. "/absent/socket" },
    }) do
      local fields = { transport = "ipc", ip = folder .. "/socket", key = "secret" }
      for i, channel in ipairs({ "shell", "control", "stdin", "iopub", "hb" }) do
        fields[channel .. "_port"] = i
      end
      for name, value in pairs(change) do
        fields[name] = value
      end
      local output, status =
        shell.run(tycho .. shell.write(folder .. "/file.json", require("cjson").encode(fields)))
      assert.matches("^tycho kernel: [^\n]*" .. message .. "[^\n]*\n$", output)
      assert.equal(1, status)
    end
  end)
end)
