---The time to open a tokenizer, and its speed on prose and on the worst texts. Run it with tool/run.
local argparse = require("argparse")
local json = require("cjson")
local ty = require("tycho")

local parser =
  argparse("tokenizers.lua", "Times tokenizers in processor time, and prints a JSON line for each.")
parser:argument("text", "A file of prose.")
parser:argument("sources", "Models on the hub, or folders."):args("+")
parser:option("--megabytes", "The size of each text.", 1, tonumber)
parser:flag("--peer", "Also times the tokenizers package, in $TYCHO_PYTHON or python3.")
local options = parser:parse()

---@param text string
---@return string
local function repeated(text)
  return text:rep(math.max(1, math.floor(options.megabytes * 1e6 / #text + 0.5)))
end

local prose = assert(io.open(options.text, "rb")):read("*a")
local texts = {
  prose = repeated(prose),
  scripts = repeated(
    "日本語のテキスト、中文。 Привет, мир! Crème brûlée. नमस्ते दुनिया 🎉\n"
  ),
  one_letter = repeated("a"),
  spaces = repeated(" "),
  no_spaces = repeated((prose:gsub("%A", ""))),
}

---The best of three runs.
---@param work fun()
---@return number
local function seconds(work)
  local best = math.huge
  for _ = 1, 3 do
    collectgarbage()
    local start = os.clock()
    work()
    best = math.min(best, os.clock() - start)
  end
  return best
end

for _, source in ipairs(options.sources) do
  local tokenizer = ty.tokenizers.from_pretrained(source)
  local row = { system = "tycho", source = source } ---@type table<string, any>
  row.open_ms = 1e3 * seconds(function()
    ty.tokenizers.from_pretrained(source)
  end)
  for name, text in pairs(texts) do
    row[name .. "_mb_per_s"] = #text / 1e6 / seconds(function()
      tokenizer:encode(text)
    end)
  end
  local lines = select(2, texts.prose:gsub("[^\n]+", ""))
  row.line_us = 1e6
    / lines
    * seconds(function()
      for line in texts.prose:gmatch("[^\n]+") do
        tokenizer:encode(line)
      end
    end)
  local ids = tokenizer:encode(texts.prose)
  row.decode_ns_per_id = 1e9 / #ids * seconds(function()
    tokenizer:decode(ids)
  end)
  print(json.encode(row))
  io.stdout:flush()
end

if options.peer then
  local words =
    { os.getenv("TYCHO_PYTHON") or "python3", (arg[0]:gsub("tokenizers%.lua$", "peer_tokenizers.py")) }
  local command = ("exec '%s' '%s'"):format(words[1]:gsub("'", [['\'']]), (words[2]:gsub("'", [['\'']])))
  local peer = assert(io.popen(command, "w"))
  peer:write(json.encode({ sources = options.sources, texts = texts }))
  peer:close()
end
