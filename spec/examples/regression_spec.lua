local devices = require("spec.support.devices")
local runner = require("spec.examples.runner")
local shell = require("spec.support.shell")

devices.each("the regression example", function(device)
  local path, run = shell.folder() .. "/flats.csv", runner(device)

  setup(function()
    local lines, premiums = { "name,area,district,floor,price" }, { north = 0, south = 50, old = 120 }
    math.randomseed(1)
    for i = 1, 400 do
      local area, district = math.random(30, 130), ({ "north", "south", "old" })[math.random(3)]
      local floor, price =
        i % 7 > 0 and math.random(9) or "", i % 50 > 0 and area ^ 2 / 50 + premiums[district] or ""
      lines[i + 1] = ('"flat, no. %d",%d,%s,%s,%s'):format(i, area, district, floor, price)
    end
    shell.write(path, table.concat(lines, "\r\n"))
  end)

  it("learns from numbers and text with gaps in them", function()
    local output = run("regression", path .. " --steps 400")
    assert.matches(
      "Leaving out name.*district as text, of 3 kinds.*Trained on 314 rows to predict price. On 78 others",
      output
    )
    local missed, missed_by_mean = output:match("error ([%d.]+), against ([%d.]+)")
    assert.is_true(tonumber(missed) < tonumber(missed_by_mean) / 10, output)
  end)

  it("says when the target is missing or is text", function()
    assert.matches("no column cost, only name, area", run("regression", path .. " --target cost", 1))
    assert.matches("district holds text", run("regression", path .. " --target district", 1))
  end)
end)
