-- Folders with a small random BERT, ViT or Whisper, made without Python.
local shell = require("spec.support.shell")
local ty = require("tycho")

local tiny = {}

tiny.WORDS = "the a cat dog bird sleeps barks sings good bad day query : é low high"

local function write_tokenizer(folder, before, after, extra, config)
  local vocab, added, count = {}, {}, 0
  for token in ("%s %s %s"):format(before, tiny.WORDS, after):gmatch("%S+") do
    vocab[token], count = count, count + 1
    added[#added + 1] = token:find("^[<[]") and { id = vocab[token], content = token, special = true } or nil
  end
  extra.model = { type = "WordLevel", vocab = vocab, unk_token = "[UNK]" }
  extra.added_tokens, extra.pre_tokenizer = added, { type = "Whitespace" }
  ty.tokenizers.new(extra, config):save_pretrained(folder)
  return count
end

local function shaken(config, spread)
  ty.manual_seed(1)
  local model = ty.models.from_config(config)
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():add_(ty.randn_like(parameter) * spread)
  end
  return model
end

function tiny.bert(folder, changes, spread)
  local pairs_of_texts =
    { post_processor = { type = "BertProcessing", cls = { "[CLS]", 2 }, sep = { "[SEP]", 3 } } }
  local config = {
    model_type = "bert",
    vocab_size = write_tokenizer(
      folder,
      "[PAD] [UNK] [CLS] [SEP]",
      "",
      pairs_of_texts,
      { pad_token = "[PAD]", sep_token = "[SEP]" }
    ),
    hidden_size = 16,
    num_hidden_layers = 1,
    num_attention_heads = 2,
    intermediate_size = 24,
    max_position_embeddings = 32,
  }
  for key, value in pairs(changes or {}) do
    config[key] = value
  end
  shaken(config, spread or 0.3):save_pretrained(folder)
  return folder
end

function tiny.vit(folder, preprocessing)
  local config =
    { model_type = "vit", architectures = { "ViTForImageClassification" }, image_size = 8, patch_size = 4 }
  config.hidden_size, config.num_hidden_layers, config.num_attention_heads, config.intermediate_size =
    8, 1, 2, 8
  shaken(config, 0.3):save_pretrained(folder)
  shell.write(folder .. "/preprocessor_config.json", preprocessing)
  return folder
end

-- It hears one second at a time. From 0, the ids are [UNK], the words, those below, and then 51 timestamps.
function tiny.whisper(folder, spread)
  local controls =
    "<|endoftext|> <|startoftranscript|> <|en|> <|fr|> <|translate|> <|transcribe|> <|startofprev|> "
  for i = 0, 50 do
    controls = controls .. (i == 0 and "<|nospeech|> <|notimestamps|> " or "") .. ("<|%.2f|> "):format(i / 50)
  end
  local config = { model_type = "whisper", vocab_size = write_tokenizer(folder, "[UNK]", controls, {}, {}) }
  config.d_model, config.num_mel_bins, config.max_source_positions, config.max_target_positions =
    32, 16, 50, 40
  config.decoder_start_token_id, config.pad_token_id, config.eos_token_id, config.bos_token_id =
    18, 17, 17, 17
  for _, side in ipairs({ "encoder", "decoder" }) do
    config[side .. "_layers"], config[side .. "_attention_heads"], config[side .. "_ffn_dim"] = 1, 2, 32
  end
  local model = shaken(config, spread)
  model.preprocessor_config.chunk_length = 1
  model:save_pretrained(folder)
  shell.write(
    folder .. "/generation_config.json",
    [[{"decoder_start_token_id": 18, "eos_token_id": 17, "pad_token_id": 17, "max_length": 40, "is_multilingual": true,
    "lang_to_id": {"<|en|>": 19, "<|fr|>": 20}, "task_to_id": {"translate": 21, "transcribe": 22},
    "prev_sot_token_id": 23, "no_timestamps_token_id": 25, "max_initial_timestamp_index": 10,
    "forced_decoder_ids": [ [1, null], [2, 22] ], "begin_suppress_tokens": [1, 17],
    "suppress_tokens": [0, 18, 19, 20, 21, 22, 23, 24]}]]
  )
  return folder
end

return tiny
