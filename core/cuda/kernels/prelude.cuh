// What every kernel sees: element types, 16-byte vectors, reductions, atomics and faults.
#include "hardware.cuh"

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define INFINITY __uint_as_float(0x7f800000U)
#define NAN __uint_as_float(0x7fffffffU)
#define INT64_MAX 0x7fffffffffffffffLL
#define INT64_MIN (-INT64_MAX - 1)
#define ALL_LANES 0xffffffffU
#define EACH_OF(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// ---- Elements ----

// Storage only: convert<float>() them for arithmetic.
struct float16 {
    uint16_t bits;
};
struct bfloat16 {
    uint16_t bits;
};

// The values of ty_dtype.
#define TY_BOOL 1
#define TY_UINT8 2
#define TY_INT8 3
#define TY_INT16 4
#define TY_INT32 5
#define TY_INT64 6
#define TY_FLOAT16 7
#define TY_BFLOAT16 8
#define TY_FLOAT32 9
#define TY_FLOAT64 10

template <int CODE> struct dtype_traits;
#define DTYPE_TRAITS(CODE, Stored, Computed) \
    template <> struct dtype_traits<CODE> { \
        typedef Stored stored; \
        typedef Computed computed; \
    };
DTYPE_TRAITS(TY_BOOL, bool, int64_t)
DTYPE_TRAITS(TY_UINT8, uint8_t, int64_t)
DTYPE_TRAITS(TY_INT8, int8_t, int64_t)
DTYPE_TRAITS(TY_INT16, int16_t, int64_t)
DTYPE_TRAITS(TY_INT32, int32_t, int64_t)
DTYPE_TRAITS(TY_INT64, int64_t, int64_t)
DTYPE_TRAITS(TY_FLOAT16, float16, float)
DTYPE_TRAITS(TY_BFLOAT16, bfloat16, float)
DTYPE_TRAITS(TY_FLOAT32, float, float)
DTYPE_TRAITS(TY_FLOAT64, double, double)

// How a dtype is stored, and what its arithmetic is done in.
template <int CODE> using element_of = typename dtype_traits<CODE>::stored;
template <int CODE> using math_of = typename dtype_traits<CODE>::computed;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_half = is_same<T, float16> || is_same<T, bfloat16>;
template <class T> constexpr bool is_real = is_same<T, float> || is_same<T, double>;

// Floats become integers as in ty_real_to_integer; narrower integers wrap.
template <class To, class From> DEVICE To convert(From x)
{
    if constexpr (is_same<To, From>)
        return x;
    else if constexpr (is_same<From, float16>)
        return convert<To>(float16_to_float(x.bits));
    else if constexpr (is_same<From, bfloat16>)
        return convert<To>(__uint_as_float((unsigned)x.bits << 16));
    else if constexpr (is_same<To, float16>)
        return {float_to_float16((float)x)};
    else if constexpr (is_same<To, bfloat16>)
        return {float_to_bfloat16((float)x)};
    else if constexpr (is_same<To, bool>)
        return x != 0;
    else if constexpr (is_same<From, float> && !is_real<To>)
        return (To)(x == x ? __float2ll_rz(x) : 0);
    else if constexpr (is_same<From, double> && !is_real<To>)
        return (To)(x == x ? __double2ll_rz(x) : 0);
    else
        return (To)x;
}

// ---- Vectors ----

// N neighbouring elements, moved with the widest instructions. N is a power of two, and the address must be
// a multiple of the vector's size or of 16.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) vector {
    static constexpr int WORDS = sizeof(T) * N / 4;
    static constexpr bool PACKED = sizeof(T) < 4 && WORDS > 0;
    template <bool, class A, class B> struct choose {
        typedef A type;
    };
    template <class A, class B> struct choose<false, A, B> {
        typedef B type;
    };
    // Small elements stay packed in words, so that a vector kept for later takes few registers.
    typename choose<PACKED, unsigned, T>::type part[PACKED ? WORDS : N];

    DEVICE T operator[](int i) const
    {
        if constexpr (!PACKED)
            return part[i];
        else if constexpr (is_half<T>)
            return {(uint16_t)(part[i / 2] >> i % 2 * 16)};
        else if constexpr (sizeof(T) == 2)
            return (T)(part[i / 2] >> i % 2 * 16);
        else
            return (T)(part[i / 4] >> i % 4 * 8 & 0xff);
    }

    template <class To> DEVICE To as(int i) const
    {
        if constexpr (PACKED && is_same<T, bfloat16>)
            return convert<To>(__uint_as_float(i % 2 ? part[i / 2] & 0xffff0000U : part[i / 2] << 16));
        else
            return convert<To>((*this)[i]);
    }
};

template <class T, int N, class From> DEVICE vector<T, N> pack(const From (&values)[N])
{
    vector<T, N> v;
    if constexpr (!vector<T, N>::PACKED) {
#pragma unroll
        for (int i = 0; i < N; i++)
            v.part[i] = convert<T>(values[i]);
    } else if constexpr (is_half<T>) {
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            float low = convert<float>(values[i]), high = convert<float>(values[i + 1]);
            v.part[i / 2] = is_same<T, float16> ? pack_float16(low, high) : pack_bfloat16(low, high);
        }
    } else {
        constexpr int EACH = 4 / sizeof(T), BITS = 8 * sizeof(T);
#pragma unroll
        for (int i = 0; i < N; i++) {
            unsigned bits = ((unsigned)convert<T>(values[i]) & ((1U << BITS) - 1)) << i % EACH * BITS;
            v.part[i / EACH] = i % EACH ? v.part[i / EACH] | bits : bits;
        }
    }
    return v;
}

template <int N, class T> DEVICE vector<T, N> load_vector(const T *address)
{
    return *(const vector<T, N> *)address;
}

// Reads N elements into an array of any type, and writes them from one.
template <int N, class To, class T> DEVICE void load(To (&values)[N], const T *address)
{
    vector<T, N> v = load_vector<N>(address);
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] = v.template as<To>(i);
}

template <int N, class T, class From> DEVICE void store(T *address, const From (&values)[N])
{
    *(vector<T, N> *)address = pack<T>(values);
}

// ---- Reductions ----

template <class T> DEVICE T maximum(T a, T b)
{
    return a > b || a != a ? a : b;
}

template <class T> DEVICE T minimum(T a, T b)
{
    return a < b || a != a ? a : b;
}

#define REDUCTION(Name, combined, real_identity, integer_identity) \
    struct Name { \
        template <class T> static DEVICE T combine(T a, T b) \
        { \
            return combined; \
        } \
        template <class T> static DEVICE T identity() \
        { \
            if constexpr (is_real<T>) \
                return real_identity; \
            else \
                return (T)(integer_identity); \
        } \
    };
REDUCTION(Sum, a + b, 0, 0)
REDUCTION(Product, (a * b), 1, 1)
REDUCTION(Max, maximum(a, b), -INFINITY, INT64_MIN >> (64 - 8 * sizeof(T)))
REDUCTION(Min, minimum(a, b), INFINITY, INT64_MAX >> (64 - 8 * sizeof(T)))

// Combines each group of WIDTH neighbouring lanes; all get the result. The whole warp must call it.
template <class Op, int WIDTH = 32, class T> DEVICE T warp_reduce(T x)
{
#pragma unroll
    for (int distance = WIDTH / 2; distance > 0; distance /= 2)
        x = Op::combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

// True in the last of `blocks` blocks to get here, which then sees what they all wrote, provided that it has
// not read those places before. `counter` is one of ty_cuda_counters().
DEVICE bool is_last_block(unsigned *counter, unsigned blocks)
{
    __shared__ bool last;
    __syncthreads();
    if (threadIdx.x == 0)
        last = count_arrival(counter, blocks - 1) == blocks - 1;
    __syncthreads();
    return last;
}

// ---- Atomics, random numbers and faults ----

template <class T, class From> DEVICE void atomic_add(T *address, From x)
{
    if constexpr (is_real<T> || is_same<T, int32_t>) {
        atomicAdd(address, convert<T>(x));
    } else if constexpr (is_same<T, int64_t>) {
        atomicAdd((uint64_t *)address, (uint64_t)convert<T>(x));
    } else {
        // Smaller elements are replaced within their aligned word.
        unsigned *word = (unsigned *)((uint64_t)address & ~3ULL), shift = (uint64_t)address % 4 * 8;
        unsigned mask = ((1U << 8 * sizeof(T)) - 1) << shift, seen = *word, expected;
        do {
            expected = seen;
            unsigned bits = (expected & mask) >> shift;
            if constexpr (is_half<T>)
                bits = convert<T>(convert<float>(T{(uint16_t)bits}) + convert<float>(x)).bits;
            else if constexpr (is_same<T, bool>)
                bits = bits || x != 0;
            else
                bits += (unsigned)convert<int64_t>(x);
            seen = atomicCAS(word, expected, (expected & ~mask) | (bits << shift & mask));
        } while (seen != expected);
    }
}

// As ty_random_bits.
DEVICE uint64_t random_bits(uint64_t state, uint64_t position)
{
    uint64_t z = state + position * 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
}

#include "faults.h"

// Leaves a ty_fault for the next synchronisation to report. The first one stays. `faults` is the ty_gpu's.
DEVICE void flag_fault(void *faults, int fault, int64_t value, int64_t limit)
{
    ty_fault_flag *flag = (ty_fault_flag *)faults;
    if (atomicCAS(&flag->taken, 0U, 1U) == 0) {
        volatile ty_fault_record *record = flag->record;
        record->value = value;
        record->limit = limit;
        __threadfence_system();
        record->fault = fault;
    }
}

template <class Arguments> Arguments arguments_of(void (*)(const Arguments &));
