local devices = require("spec.support.devices")
local runner = require("spec.examples.runner")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_encoders")
local ty = require("tycho")

devices.each("the encoders' examples", function(device)
  local folder, run = shell.folder(), runner(device)
  local bert = tiny.bert(folder .. "/bert", {}, 0.05)

  it("text_classifier learns the labels of a table, and saves them", function()
    local rows = ('the good cat,yes\na bad dog barks,no\n"good, good day",yes\nbad bird,no\n,no\n'):rep(20)
    local arguments = ("%s --model %s --output %s/tuned"):format(
      shell.write(folder .. "/t.csv", "text,label\n" .. rows),
      bert,
      folder
    )
    assert.matches(
      "accuracy 100.0%%\nSaved",
      run("text_classifier", arguments .. " --lr 0.01 --epochs 12 --max-length 8")
    )
    local model, tokenizer = ty.models.from_pretrained(folder .. "/tuned")
    assert.equal("no", model.labels[model(tokenizer:batch({ "bad bird" })):argmax():item()])
    assert.matches(
      "no column stars, only text, label",
      run("text_classifier", arguments .. " --label stars", 1)
    )
  end)

  it("search finds a paragraph in files as people save them", function()
    local notes = folder .. "/it's $(here)"
    shell.run("mkdir -p " .. shell.quote(notes .. "/more"))
    shell.write(notes .. "/a.txt", "\239\187\191the cat sleeps\r\n\r\n\r\nthe dog\r\nbarks\r\n")
    shell.write(notes .. "/more/b.md", "a bird sings\n\n" .. ("good day "):rep(200))
    shell.write(notes .. "/c.txt", "caf\233")
    local output =
      run("search", ("%s 'the dog barks' 'a bird sings' --top 1 --model %s"):format(shell.quote(notes), bert))
    assert.matches(
      "1%.00  [^\n]*/a%.txt:4\n +the dog barks\n.*1%.00  [^\n]*/more/b%.md:1\n +a bird sings\n$",
      output
    )
    assert.matches("Left out: [^\n]*c%.txt", output)
    assert.matches("has no .txt", run("search", ("%s cat --model %s"):format(bert, bert), 1))
  end)

  it("transcribe writes what a model was taught to hear", function()
    local whisper = tiny.whisper(folder .. "/whisper", 0)
    local model = ty.models.from_pretrained(whisper, { device = device }):train()
    local time = ty.arange(0, 16000) * (2 * math.pi / 16000)
    local low, high = (time * 300):sin() / 2, (time * 4000):sin() / 2
    local mels, optimizer = model:log_mels({ low, high }), ty.optim.AdamW(model:parameters(), { lr = 3e-3 })
    -- English, transcribe, 0.00, the word, 1.00, and the end
    local labels = ty.tensor({ { 20, 23, 27, 16, 77, 18 }, { 20, 23, 27, 17, 77, 18 } }):long():to(device)
    for _ = 1, 100 do
      optimizer:zero_grad()
      model:loss(mels, labels):backward()
      optimizer:step()
    end
    model:save_pretrained(whisper)
    ty.audio.save(folder .. "/tones.flac", ty.audio.resample(ty.cat({ low, high, low }), 16000, 22050), 22050)
    assert.equal(
      "[0:00.00 - 0:01.00] low\n[0:01.00 - 0:02.00] high\n[0:02.00 - 0:03.00] low\n",
      run("transcribe", ("%s/tones.flac --timestamps --model %s"):format(folder, whisper))
    )
    assert.matches("absent.wav", run("transcribe", "absent.wav --model " .. whisper, 1))
  end)
end)
