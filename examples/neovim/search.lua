-- Searches the current buffer by meaning, and lists the closest paragraphs. You can go on typing meanwhile.
--
--   tool/run --with nvim -S examples/neovim/search.lua README.md
--   :Search how do I install it
--
-- g:tycho_embedder names another model, on the Hugging Face hub or in a folder.
local ty = require("tycho")

local MODEL = vim.g.tycho_embedder or "sentence-transformers/all-MiniLM-L6-v2"
local PARAGRAPH_LINES, RESULTS = 8, 5

vim.env.HF_HUB_DISABLE_PROGRESS_BARS = "1" -- they would draw over the screen

-- The thread has its own copies of these, which last from one search to the next.
local embedder, known = nil, {}

---Only paragraphs that have changed since the last search go through the model.
---@param question string
---@param paragraphs string[]
---@return number[] scores
---@return integer[] positions
local function rank(question, paragraphs)
  embedder = embedder or ty.models.embedder(MODEL, { device = ty.best_device() })
  local fresh, vectors, kept = {}, {}, {}
  for _, text in ipairs(paragraphs) do
    fresh[#fresh + 1] = not known[text] and text or nil
  end
  local encoded = embedder:encode(fresh, { prompt_name = "document" })
  for i, text in ipairs(fresh) do
    known[text] = encoded[i]:clone()
  end
  for i, text in ipairs(paragraphs) do
    vectors[i], kept[text] = known[text], known[text]
  end
  known = kept
  local closeness =
    embedder:similarity(embedder:encode(question, { prompt_name = "query" }), ty.stack(vectors))
  local scores, positions = closeness[1]:topk(math.min(RESULTS, #paragraphs))
  return scores:totable(), positions:totable()
end

local worker = ty.Worker(rank)

---@param buffer integer
---@return string[] paragraphs
---@return integer[] first_lines
local function read_paragraphs(buffer)
  local paragraphs, first_lines, length = {}, {}, 0
  for number, line in ipairs(vim.api.nvim_buf_get_lines(buffer, 0, -1, true)) do
    length = line:find("%S") and length % PARAGRAPH_LINES + 1 or 0
    if length == 1 then
      paragraphs[#paragraphs + 1], first_lines[#first_lines + 1] = vim.trim(line), number
    elseif length > 1 then
      paragraphs[#paragraphs] = paragraphs[#paragraphs] .. " " .. vim.trim(line)
    end
  end
  return paragraphs, first_lines
end

---Gives the editor control, and goes on a little later.
local function pause()
  local waiting = coroutine.running()
  vim.defer_fn(function()
    assert(coroutine.resume(waiting))
  end, 10)
  coroutine.yield()
end

---@param question string
local function search(question)
  local buffer = vim.api.nvim_get_current_buf()
  local paragraphs, first_lines = read_paragraphs(buffer)
  if #paragraphs == 0 then
    return vim.notify("Search: the buffer is empty")
  end
  local task = worker:submit(question, paragraphs)
  local ok, scores, positions = pcall(task.await, task, pause)
  if not ok then
    return vim.notify("Search: " .. scores, vim.log.levels.ERROR)
  end
  local items = {}
  for i, at in ipairs(positions) do
    items[i] =
      { bufnr = buffer, lnum = first_lines[at], text = ("%.2f %s"):format(scores[i], paragraphs[at]) }
  end
  vim.fn.setqflist({}, " ", { title = question, items = items })
  vim.cmd("copen " .. #items)
end

vim.api.nvim_create_user_command("Search", function(command)
  coroutine.wrap(search)(command.args)
end, { nargs = 1 })
