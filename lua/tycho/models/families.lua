---For each `model_type` of config.json, the file in this folder that returns the list of its classes.
---@type table<string, string|table[]>
return {
  bert = "encoders.bert",
  dinov2 = "vision.dinov2",
  distilbert = "encoders.distilbert",
  gemma3 = "decoders.gemma3",
  gemma3_text = "decoders.gemma3",
  gpt2 = "decoders.gpt2",
  llama = "decoders.llama",
  mistral = "decoders.mistral",
  qwen2 = "decoders.qwen2",
  qwen3 = "decoders.qwen3",
  qwen3_moe = "decoders.qwen3_moe",
  roberta = "encoders.roberta",
  timm = "resnet.timm",
  vit = "vision.vit",
  whisper = "whisper",
  ["xlm-roberta"] = "encoders.xlm_roberta",
}
