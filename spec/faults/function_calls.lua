-- luajit spec/faults/function_calls.lua JOURNAL TRIES [FIRST NAME], in an empty folder with HF_HUB_OFFLINE=1: calls each
-- public function, class and method that is not an operator with odd arguments, TRIES times. Lists, in the file `report`,
-- those that take anything at all, and those whose errors are Lua's own.
local annotation = require("tycho.help.annotation")
local members = require("tycho.help.members")
local odd = require("spec.faults.odd_values")
local operators = require("tycho.native").operators
local random = require("spec.fuzz.mutate").random(1)
local ty = require("tycho")

local nn, optim, data = ty.nn, ty.optim, ty.data

assert(os.getenv("HF_HUB_OFFLINE") == "1", "names must not reach the hub")
local note, tries = require("spec.faults.journal")(arg[1]), tonumber(arg[2])
local report = assert(io.open("report", "w"))
report:setvbuf("line")

-- These would join other processes, or change the limit that this run relies on.
local left_out = { ["ty.dist.init"] = true, ["ty.set_memory_limit"] = true }

-- Printers, questions about any value, and what is there for subclasses to override.
local function takes_anything(name)
  local last = name:match("[%w_]+$")
  return last:find("^is_")
    or name == "set:size"
    or name:find("^ty%.logging%.")
    or (" print typename Identity extra_repr title now recipe_of "):find(" " .. last .. " ")
end

local function adam()
  return optim.Adam(nn.Linear(3, 2):parameters())
end

local function numbers()
  return data.TensorDataset(ty.ones(4, 3))
end

local tiny = { vocab_size = 3, n_positions = 4, n_embd = 2, n_layer = 1, n_head = 1 }

-- stylua: ignore
local objects = {
  categorical = function() return ty.distributions.Categorical({ logits = ty.ones(3) }) end,
  checkpoints = function() return ty.Checkpoints("checkpoints", { opt = adam() }) end,
  compiled = function() return ty.compile(ty.exp) end,
  figure = function() return ty.plot.line({ 1, 2 }) end,
  generator = function() return ty.Generator() end,
  gpt2 = function() return ty.models.gpt2.GPT2(tiny) end,
  loader = function() return data.Loader(numbers(), { batch_size = 2 }) end,
  lstm = function() return nn.LSTM(3, 2) end,
  metrics = function() return ty.metrics("metrics") end,
  module = function() return nn.Sequential(nn.Linear(3, 2)) end,
  normal = function() return ty.distributions.Normal(ty.ones(3), ty.ones(3)) end,
  opt = adam,
  scaler = function() return ty.amp.GradScaler() end,
  schedule = function() return optim.lr_scheduler.StepLR(adam(), 2) end,
  set = numbers,
  timer = function() return ty.timer() end,
  writer = function() return data.RecordWriter("records.rec") end,
  x = function() return ty.ones(2, 3) end,
}

local function is_private(fn)
  local lines, line = annotation.source_of(fn)
  while lines[line - 1] and lines[line - 1]:find("^%-%-%-") do
    line = line - 1
    if lines[line]:find("@package") or lines[line]:find("@private") then
      return true
    end
  end
  return false
end

local function list_callables()
  local list, is_operator = {}, {}
  for _, fn in pairs(operators) do
    is_operator[fn] = true
  end
  for _, public in ipairs(members.public()) do
    if
      members.is_callable(public.value)
      and not is_operator[public.value]
      and not public.name:find("^x:")
    then
      list[#list + 1] = { name = public.name, fn = public.value }
    end
  end
  for _, entry in ipairs(require("tool.lib.interface")) do
    local owner, method = entry.name:match("^(.*):([%w_]+)$")
    list[entry.name], list[method or ""] = owner and true, owner and true
  end
  for owner, make in pairs(objects) do
    for _, method in ipairs(members.names(make(), true)) do
      if list[method] and not is_operator[make()[method]] and not is_private(make()[method]) then
        list[#list + 1] = { name = owner .. ":" .. method, fn = make()[method], make = make }
      end
    end
  end
  table.sort(list, function(a, b)
    return a.name < b.name
  end)
  return list
end

local function give_up() -- on a request such as for 2^31 layers, which is valid
  error("out of time", 0)
end

local function attempt(callable, values)
  local args, sources = { callable.make and callable.make() }, {}
  local first = callable.make and 1 or 0
  for i, value in ipairs(values) do
    args[first + i], sources[i] = value.make(), value.source
  end
  local call = ("%s(%s)"):format(callable.name, table.concat(sources, ", "):sub(1, 200))
  note(call)
  debug.sethook(give_up, "", 3e5)
  local ok, result = pcall(callable.fn, unpack(args, 1, first + #values))
  if ok and nn.Module.is_module(result) then
    pcall(result, odd.all[random(#odd.all)].make())
  end
  debug.sethook()
  return ok, result, call
end

local likely = {} -- what gets past the first checks
for _, value in ipairs(odd.all) do
  likely[#likely + 1] = (
    value.source:find("^[123]$")
    or value.source:find("^ty.ones%(%d, 3%)")
    or value.source == '"x"'
  )
      and value
    or nil
end

local function is_luas_own(message)
  return type(message) ~= "string"
    or message:find("attempt to ")
    or message:find("lua/tycho/[%w_/]+%.lua:%d+:")
end

local function try(callable)
  local surplus = {}
  for i = 1, 30 do
    surplus[i] = odd.useless
  end
  local unclear
  if attempt(callable, surplus) and not takes_anything(callable.name) then
    report:write("accepts anything: ", callable.name, "\n")
  end
  for turn = 1, tries do
    local values = {}
    for i = 1, turn % 5 do
      local list = random(2) == 1 and likely or odd.all
      values[i] = list[random(#list)]
    end
    local ok, message, call = attempt(callable, values)
    unclear = unclear
      or not ok and is_luas_own(message) and ("%s: %s"):format(call, tostring(message):match("[^\n]*"))
  end
  if unclear then
    report:write("unclear: ", unclear, "\n")
  end
end

jit.off() -- for the hook
ty.set_memory_limit("cpu", 2 ^ 26)
local count = 0
for _, callable in ipairs(list_callables()) do
  if not left_out[callable.name] and callable.name >= (arg[3] or "") then
    try(callable)
    ty.set_num_threads(1)
    count = count + 1
  end
end
assert(ty.ones(3):sum():item() == 3)
report:write(("done: %d functions, %d calls\n"):format(count, count * (tries + 1)))
