-- Searches the text files of a folder by meaning. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local parser = argparse(
  "search.lua",
  "Finds the paragraphs that answer a question, in the .txt and .md files below a folder."
)
parser:argument("folder", "The folder to search.")
parser:argument("questions", "What to look for. With none, each line that you type."):args("*")
parser:option(
  "--model",
  "An embedder on the Hugging Face hub, or a folder.",
  "sentence-transformers/all-MiniLM-L6-v2"
)
parser:option("--reranker", "Orders the best 20 again, such as cross-encoder/ms-marco-MiniLM-L6-v2.")
parser:option("--top", "How many paragraphs to print.", "3", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

local PASSAGE_WORDS, CANDIDATES = 120, 20 -- an embedder reads only the start of a long text

---@return string[] paths
local function list_files()
  local folder = options.folder:find("^/") and options.folder or "./" .. options.folder -- so that it is no option of find
  local command = [[find -H '%s' -type f \( -iname '*.txt' -o -iname '*.md' \) -print0]]
  local pipe, paths = assert(io.popen(command:format((folder:gsub("'", [['\'']]))))), {}
  for path in pipe:read("*a"):gmatch("%Z+") do
    paths[#paths + 1] = path:gsub("^%./", "")
  end
  pipe:close()
  table.sort(paths)
  return paths
end

---Adds a file's paragraphs, with the long ones in parts, and the place where each starts.
---@param path string
---@param passages string[]
---@param places string[]
local function read_passages(path, passages, places)
  local words, number = {}, 0
  local function finish()
    passages[#passages + 1], words = words[1] and table.concat(words, " "), {}
  end
  for line in ty.data.RecordReader(path):iter() do
    number = number + 1
    for word in line:gmatch("[^%s%c]+") do
      places[#passages + 1] = words[1] and places[#passages + 1] or ("%s:%d"):format(path, number)
      words[#words + 1] = word
      if #words == PASSAGE_WORDS then
        finish()
      end
    end
    if not line:find("%S") then
      finish()
    end
  end
  finish()
end

local function main()
  local passages, places, where = {}, {}, { device = options.device or ty.best_device() }
  for _, path in ipairs(list_files()) do
    local ok, why = pcall(read_passages, path, passages, places)
    if not ok then
      io.stderr:write("Left out: ", tostring(why), "\n")
    end
  end
  if #passages == 0 then
    error(("%s has no .txt or .md file with text in it"):format(options.folder), 0)
  end
  local embedder = ty.models.embedder(options.model, where)
  local reranker = options.reranker and ty.models.reranker(options.reranker, where)
  local vectors = embedder:encode(passages, { prompt_name = "document" })

  local function answer(question)
    local closeness = embedder:similarity(embedder:encode(question, { prompt_name = "query" }), vectors)[1]
    local scores, best = closeness:topk(math.min(math.max(options.top, CANDIDATES), #passages))
    if reranker then
      local candidates = {}
      for i, passage in ipairs(best:totable()) do
        candidates[i] = { question, passages[passage] }
      end
      local sorted, order = reranker:predict(candidates):sort(1, true)
      scores, best = sorted, best[order]
    end
    print(question)
    for i = 1, math.min(options.top, #best) do
      print(
        ("%6.2f  %s\n        %s"):format(scores[i]:item(), places[best[i]:item()], passages[best[i]:item()])
      )
    end
    io.stdout:flush()
  end
  for _, question in ipairs(options.questions) do
    answer(question)
  end
  if #options.questions == 0 then
    io.stderr:write(("%d paragraphs are ready. Type a question.\n"):format(#passages))
    for question in io.lines() do
      answer(question)
    end
  end
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
