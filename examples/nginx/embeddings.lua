-- Answers POST /v1/embeddings. The model runs on a thread, so nginx goes on serving meanwhile, and the requests that
-- arrive during one batch make up the next. nginx.conf says how to start it.
local json = require("cjson.safe")
local semaphore = require("ngx.semaphore")
local ty = require("tycho")

local MODEL = os.getenv("EMBEDDER") or "sentence-transformers/all-MiniLM-L6-v2"
local BATCH_TEXTS, MOST_WAITING, WAIT_SECONDS = 256, 1024, 60

---@class Request
---@field texts string[]
---@field answered any A semaphore.
---@field vectors? tycho.Tensor
---@field failure? string
---@field batch_size? integer The requests that ran together.

local embeddings = {}

local embedder -- set only in the thread's own copy of this variable

---@param texts string[]
---@return tycho.Tensor
local function embed(texts)
  embedder = embedder or ty.models.embedder(MODEL, { device = ty.best_device() })
  return embedder:encode(texts):cpu()
end

local worker, arrived
local waiting = {} ---@type Request[]

---@param batch Request[]
local function run(batch)
  local texts = {}
  for _, request in ipairs(batch) do
    table.move(request.texts, 1, #request.texts, #texts + 1, texts)
  end
  local task = worker:submit(texts)
  local ok, result = pcall(task.await, task)
  local first = 1
  for _, request in ipairs(batch) do
    if ok then
      request.vectors, request.batch_size = result:narrow(1, first, #request.texts), #batch
      first = first + #request.texts
    elseif #batch > 1 then
      run({ request }) -- one bad text should not fail the others
    else
      request.failure = result
    end
    request.answered:post()
  end
end

local function run_batches()
  while waiting[1] or not ngx.worker.exiting() do
    local batch, texts = {}, 0
    while waiting[1] and texts + #waiting[1].texts <= BATCH_TEXTS do
      texts, batch[#batch + 1] = texts + #waiting[1].texts, table.remove(waiting, 1)
    end
    if batch[1] then
      run(batch)
    else
      arrived:wait(0.2)
    end
  end
end

---Call it after nginx has forked: a GPU cannot be inherited.
function embeddings.start()
  worker, arrived = ty.Worker(embed), semaphore.new()
  worker:submit({}) -- loads the model
  assert(ngx.timer.at(0, run_batches))
end

---@param status integer
---@param body table
local function respond(status, body)
  ngx.status, ngx.header.content_type = status, "application/json"
  ngx.say(json.encode(body))
  return ngx.exit(ngx.HTTP_OK)
end

local function refuse(status, message)
  return respond(status, { error = { message = message } })
end

---@return string[]?
local function read_texts()
  ngx.req.read_body()
  local body = json.decode(ngx.req.get_body_data() or "")
  local input = type(body) == "table" and body.input
  local texts = type(input) == "table" and input or { input }
  for _, text in ipairs(texts) do
    if type(text) ~= "string" then
      return nil
    end
  end
  return #texts > 0 and #texts <= BATCH_TEXTS and texts or nil
end

function embeddings.serve()
  local request = { texts = read_texts(), answered = semaphore.new() }
  if not request.texts then
    return refuse(400, ('send {"input": ...} with a text, or a list of 1 to %d'):format(BATCH_TEXTS))
  elseif #waiting >= MOST_WAITING then
    return refuse(503, "too many requests are waiting")
  end
  table.insert(waiting, request)
  arrived:post()
  if not request.answered:wait(WAIT_SECONDS) then
    return refuse(504, "the model took too long")
  elseif request.failure then
    ngx.log(ngx.ERR, request.failure)
    return refuse(500, "the model failed; the server's log says why")
  end
  local data = {}
  for i, vector in ipairs(request.vectors:totable()) do
    data[i] = { object = "embedding", index = i - 1, embedding = vector }
  end
  ngx.header["X-Batch-Size"] = request.batch_size
  return respond(200, { object = "list", data = data, model = MODEL })
end

return embeddings
