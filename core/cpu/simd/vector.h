/* The widest vectors of the instruction set being compiled for. C's operators work on them, lane by lane;
 * a comparison gives -1 or 0 in each lane. */
#ifndef TY_CPU_SIMD_VECTOR_H
#define TY_CPU_SIMD_VECTOR_H

#include "cpu/isa.h"

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(TY_BUILD_AVX512)
#include <immintrin.h>
#define TY_VECTOR_BYTES 64
#define TY_INTRINSIC(name) _mm512_##name
#elif defined(TY_BUILD_AVX2)
#include <immintrin.h>
#define TY_VECTOR_BYTES 32
#define TY_INTRINSIC(name) _mm256_##name
#elif defined(TY_BUILD_NEON)
#include <arm_neon.h>
#define TY_VECTOR_BYTES 16
#else
#define TY_VECTOR_BYTES 16
#endif

/* These builds fuse multiplications, convert float16, and have all of quads.h and dots.h. */
#if defined(TY_INTRINSIC) || defined(TY_BUILD_NEON)
#define TY_FULL_VECTORS
#endif

#if defined(TY_BUILD_AVX512) || defined(TY_BUILD_NEON)
#define TY_VECTOR_REGISTERS 32
#else
#define TY_VECTOR_REGISTERS 16
#endif

#define TY_LANES (TY_VECTOR_BYTES / 4)
#define TY_INLINE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__ /* the checks are slow to compile, and in a loop's condition they void the \
                               pragma */
#define TY_UNROLL
#else
#define TY_UNROLL _Pragma("GCC unroll 32")
#endif
// NOLINTNEXTLINE(*-macro-parentheses)
#define TY_EACH(i, count) TY_UNROLL for (ptrdiff_t i = 0; (i) < (count); (i)++)
#define TY_INDEPENDENT _Pragma("omp simd") /* before a loop whose turns may run at once */

typedef float ty_floats __attribute__((vector_size(TY_VECTOR_BYTES)));
typedef double ty_doubles __attribute__((vector_size(TY_VECTOR_BYTES), aligned(8), may_alias));
typedef int32_t ty_ints __attribute__((vector_size(TY_VECTOR_BYTES)));
typedef uint32_t ty_words __attribute__((vector_size(TY_VECTOR_BYTES)));

TY_INLINE ty_floats ty_splat(float value)
{
    return value - (ty_floats){0}; /* a subtraction keeps the sign of zero */
}

TY_INLINE ty_floats ty_load(const float *from)
{
    ty_floats v;
    memcpy(&v, from, sizeof v);
    return v;
}

TY_INLINE void ty_store(float *to, ty_floats v)
{
    memcpy(to, &v, sizeof v);
}

/* -1 in the first `count` lanes. */
TY_INLINE ty_ints ty_first_lanes(int count)
{
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    ty_ints lane;
    memcpy(&lane, numbers, sizeof lane);
    return lane < count;
}

/* The first `count` lanes, from 0 to TY_LANES; the others are zero, and their memory is not touched. */
TY_INLINE ty_floats ty_load_part(const float *from, int count)
{
#if defined(TY_BUILD_AVX512)
    return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
#elif defined(TY_BUILD_AVX2)
    return _mm256_maskload_ps(from, (__m256i)ty_first_lanes(count));
#else
    ty_floats v = {0};
    for (int i = 0; i < count; i++)
        v[i] = from[i];
    return v;
#endif
}

TY_INLINE void ty_store_part(float *to, ty_floats v, int count)
{
#if defined(TY_BUILD_AVX512)
    _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), v);
#else /* AVX2's masked store is very slow on AMD's processors */
    TY_UNROLL
    for (int i = 0; i < TY_LANES; i++)
        if (i < count)
            to[i] = v[i];
#endif
}

/* The same for any count that is not negative. */
TY_INLINE ty_floats ty_load_up_to(const float *from, int64_t count)
{
    return count >= TY_LANES ? ty_load(from) : ty_load_part(from, (int)count);
}

TY_INLINE void ty_store_up_to(float *to, ty_floats v, int64_t count)
{
    if (count >= TY_LANES)
        ty_store(to, v);
    else
        ty_store_part(to, v, (int)count);
}

/* a * b + c */
TY_INLINE ty_floats ty_fma(ty_floats a, ty_floats b, ty_floats c)
{
#ifdef TY_INTRINSIC
    return TY_INTRINSIC(fmadd_ps)(a, b, c);
#elif defined(TY_BUILD_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

TY_INLINE ty_floats ty_select(ty_ints mask, ty_floats yes, ty_floats no)
{
#ifdef TY_BUILD_AVX2
    return _mm256_blendv_ps(no, yes, (ty_floats)mask);
#else
    return (ty_floats)((mask & (ty_ints)yes) | (~mask & (ty_ints)no));
#endif
}

/* These two give b if either is NaN. */
TY_INLINE ty_floats ty_larger(ty_floats a, ty_floats b)
{
#ifdef TY_INTRINSIC
    return TY_INTRINSIC(max_ps)(a, b);
#else
    return ty_select(a > b, a, b);
#endif
}

TY_INLINE ty_floats ty_smaller(ty_floats a, ty_floats b)
{
#ifdef TY_INTRINSIC
    return TY_INTRINSIC(min_ps)(a, b);
#else
    return ty_select(a < b, a, b);
#endif
}

TY_INLINE ty_floats ty_magnitude(ty_floats x)
{
    return (ty_floats)((ty_ints)x & INT32_MAX);
}

TY_INLINE float ty_lane_sum(ty_floats v)
{
#if defined(TY_BUILD_AVX512)
    return _mm512_reduce_add_ps(v);
#elif defined(TY_BUILD_AVX2)
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
#elif defined(TY_BUILD_NEON)
    return vaddvq_f32(v);
#else
    return (v[0] + v[2]) + (v[1] + v[3]);
#endif
}

/* sums[i] = ty_lane_sum(v[i]) for i below 4, though in another order. */
TY_INLINE void ty_four_lane_sums(float *sums, const ty_floats *v)
{
#ifdef TY_INTRINSIC
    ty_floats low = TY_INTRINSIC(unpacklo_ps)(v[0], v[1]) + TY_INTRINSIC(unpackhi_ps)(v[0], v[1]);
    ty_floats high = TY_INTRINSIC(unpacklo_ps)(v[2], v[3]) + TY_INTRINSIC(unpackhi_ps)(v[2], v[3]);
    ty_floats all = TY_INTRINSIC(shuffle_ps)(low, high, 0x44) + TY_INTRINSIC(shuffle_ps)(low, high, 0xee);
#ifdef TY_BUILD_AVX512
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
#else
    __m256 half = all;
#endif
    _mm_storeu_ps(sums, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
#else
    for (int i = 0; i < 4; i++)
        sums[i] = ty_lane_sum(v[i]);
#endif
}

TY_INLINE float ty_dot(const float *x, const float *y, int64_t count)
{
    ty_floats sum = {0};
    int64_t i = 0;
    for (; i + TY_LANES <= count; i += TY_LANES)
        sum = ty_fma(ty_load(x + i), ty_load(y + i), sum);
    if (i < count)
        sum = ty_fma(ty_load_part(x + i, (int)(count - i)), ty_load_part(y + i, (int)(count - i)), sum);
    return ty_lane_sum(sum);
}

/* Of lanes that are not NaN. */
TY_INLINE float ty_lane_max(ty_floats v)
{
#if defined(TY_BUILD_AVX512)
    return _mm512_reduce_max_ps(v);
#elif defined(TY_BUILD_AVX2)
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return half[0] > half[1] ? half[0] : half[1];
#elif defined(TY_BUILD_NEON)
    return vmaxvq_f32(v);
#else
    float low = v[0] > v[1] ? v[0] : v[1], high = v[2] > v[3] ? v[2] : v[3];
    return low > high ? low : high;
#endif
}

/* to[j * to_stride + i] = from[i * from_stride + j] for i and j below 8. */
TY_INLINE void ty_transpose_8x8(float *to, int64_t to_stride, const float *from, int64_t from_stride)
{
#ifdef TY_INTRINSIC
    TY_UNROLL
    for (int64_t half = 0; half < 8; half += 4) {
        __m256 pair[4]; /* four elements of row i, then four of row i + 4 */
        TY_UNROLL
        for (int64_t i = 0; i < 4; i++)
            pair[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + half, from + i * from_stride + half);
        __m256 low01 = _mm256_unpacklo_ps(pair[0], pair[1]), high01 = _mm256_unpackhi_ps(pair[0], pair[1]);
        __m256 low23 = _mm256_unpacklo_ps(pair[2], pair[3]), high23 = _mm256_unpackhi_ps(pair[2], pair[3]);
        _mm256_storeu_ps(to + half * to_stride, _mm256_shuffle_ps(low01, low23, 0x44));
        _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(low01, low23, 0xee));
        _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(high01, high23, 0x44));
        _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(high01, high23, 0xee));
    }
#elif defined(TY_BUILD_NEON)
    TY_UNROLL
    for (int64_t quarter = 0; quarter < 4; quarter++) {
        int64_t i = quarter / 2 * 4, j = quarter % 2 * 4;
        const float *at = from + i * from_stride + j;
        float32x4x2_t even = vzipq_f32(ty_load(at), ty_load(at + 2 * from_stride));
        float32x4x2_t odd = vzipq_f32(ty_load(at + from_stride), ty_load(at + 3 * from_stride));
        TY_UNROLL
        for (int64_t half = 0; half < 2; half++) {
            ty_store(to + (j + 2 * half) * to_stride + i, vzip1q_f32(even.val[half], odd.val[half]));
            ty_store(to + (j + 2 * half + 1) * to_stride + i, vzip2q_f32(even.val[half], odd.val[half]));
        }
    }
#else
    for (int64_t j = 0; j < 8; j++)
        for (int64_t i = 0; i < 8; i++)
            memcpy(to + j * to_stride + i, from + i * from_stride + j, sizeof *to);
#endif
}

#endif
