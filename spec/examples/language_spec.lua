local devices = require("spec.support.devices")
local runner = require("spec.examples.runner")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_gpt2")

local SENTENCE = "the quick brown fox jumps over the lazy dog. "

devices.each("the language examples", function(device)
  local folder, run = shell.folder(), runner(device)
  local text = shell.write(folder .. "/text.txt", SENTENCE:rep(100))
  tiny.write(folder)

  -- A guess among the sentence's 28 characters costs 3.3.
  for example, arguments in pairs({
    char_gpt = "--steps 120 --lr 0.01 --layers 1 --width 32 --context 16 --batch-size 8",
    char_lstm = "--epochs 2 --lr 0.02 --layers 1 --hidden 32 --streams 4 --unroll 20",
  }) do
    it(example .. " learns a sentence and writes from it", function()
      local output = run(example, text .. " --sample 40 " .. arguments)
      local loss, sample = output:match(".*validation loss ([%d.]+)[^\n]*\n(.*)\n")
      assert.is_true(tonumber(loss) < 1, output)
      assert.matches("^" .. ("[a-z. ]"):rep(40) .. "$", sample)
    end)

    it(example .. " says when a text is missing or too short", function()
      assert.matches("cannot read .*absent", run(example, folder .. "/absent", 1))
      assert.matches(
        "too short",
        run(example, shell.write(folder .. "/short.txt", "hello") .. " " .. arguments, 1)
      )
    end)
  end

  it("gpt2_text writes what gpt2_finetune has taught", function()
    local model = ("--model %s "):format(folder)
    local weights = folder .. "/tuned.safetensors"
    run(
      "gpt2_finetune",
      ("%s %s --output %s --steps 400 --lr 0.01 --context 16 --batch-size 8"):format(text, model, weights)
    )
    local output =
      run("gpt2_text", ("%s --weights %s --temperature 0 --tokens 8 'quick b'"):format(model, weights))
    assert.equal("quick brown fox\n", output)
  end)
end)
