local ty = require("tycho")
local nn, F = ty.nn, ty.nn.functional

local PAD, START, WORDS, WIDTH, LENGTH = 1, 2, 12, 32, 6

local Copier = nn.Module:extend("Copier")

function Copier:init()
  self.embedding = nn.Embedding(WORDS, WIDTH, { padding_idx = PAD })
  self.encoder = nn.GRU(WIDTH, WIDTH / 2, { batch_first = true, bidirectional = true })
  self.decoder = nn.LSTMCell(2 * WIDTH, WIDTH)
  self.head = nn.Linear(WIDTH, WORDS, false)
  self.head.weight = self.embedding.weight
end

function Copier:forward(source, lengths, previous)
  local memory = self.encoder(self.embedding(source), { lengths = lengths })
  local context, scores, state =
    memory:new_zeros(#source, WIDTH), memory:new_zeros(#source, WORDS, LENGTH), nil
  for t = 1, LENGTH do
    state = self.decoder(ty.cat({ self.embedding(previous[{ {}, t }]), context }, -1), state)
    local weights =
      ty.einsum("btw,bw->bt", memory, state[1]):masked_fill(source:eq(PAD), -math.huge):softmax(-1)
    context = weights:unsqueeze(2):bmm(memory):squeeze(2)
    scores[{ {}, {}, t }] = self.head(context + state[1])
  end
  return scores
end

require("spec.support.program")("a sequence-to-sequence model with attention", 100, 0.6, function(device)
  local model, on = Copier():to(device), { device = device }
  local opt = ty.optim.AdamW(model:parameters(), { lr = 0.01 })
  return function()
    local lengths = ty.randint(2, LENGTH, { 16 }, on)
    local words = ty.randint(START + 1, WORDS, { 16, LENGTH }, on)
    words[ty.range(1, LENGTH, on):gt(lengths:unsqueeze(2))] = PAD
    local previous = F.pad(words[{ {}, { 1, -2 } }], { 1, 0 }, { value = START })
    local loss = F.cross_entropy(model(words, lengths, previous), words, { ignore_index = PAD })
    opt:zero_grad()
    loss:backward()
    opt:step()
    return loss
  end
end)
