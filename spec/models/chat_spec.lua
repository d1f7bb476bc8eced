local json = require("cjson")
local shell = require("spec.support.shell")
local small_llama = require("spec.models.small_llama")
local tiny_gpt2 = require("spec.models.tiny_gpt2")
local ty = require("tycho")

local template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"

-- A model that writes only small letters, with a tokenizer whose ids are bytes.
local function write_model(positions)
  local folder, model = shell.folder(), small_llama({ max_position_embeddings = positions })
  tiny_gpt2.write(folder)
  shell.write(folder .. "/tokenizer_config.json", json.encode({ chat_template = template }))
  model.generation_config = { suppress_tokens = {} }
  for id = 0, 261 do
    table.insert(model.generation_config.suppress_tokens, (id < 97 or id > 122) and id or nil)
  end
  model:save_pretrained(folder)
  return folder
end

describe("tycho chat", function()
  local folder = write_model(64)
  local model, tokenizer = ty.models.from_pretrained(folder)

  local function answer_to(text)
    return tokenizer:decode(model:generate(tokenizer:encode(text), { max_new_tokens = 10 }))
  end

  local function chat(input, words, errors)
    local command = "printf %%s %s | luajit lua/bin/tycho chat --device cpu --max-new-tokens 10 %s 2>%s"
    return shell.run(
      ("(%s)"):format(command:format(shell.quote(input), words, errors and "&1" or "/dev/null"))
    )
  end

  it("answers each line in the light of those before it, until /clear", function()
    local first = answer_to("s:Be kind;u:Hi;a:")
    local second = answer_to(("s:Be kind;u:Hi;a:%s;u:More;a:"):format(first))
    local output, status = chat("Hi\r\n\n More \n/clear\nHi\n/exit\nHi\n", folder .. " --system 'Be kind'")
    assert.same({ ("%s\n%s\n%s\n"):format(first, second, first), 0 }, { output, status })
  end)

  it("drops the oldest turns when the model's length runs out", function()
    local long = ("x"):rep(30)
    local second = answer_to(("u:%s;a:%s;u:b;a:"):format(long, answer_to(("u:%s;a:"):format(long))))
    local output = chat(long .. "\nb\nc\n", folder)
    assert.equal(
      second .. "\n" .. answer_to(("u:b;a:%s;u:c;a:"):format(second)) .. "\n",
      output:match("\n(.*)")
    )
  end)

  it("prints no control character that a model writes", function()
    local own = write_model(64)
    local others = ty.range(0, 261):totable()
    table.remove(others, 28)
    shell.write(own .. "/generation_config.json", json.encode({ suppress_tokens = others }))
    assert.equal((" "):rep(10) .. "\n", (chat("Hi\n", own)))
  end)

  it("says why it cannot go on", function()
    local plain = shell.folder()
    tiny_gpt2.write(plain)
    small_llama():save_pretrained(plain)
    for words, wanted in pairs({
      [plain] = "has no chat template",
      [shell.folder()] = "tycho chat: ty.hub: the folder",
      [folder .. " --dtype int8"] = "dtype must be one of",
      [folder .. " --system " .. ("y"):rep(70)] = "longer than the model's 64 tokens",
    }) do
      local output, status = chat("Hi\n", words, true)
      assert.matches(wanted, output, 1, true)
      assert.equal(1, status)
    end
    assert.matches("the message is not UTF-8", (chat("caf\233\n", folder, true)), 1, true)
  end)

  it("ends the line and says no more when Ctrl-C comes to a pipe", function()
    local endless = write_model(1e6)
    local script = "mkfifo %s/out; "
      .. "echo Hi | luajit lua/bin/tycho chat --device cpu --max-new-tokens 900000 %s >%s/out 2>&1 & "
      .. "{ head -c 5; kill -INT $!; cat; } <%s/out"
    local output = shell.run(("(%s)"):format(script:format(endless, endless, endless, endless)))
    assert.matches("^%l+\n$", output)
  end)

  local has_terminal = select(2, shell.run("command -v tmux")) == 0 and require("tycho.repl.editor").available
  local in_terminal = has_terminal and it or pending
  in_terminal("edits lines in a terminal, where Ctrl-C ends only the answer", function()
    local endless = write_model(1e6)
    local function tmux(words)
      return (shell.run(("tmux -u -f /dev/null -S %s/socket %s"):format(endless, words)))
    end
    local function wait_for(pattern)
      for _ = 1, 1000 do
        if tmux("capture-pane -p -J -S -"):find(pattern) then
          return
        end
        shell.run("sleep 0.03")
      end
      error(("%q never appeared in:\n%s"):format(pattern, tmux("capture-pane -p -J")), 2)
    end
    finally(function()
      tmux("kill-server")
    end)
    local command = "luajit lua/bin/tycho chat --device cpu --max-new-tokens 900000 %s; echo status $?; cat"
    tmux("new-session -d " .. shell.quote(command:format(endless)))
    wait_for("\n>")
    tmux("send-keys i C-a H Enter")
    wait_for("> Hi%s+" .. answer_to("u:Hi;a:"))
    tmux("send-keys C-c")
    wait_for("\n>%s*$")
    tmux("send-keys /clear Enter Yo Enter")
    wait_for("> Yo%s+" .. answer_to("u:Yo;a:"))
    tmux("send-keys C-c")
    wait_for("\n>%s*$")
    tmux("send-keys C-d")
    wait_for("status 0")
  end)
end)
