---`nn.utils.rnn`: lists of sequences as padded batches.
local check = require("tycho.check")
local ty = require("tycho")

---@class tycho.nn.utils.rnn
local rnn = {}

local read_pad = check.signature(
  "pad_sequence",
  "sequences batch_first? padding_value? padding_side?",
  { batch_first = false, padding_value = 0, padding_side = "right" }
)

---Stacks tensors of unequal first sizes into [longest, batch, ...], or with the batch first.
---
---    nn.utils.rnn.pad_sequence({ ty.ones(3, 8), ty.ones(5, 8) }, true)
---@param ... any sequences, batch_first, padding_value, padding_side ("right" or "left")
---@return tycho.Tensor
function rnn.pad_sequence(...)
  local args = read_pad(...)
  local sequences = args.sequences
  local is_list = check.is_plain_table(sequences) and #sequences > 0
  check.that(is_list, "pad_sequence: sequences", "a list of tensors", sequences)
  check.list("pad_sequence: sequences", sequences)
  check.type("pad_sequence: batch_first", args.batch_first, "boolean")
  check.type("pad_sequence: padding_value", args.padding_value, "number")
  check.one_of("pad_sequence: padding_side", args.padding_side, { "right", "left" })
  local longest, step_shape = 0, nil
  for i, x in ipairs(sequences) do
    local name = ("pad_sequence: sequence %d"):format(i)
    check.that(check.is_tensor(x) and x:dim() > 0, name, "a tensor with dimensions", x)
    local own = table.concat(x.shape, ", ", 2)
    step_shape, longest = step_shape or own, math.max(longest, #x)
    check.that(own == step_shape, name, ("of steps of shape [%s], like the first"):format(step_shape), x)
  end

  local shape, pieces, on_left = sequences[1].shape, {}, args.padding_side == "left"
  shape = { longest, unpack(shape, 2) }
  local filler = sequences[1]:new_full({}, args.padding_value):expand(shape)
  for i, x in ipairs(sequences) do
    local gap = filler:narrow(1, 1, longest - #x)
    pieces[2 * i - 1], pieces[2 * i] = on_left and gap or x, on_left and x or gap
  end
  local batch = ty.cat(pieces):view({ #sequences, unpack(shape) })
  return args.batch_first and batch or batch:transpose(1, 2):contiguous()
end

local read_unpad =
  check.signature("unpad_sequence", "padded_sequences lengths batch_first?", { batch_first = false })

---The list that `pad_sequence` padded on the right, as views. A tensor of lengths waits for the device.
---
---    nn.utils.rnn.unpad_sequence(ty.ones(5, 2, 8), { 3, 5 })[1]
---@param ... any padded_sequences, lengths, batch_first
---@return tycho.Tensor[]
function rnn.unpad_sequence(...)
  local args = read_unpad(...)
  local batch, lengths = args.padded_sequences, args.lengths
  check.that(check.is_tensor(batch) and batch:dim() > 1, "unpad_sequence: padded_sequences", "a batch", batch)
  check.type("unpad_sequence: batch_first", args.batch_first, "boolean")
  local sequences = batch:unbind(args.batch_first and 1 or 2)
  lengths = check.is_tensor(lengths) and lengths:totable() or lengths
  local fits = type(lengths) == "table" and #lengths == #sequences
  check.that(fits, "unpad_sequence: lengths", ("%d numbers"):format(#sequences), args.lengths)
  for i, x in ipairs(sequences) do
    sequences[i] = x:narrow(1, 1, lengths[i])
  end
  return sequences
end

return rnn
