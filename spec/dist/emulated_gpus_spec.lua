-- The NCCL path with several ranks, each on an emulated GPU. The other specs here run so under tool/emulate.
local launcher = require("spec.dist.launcher")
local shell = require("spec.support.shell")

if launcher.is_missing() then
  return
elseif select(2, shell.run("command -v cc && command -v g++ && test ! -d runtime")) ~= 0 then
  return pending("ranks on emulated GPUs: no compiler, or no checkout")
end

describe("two ranks on emulated GPUs", function()
  local folder = shell.folder()

  it("fill one kernel cache together, and average gradients eagerly and in a captured step", function()
    local source = [[
      local ty = require("tycho")
      ty.dist.init()
      local net = ty.nn.Module:extend("Net")()
      net.weight = ty.parameter(ty.ones({ 4 }, { device = "cuda" }))
      ty.dist.DataParallel(net)
      local function learn(x)
        net:zero_grad();
        (net.weight * x):sum():backward()
      end
      local compiled = ty.compile(learn)
      for turn, step in ipairs({ learn, compiled, compiled }) do
        step(ty.full({ 4 }, turn + 2 * ty.dist.rank(), { device = "cuda" }))
        ty.dist.print(unpack(ty.dist.all_gather(net.weight.grad[1]):totable()))
      end
    ]]
    local command = ("tool/emulate env TYCHO_CACHE=%s luajit -e %s"):format(folder, shell.quote(source))
    assert.same({ "2\t2\n3\t3\n4\t4\n", 0 }, { launcher.run(2, command) })
    assert.same({ "2\t2\n3\t3\n4\t4\n", 0 }, { launcher.run(2, command) }) -- from what they left in the cache
  end)
end)
