local description = require("tycho.help.description")
local ffi = require("ffi")
local interface = require("tool.lib.interface")
local members = require("tycho.help.members")
local shell = require("spec.support.shell")
local ty = require("tycho")

ffi.cdef("int chdir(const char *);")

local DECODER = {
  model_type = "llama",
  vocab_size = 8,
  hidden_size = 8,
  intermediate_size = 8,
  num_hidden_layers = 1,
  num_attention_heads = 2,
}

-- Examples that need the network, a GPU, other ranks, or files of the user's own, and those that print.
local not_run = [[hub%. dist%. wrapped cuda mnist cifar Record %.t7 %.onnx" %.txt %.csv %.jsonl %.mp3 photos/
  from_pretrained%(" embedder reranker tokenizer%( detect_anomaly ty%.help logging%.%l+%("epoch]]

local function is_run(source)
  for pattern in not_run:gmatch("%S+") do
    if source:find(pattern) then
      return false
    end
  end
  return true
end

local USERS_OWN = "names a variable of the user's"

local function global(_, name)
  return _G[name] or error(USERS_OWN, 0)
end

local function run(source)
  local model = ty.nn.Linear(2, 2)
  local names = setmetatable({
    ty = ty,
    nn = ty.nn,
    F = ty.nn.functional,
    optim = ty.optim,
    data = ty.data,
    print = function() end,
    decoder = source:find("decoder") and ty.models.from_config(DECODER),
    model = model,
    opt = ty.optim.Adam(model:parameters()),
    loader = ty.data.Loader(ty.data.TensorDataset(ty.ones(4))),
  }, { __index = global })
  return (load("return " .. source, source, "t", names) or assert(load(source, source, "t", names)))()
end

describe("the examples that help shows", function()
  local folder = shell.folder()

  it("exist for every function, and run", function()
    local before, faults, count = os.getenv("PWD"), {}, 0
    ffi.C.chdir(folder)
    ty.save("model.safetensors", ty.nn.Linear(2, 2):state_dict())
    ty.image.save("photo.png", ty.rand(3, 4, 4))
    for _, entry in ipairs(interface) do
      if entry.value and members.is_callable(entry.value) then
        local example, fault = table.concat(description(entry.value, entry.name).notes.example, "\n"), nil
        if example == "" then
          fault = "it has no example"
        elseif is_run(example) then
          local ok, message = pcall(run, example)
          local may_name_others = entry.kind ~= "operator"
            and not entry.name:find("^nn%.%u")
            and not entry.name:find("^optim")
          fault = not ok and not (message == USERS_OWN and may_name_others) and message
          count = count + (ok and 1 or 0)
        end
        faults[#faults + 1] = fault and entry.name .. ": " .. fault or nil
      end
    end
    ffi.C.chdir(before)
    assert.equal("", table.concat(faults, "\n"))
    assert.is_true(count > 1000)
  end)
end)
