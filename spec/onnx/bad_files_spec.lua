local expect = require("spec.support.expect")
local ffi = require("ffi")
local native = require("tycho.native")
local shell = require("spec.support.shell")
local ty = require("tycho")

local outside = shell.folder()
local folder = outside .. "/model"
local path = folder .. "/model.onnx"
native.make_folder(folder)

local function encoded(kind, message)
  local bytes = native.encode_onnx(kind, message)
  return ffi.string(bytes:data_ptr(), #bytes)
end

local function model(graph, functions)
  return encoded(
    "Model",
    { ir_version = 8, opsets = { { version = 18 } }, graph = graph, functions = functions }
  )
end

local function returning(tensor)
  tensor.name, tensor.data_type = "w", 1
  return model({ initializers = { tensor }, outputs = { { name = "w" } } })
end

local function external(location, offset, length)
  local entries = { { key = "location", value = location }, { key = "offset", value = offset or "0" } }
  entries[3] = length and { key = "length", value = length }
  return returning({ dims = { 2 }, location = 1, external = entries })
end

local function refused(bytes, ...)
  shell.write(path, bytes)
  expect.error(function()
    ty.onnx.load(path)
  end, path, ...)
end

describe("ty.onnx.load refuses, naming the file,", function()
  it("a file cut at any byte", function()
    ty.onnx.export(ty.nn.Linear(2, 2), { ty.ones(1, 2) }, path)
    local bytes = shell.read(path)
    for length = 0, #bytes - 1 do
      refused(bytes:sub(1, length))
    end
  end)

  it("other kinds of file", function()
    refused("<html>Not found</html>", "not an ONNX")
    refused("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")
  end)

  it("sizes larger than the file", function()
    refused("\58\255\255\255\255\7", "truncated")
    refused(returning({ dims = { 2 ^ 40 }, raw_data = "1234" }), "1099511627776 elements, and data for 1")
    refused(returning({ dims = { 2 ^ 40, 2 ^ 40 } }), "too large")
    refused(returning({ dims = { -1 } }), "the size -1")
  end)

  it("deep nesting, and functions that call themselves or multiply", function()
    local graph = {}
    for _ = 1, 200 do
      local body = { name = "body", type = 5, graph = encoded("Graph", graph) }
      graph = { nodes = { { op_type = "Loop", attributes = { body } } } }
    end
    refused(model(graph), "nested more than 32 deep")
    refused(
      model({ nodes = { { op_type = "f" } } }, { { name = "f", nodes = { { op_type = "f" } } } }),
      "nested"
    )
    local functions = { { name = "f0" } }
    for i = 1, 30 do
      local call = { op_type = "f" .. i - 1 }
      functions[i + 1] = { name = "f" .. i, nodes = { call, call, call } }
    end
    refused(model({ nodes = { { op_type = "f30" } } }, functions), "more than 500000 nodes")
  end)

  it("a node with too many inputs", function()
    local inputs = {}
    for i = 1, 4097 do
      inputs[i] = "x"
    end
    refused(
      model({ inputs = { { name = "x" } }, nodes = { { op_type = "Sum", inputs = inputs } } }),
      "more than 4096"
    )
  end)

  it("millions of empty nodes", function()
    refused("\58\128\164\232\3" .. ("\10\0"):rep(4000000), "too large")
  end)

  it("a value that is used before it is made, or made twice", function()
    local relu = { op_type = "Relu", inputs = { "x" }, outputs = { "x" } }
    refused(model({ nodes = { relu } }), '"x" is used before')
    refused(model({ inputs = { { name = "x" } }, nodes = { relu } }), '"x" is made twice')
  end)
end)

describe("external data", function()
  local numbers = "skip" .. ffi.string(ffi.new("float[2]", 1.5, -2), 8)
  shell.write(outside .. "/secret", numbers)
  shell.run(("cd %s && mkdir data && ln -s ../secret link && ln -s .. up"):format(shell.quote(folder)))
  shell.write(folder .. "/data/weights", numbers)

  it("is read from within the model's folder, and is then the model's own", function()
    local loaded = ty.onnx.load(shell.write(path, external("data/weights", "4", "8")))
    shell.write(folder .. "/data/weights", "")
    assert.same({ 1.5, -2 }, loaded():totable())
    shell.write(folder .. "/data/weights", numbers)
  end)

  it("is found in a download cache, where both files are links into one folder", function()
    shell.write(folder .. "/data/graph", external("weights", "4"))
    shell.run(
      ("cd %s && mkdir snapshot && ln -s ../model/data/graph ../model/data/weights snapshot"):format(
        shell.quote(outside)
      )
    )
    assert.same({ 1.5, -2 }, ty.onnx.load(outside .. "/snapshot/graph")():totable())
  end)

  local set = require("spec.models.environment")()
  it("is found in the store that the repositories of the hub's cache share", function()
    local hub = outside .. "/hub"
    set({ HF_HUB_CACHE = hub })
    shell.run(
      ("mkdir %s; cd %s && mkdir blobs model && ln -s ../blobs/weights ../../secret model"):format(hub, hub)
    )
    shell.write(hub .. "/blobs/weights", numbers)
    assert.same(
      { 1.5, -2 },
      ty.onnx.load(shell.write(hub .. "/model/graph", external("weights", "4")))():totable()
    )
    expect.error(function()
      ty.onnx.load(shell.write(hub .. "/model/graph", external("secret", "4")))
    end, "outside the model's folder")
  end)

  it("may not leave the folder", function()
    for _, location in ipairs({ "../secret", "data/../../secret", outside .. "/secret", "link", "up/secret" }) do
      refused(external(location), "outside the model's folder")
    end
  end)

  it("must exist and be long enough", function()
    refused(external("absent"), "no such file")
    refused(external("data"), "no such file")
    refused(external("data/weights", "8"), "truncated")
    refused(external("data/weights", "-4"), "bad offset")
    refused(external("data/weights", "0", "400"), "another length")
  end)
end)

describe("a Scan node", function()
  it("says when an input is left out", function()
    local body = encoded("Graph", { inputs = { { name = "row" } }, outputs = { { name = "row" } } })
    local attributes =
      { { name = "body", type = 5, graph = body }, { name = "num_scan_inputs", type = 2, int = 1 } }
    for version, inputs in pairs({ [8] = { "" }, [9] = { "", "x" }, [18] = {} }) do
      local node = { op_type = "Scan", inputs = inputs, outputs = { "y" }, attributes = attributes }
      local graph = { inputs = { { name = "x" } }, nodes = { node }, outputs = { { name = "y" } } }
      shell.write(
        path,
        encoded("Model", { ir_version = 8, opsets = { { version = version } }, graph = graph })
      )
      expect.error(function()
        ty.onnx.load(path)(ty.ones(2, 2))
      end, "Scan", "each state and scanned input")
    end
  end)
end)
