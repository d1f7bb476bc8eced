local expect = require("spec.support.expect")
local json = require("cjson")
local shell = require("spec.support.shell")
local tiny = require("spec.models.tiny_encoders")
local ty = require("tycho")

local function has(program)
  return select(2, shell.run("command -v " .. program)) == 0
end

local function describe_if(is_there, name, body)
  return (is_there and describe or pending)(name, body)
end

local NGINX = os.getenv("TYCHO_TEST_NGINX")

local MORE_LOCATIONS = [[
  location = /together { content_by_lua_block {
    local calls, replies = {}, {}
    for i, text in ipairs({ "the cat", "a dog barks", "good day", ngx.var.arg_bad and "\255" or nil }) do
      calls[i] = { "/v1/embeddings", { method = ngx.HTTP_POST, body = ('{"input": "%s"}'):format(text) } }
    end
    for i, reply in ipairs({ ngx.location.capture_multi(calls) }) do
      replies[i] = { reply.status, tonumber(reply.header["X-Batch-Size"]) or 0, require("cjson").decode(reply.body) }
    end
    ngx.print(require("cjson").encode(replies))
  } }
  location = /leave { content_by_lua_block {
    local ty = require("tycho")
    ty.scope(ty.no_grad, ty.autocast, "bfloat16", ngx.exit, 204)
  } }
  location = /drop { content_by_lua_block {
    ngx.thread.spawn(require("tycho").no_grad, ngx.sleep, 60)
    ngx.exit(204)
  } }
  location = /modes { content_by_lua_block {
    local ty = require("tycho")
    local function report()
      ngx.sleep(0.001)
      local y = ty.nn.Linear(2, 2)(ty.ones(2))
      ngx.say(y.dtype, " ", y.requires_grad)
    end
    report()
    ty.no_grad(ty.autocast, "bfloat16", report)
  } }
  location = /collect { content_by_lua_block {
    ngx.print(require("spec.hosts.collecting")(function() ngx.location.capture("/modes") end))
  } }
  location = /v1]]

describe_if(NGINX, "in nginx", function()
  local folder = shell.folder()
  local bert = tiny.bert(folder .. "/bert")

  local function get(path, body)
    local command = "curl -s -m 60 --unix-socket %s/socket %s %s"
    return (shell.run(command:format(folder, body and "-d " .. shell.quote(body) or "", "localhost" .. path)))
  end

  local server
  setup(function()
    local settings = { ("listen unix:%s/socket;"):format(folder) }
    for kind in ("client_body proxy fastcgi uwsgi scgi"):gmatch("%S+") do
      settings[#settings + 1] = ("%s_temp_path %s;"):format(kind, folder)
    end
    local conf = shell.read("examples/nginx/nginx.conf")
    conf = conf:gsub("listen 127[^;]*;", table.concat(settings, " ")):gsub("location = /v1", function()
      return MORE_LOCATIONS
    end)
    shell.write(folder .. "/nginx.conf", conf)
    local command = [[
      cp examples/nginx/embeddings.lua FOLDER
      export EMBEDDER=FOLDER/bert LUA_PATH="ROOT/usr/share/lua/5.1/?.lua;$LUA_PATH"
      export LD_LIBRARY_PATH=$(echo ROOT/usr/lib/*-gnu):$(echo ROOT/lib/*-gnu)
      timeout 300 ROOT/usr/sbin/nginx -p FOLDER -c nginx.conf -e stderr -g "user $(id -un) $(id -gn);
        load_module ROOT/usr/lib/nginx/modules/ndk_http_module.so;
        load_module ROOT/usr/lib/nginx/modules/ngx_http_lua_module.so;" 2>FOLDER/log &
      read -r _; kill -QUIT $(cat FOLDER/nginx.pid); wait]]
    server = assert(io.popen(command:gsub("%u+", { FOLDER = folder, ROOT = NGINX }), "w"))
    shell.run(("timeout 30 sh -c 'until [ -e %s/nginx.pid ]; do sleep 0.05; done'"):format(folder))
  end)

  it("the example embeds texts, in one batch if they come together", function()
    local wanted = ty.models.embedder(bert):encode({ "the cat", "a dog barks", "good day" })
    local alone = json.decode(get("/v1/embeddings", '{"input": ["the cat", "a dog barks"]}'))
    expect.close(wanted[2], ty.tensor(alone.data[2].embedding))
    for path, batch_size in pairs({ ["/together"] = 3, ["/together?bad=1"] = 1 }) do
      local replies = json.decode(get(path))
      for i = 1, 3 do
        assert.same({ 200, batch_size }, { unpack(replies[i], 1, 2) })
        expect.close(wanted[i], ty.tensor(replies[i][3].data[1].embedding))
      end
      assert.equal(batch_size == 1 and 500 or nil, replies[4] and replies[4][1])
    end
    for _, body in ipairs({ "{", '{"input": []}', '{"input": [1]}' }) do
      assert.matches("with a text, or a list", get("/v1/embeddings", body))
    end
  end)

  it("every request starts without modes", function()
    for _, path in ipairs({ "/leave", "/drop", "/leave" }) do
      assert.equal("", get(path))
      assert.equal("float32 true\nbfloat16 false\n", get("/modes"))
    end
  end)

  it("tensors are collected", function()
    assert.equal("collected", get("/collect"))
  end)

  it("the server ends cleanly", function()
    server:close()
    for line in io.lines(folder .. "/log") do
      assert.truthy(line:find("UTF-8", 1, true) or line:find('"user" directive'), line)
    end
  end)
end)

describe_if(has("nvim"), "in Neovim", function()
  local folder = shell.folder()

  local function run(script)
    local command =
      "timeout 60 nvim --headless --clean -n -i NONE --cmd %s -S examples/neovim/search.lua -S %s -c qa!"
    local model = ("let g:tycho_embedder = '%s'"):format(tiny.bert(folder .. "/bert"))
    return (shell.run(command:format(shell.quote(model), shell.write(folder .. "/script.lua", script))))
  end

  it("the example finds a paragraph, also after an edit, and tensors are collected", function()
    local output = run([[
      local function search(question)
        vim.cmd("cclose | Search " .. question)
        assert(vim.fn.getqflist({ title = 0 }).title ~= question, "it blocked the editor")
        vim.wait(50000, function() return vim.fn.getqflist({ title = 0 }).title == question end, 10)
        local best = vim.fn.getqflist()[1]
        io.write(best.lnum, ": ", best.text, "\n")
      end
      local buffer = vim.api.nvim_get_current_buf()
      vim.api.nvim_buf_set_lines(buffer, 0, -1, true, { "the cat sleeps", "", "  the dog", "barks", "", "good day" })
      search("the dog barks")
      vim.api.nvim_buf_set_lines(buffer, 0, 1, true, { "", "a bird sings" })
      search("a bird sings")
      io.write(require("spec.hosts.collecting")(function() vim.wait(1) end))]])
    assert.equal("3: 1.00 the dog barks\n2: 1.00 a bird sings\ncollected", output)
  end)
end)

describe_if(has("love"), "in LÖVE", function()
  local folder = shell.folder()

  it("the example learns to balance its pole", function()
    local output, status = shell.run("timeout 120 love examples/love --headless")
    assert.matches("^round [1-9]%d*: %d+ steps in practice, 5%d%d in the game\n$", output)
    assert.equal(0, status)
  end)

  it("tensors are collected", function()
    shell.write(folder .. "/conf.lua", shell.read("examples/love/conf.lua"))
    shell.write(
      folder .. "/main.lua",
      'print(require("spec.hosts.collecting")(love.event.pump)) love.event.quit()'
    )
    assert.equal("collected\n", (shell.run(("timeout 60 love %s --headless"):format(folder))))
  end)
end)
