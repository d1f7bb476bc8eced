local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local support = require("spec.sequence.support")
local torch = require("spec.support.torch")
local ty = require("tycho")

local nn = ty.nn

devices.each("attention layers", function(device)
  local function leaf(...)
    return support.leaf({ ... }, device)
  end

  local function padding(keys)
    return ty.range(1, keys):gt(ty.tensor({ { keys }, { keys - 2 } })):to(device)
  end

  -- Calls both twins on the variables named in `inputs`, with the options in `call`.
  local function compare(class, options, inputs, variables, call)
    local module, args = nn[class](options):to(device), {}
    ty.no_grad(function()
      for _, parameter in ipairs(module:parameters()) do
        parameter:add_(ty.randn_like(parameter) * 0.1)
      end
    end)
    for name in inputs:gmatch("%w+") do
      args[#args + 1] = variables[name]
    end
    args[#args + 1] = call
    variables.options, variables.call = options, call
    support.agrees({
      module = module,
      build = ("nn.%s(**options)"):format(class),
      variables = variables,
      code = [[
call = {k: v.double() if torch.is_tensor(v) and v.is_floating_point() else v for k, v in call.items()}
result = module(]] .. inputs .. [[, **call)
outputs = [y for y in result if y is not None] if isinstance(result, tuple) else [result]
]],
      outputs = { module(unpack(args)) },
      tolerance = 1e-4,
    })
  end

  before_each(function()
    ty.manual_seed(3)
  end)

  for _, need_weights in ipairs({ true, false }) do
    local title = ("MultiheadAttention %s weights agrees with PyTorch on "):format(
      need_weights and "with" or "without"
    )

    torch.it(title .. "causal self-attention with padding", function()
      local options = { embed_dim = 8, num_heads = 2, batch_first = true }
      compare("MultiheadAttention", options, "x, x, x", { x = leaf(2, 5, 8) }, {
        attn_mask = ty.ones(5, 5):triu(1):to("bool"):to(device),
        is_causal = true,
        key_padding_mask = padding(5),
        need_weights = need_weights,
      })
    end)

    torch.it(title .. "a causal mask that also holds a bias", function()
      compare("MultiheadAttention", { embed_dim = 8, num_heads = 2 }, "x, x, x", { x = leaf(5, 2, 8) }, {
        attn_mask = (ty.randn(5, 5) + nn.Transformer.generate_square_subsequent_mask(5)):to(device),
        is_causal = true,
        key_padding_mask = not need_weights and ty.randn(2, 5):to(device) or nil,
        need_weights = need_weights,
      })
    end)

    torch.it(title .. "other widths, extra keys and a mask for each head", function()
      local options =
        { embed_dim = 8, num_heads = 2, kdim = 3, vdim = 5, add_bias_kv = true, add_zero_attn = true }
      compare(
        "MultiheadAttention",
        options,
        "q, k, v",
        { q = leaf(4, 2, 8), k = leaf(6, 2, 3), v = leaf(6, 2, 5) },
        {
          attn_mask = ty.randn(4, 4, 6):to(device),
          average_attn_weights = false,
          need_weights = need_weights,
        }
      )
    end)

    torch.it(title .. "inputs with no batch", function()
      local options = { embed_dim = 6, num_heads = 3, bias = false }
      local call = { key_padding_mask = padding(5)[2], need_weights = need_weights }
      compare("MultiheadAttention", options, "q, k, k", { q = leaf(4, 6), k = leaf(5, 6) }, call)
    end)
  end

  for _, norm_first in ipairs({ false, true }) do
    local function options()
      local activation = norm_first and "gelu" or "relu"
      return {
        d_model = 8,
        nhead = 2,
        dim_feedforward = 12,
        dropout = 0,
        norm_first = norm_first,
        activation = activation,
      }
    end
    local title = " agrees with PyTorch with the norm " .. (norm_first and "first" or "last")

    torch.it("TransformerEncoderLayer" .. title, function()
      compare(
        "TransformerEncoderLayer",
        options(),
        "x",
        { x = leaf(5, 2, 8) },
        { src_key_padding_mask = padding(5) }
      )
    end)

    torch.it("TransformerDecoderLayer" .. title, function()
      local call = { tgt_mask = nn.Transformer.generate_square_subsequent_mask(4, device) }
      compare(
        "TransformerDecoderLayer",
        options(),
        "x, memory",
        { x = leaf(4, 2, 8), memory = leaf(6, 2, 8) },
        call
      )
    end)

    torch.it("Transformer" .. title, function()
      local settings = options()
      settings.num_encoder_layers, settings.num_decoder_layers, settings.batch_first = 2, 2, true
      compare("Transformer", settings, "source, target", { source = leaf(2, 6, 8), target = leaf(2, 4, 8) }, {
        tgt_mask = nn.Transformer.generate_square_subsequent_mask(4, device),
        tgt_is_causal = true,
        src_key_padding_mask = padding(6),
        memory_key_padding_mask = padding(6),
      })
    end)
  end

  it("take is_causal in place of the mask", function()
    local layer, x = nn.TransformerEncoderLayer(8, 2, 12):to(device):eval(), leaf(5, 2, 8)
    local mask = nn.Transformer.generate_square_subsequent_mask(5, device)
    support.near(layer(x, mask), layer(x, { is_causal = true }), 1e-5)
  end)

  it("stay finite when a sequence is all padding", function()
    local layer, x = nn.MultiheadAttention(8, 2):to(device), leaf(5, 2, 8)
    local output, weights = layer(x, x, x, ty.ones({ 2, 5 }, { device = device }):to("bool"))
    output:sum():backward()
    assert.equal(0, weights:abs():sum():item() + x.grad:abs():sum():item())
  end)
end)

describe("MultiheadAttention refuses", function()
  it("heads that do not divide the width", function()
    expect.error(function()
      nn.MultiheadAttention(10, 4)
    end, "embed_dim must be a multiple of num_heads, 4")
  end)

  local x = ty.zeros(5, 2, 8)
  for title, case in pairs({
    ["a key of the wrong width"] = {
      { x, ty.zeros(5, 2, 7), x },
      "key is float32[5, 2, 7]",
      "[length, batch, 8]",
    },
    ["unequal batches"] = { { x, ty.zeros(5, 1, 8), ty.zeros(5, 1, 8) }, "batch_first" },
    ["a transposed padding mask"] = { { x, x, x, ty.zeros(5, 2) }, "key_padding_mask", "[2, 5]" },
    ["a mask of integers"] = { { x, x, x, { attn_mask = ty.zeros(5, 5):long() } }, "true to hide" },
  }) do
    it(title, function()
      expect.error(function()
        nn.MultiheadAttention(8, 2)(unpack(case[1]))
      end, unpack(case, 2))
    end)
  end
end)
