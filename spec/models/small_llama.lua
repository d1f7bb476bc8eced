-- A small Llama whose weights are large enough for every token and position to matter.
local ty = require("tycho")

return function(changes, options)
  local config = {
    model_type = "llama",
    vocab_size = 262,
    hidden_size = 32,
    intermediate_size = 48,
    num_hidden_layers = 2,
    num_attention_heads = 4,
    num_key_value_heads = 2,
    initializer_range = 0.3,
  }
  for key, value in pairs(changes or {}) do
    config[key] = value
  end
  ty.manual_seed(3)
  return ty.models.from_config(config, options):eval()
end
