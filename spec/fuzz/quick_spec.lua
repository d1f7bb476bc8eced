-- A short, seeded run of each of the mutation targets. tool/fuzz makes long ones.
local shell = require("spec.support.shell")

describe("damaged files get a result or a clear error from the parser of", function()
  local names, status = shell.run("luajit spec/fuzz/campaign.lua | sort")
  assert(status == 0 and names:find("safetensors"), names)
  for name in names:gmatch("%S+") do
    local folder = shell.quote(shell.folder())
    it(name, function()
      local runs = name:find("_config") and 20 or 400
      local output, ended =
        shell.run(("luajit spec/fuzz/campaign.lua %s %s 1 %d 600"):format(name, folder, runs))
      assert.equal(0, ended, output)
      assert.is_truthy(output:find(runs .. " files"), output)
    end)
  end
end)
