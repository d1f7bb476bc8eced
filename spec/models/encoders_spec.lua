-- Each encoder and head against transformers, on small random models that it saved.
local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local map_tensors = require("tycho.support.map_tensors")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local transformers = require("spec.models.transformers")
local ty = require("tycho")

if not transformers.has("transformers") then
  return pending("the encoders: no transformers; set TYCHO_PYTHON to an interpreter that has it")
end
transformers.import("small_encoders")

ty.manual_seed(1)
local ids, mask = ty.randint(3, 50, { 3, 12 }), ty.ones(3, 12):bool()
mask[1]:narrow(1, 1, 4):zero_()
mask[2]:narrow(1, 8, 5):zero_()
local padded, pixels = ids:masked_fill(mask:logical_not(), 2), ty.randn(2, 3, 16, 16)

local function calls_for(name)
  if name:find("^Whisper") then
    return { { ty.randn(3, 6, 20), { decoder_input_ids = padded } } }
  elseif name:find("^ViT") then
    return { { pixels, {} }, { ty.randn(1, 3, 27, 13), { interpolate_pos_encoding = true } } }
  elseif name:find("^Dinov2") then
    return { { ty.randn(2, 3, 27, 13), {} }, { pixels, {} } }
  end
  return {
    { padded, { attention_mask = mask, token_type_ids = ty.randint(1, 2, { 3, 12 }) } },
    { ids, {} },
    { ids, { attention_mask = mask:long(), position_ids = ty.randint(3, 14, { 3, 12 }) } },
  }
end

local function run(model, call, device)
  return { model(unpack(map_tensors(call, function(x)
    return x:to(device)
  end))) }
end

local function all_close(wanted, got, tolerance)
  assert.equal(#wanted, #got)
  for i, x in ipairs(wanted) do
    expect.close(x, got[i], tolerance)
  end
end

for _, name in ipairs(torch.eval('list(kept["small_encoders"].CONFIGS)')) do
  local folder, calls, wanted = shell.folder(), calls_for(name), nil
  local function open(options)
    wanted = wanted
      or torch.eval(
        'kept["small_encoders"].write(name, folder, calls)',
        { name = name, folder = folder, calls = calls }
      )
    return (ty.models.from_pretrained(folder, options))
  end
  local is_renamed = name:find("SwiGLU") -- transformers splits the file's weights_in as it loads

  devices.each(name, function(device)
    it("has the keys, results and gradients of transformers", function()
      local model, keys = open({ device = device }), {}
      for key in pairs(model:state_dict()) do
        keys[#keys + 1] = key
      end
      table.sort(keys)
      if not is_renamed then
        assert.same(wanted.keys, keys)
      end
      for i, call in ipairs(calls) do
        all_close(wanted.outputs[i], run(model, call, device), 1e-4)
      end
      local first = run(model, calls[1], device)[1]
      if wanted.pooled then
        expect.close(wanted.pooled, model:pool(first), 1e-4)
      end
      first:sin():sum():backward()
      for key, parameter in model:named_parameters() do
        if not (is_renamed and key:find("mlp")) then
          assert.equal(wanted.grads[key] ~= nil, parameter.grad ~= nil, key)
          expect.close(wanted.grads[key] or 0, parameter.grad or 0, 1e-3, key)
        end
      end
    end)

    if name:find("Classification$") and not name:find("Token") or name:find("Generation$") then
      it("runs in half precision", function()
        for dtype, tolerance in pairs({ float16 = 0.02, bfloat16 = 0.15 }) do
          local got = run(open({ device = device, dtype = dtype }), calls[1], device)
          assert.equal(dtype, got[1].dtype)
          all_close(wanted.outputs[1], got, tolerance)
          all_close(
            wanted.outputs[1],
            ty.autocast(dtype, run, open({ device = device }), calls[1], device),
            tolerance
          )
        end
      end)

      it("trains compiled as it does eagerly, dropout included", function()
        local losses, call = {}, map_tensors(calls[1], function(x)
          return x:to(device)
        end)
        for i, prepare in ipairs({ ty.compile, assert }) do
          local model = open({ device = device }):train()
          local optimizer = ty.optim.SGD(model:parameters(), { lr = 0.01 })
          local step = prepare(function(x, options)
            optimizer:zero_grad()
            local loss = model(x, options):square():mean()
            loss:backward()
            optimizer:step()
            return loss:detach()
          end)
          ty.manual_seed(1)
          losses[i] = {}
          for count = 1, 6 do
            losses[i][count] = step(unpack(call)):item()
          end
          assert.is_true(
            model:eval()(unpack(call)):square():mean():item() < wanted.outputs[1][1]:square():mean():item()
          )
        end
        expect.close(losses[2], losses[1], 1e-4)
      end)
    end
  end)

  it(name .. " opens in transformers after save_pretrained, and can be made anew", function()
    local copy, model = shell.folder(), open()
    model:save_pretrained(copy)
    local variables = { name = name, copy = copy, call = calls[1] }
    all_close(
      wanted.outputs[1],
      torch.eval('kept["small_encoders"].reopened(name, copy, call)', variables),
      1e-6
    )
    local new = ty.models.from_config(model.config)
    assert.equal(model.class_name, new.class_name)
    assert.near(0, run(new, calls[1], "cpu")[1]:abs():max():item(), 5)
  end)
end
