local nn = require("tycho").nn

---@class tycho.bench.CharLSTM: tycho.nn.Module
local CharLSTM = nn.Module:extend("CharLSTM")

---@param hidden integer
function CharLSTM:init(hidden)
  self.tokens = nn.Embedding(65, 128)
  self.lstm = nn.LSTM(128, hidden, 2, { batch_first = true })
  self.head = nn.Linear(hidden, 65)
end

---@param ids tycho.Tensor Shape [batch, length].
---@return tycho.Tensor
function CharLSTM:forward(ids)
  local states = self.lstm(self.tokens(ids))
  return self.head(states)
end

return CharLSTM
