-- luajit spec/faults/operator_calls.lua JOURNAL DEVICE STRIDE [FIRST NAME]: takes each operator's valid samples and
-- makes one argument or option odd, for every STRIDE-th such call. A result is read and differentiated. Prints what
-- should have been an error and was not.
local Case = require("spec.support.case")
local map_tensors = require("tycho.support.map_tensors")
local odd = require("spec.faults.odd_values")
local native = require("tycho.native")
local ty = require("tycho")

local note, device, stride = require("spec.faults.journal")(arg[1]), arg[2], tonumber(arg[3])
local turn, calls, refusals, faults = 0, 0, 0, 0

local function use(results)
  map_tensors(results, function(y)
    if y:numel() < 1e5 then
      y:detach():cpu():clone()
      return y.requires_grad and y:sum():backward() or y
    end
    return y
  end)
end

local function placed(value)
  local moves = device ~= "cpu" and ty.is_tensor(value) and pcall(value.dim, value)
  return moves and value:to(device) or value
end

local function call_with(case, tensors, place, value)
  local inputs = {}
  for i, x in ipairs(tensors) do
    inputs[i] = x:clone()
    inputs[i].requires_grad = case:takes_gradient(i, x) and not case:writes()
  end
  local args, options = case:arguments(inputs)
  local holder = type(place) == "number" and args or options
  holder[place] = placed(value.make())
  local count = math.max(table.maxn(args), table.maxn(case.args))
  args[count + 1] = next(options) and options or nil
  note(("%s, sample %d, with %s = %s"):format(case.name, case.index, place, value.source))
  local results = { pcall(native.operators[case.name], unpack(args, 1, count + 1)) }
  if results[1] then
    pcall(use, results)
  end
  pcall(ty.synchronize, device)
  calls, refusals = calls + 1, refusals + (results[1] and 0 or 1)
  return results[1]
end

local function places_of(case)
  local places = {}
  for i = 1, table.maxn(case.args) + 1 do
    places[i] = i
  end
  for _, row in ipairs(Case.rows[case.name]) do
    for name in row.args:gmatch("([%w_]+)=") do
      places[#places + 1], places[name] = not places[name] and name or nil, true
    end
  end
  return places
end

local function try(case)
  local tensors = map_tensors(case:tensors(case.dtypes == "integral" and "int64" or "float32"), placed)
  for _, place in ipairs(places_of(case)) do
    if case.index == 1 and call_with(case, tensors, place, odd.useless) then
      faults = faults + 1
      print(("%s takes a coroutine as %s"):format(case.name, place))
    end
    for _, value in ipairs(odd.all) do
      turn = turn + 1
      if turn * 2654435761 % 2 ^ 32 < 2 ^ 32 / stride then
        call_with(case, tensors, place, value)
      end
    end
  end
end

local names, samples = {}, {}
for _, file in ipairs(native.list_folder("spec/operators/samples")) do
  for name, sample in pairs(dofile("spec/operators/samples/" .. file)) do
    local is_public = Case.rows[name] and not Case.rows[name][1].internal
    names[#names + 1], samples[name] = is_public and name >= (arg[4] or "") and name or nil, sample
  end
end
table.sort(names)
ty.set_memory_limit("cpu", 2 ^ 26)
ty.set_memory_limit(device, 2 ^ 27)
for _, name in ipairs(names) do
  for index = 1, #samples[name] do
    try(Case.new(name, samples[name], index))
  end
end
print(("%d operators, %d calls, %d refused"):format(#names, calls, refusals))
os.exit(faults == 0 and 0 or 1, true)
