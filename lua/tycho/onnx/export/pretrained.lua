---`ty.onnx.export_pretrained`: a text model with the inputs that servers and Hugging Face's tokenizers supply.
local check = require("tycho.check")
local export = require("tycho.onnx.export")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

local TEXT = { "batch", "length" }

---Holds the model, so that it is traced in evaluation mode and its weights have names.
local Served = ty.nn.Module:extend("Served")

function Served:init(model, call)
  self.model, self.call = model, call
end

function Served:forward(...)
  return self.call(...)
end

local function encoder_job(model, like)
  local ids, names =
    ty.ones({ 2, 3 }, { dtype = "int64", device = like.device }), { "input_ids", "attention_mask" }
  local job = { inputs = { ids, ids }, input_names = names, dynamic_axes = {} }
  if model.uses_token_types or model.config and (model.config.type_vocab_size or 0) > 1 then
    job.inputs[3], names[3] = ids, "token_type_ids"
  end
  for _, name in ipairs(names) do
    job.dynamic_axes[name] = TEXT
  end
  local class = model.class_name
  job.output_names = class:find("ForQuestionAnswering$") and { "start_logits", "end_logits" }
    or { class:find("Model$") and "last_hidden_state" or model.config and "logits" or "sentence_embedding" }
  function job.call(input_ids, attention_mask, token_type_ids)
    local results = {
      model(
        input_ids + 1,
        { attention_mask = attention_mask, token_type_ids = token_type_ids and token_type_ids + 1 }
      ),
    }
    return unpack(results, 1, #job.output_names)
  end
  return job
end

local function decoder_job(model, like)
  local PAST, LENGTH = 2, 3
  local function integers(length)
    return ty.ones({ 2, length }, { dtype = "int64", device = like.device })
  end
  local job = {
    inputs = { integers(LENGTH), integers(PAST + LENGTH), integers(LENGTH), {} },
    input_names = { "input_ids", "attention_mask", "position_ids" },
    output_names = { "logits" },
    dynamic_axes = { input_ids = TEXT, attention_mask = { "batch", "past + length" }, position_ids = TEXT },
    ranges = { past = { 0 } },
  }
  for i, layer in ipairs(model:new_cache(2, PAST)) do
    job.inputs[4][i] = { layer.keys, layer.values }
    for _, part in ipairs({ "key", "value" }) do
      local name = ("past_key_values.%d.%s"):format(i - 1, part)
      job.dynamic_axes[name] = { "batch", false, "past" }
      table.insert(job.input_names, name)
      table.insert(job.output_names, ("present.%d.%s"):format(i - 1, part))
    end
  end
  function job.call(ids, attention_mask, position_ids, past)
    local cache, earlier, length = {}, past[1][1]:size(3), ids:size(2)
    for i, layer in ipairs(past) do
      cache[i] = { keys = layer[1]:pad({ 0, 0, 0, length }), values = layer[2]:pad({ 0, 0, 0, length }) }
    end
    local slots = ty.range(earlier + 1, earlier + length, { device = ids.device })
    local logits =
      model(ids + 1, cache, slots, { attention_mask = attention_mask, position_ids = position_ids + 1 })
    return logits, cache
  end
  return job
end

local read = check.signature("ty.onnx.export_pretrained", "model path * external_data?")

return function(...)
  local args = read(...)
  local model = tree.module_of(args.model)
  local is_text = model
    and (model.pooling_modes or model.config and model.config.vocab_size and not model.transcribe)
  check.that(
    is_text,
    "ty.onnx.export_pretrained: the model",
    "a text encoder, an embedder or a decoder of ty.models; others go through ty.onnx.export",
    args.model
  )
  for _, weight in ipairs(model:parameters()) do
    if weight.dtype == "bfloat16" then -- for which ONNX Runtime lacks most operators
      model = model:clone():float()
      break
    end
  end
  local job = (model.new_cache and decoder_job or encoder_job)(model, model:parameters()[1])
  export(Served(model, job.call), job.inputs, args.path, {
    input_names = job.input_names,
    output_names = job.output_names,
    dynamic_axes = job.dynamic_axes,
    ranges = job.ranges,
    external_data = args.external_data,
  })
end
