local check = require("tycho.check")
local Folder = require("tycho.models.sentences.folder")
local TextModel = require("tycho.models.sentences.text_model")
local ty = require("tycho")

---Reads a query and a passage together and scores how well they match, as sentence-transformers' `CrossEncoder` does.
---
---    local reranker = ty.models.reranker("cross-encoder/ms-marco-MiniLM-L6-v2")
---    print(reranker:rank("Where do cats sleep?", { "Dogs bark.", "Cats nap in the sun." })[1].text)
---@class tycho.models.Reranker: tycho.models.TextModel
---@field activation fun(x: tycho.Tensor): tycho.Tensor
local Reranker = TextModel:extend("Reranker")

---@param args { source: string, dtype?: string, device?: string, revision?: string }
function Reranker:init(args)
  local folder = Folder.open(args, "sequence-classification", {})
  TextModel.init(self, folder, args)
  local config, class = self.model.config, self.model.class_name
  check.that(
    class:find("ForSequenceClassification$"),
    args.source,
    "a model for sequence classification",
    class
  )
  local activation = folder.settings.activation_fn
    or check.has(config.sentence_transformers, "activation_fn") and config.sentence_transformers.activation_fn
    or config.sbert_ce_default_activation_function
    or #self.model.labels == 1 and "torch.nn.Sigmoid"
  self.activation = Folder.activation(args.source .. ": activation_fn", activation or "torch.nn.Identity")
end

local read_predict =
  check.signature("predict", "pairs * prompt? prompt_name? batch_size?", { batch_size = 32 })

---Float32 scores [n] for a list of { query, passage }, or [n, labels] if the model has several.
---
---    reranker:predict({ { "Where do cats sleep?", "Cats nap in the sun." } })
---@param ... any pairs, { prompt, prompt_name, batch_size }
---@return tycho.Tensor
function Reranker:predict(...)
  local args, items = read_predict(...), {}
  check.type("predict: pairs", args.pairs, "table")
  check.positive_integer("predict: batch_size", args.batch_size)
  local prompt = self:prompt_of("predict", args)
  check.list("predict: pairs", args.pairs)
  for i = 1, #args.pairs do
    local pair = args.pairs[i]
    local fits = type(pair) == "table"
      and #pair == 2
      and type(pair[1]) == "string"
      and type(pair[2]) == "string"
    check.that(fits, "predict: pair " .. i, "a list of two texts", pair)
    items[i] = { self:cased(prompt .. pair[1]), self:cased(pair[2]) }
  end
  local scores = self:map(items[1] and items or { { ".", "." } }, args.batch_size, function(ids, options)
    return self.activation(self.model(ids, options):float())
  end)
  return scores:narrow(1, 1, #items):squeeze(2)
end

local read_rank = check.signature("rank", "query documents top_k? * prompt? prompt_name? batch_size?")

---The documents from the best match down, or the first `top_k`: a list of { corpus_id, score, text }.
---
---    local best = reranker:rank("Where do cats sleep?", { "Dogs bark.", "Cats nap in the sun." }, 1)[1]
---@param ... any query, documents, top_k, { prompt, prompt_name, batch_size }
---@return { corpus_id: integer, score: number, text: string }[]
function Reranker:rank(...)
  local args, list, ranked = read_rank(...), {}, {}
  check.type("rank: documents", args.documents, "table")
  check.natural("rank: top_k", args.top_k or 0)
  check.that(#self.model.labels == 1, "rank: the number of the model's labels", "1", #self.model.labels)
  check.list("rank: documents", args.documents)
  for i = 1, #args.documents do
    list[i] = { args.query, args.documents[i] }
  end
  local options = { prompt = args.prompt, prompt_name = args.prompt_name, batch_size = args.batch_size }
  local scores, places = self:predict(list, options):cpu():topk(math.min(args.top_k or #list, #list))
  for i, place in ipairs(places:totable()) do
    ranked[i] = { corpus_id = place, score = scores[i]:item(), text = args.documents[place] }
  end
  return ranked
end

local read = check.signature("ty.models.reranker", "source * dtype? device? revision?")

---Opens a cross-encoder, on the hub or in a folder.
---
---    local scores = ty.models.reranker("cross-encoder/ms-marco-MiniLM-L6-v2"):predict({ { "cats", "A kitten naps." } })
---@param ... any source, { dtype, device, revision }
---@return tycho.models.Reranker
local function reranker(...)
  local args = read(...)
  return ty.hub.snapshot(function()
    return Reranker(args):eval()
  end)
end

return reranker
