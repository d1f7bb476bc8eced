local check = require("tycho.check")
local F = require("tycho.nn.functional")
local init = require("tycho.nn.initializers")
local Module = require("tycho.nn.module")
local operators = require("tycho.native").operators
local ty = require("tycho")

---@alias tycho.nn.RecurrentState tycho.Tensor|tycho.Tensor[] An LSTM's is `{ h, c }`.

local gate_count = { relu = 1, tanh = 1, gru = 3, lstm = 4 }

---What cells and layers share.
---@class tycho.nn.Recurrent: tycho.nn.Module
---@field cell "relu"|"tanh"|"gru"|"lstm"
---@field input_size integer
---@field hidden_size integer
---@field bias boolean
---@field [string] any
local Recurrent = Module:extend("Recurrent")

---@return string
function Recurrent:extra_repr()
  return ("%d -> %d"):format(self.input_size, self.hidden_size)
end

function Recurrent:reset_parameters()
  local bound = 1 / math.sqrt(self.hidden_size)
  for _, parameter in ipairs(self:parameters(false)) do
    init.uniform_(parameter, -bound, bound)
  end
end

local function set_up(self, args, cell)
  local owner = "nn." .. self.class_name .. ": "
  check.positive_integer(owner .. "input_size", args.input_size)
  check.positive_integer(owner .. "hidden_size", args.hidden_size)
  check.type(owner .. "bias", args.bias, "boolean")
  check.one_of(owner .. "nonlinearity", args.nonlinearity, { "tanh", "relu" })
  self.cell, self.bias = cell or args.nonlinearity, args.bias
  self.input_size, self.hidden_size = args.input_size, args.hidden_size
end

local function add_weights(self, args, suffix, inputs)
  local rows = gate_count[self.cell] * self.hidden_size
  local function add(name, shape)
    self[name .. suffix] = ty.parameter(ty.empty(shape, { device = args.device, dtype = args.dtype }))
  end
  add("weight_ih", { rows, inputs })
  add("weight_hh", { rows, self.proj_size or self.hidden_size })
  if self.bias then
    add("bias_ih", { rows })
    add("bias_hh", { rows })
  end
  if self.proj_size then
    add("weight_hr", { self.proj_size, self.hidden_size })
  end
end

local function run(self, operator, suffix, x, ...)
  local weight_ih, weight_hh = self["weight_ih" .. suffix], self["weight_hh" .. suffix]
  return operator(
    self.cell,
    x,
    weight_ih,
    weight_hh,
    self["bias_ih" .. suffix],
    self["bias_hh" .. suffix],
    ...
  )
end

---Returns whether `x` has a batch dimension.
local function check_input(self, x, rank, layout)
  check.tensor("input", x)
  if (x:dim() ~= rank and x:dim() ~= rank - 1) or x:size(-1) ~= self.input_size then
    check.fail(
      "input is %s, expected [%s, %d] or the same with no batch",
      check.describe(x),
      layout,
      self.input_size
    )
  end
  return x:dim() == rank
end

---The state as h and c, each given a batch dimension if it should have none.
local function read_state(self, state, shape, batched)
  if state == nil then
    return nil, nil
  elseif self.cell == "lstm" then
    check.that(type(state) == "table" and #state == 2, "an LSTM's state", "{ h, c }", state)
    check.list("an LSTM's state", state)
  end
  if not batched then
    table.remove(shape, #shape - 1)
  end
  local parts = {}
  for i, part in ipairs(self.cell == "lstm" and state or { state }) do
    shape[#shape] = i == 1 and self.proj_size or self.hidden_size
    local wanted = table.concat(shape, ", ")
    local fits = ty.is_tensor(part) and table.concat(part.shape, ", ") == wanted
    check.that(
      fits,
      i == 1 and "the hidden state" or "the cell state",
      "a tensor of shape [" .. wanted .. "]",
      part
    )
    parts[i] = batched and part or part:unsqueeze(#shape)
  end
  return parts[1], parts[2]
end

local defaults = {
  num_layers = 1,
  nonlinearity = "tanh",
  bias = true,
  batch_first = false,
  dropout = 0,
  bidirectional = false,
}

---@class tycho.nn.RecurrentCell: tycho.nn.Recurrent
local Cell = Recurrent:extend("RecurrentCell")

---The state after one step.
---
---    local cell = nn.LSTMCell(4, 8)
---    local state = cell(ty.randn(2, 4), cell(ty.randn(2, 4)))
---@param x tycho.Tensor Shape [batch, input_size] or [input_size].
---@param state? tycho.nn.RecurrentState Zeros if absent.
---@return tycho.nn.RecurrentState
function Cell:forward(x, state)
  local batched = check_input(self, x, 2, "batch")
  x = batched and x or x:unsqueeze(1)
  local shape = { x:size(1), self.hidden_size }
  local h, c = run(self, operators.recurrent_cell, "", x, read_state(self, state, shape, batched))
  if not batched then
    h, c = h[1], c and c[1]
  end
  return c and { h, c } or h
end

local function cell_init(name, cell)
  local choice = cell and "" or "nonlinearity? "
  local read =
    check.signature(name, "input_size hidden_size bias? " .. choice .. "* device? dtype?", defaults)
  return function(self, ...)
    local args = read(...)
    set_up(self, args, cell)
    add_weights(self, args, "", self.input_size)
    Recurrent.reset_parameters(self)
  end
end

---@class tycho.nn.RecurrentLayer: tycho.nn.Recurrent
---@field num_layers integer
---@field batch_first boolean
---@field dropout number Applied between layers.
---@field bidirectional boolean
---@field proj_size? integer The size to which an LSTM projects its h.
local Layer = Recurrent:extend("RecurrentLayer")

local function suffix_of(layer, direction)
  return ("_l%d%s"):format(layer - 1, direction == 2 and "_reverse" or "")
end

local function layer_init(name, cell)
  local signature =
    "input_size hidden_size num_layers? %sbias? batch_first? dropout? bidirectional? %s* device? dtype?"
  signature = signature:format(cell and "" or "nonlinearity? ", cell == "lstm" and "proj_size? " or "")
  local read = check.signature(name, signature, defaults)
  return function(self, ...)
    local args = read(...)
    set_up(self, args, cell)
    check.positive_integer(name .. ": num_layers", args.num_layers)
    check.range(name .. ": dropout", args.dropout, 0, 1)
    check.type(name .. ": batch_first", args.batch_first, "boolean")
    check.type(name .. ": bidirectional", args.bidirectional, "boolean")
    self.num_layers, self.batch_first = args.num_layers, args.batch_first
    self.dropout, self.bidirectional = args.dropout, args.bidirectional
    check.natural(name .. ": proj_size", args.proj_size or 0)
    check.range(name .. ": proj_size", args.proj_size or 0, 0, self.hidden_size - 1)
    self.proj_size = args.proj_size ~= 0 and args.proj_size or nil
    local directions = self.bidirectional and 2 or 1
    for layer = 1, self.num_layers do
      for direction = 1, directions do
        add_weights(
          self,
          args,
          suffix_of(layer, direction),
          layer > 1 and directions * (self.proj_size or self.hidden_size) or self.input_size
        )
      end
    end
    Recurrent.reset_parameters(self)
  end
end

local function read_lengths(lengths, device)
  if type(lengths) == "table" then
    for i, length in ipairs(lengths) do
      check.positive_integer(("lengths[%d]"):format(i), length)
    end
    return ty.tensor(lengths, { dtype = "int64", device = device })
  end
  check.that(lengths == nil or ty.is_tensor(lengths), "lengths", "a list or an integer tensor", lengths)
  return lengths and lengths:to(device)
end

local function run_layers(self, x, h, c, lengths)
  local last_h, last_c = {}, {}
  for layer = 1, self.num_layers do
    if layer > 1 and self.dropout > 0 then
      x = F.dropout(x, self.dropout, self.training)
    end
    local outputs = {}
    for direction = 1, self.bidirectional and 2 or 1 do
      local i, suffix = #last_h + 1, suffix_of(layer, direction)
      outputs[direction], last_h[i], last_c[i] = run(
        self,
        operators.recurrent_layer,
        suffix,
        x,
        h and h[i],
        c and c[i],
        lengths,
        direction == 2,
        self["weight_hr" .. suffix]
      )
    end
    x = self.bidirectional and ty.cat(outputs, 3) or outputs[1]
  end
  return x, ty.stack(last_h), last_c[1] and ty.stack(last_c)
end

local read_call = check.signature("forward", "input hx? * lengths?")

---With `lengths`, one for each sequence, the output is zero past a sequence's end and the state returned is
---the one at that end.
---
---    local output, state = nn.LSTM(4, 8)(ty.randn(7, 2, 4), { lengths = { 7, 3 } })
---@param ... any input, hx, { lengths = }
---@return tycho.Tensor output The last layer's h at every step, both directions side by side.
---@return tycho.nn.RecurrentState state Shape [num_layers * directions, batch, hidden_size].
function Layer:forward(...)
  local args = read_call(...)
  local x = args.input
  local batched = check_input(self, x, 3, self.batch_first and "batch, steps" or "steps, batch")
  x = not batched and x:unsqueeze(2) or self.batch_first and x:transpose(1, 2) or x
  local shape = { self.num_layers * (self.bidirectional and 2 or 1), x:size(2), self.hidden_size }
  local h, c = read_state(self, args.hx, shape, batched)
  x, h, c = run_layers(self, x, h, c, read_lengths(args.lengths, x.device))
  if not batched then
    x, h, c = x:squeeze(2), h:squeeze(2), c and c:squeeze(2)
  elseif self.batch_first then
    x = x:transpose(1, 2)
  end
  return x, c and { h, c } or h
end

---Elman layers over [steps, batch, input_size].
---
---    local output, h = nn.RNN(8, 16, { nonlinearity = "relu" })(ty.randn(7, 2, 8))
---@class tycho.nn.RNN: tycho.nn.RecurrentLayer
local RNN = Layer:extend("RNN")
RNN.init = layer_init("nn.RNN")

---Long short-term memory over [steps, batch, input_size]. With `proj_size`, each h is projected to that size.
---
---    local lstm = nn.LSTM(8, 16, 2, { batch_first = true })
---    local output, state = lstm(ty.randn(2, 7, 8), { lengths = { 7, 3 } })
---@class tycho.nn.LSTM: tycho.nn.RecurrentLayer
local LSTM = Layer:extend("LSTM")
LSTM.init = layer_init("nn.LSTM", "lstm")

---Gated recurrent units over [steps, batch, input_size].
---
---    local output, h = nn.GRU(8, 16, { bidirectional = true })(ty.randn(7, 2, 8))
---@class tycho.nn.GRU: tycho.nn.RecurrentLayer
local GRU = Layer:extend("GRU")
GRU.init = layer_init("nn.GRU", "gru")

---One step of an Elman layer.
---
---    local h = nn.RNNCell(8, 16)(ty.randn(2, 8), ty.zeros(2, 16))
---@class tycho.nn.RNNCell: tycho.nn.RecurrentCell
local RNNCell = Cell:extend("RNNCell")
RNNCell.init = cell_init("nn.RNNCell")

---One step of an LSTM. It takes and returns its state as `{ h, c }`.
---
---    local state = nn.LSTMCell(8, 16)(ty.randn(2, 8), { ty.zeros(2, 16), ty.zeros(2, 16) })
---@class tycho.nn.LSTMCell: tycho.nn.RecurrentCell
local LSTMCell = Cell:extend("LSTMCell")
LSTMCell.init = cell_init("nn.LSTMCell", "lstm")

---One step of a GRU.
---
---    local h = nn.GRUCell(8, 16)(ty.randn(2, 8), ty.zeros(2, 16))
---@class tycho.nn.GRUCell: tycho.nn.RecurrentCell
local GRUCell = Cell:extend("GRUCell")
GRUCell.init = cell_init("nn.GRUCell", "gru")

return { RNN = RNN, LSTM = LSTM, GRU = GRU, RNNCell = RNNCell, LSTMCell = LSTMCell, GRUCell = GRUCell }
