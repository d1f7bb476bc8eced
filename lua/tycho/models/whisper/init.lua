---Whisper: an encoder of 30 seconds of sound, and a decoder that writes what was said.
local activations = require("tycho.models.activations")
local check = require("tycho.check")
local Encoder = require("tycho.models.encoders.encoder")
local head = require("tycho.models.head")
local S = require("tycho.models.pretrained.settings")
local spectrogram = require("tycho.models.whisper.spectrogram")
local transcribe_options = require("tycho.models.whisper.options")
local transcription = require("tycho.models.whisper.transcription")
local ty = require("tycho")

local nn, F = ty.nn, ty.nn.functional

local IGNORED = -100

local Attention = nn.Module:extend("Attention")

function Attention:init(config, heads)
  self.heads, self.attention_dropout = heads, config.attention_dropout
  for _, name in ipairs({ "k_proj", "v_proj", "q_proj", "out_proj" }) do
    self[name] = nn.Linear(config.d_model, config.d_model, name ~= "k_proj")
  end
end

function Attention:keys_and_values(x)
  return {
    keys = Encoder.split_heads(self.k_proj(x), self.heads),
    values = Encoder.split_heads(self.v_proj(x), self.heads),
  }
end

---`seen` holds keys and values, and `limits` the options that say which of them each query may see.
function Attention:forward(x, seen, limits)
  local q, dropout =
    Encoder.split_heads(self.q_proj(x), self.heads), self.training and self.attention_dropout or 0
  local y = F.scaled_dot_product_attention(q, seen.keys, seen.values, nil, dropout, limits or {})
  return self.out_proj(y:transpose(2, 3):flatten(3))
end

local Layer = nn.Module:extend("Layer")

function Layer:init(config, side)
  local width, heads, inner = config.d_model, config[side .. "_attention_heads"], config[side .. "_ffn_dim"]
  self.self_attn = Attention(config, heads)
  self.self_attn_layer_norm = nn.LayerNorm(width)
  if side == "decoder" then
    self.encoder_attn = Attention(config, heads)
    self.encoder_attn_layer_norm = nn.LayerNorm(width)
  end
  self.fc1 = nn.Linear(width, inner)
  self.fc2 = nn.Linear(inner, width)
  self.final_layer_norm = nn.LayerNorm(width)
  self.activation = activations[config.activation_function]
  self.dropout, self.activation_dropout = nn.Dropout(config.dropout), nn.Dropout(config.activation_dropout)
end

---In the decoder, `heard` holds the keys and values of the sound, and `cache` may hold those of earlier tokens.
function Layer:forward(x, heard, cache, positions)
  local normed = self.self_attn_layer_norm(x)
  local own, limits = self.self_attn:keys_and_values(normed), heard and { is_causal = true }
  if cache then
    cache.keys:index_copy_(3, positions, own.keys)
    cache.values:index_copy_(3, positions, own.values)
    own, limits = cache, { last_key = positions }
  end
  x = x + self.dropout(self.self_attn(normed, own, limits))
  if heard then
    x = x + self.dropout(self.encoder_attn(self.encoder_attn_layer_norm(x), heard))
  end
  x = x + self.dropout(self.fc2(self.activation_dropout(self.activation(self.fc1(self.final_layer_norm(x))))))
  return not heard and x.dtype == "float16" and x:clamp(-64504, 64504) or x -- large encoders would overflow
end

local function stack(config, side)
  Encoder.check_heads(config, "d_model", side .. "_attention_heads")
  local layers = {}
  for i = 1, config[side .. "_layers"] do
    layers[i] = Layer(config, side)
  end
  return layers
end

---The encoder's positions: waves of many lengths, which are not trained.
local Sinusoids = nn.Module:extend("Sinusoids")

function Sinusoids:init(length, width)
  check.that(width % 2 == 0 and width > 2, "the setting d_model", "even and above 2", width)
  self.weight = ty.parameter(ty.empty(length, width), false)
  self:reset_parameters()
end

function Sinusoids:reset_parameters()
  local half = self.weight:size(2) / 2
  local angles =
    ty.outer(ty.arange(0, #self.weight):double(), 10000 ^ (ty.arange(0, half):double() / (1 - half)))
  self.weight:detach():copy_(ty.cat({ angles:sin(), angles:cos() }, 2))
end

local AudioEncoder = nn.Module:extend("AudioEncoder")

function AudioEncoder:init(config)
  self.conv1 = nn.Conv1d(config.num_mel_bins, config.d_model, 3, { padding = 1 })
  self.conv2 = nn.Conv1d(config.d_model, config.d_model, 3, { stride = 2, padding = 1 })
  self.embed_positions = Sinusoids(config.max_source_positions, config.d_model)
  self.dropout, self.layers = nn.Dropout(config.dropout), stack(config, "encoder")
  self.layer_norm = nn.LayerNorm(config.d_model)
end

function AudioEncoder:forward(mels)
  local bins, frames = self.conv1.weight:size(2), 2 * #self.embed_positions.weight
  local fits = check.is_tensor(mels) and mels:dim() == 3 and mels:size(2) == bins and mels:size(3) == frames
  check.that(fits, "input_features", ("[batch, %d, %d], as model:log_mels gives"):format(bins, frames), mels)
  local x = F.gelu(self.conv2(F.gelu(self.conv1(mels:to(self.conv1.weight.dtype)))))
  x = self.dropout(x:transpose(2, 3) + self.embed_positions.weight)
  for _, layer in ipairs(self.layers) do
    x = layer(x)
  end
  return self.layer_norm(x)
end

local TextDecoder = nn.Module:extend("TextDecoder")

function TextDecoder:init(config)
  self.embed_tokens = require("tycho.models.encoders.text").word_embeddings(config, config.d_model)
  self.embed_positions = nn.Embedding(config.max_target_positions, config.d_model)
  self.dropout, self.layers = nn.Dropout(config.dropout), stack(config, "decoder")
  self.layer_norm = nn.LayerNorm(config.d_model)
end

---Each layer's keys and values for the encoder's output.
function TextDecoder:listen(encoded)
  local heard = {}
  for i, layer in ipairs(self.layers) do
    heard[i] = layer.encoder_attn:keys_and_values(encoded)
  end
  return heard
end

function TextDecoder:forward(ids, heard, cache, positions)
  local places = self.embed_positions
  local fits = check.is_tensor(ids)
    and ids:dim() == 2
    and ids:size(2) <= #places.weight
    and #ids == #heard[1].keys
  check.that(
    fits,
    "decoder_input_ids",
    ("a row of up to %d ids for each recording"):format(#places.weight),
    ids
  )
  local x = self.dropout(
    self.embed_tokens(ids) + (cache and places(positions) or places.weight:narrow(1, 1, ids:size(2)))
  )
  for i, layer in ipairs(self.layers) do
    x = layer(x, heard[i], cache and cache[i], positions)
  end
  return self.layer_norm(x)
end

local Whisper = Encoder:extend("Whisper")

Whisper.model_type, Whisper.base_prefix = "whisper", "model"
Whisper.settings = {
  vocab_size = S.count(51865),
  num_mel_bins = S.count(80),
  d_model = S.count(384),
  encoder_layers = S.layers(4),
  decoder_layers = S.layers(4),
  encoder_attention_heads = S.count(6),
  decoder_attention_heads = S.count(6),
  encoder_ffn_dim = S.count(1536),
  decoder_ffn_dim = S.count(1536),
  max_source_positions = S.count(1500),
  max_target_positions = S.count(448),
  activation_function = S.activation("gelu"),
  dropout = S.probability(0),
  attention_dropout = S.probability(0),
  activation_dropout = S.probability(0),
  init_std = S.number(0.02),
  decoder_start_token_id = S.natural(50257),
  pad_token_id = S.nullable(S.natural(50256)),
  tie_word_embeddings = S.flag(true),
}

-- These change nothing outside training, so a model that has them still opens.
local training_settings =
  { encoder_layerdrop = S.only(0), decoder_layerdrop = S.only(0), apply_spec_augment = S.only(false) }

function Whisper:initialize(layer)
  return Encoder.initialize(self, layer, self.config.init_std)
end

local Model = Whisper:extend("WhisperModel")

function Model:init(config)
  config = self:configure(config)
  self.encoder = AudioEncoder(config)
  self.decoder = TextDecoder(config)
end

local read_call = check.signature("the model", "input_features decoder_input_ids")

function Model:forward(...)
  local args = read_call(...)
  for name, setting in pairs(self.training and training_settings or {}) do
    if self.config[name] then
      setting.verify("in training, the setting " .. name, self.config[name])
    end
  end
  return self.decoder(args.decoder_input_ids, self.decoder:listen(self.encoder(args.input_features)))
end

---Whisper with its output layer. `model(input_features, decoder_input_ids)` gives logits.
---
---    local model = ty.models.from_pretrained("openai/whisper-tiny")
---    print(model:transcribe(ty.audio.load("talk.mp3", { sample_rate = 16000 })))
---@class tycho.models.Whisper: tycho.models.Encoder
---@field model any
---@field proj_out tycho.nn.Linear|function
---@field tokenizer any
---@field preprocessor_config table
---@field session? tycho.models.WhisperSession What `transcribe` keeps between calls.
local Transcriber = Whisper:extend("WhisperForConditionalGeneration")

Transcriber.generation_settings = transcribe_options.settings

---@param config table
function Transcriber:init(config)
  self.model = Model(config)
  self.config = self.model.config
  self.proj_out = nn.Linear(self.config.d_model, self.config.vocab_size, false)
  if self.config.tie_word_embeddings then
    self.proj_out.weight = self.model.decoder.embed_tokens.weight
  end
  self.preprocessor_config = spectrogram.settings({ feature_size = self.config.num_mel_bins }, self.config)
end

---@param ... any input_features, decoder_input_ids
---@return tycho.Tensor logits Shape [batch, length, vocabulary].
function Transcriber:forward(...)
  return self.proj_out(self.model(...))
end

local read_loss = check.signature("loss", "input_features labels")

---The mean cross-entropy of writing `labels` [batch, length], which follow the start token. Those of -100 are ignored.
---
---    model:loss(model:log_mels(samples), labels):backward()
---@param ... any input_features, labels
---@return tycho.Tensor
function Transcriber:loss(...)
  local args, config = read_loss(...), self.config
  local labels = args.labels
  check.that(
    check.is_tensor(labels) and labels:dim() == 2,
    "loss: labels",
    "a tensor [batch, length]",
    labels
  )
  local ids = labels:long():pad({ 1, -1 }, "constant", config.decoder_start_token_id + 1)
  local features =
    self.model(args.input_features, ids:masked_fill(ids:eq(IGNORED), (config.pad_token_id or 0) + 1))
  return head.loss(features, labels:long(), head.if_linear(self.proj_out), self.proj_out)
end

---The model's input [batch, mel bins, frames] for a batch or a list of recordings of one channel at 16 kHz. Each is
---padded with silence to 30 seconds.
---
---    local input_features = model:log_mels({ ty.zeros(16000), ty.zeros(24000) })
---@param samples tycho.Tensor|tycho.Tensor[]
---@return tycho.Tensor
function Transcriber:log_mels(samples, ...)
  check.no_more("log_mels", ...)
  return spectrogram.batch(self, samples)
end

local read_transcribe = transcribe_options.read

---The text of a recording of any length, [samples] or [channels, samples] at 16 kHz or `sample_rate`, and details:
---the `language`, the `ids`, and `chunks` with a `text` and a `timestamp` of { start, end } in seconds.
---
---    local text, details = model:transcribe(samples, { language = "fr", return_timestamps = true })
---@param ... any samples, { language, task, sample_rate, return_timestamps, prompt, on_chunk, ... }
---@return string text
---@return tycho.models.Transcript details
function Transcriber:transcribe(...)
  return transcription(self, read_transcribe(...))
end

---@param source string
---@param options { revision?: string }
---@return any
---@nodoc
function Transcriber:load_processor(source, options)
  spectrogram.read(self, source, options.revision)
  self.tokenizer = Whisper.load_processor(self, source, options)
  return self.tokenizer
end

---As for any model, and with the settings of the spectrogram.
---@param ... any path, { max_shard_size }
function Transcriber:save_pretrained(...)
  Whisper.save_pretrained(self, ...)
  spectrogram.write(self, type((...)) == "table" and (...).path or (...))
end

return { Transcriber, Model }
