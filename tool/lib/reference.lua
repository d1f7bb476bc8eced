-- Prints docs/reference.md.
local annotation = require("tycho.help.annotation")
local interface = require("tool.lib.interface")
local native = require("tycho.native")
local signature = require("tycho.help.signature")

-- The operator table's families, by section.
local operator_sections = {
  { "Making tensors", "factories ranges random distributions" },
  { "Converting and copying", "copies" },
  { "Arithmetic", "arithmetic" },
  { "Mathematical functions", "functions" },
  { "Complex numbers", "complex" },
  { "Special functions", "special" },
  { "Comparing and choosing", "logic closeness" },
  { "Reducing and sorting", "sums reductions scans sorting distinct" },
  { "Statistics and differences", "statistics quantiles histograms differences" },
  { "Shapes and views", "views joins stacking rearrange diagonals padding" },
  { "Indexing", "gather selection scatter_reduce embedding_bag positions subscripts" },
  { "Products and distances", "matmul products einsum distances" },
  { "Linear algebra", "cholesky lu determinants qr spectral least_squares matrix_norms powers" },
  { "Activations and dropout", "activations gates dropout" },
  { "Convolution, pooling and resizing", "convolution pooling patches interpolation warping" },
  { "Fourier transforms and windows", "fft stft windows" },
  { "Norms and attention", "norms batch_norm attention" },
  { "Losses and metrics", "losses classification linear_loss margin_losses ctc" },
}

-- The other names, by the first pattern that they match. What matches none gets a section of its own module.
local name_sections = {
  { "Tensor methods", "^x:" },
  { "Losses and metrics", "^F%..*_loss$" },
  { "Functions of `ty`", "^ty%.%l[%w_]*$", "^ty%.Generator", "^generator:", "^ctx:", "^compiled:" },
  { "Modules", "^nn%.Module%f[^%w]", "^nn%.%l+$" },
  { "Layers", "^nn%.%u" },
  { "Starting values and tools for layers", "^nn%.", "^ty%.utils" },
  { "Function transforms", "^ty%.func%f[^%w]" },
  { "CUDA kernels", "^ty%.cuda%." },
  { "Optimisers and schedules", "^optim%.", "^opt:", "^schedule:", "^ty%.amp", "^scaler:" },
  { "Distributions", "^ty%.distributions" },
  { "Data and checkpoints", "^data%.", "^ty%.Checkpoints" },
  { "Workers", "^ty%.Worker", "^task:" },
  { "Images", "^ty%.image" },
  { "Audio", "^ty%.audio" },
  {
    "Models and the hub",
    "^ty%.models",
    "^ty%.hub",
    "^ty%.tokenizers",
    "^tokenizer:",
    "^embedder:",
    "^reranker:",
    "^whisper:",
  },
  { "ONNX and Torch7", "^ty%.onnx", "^ty%.t7" },
  { "Many GPUs and machines", "^ty%.dist%." },
  { "Plots, logs and timing", "^ty%.plot", "^ty%.logging", "^ty%.timer", "^%l+:" },
}

local PREFACE = [[
# Reference

<!-- Written by tool/reference from the operator table and the annotations. Change those, not this page. -->

`nn`, `optim`, `data` and `F` stand for `ty.nn`, `ty.optim`, `ty.data` and `ty.nn.functional`. `name?` is optional, and
`name = value` has that default. Any argument may be given by name in a last table; those in `{ }` only so.
Dimensions, positions, labels and ids count from 1, and -1 is the last. `ty.help(name)` adds an example.

A `ty.` operator whose first argument is a tensor is also its method: `ty.exp(x)` is `x:exp()`. Beside an operator,
`_` marks an in-place form such as `x:exp_()`, and `F` that `nn.functional` has it too.
]]

local sections, by_title = {}, {}

local function section(title)
  if not by_title[title] then
    by_title[title] = { title = title }
    sections[#sections + 1] = by_title[title]
  end
  return by_title[title]
end

local function add(title, call, marks, text)
  local prose = table.concat(text, " "):gsub("[^`]*`?[^`]*`?", function(part)
    local plain, code = part:match("([^`]*)(.*)")
    return plain:gsub("[*<]", "\\%0") .. code
  end)
  table.insert(
    section(title),
    (("| `%s`%s \0 %s |"):format(call, marks, prose):gsub("(.)|(.)", "%1\\|%2"):gsub("%z", "|"))
  )
end

local function add_operators()
  local rows, title_of, has_in_place = native.operator_rows(), {}, {}
  for _, row in ipairs(rows) do
    has_in_place[row.in_place_of or ""] = true
  end
  for _, entry in ipairs(operator_sections) do
    section(entry[1])
    for family in entry[2]:gmatch("%S+") do
      title_of[family] = entry[1]
    end
  end
  for _, row in ipairs(rows) do
    if not row.internal and not row.in_place_of then
      local call = signature.format(signature.names(row)[1], signature.parameters(row))
      local marks = (has_in_place[row.name] and " `_`" or "") .. (row.everywhere and " `F`" or "")
      local results = row.returns and row.returns:gsub("tensor(%??) ([%w_.]+)", "%2%1")
      local returns = row.returns_list and "Returns a list."
        or results and ("Returns `%s`."):format(results)
        or nil
      add(title_of[row.family] or "Other operators", call, marks, { row.doc, returns })
    end
  end
end

local function title_for(name)
  for _, entry in ipairs(name_sections) do
    for i = 2, #entry do
      if name:find(entry[i]) then
        return entry[1]
      end
    end
  end
  return ("`%s`"):format(name:match("^ty%.[%w_]+") or name)
end

local function add_names()
  for _, field in ipairs(annotation.natives().Tensor.fields) do
    local kind, text = field.rest:match("(%S+) ?(.*)")
    add(
      "Tensor fields",
      "x." .. field.name,
      "",
      { ("`%s`"):format(kind:gsub("tycho%.", "")), text ~= "" and text or nil }
    )
  end
  for _, entry in ipairs(name_sections) do
    section(entry[1])
  end
  for _, entry in ipairs(interface) do
    if entry.kind ~= "operator" and (entry.forms[1] or entry.kind == "class") then
      add(title_for(entry.name), entry.forms[1] and entry.forms[1].call or entry.name, "", entry.text)
    end
  end
end

add_operators()
add_names()
print(PREFACE)
for i, found in ipairs(sections) do
  local anchor = found.title:lower():gsub("[^%w _]", ""):gsub(" ", "-")
  print(("[%s](#%s)%s"):format(found.title, anchor, i < #sections and " ·" or ""))
end
for _, found in ipairs(sections) do
  print(("\n## %s\n\n| Name | Meaning |\n| --- | --- |\n%s"):format(found.title, table.concat(found, "\n")))
end
