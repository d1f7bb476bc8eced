-- Runs a test case in the layout of the ONNX standard: model.onnx and test_data_set_N/{input,output}_K.pb.
local Source = require("tycho.files.source")
local messages = require("tycho.onnx.messages")
local native = require("tycho.native")
local ty = require("tycho")

local cases = {}

cases.root = os.getenv("TYCHO_ONNX_CASES") or "/usr/share/libonnx-testdata/data"

local function read_value(path, stated, device)
  local source = Source.new(path, native.read_file(path))
  local kind = stated.optional and "Maybe" or stated.sequence and "Sequence" or "Tensor"
  local message = messages.decode(source, kind, source.bytes)
  if stated.optional then
    message = message.tensor or message.sequence
  end
  local function tensor(item)
    if stated.dtype == "bfloat16" then -- NumPy lacks the type, so older cases call its bits uint16
      item.data_type = messages.type_numbers.bfloat16
    end
    return assert(messages.tensor(source, item)):to(device)
  end
  if not (message and message.tensors) then
    return message and tensor(message)
  end
  local list = {}
  for i, item in ipairs(message.tensors) do
    list[i] = tensor(item)
  end
  return list
end

local function describe(x)
  return ("%s[%s]"):format(x.dtype, table.concat(x.shape, ", "))
end

-- Nil if `got` is within the standard's own tolerance: 1e-3 of each value, and 1e-7.
local function difference(wanted, got, device, is_random)
  if type(wanted) ~= type(got) or type(wanted) == "table" and #wanted ~= #got then
    return "another kind or length of value"
  elseif not ty.is_tensor(wanted) then
    for i, x in ipairs(wanted or {}) do
      local found = difference(x, got[i], device)
      if found then
        return found
      end
    end
    return nil
  elseif describe(wanted) ~= describe(got) or got.device ~= device then
    return ("%s on %s, expected %s"):format(describe(got), got.device, describe(wanted))
  end
  if is_random then
    return nil
  end
  local a, b = got:detach():cpu(), wanted
  local relative = wanted.dtype == "bfloat16" and 2 ^ -7 or 1e-3 -- the standard's too
  if a:is_floating_point() and a:double():allclose(b:double(), relative, 1e-7, true) or a:equal(b) then
    return nil
  end
  return ("off by %g"):format((a:double() - b:double()):abs():max():item())
end

-- Four cases state one shape for the input "like" and bring another.
local function verdict_on(message)
  return (message:find("Tycho cannot run") or message:find('the input "like" must be')) and "refused"
    or "failed"
end

-- "passed"; "refused" and the error; "failed" and why; or "random" where the case holds NumPy's draws, and only
-- shapes and dtypes can agree. `wrap` may replace the model's call.
function cases.run(folder, device, wrap)
  local loaded, model = pcall(ty.onnx.load, folder .. "/model.onnx", { device = device })
  if not loaded then
    return verdict_on(model), model
  end
  local is_random = folder:find("test_bernoulli")
    or folder:find("test_training_dropout") and not folder:find("zero")
  local data, inputs = folder .. "/test_data_set_0/", {}
  for i, input in ipairs(model.inputs) do
    inputs[i] = read_value(("%sinput_%d.pb"):format(data, i - 1), input, device)
  end
  local results = { pcall(wrap and wrap(model) or model, unpack(inputs, 1, #model.inputs)) }
  if not results[1] then
    return verdict_on(results[2]), results[2]
  end
  for i, output in ipairs(model.outputs) do
    local found = difference(
      read_value(("%soutput_%d.pb"):format(data, i - 1), output, "cpu"),
      results[i + 1],
      device,
      is_random
    )
    if found then
      return "failed", ("output %d is %s"):format(i, found)
    end
  end
  return is_random and "random" or "passed"
end

-- The folders of the cases, sorted; none if the data is not installed.
function cases.list(root)
  local folders = {}
  for _, group in ipairs({ "node", "pytorch-converted", "pytorch-operator" }) do
    local path = (root or cases.root) .. "/" .. group
    for _, name in ipairs(native.describe_path(path) and native.list_folder(path) or {}) do
      folders[#folders + 1] = path .. "/" .. name
    end
  end
  table.sort(folders)
  return folders
end

return cases
