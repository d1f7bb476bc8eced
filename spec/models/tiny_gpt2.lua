-- Writes a small GPT-2 with random weights to a folder, as transformers would.
local json = require("cjson")
local shell = require("spec.support.shell")
local ty = require("tycho")

local tiny = {}

tiny.config = { vocab_size = 262, n_positions = 16, n_embd = 32, n_layer = 2, n_head = 2 }
-- Tokens 257 to 261, counted from 1, after the 256 bytes in order. U+0120 spells a space.
tiny.merges = { "h e", "\196\160 t", "\196\160t he", "l l", "\196\160 \196\160" }

local function vocabulary()
  local ids, shifted = { ["<|endoftext|>"] = 261 }, 0
  for byte = 0, 255 do
    local visible = string.char(byte):find("[!-~\161-\172\174-\255]")
    local code = visible and byte or 256 + shifted
    shifted = shifted + (visible and 0 or 1)
    ids[code < 128 and string.char(code) or string.char(192 + bit.rshift(code, 6), 128 + code % 64)] = byte
  end
  for i, merge in ipairs(tiny.merges) do
    ids[merge:gsub(" ", "")] = 255 + i
  end
  return ids
end

-- Returns the model that it saved.
function tiny.write(folder)
  ty.manual_seed(5)
  local model, weights = ty.models.gpt2.GPT2(tiny.config), {}
  for name, parameter in model:named_parameters() do
    weights["transformer." .. name] = parameter:detach():add_(ty.randn(parameter.shape) * 0.3)
  end
  weights["transformer.h.0.attn.bias"] = ty.ones(1, 1, 16, 16)
  ty.save(folder .. "/model.safetensors", weights)
  shell.write(folder .. "/config.json", json.encode(tiny.config))
  shell.write(folder .. "/vocab.json", json.encode(vocabulary()))
  shell.write(folder .. "/merges.txt", "#version: 0.2\r\n" .. table.concat(tiny.merges, "\r\n") .. "\r\n")
  return model
end

return tiny
