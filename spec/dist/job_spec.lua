-- The loader, checkpoints, logs and the examples, on several ranks.
local launcher = require("spec.dist.launcher")
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local ty = require("tycho")

if launcher.is_missing() then
  return
end

local function succeeding(output, status)
  assert.equal(0, status, output)
  return output
end

describe("on several ranks", function()
  local folder = shell.folder()

  it("a loader gives each sample once, in equally many steps, however the ranks were seeded", function()
    local source = [[
      ty.manual_seed(rank)
      for _, size in ipairs({ 25, 29 }) do
        local counts, steps = ty.zeros(size), 0
        local set = ty.data.TensorDataset(ty.range(1, size))
        for ids in ty.data.Loader(set, { batch_size = 4, shuffle = true }):iter() do
          counts[ids], steps = counts[ids] + 1, steps + 1
        end
        dist.print(dist.all_reduce(counts):eq(1):all():item(), unpack(dist.all_gather(steps)))
      end
    ]]
    assert.equal("true\t2\t2\t2\ntrue\t3\t3\t3\n", succeeding(launcher.lua(3, source)))
  end)

  it("a checkpoint from two ranks goes on with three, to the weights of one process", function()
    local source = [[
      local folder, last = %q, %d
      ty.manual_seed(1)
      local set = ty.data.TensorDataset(ty.randn(48, 5), ty.randn(48, 2))
      local model = dist.DataParallel(ty.nn.Linear(5, 2))
      local optimizer = ty.optim.AdamW(model:parameters(), { lr = 0.05 })
      local loader = ty.data.Loader(set, { batch_size = 12 / dist.size(), shuffle = true })
      local checkpoints = ty.Checkpoints(folder, { model = model, optimizer = optimizer, loader = loader })
      local progress = checkpoints:restore() or { step = 0 }
      local step = ty.compile(function(x, y)
        optimizer:zero_grad()
        ty.nn.functional.mse_loss(model(x), y):backward()
        optimizer:step()
      end)
      while progress.step < last do
        for x, y in loader:iter() do
          step(x, y)
          progress.step = progress.step + 1
          if progress.step == last then break end
        end
      end
      checkpoints:save(progress)
    ]]
    succeeding(
      shell.lua("local ty = require('tycho'); local dist = ty.dist\n" .. source:format(folder .. "/one", 11))
    )
    succeeding(launcher.lua(2, source:format(folder .. "/many", 6)))
    succeeding(launcher.lua(3, source:format(folder .. "/many", 11)))
    local alone, together = ty.nn.Linear(5, 2), ty.nn.Linear(5, 2)
    ty.Checkpoints(folder .. "/one", { model = alone }):restore()
    ty.Checkpoints(folder .. "/many", { model = together }):restore()
    expect.close(alone.weight, together.weight)
  end)

  it(
    "an unseeded split is rank 0's, each rank gets its own generator back, and mistakes are refused",
    function()
      local source = [[
      local folder = %q
      ty.manual_seed(rank)
      local part = ty.data.split(ty.data.TensorDataset(ty.range(1, 1000)), { 1, 999 })
      local noise = ty.Generator(rank)
      local checkpoints = ty.Checkpoints(folder, { noise = noise })
      checkpoints:save()
      local draw = ty.rand(1, { generator = noise })
      checkpoints:restore()
      local firsts, metrics = dist.all_gather(part:get(1):item()), ty.metrics(folder)
      dist.print(firsts[1] == firsts[2], unpack(dist.all_gather(draw:equal(ty.rand(1, { generator = noise })))))
      dist.print(select(2, pcall(metrics.log, metrics, 1, { ["loss" .. rank] = 1 })))
    ]]
      local output = succeeding(launcher.lua(2, source:format(folder .. "/own")))
      assert.matches('^true\ttrue\ttrue\n.*"loss0", but rank 1 gives "loss1"', output)
    end
  )

  it("metrics are averaged, and rank 0 alone writes and prints", function()
    local source = [[
      local metrics = ty.metrics(%q, { tensorboard = false })
      metrics:log(1, { loss = ty.tensor(rank * 3) })
      metrics:close()
      dist.print("once")
    ]]
    assert.equal("once\n", succeeding(launcher.lua(2, source:format(folder))))
    assert.matches("^step,time,name,value\n1,[%d.]+,loss,1.5\n$", shell.read(folder .. "/metrics.csv"))
  end)

  it("the character GPT runs unchanged, with every rank starting tool/run", function()
    local text =
      shell.write(folder .. "/text.txt", ("the quick brown fox jumps over the lazy dog. "):rep(100))
    local arguments =
      "--device cpu --steps 120 --lr 0.01 --layers 1 --width 32 --context 16 --batch-size 4 --sample 9"
    local output =
      succeeding(launcher.run(2, ("tool/run examples/char_gpt.lua %s %s"):format(text, arguments)))
    local loss =
      output:match("^step 120: loss [%d.]+, validation loss ([%d.]+)[^\n]*\n" .. ("."):rep(9) .. "\n$")
    assert.is_true(loss and tonumber(loss) < 1, output)
  end)

  it("the convolutional network runs unchanged", function()
    shell.run("luajit spec/tool/small_fashion_mnist.lua " .. folder)
    local arguments = ("--device cpu --epochs 2 --batch-size 16 --data @ --output @/w --checkpoints @/run"):gsub(
      "@",
      folder
    )
    local output = succeeding(launcher.run(2, "luajit examples/train.lua " .. arguments))
    assert.equal(2, select(2, output:gsub("test accuracy", "")), output)
    assert.is_true(tonumber(output:match(".*test accuracy ([%d.]+)")) > 95, output)
  end)
end)
