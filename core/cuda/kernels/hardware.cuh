// The instructions that CUDA C++ reaches only through headers, which NVRTC does not have.
#ifndef TY_HARDWARE_CUH
#define TY_HARDWARE_CUH

#define DEVICE __device__ __forceinline__

DEVICE float float16_to_float(unsigned short bits)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short float_to_float16(float value)
{
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// Rounds two floats with one instruction; `low` goes to the low half.
DEVICE unsigned pack_float16(float low, float high)
{
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return float_to_float16(low) | (unsigned)float_to_float16(high) << 16;
#endif
}

DEVICE unsigned pack_bfloat16(float low, float high)
{
#if __CUDA_ARCH__ >= 800
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    auto round = [](unsigned bits) {
        return bits << 1 > 0xff000000U ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(__float_as_uint(low)) | round(__float_as_uint(high)) << 16;
#endif
}

// The instruction for pairs is the faster one.
DEVICE unsigned short float_to_bfloat16(float value)
{
    return pack_bfloat16(value, 0);
}

// NaN if either operand is NaN.
DEVICE float maximum(float a, float b)
{
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}

DEVICE float minimum(float a, float b)
{
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || a != a ? a : b;
#endif
}

// Results below 2^-126 become 0.
DEVICE float fast_exp2(float x)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Relative error about |x| * 2^-23.
DEVICE float fast_exp(float x)
{
    return fast_exp2(x * 1.4426950408889634F);
}

// Within 2 units in the last place.
DEVICE float fast_div(float a, float b)
{
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// Adds four floats to global memory that is aligned to 16 bytes.
DEVICE void atomic_add4(float *address, const float *x)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
                 "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
                 : "memory");
#else
    for (int i = 0; i < 4; i++)
        atomicAdd(address + i, x[i]);
#endif
}

// Counts from 0 to `top` and round again. Whoever counts later sees what this block wrote before its barrier.
DEVICE unsigned count_arrival(unsigned *counter, unsigned top)
{
    unsigned before;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(top) : "memory");
    return before;
}

// Asks for the line that holds `address` to be brought into the L2 cache.
DEVICE void prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Lets the next kernel start, and go as far as its own wait.
DEVICE void start_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel may start before the one in front of it has ended. Every kernel begins with this, unless it
// defines WAITS_ITSELF, so as to load what no earlier kernel writes before it calls this.
DEVICE void wait_for_earlier_kernels()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    // A grid this small leaves room for the next kernel to start.
    if (gridDim.x * gridDim.y * THREADS <= 1 << 17)
        start_next_kernel();
#endif
}

// Keeps the compiler from putting off or dropping what `x` is made from. The test does no harm when it holds.
DEVICE void work_out_now(unsigned x)
{
    if (x == 0x1e3779b8U)
        __nanosleep(1);
}

// The first read of each line of the arguments is slow, so it is best made before the wait.
template <class Arguments> DEVICE void touch(const Arguments &arguments)
{
    constexpr int WORDS = sizeof arguments < 256 ? sizeof arguments / 4 : 64;
    unsigned mixed = gridDim.x + (WORDS ? ((const unsigned *)&arguments)[WORDS - 1] : 0);
#pragma unroll
    for (int i = 0; i < WORDS - 1; i += 16)
        mixed += ((const unsigned *)&arguments)[i];
    work_out_now(mixed);
}

// The launch's shared_bytes of shared memory, 16-byte aligned.
DEVICE char *dynamic_shared()
{
    extern __shared__ __align__(16) char dynamic_shared_bytes[];
    return dynamic_shared_bytes;
}

// Makes a kernel of `function`. Defining BLOCKS_PER_MULTIPROCESSOR caps its registers so that so many fit.
#define ENTRY(name, function) \
    extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) \
        name(const __grid_constant__ decltype(arguments_of(function)) arguments) \
    { \
        if (!WAITS_ITSELF) { \
            touch(arguments); \
            wait_for_earlier_kernels(); \
        } \
        function(arguments); \
    }
constexpr int BLOCKS_PER_MULTIPROCESSOR = 0;
constexpr bool WAITS_ITSELF = false;

#endif
