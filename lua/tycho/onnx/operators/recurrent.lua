---RNN, GRU and LSTM: on Tycho's recurrent layers where they can express the node, otherwise step by step.
local F = require("tycho.nn.functional")
local check = require("tycho.check")
local define = require("tycho.onnx.operators.define")
local recurrent_layer = require("tycho.native").operators.recurrent_layer
local ty = require("tycho")

local activations =
  { Relu = ty.relu, Sigmoid = ty.sigmoid, Softplus = F.softplus, Softsign = F.softsign, Tanh = ty.tanh }

-- `order` lists ONNX's gates in Tycho's order. `step` takes the input's share of the gates and the state.
local cells = {
  RNN = { activations = { "Tanh" }, order = { 1 } },
  GRU = { activations = { "Sigmoid", "Tanh" }, order = { 2, 1, 3 } },
  LSTM = { activations = { "Sigmoid", "Tanh", "Tanh" }, order = { 1, 3, 4, 2 } },
}

function cells.RNN.step(layer, x, h)
  return layer.f[1](x + F.linear(h, layer.R, layer.Rb))
end

function cells.GRU.step(layer, x, h)
  local own, past = x:chunk(3, 2), F.linear(h, layer.R, layer.Rb):chunk(3, 2)
  local keep, reset = layer.f[1](own[1] + past[1]), layer.f[1](own[2] + past[2])
  local recalled = layer.node.linear_before_reset and reset * past[3]
    or F.linear(reset * h, layer.R:chunk(3)[3], layer.Rb and layer.Rb:chunk(3)[3])
  return layer.f[2](own[3] + recalled):lerp(h, keep)
end

function cells.LSTM.step(layer, x, h, c)
  local input, output, forget, update = unpack((x + F.linear(h, layer.R, layer.Rb)):chunk(4, 2))
  local peephole = layer.P and layer.P:chunk(3) or { 0, 0, 0 }
  input = layer.f[1](input + peephole[1] * c)
  forget = layer.node.input_forget and 1 - input or layer.f[1](forget + peephole[3] * c)
  c = forget * c + input * layer.f[2](update)
  return layer.f[1](output + peephole[2] * c) * activations[layer.names[3]](c), c
end

local function step_by_step(cell, layer, x, h, c, lengths)
  local projected, outputs = F.linear(x, layer.W, layer.Wb):unbind(1), {}
  h = h or x:new_zeros(x:size(2), layer.R:size(2))
  c = c or cell == cells.LSTM and ty.zeros_like(h) or nil
  for i = 1, #projected do
    local t = layer.reverse and #projected + 1 - i or i
    local next_h, next_c = cell.step(layer, projected[t], h, c)
    local running = lengths and lengths:ge(t):unsqueeze(2)
    outputs[t] = running and next_h:where(running, 0) or next_h
    h, c =
      running and next_h:where(running, h) or next_h, running and c and next_c:where(running, c) or next_c
  end
  return ty.stack(outputs), h, c
end

local function builtin_cell(cell, layer)
  local names, node = table.concat(layer.names, " "), layer.node
  if node.clip or layer.P or node.input_forget then
    return nil
  elseif cell == cells.RNN then
    return ({ Tanh = "tanh", Relu = "relu" })[names]
  end
  return names == table.concat(cell.activations, " ")
    and (cell == cells.LSTM and "lstm" or node.linear_before_reset and "gru")
end

local function reordered(x, order)
  local gates, list = x and x:chunk(#order), {}
  for i, gate in ipairs(gates and order or {}) do
    list[i] = gates[gate]
  end
  return gates and ty.cat(list)
end

local function read_layer(cell, node, direction, W, R, B, P)
  local layer =
    { node = node, W = W[direction], R = R[direction], P = P and P[direction], names = {}, f = {} }
  check.that(#layer.R == #cell.order * layer.R:size(2), "R", "of one square matrix for each gate", R)
  if B then
    layer.Wb, layer.Rb = unpack(B[direction]:split({ #layer.R, #layer.R }))
  end
  layer.reverse = direction == 2 or node.direction == "reverse"
  for i, default in ipairs(cell.activations) do
    local name = node.activations and node.activations[(direction - 1) * #cell.activations + i] or default
    layer.names[i], layer.f[i] =
      name, function(x)
        return activations[name](node.clip and x:clamp(-node.clip, node.clip) or x)
      end
  end
  return layer
end

local function run(cell, node, x, W, R, B, lengths, h, c, P)
  if node.layout then
    x, h, c = x:transpose(1, 2), h and h:transpose(1, 2), c and c:transpose(1, 2)
  end
  local outputs, last_h, last_c = {}, {}, {}
  for d = 1, node.direction == "bidirectional" and 2 or 1 do
    local layer, order = read_layer(cell, node, d, W, R, B, P), cell.order
    local builtin = builtin_cell(cell, layer)
    if builtin then
      local Wb, Rb = reordered(layer.Wb, order), reordered(layer.Rb, order)
      outputs[d], last_h[d], last_c[d] = recurrent_layer(
        builtin,
        x,
        reordered(layer.W, order),
        reordered(layer.R, order),
        Wb,
        Rb,
        h and h[d],
        c and c[d],
        lengths,
        layer.reverse
      )
    else
      outputs[d], last_h[d], last_c[d] = step_by_step(cell, layer, x, h and h[d], c and c[d], lengths)
    end
  end
  local y, dim = ty.stack(outputs, 2), node.layout and 2 or 1
  return node.layout and y:permute(3, 1, 2, 4) or y,
    ty.stack(last_h, dim),
    last_c[1] and ty.stack(last_c, dim)
end

local function unsupported(node)
  for _, name in ipairs(node.activations or {}) do
    if not activations[name] then
      return "with activations other than Relu, Sigmoid, Softplus, Softsign and Tanh"
    end
  end
end

local common = [[activations:texts activation_alpha:floats activation_beta:floats clip:float hidden_size:int
  direction:forward|reverse|bidirectional=forward layout:flag output_sequence:flag ]]

for name, own in pairs({ RNN = "", GRU = "linear_before_reset:flag", LSTM = "input_forget:flag" }) do
  local inputs = "X W R B? sequence_lens? initial_h?" .. (name == "LSTM" and " initial_c? P?" or "")
  define(name, inputs, common .. own, function(...)
    return run(cells[name], ...)
  end).unsupported =
    unsupported
end
