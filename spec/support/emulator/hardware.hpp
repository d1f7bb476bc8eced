// CUDA's built-ins and kernels/hardware.cuh, for the host's compiler. No system headers: they are slow.
#include "emulator.h"

#define TY_HARDWARE_CUH
#define DEVICE inline
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static __thread
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx emulator_here.thread
#define blockIdx emulator_here.block
#define blockDim emulator_here.threads
#define gridDim emulator_here.blocks
#define ENTRY(name, function) \
    extern "C" { \
    int argument_bytes = sizeof(arguments_of(function)), thread_limit = THREADS; \
    void name(const decltype(arguments_of(function)) *arguments) \
    { \
        function(*arguments); \
    } \
    }

// A user's kernel has parameters of its own, each of which the driver puts into 8 bytes.
template <class... T> constexpr int count_parameters(void (*)(T...))
{
    return sizeof...(T);
}
template <class... T> void call_with(void (*function)(T...), const long long *arguments)
{
    struct in_order {
        in_order(void (*function)(T...), T... values) { function(values...); }
    } call{function, *(T *)arguments++...};
}
#define USERS_ENTRY(function) \
    extern "C" { \
    int argument_bytes = 8 * count_parameters(&function), thread_limit = 1024; \
    void users_entry(const long long *arguments) \
    { \
        call_with(&function, arguments); \
    } \
    }

typedef __SIZE_TYPE__ size_t;

// clang-format off
struct alignas(16) float4 { float x, y, z, w; };

template <class To, class From> To bits_as(From x) { To y = {}; __builtin_memcpy(&y, &x, sizeof x < sizeof y ? sizeof x : sizeof y); return y; }
#define __uint_as_float bits_as<float, unsigned>
#define __float_as_uint bits_as<unsigned, float>
#define __longlong_as_double bits_as<double, long long>
#define __double_as_longlong bits_as<long long, double>
inline long long __double2ll_rz(double x) { return x >= 0x1p63 ? ~0ULL >> 1 : x > -0x1p63 ? (long long)x : 1ULL << 63; }
#define __float2ll_rz __double2ll_rz
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return b > a ? b : a; }

extern "C" {
#define MATH1(name) float name##f(float); double name(double);
#define MATH2(name) float name##f(float, float); double name(double, double);
MATH1(fabs) MATH1(floor) MATH1(ceil) MATH1(trunc) MATH1(rint) MATH1(sqrt) MATH1(exp) MATH1(exp2) MATH1(expm1)
MATH1(log) MATH1(log1p) MATH1(log2) MATH1(log10) MATH1(sin) MATH1(cos) MATH1(tan) MATH1(asin) MATH1(acos)
MATH1(atan) MATH1(sinh) MATH1(cosh) MATH1(tanh) MATH1(asinh) MATH1(acosh) MATH1(atanh) MATH1(erf) MATH1(erfc)
MATH1(lgamma) MATH2(fmod) MATH2(pow) MATH2(atan2)
int printf(const char *, ...);
long double expl(long double), erfcl(long double);
}
inline double erfcx(double x) { return x > 100 ? 0.5641895835477563 / (x + 0.5 / (x + 1 / (x + 1.5 / x))) : expl((long double)x * x) * erfcl(x); }
inline float erfcxf(float x) { return erfcx(x); }
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector)
{
    unsigned long long both = x | (unsigned long long)y << 32;
    unsigned result = 0;
    for (int i = 0; i < 4; i++)
        result |= (unsigned)(both >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
#define __cosf cosf
#define __logf logf

#define __syncthreads emulator_sync_block
#define __threadfence __sync_synchronize
#define __threadfence_system __sync_synchronize
inline void __nanosleep(unsigned) { emulator_sleep(); }
inline void __syncwarp(unsigned mask = ~0U) { emulator_exchange(mask, 0); }
template <class T> T from_lane(unsigned mask, T x, int lane, int width)
{
    const unsigned long long *all = emulator_exchange(mask, bits_as<unsigned long long>(x));
    return lane < 0 || lane >= width ? x : bits_as<T>(all[threadIdx.x % 32 / width * width + lane]);
}
template <class T> T __shfl_sync(unsigned mask, T x, int lane, int width = 32) { return from_lane(mask, x, lane & (width - 1), width); }
template <class T> T __shfl_xor_sync(unsigned mask, T x, int bits, int width = 32) { return from_lane(mask, x, threadIdx.x % width ^ bits, width); }
template <class T> T __shfl_up_sync(unsigned mask, T x, int by, int width = 32) { return from_lane(mask, x, (int)(threadIdx.x % width) - by, width); }
inline unsigned __ballot_sync(unsigned mask, bool vote)
{
    const unsigned long long *all = emulator_exchange(mask, vote);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; lane++)
        lanes |= (unsigned)all[lane] << lane;
    return lanes & mask;
}

template <class T, class F> T atomically(T *p, F change)
{
    T old = *p, fresh;
    do fresh = change(old); while (!__atomic_compare_exchange(p, &old, &fresh, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}
template <class T, class U> T atomicAdd(T *p, U x) { return atomically(p, [=](T old) { return (T)(old + x); }); }
template <class T> T atomicInc(T *p, T top) { return atomically(p, [=](T old) { return old >= top ? 0 : old + 1; }); }
template <class T> T atomicCAS(T *p, T was, T x) { return atomically(p, [=](T old) { return old == was ? x : old; }); }

inline float float16_to_float(unsigned short bits) { return bits_as<_Float16>(bits); }
inline unsigned short float_to_float16(float x) { return bits_as<unsigned short>((_Float16)x); }
inline unsigned short float_to_bfloat16(float x) { unsigned b = __float_as_uint(x); return x != x ? 0x7fff : (b + 0x7fff + (b >> 16 & 1)) >> 16; }
inline unsigned pack_float16(float low, float high) { return float_to_float16(low) | (unsigned)float_to_float16(high) << 16; }
inline unsigned pack_bfloat16(float low, float high) { return float_to_bfloat16(low) | (unsigned)float_to_bfloat16(high) << 16; }
#define fast_exp2 exp2f
#define fast_exp expf
#define fast_div __fdividef
inline void atomic_add4(float *p, const float *x) { for (int i = 0; i < 4; i++) atomicAdd(&((float4 *)p)->x + i, x[i]); }
#define count_arrival atomicInc<unsigned>
inline void start_next_kernel() {}
inline void wait_for_earlier_kernels() {}
inline void prefetch(const void *) {}
inline void work_out_now(unsigned) {}
inline char *dynamic_shared() { return emulator_here.shared; }
// clang-format on
