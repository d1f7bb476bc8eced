-- Fine-tunes a pretrained encoder to label the texts in a CSV file. See --help.
local argparse = require("argparse")
local ty = require("tycho")

local parser = argparse("text_classifier.lua", "Learns to label texts. A fifth of the rows is held out.")
parser:argument("table", "A CSV file with a header row.")
parser:option("--text", "The column of texts.", "text")
parser:option("--label", "The column of labels.", "label")
parser:option(
  "--model",
  "An encoder on the Hugging Face hub, or a folder.",
  "sentence-transformers/all-MiniLM-L6-v2"
)
parser:option("--output", "The folder to save the model in, which transformers opens too.", "text-classifier")
parser:option("--epochs", "Passes over the rows.", "3", tonumber)
parser:option("--batch-size", "Texts in a step.", "16", tonumber)
parser:option("--max-length", "Longer texts are cut to this many tokens.", "128", tonumber)
parser:option("--lr", "The highest learning rate.", "0.0001", tonumber)
parser:option("--seed", "Fixes the new weights, the held-out rows and the batches.", "1", tonumber)
parser:option("--device", "cpu, cuda or cuda:N. The GPU if there is one.")
local options = parser:parse()

---The rows that have both a text and a label.
---@return string[] texts
---@return tycho.Tensor labels
---@return string[] names
local function read_table()
  local columns, names = ty.data.read_csv(options.table, { types = "text" })
  for _, name in ipairs({ options.text, options.label }) do
    if not columns[name] then
      error(
        ("there is no column %s, only %s; see --text and --label"):format(name, table.concat(names, ", ")),
        0
      )
    end
  end
  local texts, labels = {}, {}
  for i, text in ipairs(columns[options.text]) do
    if text ~= "" and columns[options.label][i] ~= "" then
      texts[#texts + 1], labels[#texts + 1] = text, columns[options.label][i]
    end
  end
  if #texts < 10 then
    error(("%s needs at least 10 rows with a text and a label"):format(options.table), 0)
  end
  local codes, levels = ty.data.categories(labels)
  if #levels < 2 then
    error(("every row of %s has the same label"):format(options.table), 0)
  end
  return texts, codes, levels
end

local function main()
  local device = options.device or ty.best_device()
  local texts, labels, names = read_table()
  ty.manual_seed(options.seed)
  local model, tokenizer =
    ty.models.from_pretrained(options.model, { id2label = names, device = device, dtype = "float32" })
  tokenizer:save_pretrained(options.output) -- now, so that a folder that cannot be written does not cost the training
  local rows, held = ty.randperm(#texts), math.floor(#texts / 5)
  local held_out, training = rows:narrow(1, 1, held), rows:narrow(1, held + 1, #texts - held)

  local function batch_of(chosen)
    local batch = {}
    for i, row in ipairs(chosen:totable()) do
      batch[i] = texts[row]
    end
    -- Padding to a few lengths keeps the number of recompilations small.
    local multiple = options.max_length % 32 == 0 and 32 or options.max_length
    local ids, mask = tokenizer:batch(
      batch,
      { max_length = options.max_length, pad_to_multiple_of = multiple, device = device }
    )
    return ids, mask, labels[chosen]:to(device)
  end
  local function logits_of(ids, mask)
    return ty.autocast(device ~= "cpu" and "bfloat16", model, ids, { attention_mask = mask })
  end

  local optimizer = ty.optim.AdamW(model:parameters(), { lr = options.lr })
  local step = ty.compile(function(ids, mask, wanted)
    optimizer:zero_grad()
    local loss = ty.nn.functional.cross_entropy(logits_of(ids, mask):float(), wanted)
    loss:backward()
    ty.nn.utils.clip_grad_norm_(model:parameters(), 1)
    optimizer:step()
    return loss:detach()
  end)

  local batch_size = math.min(options.batch_size, #training)
  local batches = math.floor(#training / batch_size)
  for epoch = 1, options.epochs do
    local order, total, right = training[ty.randperm(#training)], 0, 0
    model:train()
    for i = 1, batches do
      local done = ((epoch - 1) * batches + i - 0.5) / (options.epochs * batches)
      optimizer.lr = options.lr * math.min(done / 0.1, (1 - done) / 0.9) -- a warm-up, and then down to zero
      total = total + step(batch_of(order:narrow(1, (i - 1) * batch_size + 1, batch_size)))
    end
    model:eval()
    for _, chosen in ipairs(held_out:split(batch_size)) do
      local ids, mask, wanted = batch_of(chosen)
      right = right + ty.no_grad(logits_of, ids, mask):argmax(2):eq(wanted):sum()
    end
    print(
      ("epoch %d: loss %.4f, held-out accuracy %.1f%%"):format(
        epoch,
        total:item() / batches,
        100 * right:item() / held
      )
    )
    io.stdout:flush()
  end
  model:save_pretrained(options.output)
  print("Saved the model to " .. options.output)
end

local ok, message = pcall(main)
if not ok then
  io.stderr:write(tostring(message), "\n")
  os.exit(1)
end
