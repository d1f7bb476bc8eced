---The table behind `model:summary(input)`.
local check = require("tycho.check")
local errors = require("tycho.support.errors")
local text = require("tycho.support.text")
local tree = require("tycho.nn.tree")
local ty = require("tycho")

local function bytes_of(x)
  return x:numel() * x:element_size()
end

local function grouped(count)
  return (("%d"):format(count):reverse():gsub("%d%d%d", "%0,"):gsub(",$", ""):reverse())
end

local function tensors_in(values, list)
  for i = 1, table.maxn(values) do
    if check.is_tensor(values[i]) then
      list[#list + 1] = values[i]
    elseif type(values[i]) == "table" and not getmetatable(values[i]) then
      tensors_in(values[i], list)
    end
  end
  return list
end

local function total(tensors, measure)
  local sum = 0
  for _, x in ipairs(tensors) do
    sum = sum + measure(x)
  end
  return sum
end

-- Runs the model once in evaluation mode, so that it learns nothing, and notes what each module returns.
local function observe(model, layers, ...)
  local seen, handles, modes = {}, {}, {}
  for i, layer in ipairs(layers) do
    modes[i] = layer.value.training
    handles[i] = layer.value:register_forward_hook(function(_, _, ...)
      local outputs, shapes = tensors_in({ ... }, {}), {}
      for k, x in ipairs(outputs) do
        shapes[k] = check.describe(x)
      end
      seen[i] = {
        shapes = table.concat(shapes, ", "),
        bytes = total(outputs, bytes_of) + (seen[i] and seen[i].bytes or 0),
      }
    end)
  end
  local ok, caught = errors.catch(ty.no_grad, function(...)
    model:eval()(...)
  end, ...)
  for i, layer in ipairs(layers) do
    layer.value.training = modes[i]
    handles[i]:remove()
  end
  return ok and seen or errors.rethrow(caught)
end

---@param model tycho.nn.Module
---@param ... any The model's inputs; without any, the table has no shapes.
---@return string
return function(model, ...)
  local layers = tree.distinct(tree.all(model), "module")
  local seen = select("#", ...) > 0 and observe(model, layers, ...) or {}
  local rows, output_bytes = { { "layer", "kind", "output", "parameters", "output size" } }, 0
  for i, layer in ipairs(layers) do
    local module, run = layer.value, seen[i]
    local count = total(module:parameters(), ty.numel)
    output_bytes = output_bytes + (run and #module:children() == 0 and run.bytes or 0)
    rows[i + 1] = {
      text.printable("model" .. layer.path),
      text.printable(module:title()),
      run and run.shapes or "",
      count > 0 and grouped(count) or "",
      run and text.bytes(run.bytes) or "",
    }
  end
  local parameters = model:parameters()
  local trainable = total(parameters, function(p)
    return p.requires_grad and p:numel() or 0
  end)
  return ("%s\n%s parameters (%s trainable) in %s; buffers %s; outputs of the innermost layers %s"):format(
    text.columns(rows, "lllrr"),
    grouped(total(parameters, ty.numel)),
    grouped(trainable),
    text.bytes(total(parameters, bytes_of)),
    text.bytes(total(model:buffers(), bytes_of)),
    text.bytes(output_bytes)
  )
end
