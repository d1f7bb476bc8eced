local devices = require("spec.support.devices")
local expect = require("spec.support.expect")
local ty = require("tycho")

local SOURCE = [[
// __global__ void commented_out() {}
template <class T> __global__ void axpy(T a, const T *__restrict__ x, T *y, int n)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n)
        y[i] += a * x[i];
}
extern "C" __global__ void cube(const float *x, const float *grad, float *y, unsigned n)
{
    for (unsigned i = threadIdx.x; i < n; i += blockDim.x)
        y[i] = grad ? 3 * x[i] * x[i] * grad[i] : x[i] * x[i] * x[i];
}
__global__ void numbers(double *y, bool a, signed char b, unsigned short c, long long d, float e, double f)
{
    y[0] = a, y[1] = b, y[2] = c, y[3] = d, y[4] = e, y[5] = f;
}
__global__ void first(const float4 *x, float *y) { *y = x->x + x->w; }
]]

local ONE = { grid = 1, block = 1 }

describe("ty.cuda.kernel", function()
  it("needs a name unless the source has one kernel", function()
    expect.error(function()
      ty.cuda.kernel(SOURCE)
    end, "the kernels axpy, cube, numbers, first;")
    expect.error(function()
      ty.cuda.kernel("int x;")
    end, "no __global__ function")
  end)
end)

devices.gpu("ty.cuda.kernel", function(device)
  local function tensor(values, dtype)
    return ty.tensor(values, { device = device, dtype = dtype })
  end
  local function axpy(...)
    ty.cuda.kernel(SOURCE, "axpy<float>")(...)
  end

  local cube = ty.custom_op({
    forward = function(ctx, x)
      x = x:contiguous()
      ctx:save_for_backward(x)
      local y = ty.empty_like(x)
      ty.cuda.kernel(SOURCE, "cube")(x, nil, y, x:numel(), { grid = 1, block = 32 })
      return y
    end,
    backward = function(ctx, grad)
      local x = ctx.saved_tensors[1]
      local d = ty.empty_like(x)
      ty.cuda.kernel(SOURCE, "cube")(x, grad:contiguous(), d, x:numel(), { grid = 1, block = 32 })
      return d
    end,
  })

  it("leaves ty.cuda a function of tensors", function()
    assert.is_true(ty.cuda(ty.ones(1)).is_cuda)
  end)

  it("runs a template on views, and nothing for an empty grid", function()
    local y = tensor({ 1, 1, 1, 1 })
    axpy(2, tensor({ 9, 1, 2, 3 }):narrow(1, 2, 3), y:narrow(1, 2, 3), 3, { grid = { 2, 1 }, block = 2 })
    axpy(2, y, y, 4, { grid = 0, block = 4 })
    expect.close({ 1, 3, 5, 7 }, y)
  end)

  it("passes each kind of number, and any dtype for a vector type", function()
    local y = tensor({ 0, 0, 0, 0, 0, 0 }, "float64")
    ty.cuda.kernel(SOURCE, "numbers")(y, true, -128, 65535, -2 ^ 40, 0.5, 0.1, ONE)
    assert.same({ 1, -128, 65535, -2 ^ 40, 0.5, 0.1 }, y:totable())
    local first, sum = ty.cuda.kernel(SOURCE, "first"), tensor(0)
    first(tensor({ 1, 2, 3, 4 }), sum, ONE)
    assert.equal(5, sum:item())
    expect.error(function()
      first(tensor({ 1, 2, 3, 4, 5 }):narrow(1, 2, 4), sum, ONE)
    end, "argument 1 of first must start at a multiple of 16 bytes")
  end)

  it("compiles again for other options", function()
    local y = tensor(0)
    for value = 1, 2 do
      ty.cuda.kernel("__global__ void set(float *y) { *y = N; }", { options = { "-DN=" .. value } })(y, ONE)
      assert.equal(value, y:item())
    end
  end)

  it("serves a custom operator, also in a compiled and a checkpointed step", function()
    local w = tensor({ 1, 2, 3 }):requires_grad_()
    local function step(x)
      local loss = ty.utils.checkpoint(cube, w * x):sum()
      return loss:detach(), ty.grad(loss, w)[1]
    end
    for _, run in ipairs({ step, ty.compile(step) }) do
      for k = 1, 4 do
        local loss, grad = run(tensor({ k, k, k }))
        expect.close(36 * k ^ 3, loss)
        expect.close({ 3 * k ^ 3, 12 * k ^ 3, 27 * k ^ 3 }, grad)
      end
    end
  end)

  it("runs for each sample under vmap", function()
    local slopes = ty.func.vmap(ty.func.grad(function(x)
      return cube(x):sum()
    end))(tensor({ { 1, 2, 3 }, { 4, 5, 6 } }))
    expect.close({ { 3, 12, 27 }, { 48, 75, 108 } }, slopes)
  end)

  it("keeps its place among a compiled step's reads and writes", function()
    local total = tensor({ 0, 0 })
    local step = ty.compile(function(x, a)
      local y = x + 1
      local before = y * 2
      axpy(a, x, y, 1, ONE) -- leaves the second element
      axpy(1, y, total, 2, { grid = 1, block = 2 })
      return before + y * 2
    end)
    for k = 1, 4 do
      local a = k < 4 and 10 or 20
      expect.close({ 4 * (k + 1) + 2 * a * k, 24 }, step(tensor({ k, 5 }), a))
    end
    expect.close({ 154, 24 }, total)
    assert.equal(2, step:recording_count())
    assert.matches("axpy<float>", step:explain(), 1, true)
  end)

  it("spoils a saved tensor only through a pointer that can write", function()
    local w, x = tensor({ 1 }):requires_grad_(), tensor({ 2 })
    local y = w * x
    axpy(1, x, tensor({ 0 }), 1, ONE)
    y:backward({ retain_graph = true })
    axpy(1, tensor({ 1 }), x, 1, ONE)
    expect.error(function()
      y:backward()
    end, "in place")
  end)

  it("shows the compiler's complaint, with the line", function()
    local message = expect.error(function()
      ty.cuda.kernel("__global__ void bad(float *y)\n{\n  *y = unknown;\n}")
    end, "user_kernel_spec.lua:", "cannot compile the kernel bad", "unknown")
    assert.matches("cu[(:]3", message)
    expect.error(function()
      ty.cuda.kernel(SOURCE, "cuub")
    end, "the kernel's name", "cuub")
    expect.error(function()
      ty.cuda.kernel("struct S { int a; }; __global__ void f(S s) {}")
    end, "parameter 1 of f must be a pointer")
  end)

  it("refuses wrong arguments", function()
    local x = tensor({ 1, 2 })
    for message, args in pairs({
      ["has 4 parameters, but got 3"] = { 1, x, x, ONE },
      ["last argument must be a table"] = { 1, x, x, 2 },
      ["argument 2 must be a float32 tensor, not float64[2]"] = { 1, x:double(), x, 2, ONE },
      ["argument 2 must be a tensor or nil, got 5"] = { 1, 5, x, 2, ONE },
      ["argument 1 must be a number, got float32[2]"] = { x, x, x, 2, ONE },
      ["argument 4 must be an integer of 32 bits, got 2.5"] = { 1, x, x, 2.5, ONE },
      ["argument 4 must be an integer of 32 bits, got 2147483648"] = { 1, x, x, 2 ^ 31, ONE },
      ["argument 3 is on the CPU"] = { 1, x, x:cpu(), 2, ONE },
      ["call :contiguous()"] = { 1, x:expand(2, 2), x, 2, ONE },
      ["ty.custom_op"] = { 1, x:clone():requires_grad_(), x, 2, ONE },
      ["block is missing"] = { 1, x, x, 2, { grid = 1 } },
      ['did you mean "block"'] = { 1, x, x, 2, { grid = 1, blocks = 1 } },
      ["grid must be an integer of 0 or more, got 0.5"] = { 1, x, x, 2, { grid = 0.5, block = 1 } },
      ["the grid [1, 65536, 1] is larger"] = { 1, x, x, 2, { grid = { 1, 65536 }, block = 1 } },
      ["the block [64, 32, 1] is too large"] = { 1, x, x, 2, { grid = 1, block = { 64, 32 } } },
      ["shared_mem is 1000000 bytes"] = { 1, x, x, 2, { grid = 1, block = 1, shared_mem = 1e6 } },
    }) do
      expect.error(function()
        axpy(unpack(args))
      end, "axpy<float>: ", message)
    end
    expect.close({ 1, 2 }, x)
  end)

  if not os.getenv("TYCHO_EMULATED") then
    it("has CUDA's headers, blocks of several dimensions and shared memory", function()
      local transpose = ty.cuda.kernel([[
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        __global__ void __launch_bounds__(64) transpose(const __half *x, __nv_bfloat16 *y)
        {
            extern __shared__ float tile[];
            tile[20000 + threadIdx.y * 8 + threadIdx.x] = __half2float(x[threadIdx.y * 8 + threadIdx.x]);
            __syncthreads();
            y[threadIdx.y * 8 + threadIdx.x] = __float2bfloat16(tile[20000 + threadIdx.x * 8 + threadIdx.y]);
        }]])
      local x = ty.arange(0, 64, { device = device }):reshape(8, 8):half()
      local y = ty.empty({ 8, 8 }, { device = device, dtype = "bfloat16" })
      transpose(x, y, { grid = 1, block = { 8, 8 }, shared_mem = 100000 })
      expect.close(x:t(), y)
    end)
  end
end)
