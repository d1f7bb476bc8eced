-- Files that cross between Tycho and Python's safetensors, NumPy and PyTorch.
local expect = require("spec.support.expect")
local shell = require("spec.support.shell")
local torch = require("spec.support.torch")
local ty = require("tycho")

local DTYPES = { "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "bfloat16" }

local function samples(count)
  local tensors = { scalar = ty.tensor(2.5), empty = ty.zeros(3, 0), ["naïve name"] = ty.ones(1) }
  for i = 1, count do
    tensors[DTYPES[i]] = ty.arange(0, 6):reshape(3, 2):to(DTYPES[i]):t()
  end
  return tensors
end

local function assert_same_tensors(wanted, got)
  for name, x in pairs(wanted) do
    assert.same({ x.dtype, x.shape, x:totable() }, { got[name].dtype, got[name].shape, got[name]:totable() }, name)
  end
  for name in pairs(got) do
    assert.is_truthy(wanted[name], name)
  end
end

describe("Python", function()
  local folder = shell.folder()
  local path = folder .. "/file"
  local function python(code, variables)
    variables = variables or {}
    variables.path = variables.path or path
    return torch.eval("import numpy as np, safetensors.torch as st, collections, pickle\n" .. code, variables)
  end
  local function refuses(...)
    expect.error(function()
      ty.load(path)
    end, path, ...)
  end
  before_each(function()
    os.remove(path) -- writing into it would disturb the tensors that still map it
  end)

  torch.it("reads Tycho's safetensors, and Tycho reads its", function()
    ty.save(path, samples(10))
    assert_same_tensors(samples(10), python("st.load_file(path)"))
    ty.save(path, { model = { weight = ty.ones(2) }, step = 3 })
    assert_same_tensors({ ["model.weight"] = ty.ones(2) }, python("st.load_file(path)"))
    python("st.save_file({k: v.contiguous() for k, v in t.items()}, path, {'by': 'me'})", { t = samples(10) })
    assert_same_tensors(samples(10), ty.load(path))
  end)

  torch.it("reads Tycho's .npy and .npz, and Tycho reads NumPy's", function()
    local where = { path = folder .. "/a.npz", t = samples(9) }
    ty.save(where.path, samples(9))
    assert_same_tensors(samples(9), python("{k: torch.from_numpy(v) for k, v in np.load(path).items()}", where))
    for _, save in ipairs({ "savez", "savez_compressed" }) do
      python(("np.%s(path, **{k: v.numpy() for k, v in t.items()})"):format(save), where)
      assert_same_tensors(samples(9), ty.load(where.path))
    end
    ty.save(where.path, { ty.ones(1), ty.zeros(1) })
    assert.same({ "arr_0", "arr_1" }, python("list(np.load(path))", where))
    ty.save(where.path, {})
    assert.same({ {}, {} }, { python("list(np.load(path))", where), ty.load(where.path) })
    where.path = folder .. "/a.npy"
    for _, x in pairs(samples(9)) do
      ty.save(where.path, x)
      assert_same_tensors({ x }, { python("torch.from_numpy(np.load(path))", where) })
    end
  end)

  torch.it("has unsigned types and later .npy versions, which Tycho reads", function()
    local cases = { { ">u2", "int32", 65535 }, { "<u4", "int64", 2 ^ 32 - 1 }, { "<u8", "int64", 2 ^ 40 } }
    for version, case in ipairs(cases) do
      local code = "with open(path, 'wb') as f: np.lib.format.write_array(f, np.array([1, top], t), (v, 0))"
      python(code, { t = case[1], top = case[3], v = version })
      assert.same({ case[2], { 1, case[3] } }, { ty.load(path).dtype, ty.load(path):totable() })
    end
    python("with open(path, 'wb') as f: np.save(f, np.array([2**63], 'u8'))")
    refuses("2^63")
    python("with open(path, 'wb') as f: np.save(f, np.array([{}]))")
    refuses("Python objects")
  end)

  for _, form in ipairs({ "", "pickle_protocol=5", "_use_new_zipfile_serialization=False" }) do
    describe("torch.save(" .. form .. ")", function()
      local function save(setup, value, variables)
        return python(("%s\ntorch.save(%s, path, %s)"):format(setup, value, form), variables)
      end

      torch.it("gives tensors of each dtype", function()
        save("", "t", { t = samples(10) })
        assert_same_tensors(samples(10), ty.load(path))
      end)

      torch.it("gives a state that a Tycho model loads", function()
        local setup = "kept['m'] = m = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))\n"
          .. "m.to(memory_format=torch.channels_last)(torch.randn(4, 2, 3, 3))"
        save(setup, "m.state_dict(keep_vars=True)")
        local model, x = ty.nn.Sequential(ty.nn.Conv2d(2, 3, 2), ty.nn.BatchNorm2d(3)), ty.randn(1, 2, 3, 3)
        model:load_state_dict(ty.load(path))
        expect.close(python("kept['m'].eval()(x)", { x = x }), model:eval()(x))
      end)

      torch.it("keeps strided views of one storage shared", function()
        save("x = torch.arange(12.).reshape(3, 4)", "[x, x[1:, ::2].t(), x[0, 1].expand(2)]")
        local whole, part, repeated = unpack(ty.load(path))
        assert.same({ { { 4, 8 }, { 6, 10 } }, { 1, 1 } }, { part:totable(), repeated:totable() })
        part:zero_()
        assert.same({ 0, 9, 0, 11 }, whole[3]:totable())
      end)

      torch.it("gives the other things in a checkpoint", function()
        save(
          "import argparse, pathlib",
          [[dict(epoch=70000, low=-5, big=2**53 + 1, huge=-2**70, lr=0.1, name='é', raw=b'\xff\0', none=None,
          off=False, holes=[1, None, 3], betas=(0.9, 0.99), by_id={0: 'a'}, size=torch.Size([2, 3]), tags={7},
          dtype=torch.half, device=torch.device('cuda:1'), best=np.float32(0.5), steps=collections.Counter([30]),
          paths=[pathlib.Path('/a/b'), pathlib.Path('c')], version=torch.torch_version.TorchVersion('2.1'),
          args=argparse.Namespace(seed=3), array=np.arange(4, dtype='>i2').reshape(2, 2).T)]]
        )
        local got = ty.load(path)
        assert.same({ { 0, 2 }, { 1, 3 } }, got.array:totable())
        assert.is_true(got.big == 9007199254740993LL)
        got.array, got.big = nil, nil
        assert.same({
          epoch = 70000,
          low = -5,
          huge = -2 ^ 70,
          lr = 0.1,
          name = "é",
          raw = "\255\0",
          off = false,
          holes = { 1, nil, 3 },
          betas = { 0.9, 0.99 },
          by_id = { [0] = "a" },
          size = { 2, 3 },
          tags = { 7 },
          dtype = "float16",
          device = "cuda:1",
          best = 0.5,
          steps = { [30] = 1 },
          args = { seed = 3 },
          paths = { "/a/b", "c" },
          version = "2.1",
        }, got)
      end)

      torch.it("is refused, and not run, if it holds code", function()
        local marker = folder .. "/made"
        local class = "import os\nclass C:\n def __reduce__(_, m=marker, f=os.mkdir): return f, (m,)"
        save(class, "C()", { marker = marker })
        refuses("mkdir")
        assert.is_nil(io.open(marker))
        save("", "nn.Linear(2, 2)")
        refuses("torch.nn.modules.linear.Linear", "state_dict()")
        save("", "torch.ones(2).to_sparse()")
        refuses("sparse")
      end)

      torch.it("is refused if it is cut or nests deeply", function()
        save("x = []\nfor _ in range(150): x = [x]", "x")
        refuses("nest more than 100")
        save("", "{'x': torch.ones(3)}")
        local whole = shell.read(path)
        for length = 16, #whole - 1, 7 do
          shell.write(path, whole:sub(1, length))
          refuses("truncated")
        end
      end)
    end)
  end

  torch.it("reads a tar archive of PyTorch's first releases as Tycho does", function()
    local wanted = python([=[
import io, struct, tarfile
def dumps(*values): import pickle; return b"".join(pickle.dumps(v, 2) for v in values)
members = {
    "storages": dumps(1, (11, "cuda:0", torch.FloatStorage)) + struct.pack("<q6f", 6, *range(6)) + dumps([]),
    "tensors": dumps(1, (22, 11, torch.FloatTensor)) + struct.pack("<6q", 2, 2, 2, 1, 2, 1),
    "pickle": b"\x80\x02ccollections\nOrderedDict\n]](U\x01wU\x0222Qea\x85R.",
}
with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
    for name, content in members.items():
        info = tarfile.TarInfo(name)
        info.size, info.mtime = len(content), 0.5
        tar.addfile(info, io.BytesIO(content))
dict(torch.load(path, map_location="cpu", weights_only=False))]=])
    assert.same({ { 1, 3 }, { 2, 4 } }, wanted.w:totable())
    assert_same_tensors(wanted, ty.load(path))
  end)

  torch.it("makes TorchScript and other archives, which Tycho names", function()
    python("torch.jit.trace(nn.Linear(1, 1), torch.ones(1)).save(path)")
    refuses("TorchScript")
    python("import zipfile\nwith zipfile.ZipFile(path, 'w') as z: z.writestr('notes.txt', 'hello')")
    refuses("neither NumPy's nor PyTorch's", "notes.txt")
  end)
end)
