local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local SMALL = { columns = 20, rows = 8, color = false }

describe("ty.plot", function()
  local folder = shell.folder()

  local function saved(figure, name)
    figure:save(folder .. "/" .. name)
    return folder .. "/" .. name
  end

  it("spreads the ticks of a short logarithmic axis over all of it", function()
    local text = ty.plot
      .line({ 2, 0.04 }, { log_y = true })
      :render({ columns = 40, rows = 24, color = false })
    assert.matches("2 ┤.*1 ┤.*0.5 ┤.*0.2 ┤.*0.1 ┤.*0.05 ┤", text)
  end)

  devices.each("in the terminal", function(device)
    it("draws a rising line from corner to corner", function()
      local text =
        ty.plot.line(ty.tensor({ 0, 5, 10 }, { device = device, requires_grad = true })):render(SMALL)
      assert.matches("^10 ┤            [^\n]+\n", text)
      assert.matches("\n 0 ┤[^ ]+\n   └┬", text)
    end)

    it("shades an image from black to white", function()
      local image = ty.tensor({ { 0, 1 }, { 0, 1 } }, { device = device })
      assert.equal(" @", ty.plot.image(image):render({ columns = 2, rows = 3, color = false }))
    end)
  end)

  it("counts a histogram with its last edge included and NaN left out", function()
    local bars = ty.plot.histogram({ 0, 1, 1.9, 2, 4, 0 / 0, math.huge }, { bins = 2 }).series[1]
    assert.same({ { 0, 2, 4 }, { 3, 2 } }, { bars.x, bars.y })
  end)

  it("puts ticks at powers of ten on a log axis", function()
    local text = ty.plot.line({ 1, 0.001 }, { log_y = true }):render({ columns = 30, rows = 16 })
    assert.matches("1 ┤.*0.1 ┤.*0.01 ┤.*0.001 ┤", text)
  end)

  it("shows a NaN with all its bits set as any other", function()
    local x = ty.tensor({ { 0, 0 / 0 }, { 1, 0.5 } })
    local heatmap, image = tostring(ty.plot.heatmap(x)), tostring(ty.plot.image(x))
    require("ffi").cast("int32_t *", x:data_ptr())[1] = -1
    assert.same({ heatmap, image }, { tostring(ty.plot.heatmap(x)), tostring(ty.plot.image(x)) })
  end)

  it("breaks a line at NaN", function()
    local svg = shell.read(saved(ty.plot.line({ 1, 2, 0 / 0, 3, 4 }), "gap.svg"))
    assert.equal(2, select(2, svg:gsub('polyline[^>]*stroke="#0072b2"', "")))
  end)

  it("keeps a long line small, and its one spike", function()
    local values = ty.rand(200000)
    values[123456] = 1000
    local svg = shell.read(saved(ty.plot.line(values), "long.svg"))
    assert.is_true(#svg < 100000)
    assert.matches('stroke="#0072b2"[^>]*,18%.0 ', svg)
  end)

  it("draws empty, constant and extreme data", function()
    for _, values in ipairs({ { 0 / 0 }, { 7 }, { 0, 0 }, { -1e308, 1e308 }, { 1e-320, 2e-320 }, ty.zeros(0) }) do
      for _, figure in ipairs({
        ty.plot.line(values),
        ty.plot.scatter(values, { log_y = true }),
        ty.plot.histogram(values),
      }) do
        assert.matches("└", figure:render(SMALL))
        assert.not_matches("nan", shell.read(saved(figure, "odd.svg")))
      end
    end
  end)

  torch.it("keeps the user's text as text in well-formed SVG", function()
    local title = '<script>a & "b"</script>'
    local path = saved(ty.plot.heatmap({ { 1, 2 } }, { title = title .. "\27" }), "text.svg")
    local code = "import xml.etree.ElementTree as E; [e.text for e in E.parse(path).iter() if e.text][-1]"
    assert.equal(title .. " ", torch.eval(code, { path = path }))
  end)

  it("paints a PNG with the image's colours", function()
    if not pcall(require("ffi").load, "libcairo.so.2") then
      return pending("PNG plots: no Cairo")
    end
    local red_then_blue = ty.tensor({ { { 1, 0 } }, { { 0, 0 } }, { { 0, 1 } } })
    local png = ty.image.load(saved(ty.plot.image(red_then_blue), "colours.png"))
    assert.same({ 3, 440, 720 }, png.shape)
    assert.same({ 255, 0, 0 }, png[{ {}, 220, 200 }]:totable())
    assert.same({ 0, 0, 255 }, png[{ {}, 220, 520 }]:totable())
    assert.same({ 255, 255, 255 }, png[{ {}, 1, 1 }]:totable())
  end)

  it("refuses bad input at the caller's line", function()
    for wanted, call in pairs({
      ["x has 2 values but y has 3"] = { ty.plot.line, { 1, 2 }, { 1, 2, 3 } },
      ["float32[2, 2]"] = { ty.plot.scatter, ty.ones(2, 2) },
      ['did you mean "title"'] = { ty.plot.line, { 1 }, { titel = "" } },
      ["values[2] must be a number"] = { ty.plot.histogram, { 1, "two" } },
      ["from 1 to 10000"] = { ty.plot.histogram, { 1 }, { bins = 1e9 } },
      ["1, 3 or 4 channels"] = { ty.plot.image, ty.ones(2, 4, 4) },
      [".svg or .png"] = { ty.plot.line({ 1 }).save, ty.plot.line({ 1 }), folder .. "/plot.gif" },
    }) do
      expect.error(function()
        call[1](unpack(call, 2))
      end, "plot_spec.lua", wanted)
    end
  end)
end)
