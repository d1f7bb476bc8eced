// One warp's matmuls on the tensor cores, from compute capability 8.0.

// The instruction sees a warp as 8 lines of 4 parts.
DEVICE int lane_line()
{
    return threadIdx.x % 32 / 4;
}

DEVICE int lane_part()
{
    return threadIdx.x % 4;
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define HAS_TENSOR_CORES 1

// A word of a factor: two elements of half precision, or a float rounded to TF32.
DEVICE unsigned for_tensor_cores(unsigned pair)
{
    return pair;
}

DEVICE unsigned for_tensor_cores(float x)
{
    unsigned bits;
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
    return bits;
}

// Adds 16 rows of 8 words times 8 columns of 8 words to the lane's four sums. The order is that of
// `mma.sync`.
template <class T>
DEVICE void warp_mma(float &a, float &b, float &c, float &d, const unsigned (&left)[4],
                     const unsigned (&right)[2])
{
#define MMA(shape, type) \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 " \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(a), "+f"(b), "+f"(c), "+f"(d) \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    if constexpr (is_same<T, float16>)
        MMA("m16n8k16", "f16");
    else if constexpr (is_same<T, bfloat16>)
        MMA("m16n8k16", "bf16");
    else
        MMA("m16n8k8", "tf32");
}
#else
#define HAS_TENSOR_CORES 0

DEVICE unsigned for_tensor_cores(float x)
{
    return __float_as_uint(x);
}

// The same by shuffles, for half precision.
template <class T>
DEVICE void warp_mma(float &a, float &b, float &c, float &d, const unsigned (&left)[4],
                     const unsigned (&right)[2])
{
    auto from = [](int line, int part, unsigned first, unsigned second) {
        uint64_t both = __shfl_sync(ALL_LANES, first | (uint64_t)second << 32, 4 * line + part);
        return vector<T, 4>{{(unsigned)both, (unsigned)(both >> 32)}};
    };
#pragma unroll 1
    for (int part = 0; part < 4; part++) {
        vector<T, 4> upper = from(lane_line(), part, left[0], left[2]),
                     lower = from(lane_line(), part, left[1], left[3]),
                     even = from(2 * lane_part(), part, right[0], right[1]),
                     odd = from(2 * lane_part() + 1, part, right[0], right[1]);
        EACH_OF (i, 4) {
            a += upper.template as<float>(i) * even.template as<float>(i);
            b += upper.template as<float>(i) * odd.template as<float>(i);
            c += lower.template as<float>(i) * even.template as<float>(i);
            d += lower.template as<float>(i) * odd.template as<float>(i);
        }
    }
}
#endif

// Adds the products of four signed bytes with four that may be SIGNED.
template <bool SIGNED> DEVICE unsigned add_dot(unsigned sum, unsigned x, unsigned y)
{
#ifdef __CUDA_ARCH__
    if constexpr (SIGNED)
        asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(y));
    else
        asm("dp4a.s32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(x), "r"(y));
#else // the emulator
    EACH_OF (i, 4)
        sum += (int8_t)(x >> 8 * i) * (SIGNED ? (int8_t)(y >> 8 * i) : (uint8_t)(y >> 8 * i));
#endif
    return sum;
}

// As warp_mma, for such bytes.
template <bool SIGNED>
DEVICE void warp_mma_bytes(unsigned (&sums)[4], const unsigned (&left)[4], const unsigned (&right)[2])
{
#if HAS_TENSOR_CORES
#define BYTE_MMA(type) \
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8." type ".s32 " \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
    if constexpr (SIGNED)
        BYTE_MMA("s8");
    else
        BYTE_MMA("u8");
#else
    auto from = [](int line, int part, unsigned first, unsigned second) {
        return __shfl_sync(ALL_LANES, first | (uint64_t)second << 32, 4 * line + part);
    };
#pragma unroll 1
    for (int part = 0; part < 4; part++) {
        uint64_t x[] = {from(lane_line(), part, left[0], left[2]), from(lane_line(), part, left[1], left[3])};
        uint64_t y[] = {from(2 * lane_part(), part, right[0], right[1]),
                        from(2 * lane_part() + 1, part, right[0], right[1])};
        EACH_OF (i, 4)
            sums[i] =
                add_dot<SIGNED>(add_dot<SIGNED>(sums[i], x[i / 2], y[i % 2]), x[i / 2] >> 32, y[i % 2] >> 32);
    }
#endif
}
