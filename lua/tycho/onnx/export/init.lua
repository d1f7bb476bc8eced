---`ty.onnx.export`.
local Module = require("tycho.nn.module")
local axes = require("tycho.onnx.export.axes")
local check = require("tycho.check")
local evaluating = require("tycho.nn.evaluating")
local map_tensors = require("tycho.support.map_tensors")
local native = require("tycho.native")
local open_sizes = require("tycho.onnx.export.open_sizes")
local trace = require("tycho.onnx.export.trace")
local tree = require("tycho.nn.tree")
local ty = require("tycho")
local values = require("tycho.onnx.export.values")
local write = require("tycho.onnx.export.writer")

---The tensors in nested tables: lists in order, then named fields by name. `paths` gets the keys to each.
local function flatten(value, list, paths, path, depth)
  if ty.is_tensor(value) then
    list[#list + 1], paths[#list + 1] = value, path
  elseif check.is_plain_table(value) then
    check.that(depth < 32, "ty.onnx.export: an input or output", "nested less than 32 deep", value)
    local keys = {}
    for key in pairs(value) do
      keys[#keys + 1] = (type(key) == "number" or type(key) == "string") and key or nil
    end
    table.sort(keys, function(a, b)
      return type(a) == type(b) and a < b or type(a) < type(b)
    end)
    for _, key in ipairs(keys) do
      local inner = path and path .. "." .. key or type(key) == "string" and key or nil
      flatten(value[key], list, paths, inner, depth + 1)
    end
  end
  return list
end

---A copy in which a tensor that is given twice is two inputs.
local function separated(value)
  if not check.is_plain_table(value) then
    return ty.is_tensor(value) and value:detach() or value
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = separated(item)
  end
  return copy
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

local function trace_at(job, sizes)
  local outlines, places = {}, {}
  for i, x in ipairs(job.examples) do
    outlines[i], places[x] = { shape = x.shape, dtype = x.dtype, device = x.device }, i
    for dim, label in pairs(job.open.labels[i]) do
      outlines[i].shape[dim] = axes.size_of(label, sizes)
    end
  end
  local paths = {}
  local inputs, outputs = trace(function(tensors)
    local arguments = map_tensors(job.arguments, function(x)
      return tensors[places[x]]
    end)
    return flatten({ job.model(unpack(arguments, 1, table.maxn(job.arguments))) }, {}, paths, nil, 0)
  end, outlines, job.names)
  if #outputs == 0 then
    check.fail("ty.onnx.export: the model returns no tensor")
  end
  for i, value in ipairs(outputs) do -- an output needs a name of its own, and may be an input, a constant or a twin
    outputs[i] = values.op.Identity(value)
    outputs[i].shape = value.shape
  end
  local nodes = values.nodes_behind(outputs)
  fail_on_faults(nodes)
  return { sizes = sizes, inputs = inputs, outputs = outputs, nodes = nodes, paths = paths }
end

local function in_evaluation_mode(model, fn, open, trace_sizes)
  local function run()
    return ty.scope(false, ty.no_grad, ty.autocast, false, fn, open, trace_sizes)
  end
  if Module.is_module(model) then
    return evaluating(model, run)
  end
  return run()
end

---@param stem "input"|"output"
---@param paths table<integer, string> The fields that hold them, which name them if the user has not.
local function names_of(stem, count, given, paths, taken)
  local names, option = {}, ("ty.onnx.export: %s_names"):format(stem)
  check.that(
    not given or type(given) == "table" and #given == count,
    option,
    ("a list of %d"):format(count),
    given
  )
  for i = 1, count do
    local name = given and given[i] or not taken[paths[i]] and paths[i] or count == 1 and stem or stem .. i
    check.that(
      type(name) == "string" and name ~= "" and not taken[name],
      option,
      "strings that all differ",
      name
    )
    names[i], taken[name] = name, true
  end
  return names
end

local function ends(symbols, names, shapes)
  local list = {}
  for i, value in ipairs(symbols) do
    list[i] = { name = names[i], value = value, shape = shapes[value] }
  end
  return list
end

local read_arguments = check.signature(
  "ty.onnx.export",
  "model inputs path * batch_dim? dynamic_axes? ranges? input_names? output_names? external_data?"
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
  args.model = tree.module_of(args.model) or args.model
  local job = { model = args.model, names = tensor_names(args.model) }
  flatten(args.inputs, {}, {}, nil, 0) -- which refuses a table that holds itself
  job.arguments = separated(args.inputs)
  local paths, taken = {}, {}
  job.examples = flatten(job.arguments, {}, paths, nil, 0)
  local input_names =
    names_of("input", #job.examples, args.input_names, args.dynamic_axes and paths or {}, taken)
  job.open = axes.read(job.examples, input_names, args)
  local graph, shapes = in_evaluation_mode(args.model, open_sizes.generalise, job.open, function(sizes)
    return trace_at(job, sizes)
  end)
  local output_names =
    names_of("output", #graph.outputs, args.output_names, args.dynamic_axes and graph.paths or {}, taken)
  for name in pairs(args.dynamic_axes or {}) do
    if not taken[name] then
      local format = "ty.onnx.export: dynamic_axes has %s, but the inputs are %s; see input_names"
      check.fail(format, check.describe(name), table.concat(input_names, ", "))
    end
  end
  write(args.path, {
    name = Module.is_module(args.model) and args.model.class_name or "function",
    nodes = graph.nodes,
    inputs = ends(graph.inputs, input_names, shapes),
    outputs = ends(graph.outputs, output_names, shapes),
  }, args.external_data)
end
