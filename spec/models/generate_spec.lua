local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local small_llama = require("spec.models.small_llama")
local ty = require("tycho")

local function joined(first, second)
  return table.move(second, 1, #second, #first + 1, { unpack(first) })
end

-- A tokenizer that spells each id as its number.
local numerals = {
  stream = function()
    return function(id)
      return ("<%d>"):format(id)
    end
  end,
}

devices.each("generate", function(device)
  local model = small_llama({ max_position_embeddings = 1024 }, { device = device })
  local prompt = { 5, 200, 31, 7 }

  local function as_tensor(rows)
    return ty.tensor(rows, { dtype = "int64", device = device })
  end

  -- Without a cache, and on the host.
  local function by_definition(ids, count, adjust)
    local fresh = {}
    for step = 1, count do
      local seen = joined(ids, fresh)
      local logits = ty.no_grad(model, as_tensor({ seen }))[{ 1, -1 }]:totable()
      fresh[step] = ty.tensor(adjust and adjust(logits, seen, step) or logits):argmax():item()
    end
    return fresh
  end
  local greedy = by_definition(prompt, 12)

  local function first_new(from)
    for i = from, #greedy do
      if not (" " .. table.concat(greedy, " ", 1, i - 1) .. " "):find(" " .. greedy[i] .. " ") then
        return i
      end
    end
  end

  -- The length of each call that is made of the model's layers.
  local function lengths_during(fn)
    local lengths = {}
    local hook = model.model.embed_tokens:register_forward_pre_hook(function(_, inputs)
      lengths[#lengths + 1] = inputs[1]:size(2)
    end)
    local result = fn()
    hook:remove()
    return lengths, result
  end

  after_each(function()
    model.generation_config = nil
  end)

  it("takes the likeliest tokens, compiled or not, and 50 unless told", function()
    assert.same(greedy, model:generate(prompt, { max_new_tokens = 12 }))
    assert.same(greedy, model:generate(as_tensor(prompt), { max_new_tokens = 12, compile = false }))
    assert.equal(50, #model:generate(prompt))
    assert.same({}, model:generate(prompt, { max_new_tokens = 0 }))
  end)

  it("records once for all prompts, lengths and ways to draw", function()
    model:to(device)
    for length = 1, 4 do
      model:generate({ unpack(prompt, 1, length) }, { max_new_tokens = 3 * length, temperature = length - 1 })
    end
    assert.equal(1, model.sessions.idle[1].compiled:recording_count())
  end)

  it("calls a model's hooks for every token", function()
    local lengths = lengths_during(function()
      return model:generate(prompt, { max_new_tokens = 4 })
    end)
    assert.same({ 4, 1, 1, 1 }, lengths)
  end)

  it("notices new weights and layers", function()
    local own = model:clone()
    assert.same(greedy, own:generate(prompt, { max_new_tokens = 12 }))
    own.model.layers[2] = own.model.layers[2]:clone()
    own.model.layers[2].mlp.up_proj.weight:detach():neg_()
    own.model.norm.weight:detach()[1] = -3
    local changed = own:generate(prompt, { max_new_tokens = 12 })
    assert.same(own:generate(prompt, { max_new_tokens = 12, compile = false }), changed)
    assert.are_not.same(greedy, changed)
    assert.same(greedy, model:generate(prompt, { max_new_tokens = 12 }))
  end)

  it("gives each row of a batch what it would get alone, and ends each by itself", function()
    local prompts, place, streamed =
      { { 9 }, prompt, ty.range(20, 40):totable() }, first_new(4), { {}, {}, {} }
    local options = { max_new_tokens = 12, stop = greedy[place], repetition_penalty = 1 }
    local alone = {}
    for i, ids in ipairs(prompts) do
      alone[i] = model:generate(ids, options)
    end
    function options.on_token(id, row)
      table.insert(streamed[row], id)
    end
    assert.same(alone, model:generate(prompts, options))
    assert.same(alone, streamed)
    assert.same({ unpack(greedy, 1, place - 1) }, alone[2])
  end)

  it("stops at a text, also one that spans tokens, but not at one in the prompt", function()
    local stop = ("%d><%d"):format(greedy[5], greedy[6])
    local options = { stop = { "<31>", stop }, tokenizer = numerals, max_new_tokens = 12 }
    assert.same({ unpack(greedy, 1, 6) }, model:generate(prompt, options))
    options.stop = ("200><31><7><%d"):format(greedy[1])
    assert.same({ greedy[1] }, model:generate(prompt, options))
  end)

  it("leaves out the padding of a tensor, by its mask or its id", function()
    local padded = as_tensor({ { 1, 1, 9, 8, 1 }, joined(prompt, { 1 }) })
    local function after(ids, options)
      options.max_new_tokens = 12
      return model:generate(ids, options)
    end
    local wanted = { by_definition({ 9, 8 }, 12), greedy }
    assert.same(wanted, after(padded, { attention_mask = padded:ne(1) }))
    assert.same(wanted[1], after(padded[1], { attention_mask = { 0, 0, 1, 1, 0 } }))
    assert.same(wanted, after(padded, { pad_token_id = 1 }))

    local other = model:clone()
    other.generation_config = { pad_token_id = 0, max_new_tokens = 12 }
    assert.same(wanted, other:generate(padded))
    other.generation_config.eos_token_id = 0 -- then it may be part of the text
    assert.are_not.same(wanted, other:generate(padded:totable()))
    local even = { { 1, 9, 8, 1 }, { 1, 7, 6, 1 } }
    assert.same(other:generate(even), other:generate(ty.tensor(even):long()))
    expect.error(function()
      other:generate(padded)
    end, "may be padded with the id 1")
    expect.error(function()
      other:loss(padded, padded:ne(1))
    end, "a mask goes in")
  end)

  it("takes the settings of generation_config.json as options, with ids from 1", function()
    assert.same({ unpack(greedy, 1, 3) }, model:generate(prompt, { max_length = 7 }))
    local without_first = by_definition(prompt, 5, function(logits)
      logits[greedy[1]] = -math.huge
    end)
    assert.same(
      without_first,
      model:generate(prompt, { max_new_tokens = 5, suppress_tokens = { greedy[1], 999 } })
    )
  end)

  it("penalises the ids that a row has had", function()
    local wanted = by_definition(prompt, 20, function(logits, seen)
      local penalised = { unpack(logits) }
      for _, id in ipairs(seen) do
        penalised[id] = logits[id] > 0 and logits[id] / 0.4 or logits[id] * 0.4
      end
      return penalised
    end)
    assert.are_not.same(greedy, { unpack(wanted, 1, 12) })
    for _ = 1, 2 do
      assert.same(
        wanted,
        model:generate({ { 3 }, prompt }, { max_new_tokens = 20, repetition_penalty = 0.4 })[2]
      )
    end
  end)

  it("follows generation_config.json, whose ids count from 0", function()
    local place = first_new(3)
    model.generation_config =
      { eos_token_id = { 261, greedy[place] - 1 }, max_new_tokens = 9, temperature = 5 }
    assert.same({ unpack(greedy, 1, place - 1) }, model:generate(prompt))
    assert.same({ unpack(greedy, 1, 9) }, model:generate(prompt, { eos_token_id = {} }))
    local without_end = by_definition(prompt, 9, function(logits)
      logits[262], logits[greedy[place]] = -math.huge, -math.huge
    end)
    assert.same(without_end, model:generate(prompt, { min_new_tokens = 9 }))

    model.generation_config = { do_sample = true, temperature = 50, max_length = 16 }
    assert.are_not.same(greedy, model:generate(prompt))
    assert.same(greedy, model:generate(prompt, { do_sample = false }))
    assert.same(greedy, model:generate(prompt, { top_k = 1 }))
    model.generation_config = { suppress_tokens = { greedy[1] - 1 } }
    assert.are_not.equal(greedy[1], model:generate(prompt)[1])
    model.generation_config = { num_beams = 4 }
    expect.error(function()
      model:generate(prompt)
    end, "num_beams is 4, which is not supported")
    assert.same(greedy, model:generate(prompt, { num_beams = 1, max_new_tokens = 12 }))
  end)

  it("draws anew on each call and step, and the same after a seed", function()
    local function draw(seed, compile)
      ty.manual_seed(seed)
      return model:generate(prompt, { temperature = 100, max_new_tokens = 30, compile = compile })
    end
    assert.same(draw(1), draw(1, false))
    assert.are_not.same(draw(1), draw(2))
    assert.is_true(#ty.tensor(draw(1)):unique() > 20)
  end)

  it("draws by min_p", function()
    local logits = ty.tensor({ { 0.1, 0.4, 0.2, 0.3 } }, { device = device }):log():expand(4000, 4)
    local ids = ty.models.sampler({ min_p = 0.6 })(logits)
    expect.close({ 0, 4 / 7, 0, 3 / 7 }, ids:eq(ty.range(1, 4, { device = device })):float():mean(1), 0.03)
  end)

  it("reads only what is new in a conversation, and lets its cache grow", function()
    local cache = model:new_cache(1, 8)
    local function turn(ids)
      local lengths, answer = lengths_during(function()
        return model:generate(ids, { cache = cache, max_new_tokens = 1 })
      end)
      assert.same(by_definition(ids, 1), answer)
      return lengths[1]
    end
    assert.same(greedy, model:generate(prompt, { cache = cache, max_new_tokens = 12 }))
    local longer = joined(joined(prompt, greedy), { 8, 9 })
    assert.equal(3, turn(longer))
    assert.equal(1, turn(longer))
    assert.equal(2, turn({ 5, 200, 1, 1 }))
    model(as_tensor({ { 77 } }), cache, as_tensor({ 1 }))
    assert.equal(4, turn({ 5, 200, 1, 1 }))

    local long = ty.range(1, 252):totable()
    assert.same(by_definition(long, 8), model:generate(long, { cache = cache, max_new_tokens = 8 }))
    assert.equal(512, cache[1].keys:size(3))
  end)

  it("keeps calls apart that run in turns, and survives an error in a callback", function()
    local function start(ids, cache)
      return coroutine.wrap(function()
        return model:generate(ids, { max_new_tokens = 12, on_token = coroutine.yield, cache = cache })
      end)
    end
    local first, second, other = start(prompt), start({ 9, 9 }), by_definition({ 9, 9 }, 12)
    for i = 1, 12 do
      assert.same({ greedy[i], other[i] }, { (first()), (second()) })
    end
    local cache = model:new_cache()
    first, second = start(prompt, cache), start({ 9, 9 }, cache)
    assert.same({ greedy[1], other[1] }, { (first()), (second()) })
    expect.error(first, "another call has taken this cache")
    assert.is_false(pcall(model.generate, model, { 1, 2 }, { cache = cache, on_token = error }))
    assert.same(greedy, model:generate(prompt, { cache = cache, max_new_tokens = 12 }))
  end)

  it("leaves each module its own mode, also while on_token has yielded", function()
    local trained, modes = model:clone():train(), {}
    trained.model.norm:eval()
    trained.lm_head:register_forward_hook(function(head)
      modes[head.training] = true
    end)
    local next_token = coroutine.wrap(function()
      trained:generate(prompt, { max_new_tokens = 2, on_token = coroutine.yield })
    end)
    for _ = 1, 3 do
      next_token()
      assert.same({ true, false }, { trained.lm_head.training, trained.model.norm.training })
    end
    assert.same({ [false] = true }, modes)
  end)

  it("gives the same logits through a cache, with a mask that has holes", function()
    local ids, mask =
      as_tensor({ { 4, 5, 6, 7, 8 }, { 9, 8, 7, 6, 5 } }), as_tensor({ { 0, 1, 0, 1, 1 }, { 1, 1, 1, 0, 1 } })
    local cache = model:new_cache(2, 7)
    model(ids:narrow(2, 1, 3), cache, as_tensor({ 1, 2, 3 }), { attention_mask = mask:narrow(2, 1, 3) })
    local last = model(ids:narrow(2, 4, 2), cache, as_tensor({ 4, 5 }), { attention_mask = mask })
    expect.close(model(ids, { attention_mask = mask }):narrow(2, 4, 2), last, 1e-4)
  end)

  it("keeps packed sequences apart in a padded batch, and scores each by itself", function()
    local ids = as_tensor({ { 1, 4, 5, 6, 7, 8, 1 } })
    local options = {
      attention_mask = as_tensor({ { 0, 1, 1, 1, 1, 1, 0 } }),
      position_ids = as_tensor({ { 1, 1, 2, 3, 1, 2, 1 } }),
    }
    local first, second = ids:narrow(2, 2, 3), ids:narrow(2, 5, 2)
    expect.close(ty.cat({ model(first), model(second) }, 2), model(ids, options):narrow(2, 2, 5), 1e-4)
    expect.close(
      (2 * model:loss(first) + model:loss(second)) / 3,
      ty.compile(model.loss)(model, ids, options),
      1e-5
    )
  end)

  it("keeps far positions exact in half precision", function()
    local ids, far = as_tensor({ prompt }), { position_ids = as_tensor({ 9001, 9002, 9003, 9004 }) }
    local rounded = model:clone():bfloat16():float()
    expect.close(rounded(ids), rounded(ids, far), 2e-2)
    expect.close(rounded(ids), rounded:clone():bfloat16()(ids, far), 0.2)
    assert.same({ greedy[1] }, rounded:bfloat16():generate(prompt, { max_new_tokens = 3, stop = greedy[2] }))
  end)
end)

describe("generate", function()
  it("follows config.json where there is no generation_config.json", function()
    local options, plain = { repetition_penalty = 0.4, max_new_tokens = 9 }, small_llama()
    local ids = small_llama(options):generate({ 5, 6 })
    assert.same(plain:generate({ 5, 6 }, options), ids)
    assert.are_not.same(plain:generate({ 5, 6 }, { max_new_tokens = 9 }), ids)
    expect.error(function()
      small_llama({ num_beams = 4 }):generate({ 5, 6 })
    end, "num_beams is 4")
  end)

  it("says what is wrong with a call", function()
    local model = small_llama()
    for _, method in ipairs({ "generate", "loss", "features", "new_cache", "save_pretrained" }) do
      expect.error(function()
        model[method]({ 1 }, { 1 })
      end, "needs a colon, as in model:" .. method)
    end
    for wanted, call in pairs({
      ["a list of one id or more"] = { {} },
      ["or a list of those, got 3"] = { { { 1 }, 3 } },
      ["must be from 1 to 262, got 0"] = { { 0 } },
      ["must be from 1 to 262, got 263"] = { { 1, 263 } },
      ['did you mean "top_p"'] = { { 1 }, { top_pp = 1 } },
      ["temperature must be"] = { { 1 }, { temperature = -1 } },
      ["min_p must be"] = { { 1 }, { min_p = 2 } },
      ["repetition_penalty must be"] = { { 1 }, { repetition_penalty = 0 } },
      ["given to stop at a text"] = { { 1 }, { stop = "." } },
      ["each stop must be"] = { { 1 }, { stop = 1.5 } },
      ["each eos_token_id must be an id"] = { { 1 }, { eos_token_id = "</s>" } },
      ["each stop_strings must be a text"] = { { 1 }, { stop_strings = { 3 } } },
      ["stop must be a plain list"] = { { 1 }, { stop = { [3] = true } } },
      ["num_beams is 2, which is not supported"] = { { 1 }, { num_beams = 2 } },
      ["more than the prompt's 2 ids"] = { { 1, 2 }, { max_length = 2 } },
      ["in the shape of the prompt"] = { { 1, 2 }, { attention_mask = { 1 } } },
      ["prompt 2 is all padding"] = { { { 1 }, { 2 } }, { attention_mask = { { 1 }, { 0 } } } },
      ["new_cache(2)"] = { { { 1 }, { 2 } }, { cache = model:new_cache() } },
    }) do
      expect.error(function()
        model:generate(unpack(call))
      end, wanted)
    end
  end)
end)
