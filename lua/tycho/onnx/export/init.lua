---`ty.onnx.export`.
local Module = require("tycho.nn.module")
local batch = require("tycho.onnx.export.batch")
local check = require("tycho.check")
local map_tensors = require("tycho.support.map_tensors")
local native = require("tycho.native")
local op = require("tycho.onnx.export.values").op
local trace = require("tycho.onnx.export.trace")
local ty = require("tycho")
local write = require("tycho.onnx.export.writer")

local TRACED_SIZES = { 2, 3, 7 } -- not 1, which broadcasts and squeezes as no other size does

-- The tensors in nested tables: lists in order, then named fields by name.
local function flatten(value, list, depth)
  if ty.is_tensor(value) then
    list[#list + 1] = value
  elseif type(value) == "table" and not getmetatable(value) then
    check.that(depth < 32, "ty.onnx.export: an input or output", "nested less than 32 deep", value)
    local keys = {}
    for key in pairs(value) do
      keys[#keys + 1] = (type(key) == "number" or type(key) == "string") and key or nil
    end
    table.sort(keys, function(a, b)
      return type(a) == type(b) and a < b or type(a) < type(b)
    end)
    for _, key in ipairs(keys) do
      flatten(value[key], list, depth + 1)
    end
  end
  return list
end

-- For each input, the dimension that holds the batch, or false; and the example's batch size.
local function batch_dims(examples, given, model)
  local dims, size = {}, nil
  local usual = given == nil and (Module.is_module(model) and model.batch_first == false and 2 or 1) or given
  for i, x in ipairs(examples) do
    local dim = usual
    if type(given) == "table" then
      check.that(
        #given == #examples,
        "ty.onnx.export: batch_dim",
        "a list with an item for each input",
        given
      )
      dim = given[i]
    end
    check.that(
      dim == false or type(dim) == "number" and dim >= 1 and dim % 1 == 0,
      "ty.onnx.export: batch_dim",
      "a dimension or false",
      dim
    )
    dims[i] = dim and dim <= x:dim() and x:size(dim) == (size or x:size(dim)) and dim
    if dim and not dims[i] and type(given) == "table" then
      check.fail(
        "ty.onnx.export: input %d, %s, does not have the batch in dimension %d",
        i,
        check.describe(x),
        dim
      )
    end
    size = size or dims[i] and x:size(dim) or nil
  end
  return dims, size
end

local function tensor_names(model)
  local names = {}
  for _, kind in ipairs(Module.is_module(model) and { "named_parameters", "named_buffers" } or {}) do
    for name, x in model[kind](model) do
      names[native.tensor_identity(x)] = name
    end
  end
  return names
end

local function fail_on_faults(nodes)
  local faults = {}
  for _, node in ipairs(nodes) do
    if node.fault and not faults[node.fault] then
      faults[#faults + 1], faults[node.fault] = node.fault, true
    end
  end
  if #faults > 0 then
    check.fail("ty.onnx.export: these operators have no ONNX form: %s", table.concat(faults, ", "))
  end
end

local function trace_at(size, job)
  local outlines, places = {}, {}
  for i, x in ipairs(job.examples) do
    outlines[i], places[x] = { shape = x.shape, dtype = x.dtype, device = x.device }, i
    if job.dims[i] then
      outlines[i].shape[job.dims[i]] = size
    end
  end
  local inputs, outputs = trace(function(tensors)
    local arguments = map_tensors(job.arguments, function(x)
      return tensors[places[x]]
    end)
    return flatten({ job.model(unpack(arguments, 1, table.maxn(job.arguments))) }, {}, 0)
  end, outlines, job.names)
  if #outputs == 0 then
    check.fail("ty.onnx.export: the model returns no tensor")
  end
  for i, value in ipairs(outputs) do -- an output needs a name of its own, and may be an input, a constant or a twin
    outputs[i] = op.Identity(value)
    outputs[i].shape = value.shape
  end
  return { size = size, inputs = inputs, outputs = outputs, nodes = batch.nodes_behind(outputs) }
end

local function trace_all(job)
  local example = trace_at(job.size, job)
  fail_on_faults(example.nodes)
  if not job.size then
    return { example }
  end
  local traces = {}
  for k, size in ipairs(TRACED_SIZES) do
    local ok, traced = pcall(trace_at, size, job)
    if not ok then
      error(
        ("%s\n(in a trace with a batch of %d; { batch_dim = false } exports for the example's sizes alone)"):format(
          tostring(traced),
          size
        ),
        0
      )
    end
    traces[k] = traced
  end
  if job.size > 1 then
    traces[#traces + 1] = example
  else
    batch.check_single(example, traces[1])
  end
  local first = 1
  while not job.dims[first] do
    first = first + 1
  end
  batch.generalise(traces, batch.size_of(traces[1].inputs[first], job.dims[first]))
  return traces
end

local function in_evaluation_mode(model, fn, ...)
  local modes = {}
  for _, module in ipairs(Module.is_module(model) and model:modules() or {}) do
    modes[module], module.training = module.training, false
  end
  local ok, result = pcall(ty.scope, false, ty.no_grad, ty.autocast, false, fn, ...)
  for module, training in pairs(modes) do
    module.training = training
  end
  return ok and result or error(result, 0)
end

local function ends(traces, side, names, taken)
  local list, stem = {}, side:sub(1, -2)
  local count, option = #traces[1][side], ("ty.onnx.export: %s_names"):format(stem)
  check.that(
    not names or type(names) == "table" and #names == count,
    option,
    ("a list of %d"):format(count),
    names
  )
  for i, value in ipairs(traces[1][side]) do
    local name = names and names[i] or count == 1 and stem or stem .. i
    check.that(
      type(name) == "string" and name ~= "" and not taken[name],
      option,
      "strings that all differ",
      name
    )
    list[i], taken[name] = { name = name, value = value, shape = batch.stated_shape(traces, side, i) }, true
  end
  return list
end

local read_arguments = check.signature(
  "ty.onnx.export",
  "model inputs path * batch_dim? input_names? output_names? external_data?"
)

return function(...)
  local args = read_arguments(...)
  check.callable("ty.onnx.export: the model", args.model)
  check.type("ty.onnx.export: the path", args.path, "string")
  check.that(
    type(args.inputs) == "table",
    "ty.onnx.export: inputs",
    "a list of example inputs, as in { x }",
    args.inputs
  )
  check.type("ty.onnx.export: external_data", args.external_data or false, "boolean")
  local job = { model = args.model, names = tensor_names(args.model) }
  job.arguments = {}
  for i = 1, table.maxn(args.inputs) do -- one by one, so that a tensor given twice is two inputs
    job.arguments[i] = map_tensors(args.inputs[i], ty.detach)
  end
  job.examples = flatten(job.arguments, {}, 0)
  job.dims, job.size = batch_dims(job.examples, args.batch_dim, args.model)
  local traces, taken = in_evaluation_mode(args.model, trace_all, job), {}
  write(args.path, {
    name = Module.is_module(args.model) and args.model.class_name or "function",
    nodes = traces[1].nodes,
    inputs = ends(traces, "inputs", args.input_names, taken),
    outputs = ends(traces, "outputs", args.output_names, taken),
  }, args.external_data)
end
