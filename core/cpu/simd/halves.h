/* Vectors read from, and written to, memory of half precision. Memory past a `count` is not touched. */
#ifndef TY_CPU_SIMD_HALVES_H
#define TY_CPU_SIMD_HALVES_H

#include "cpu/simd/vector.h"
#include "tensor/dtype.h"

typedef uint16_t ty_halves __attribute__((vector_size(TY_VECTOR_BYTES / 2)));

/* For a `count` of at least 1. The lanes past it are zero. */
TY_INLINE ty_halves ty_load_halves(const uint16_t *from, int64_t count)
{
    ty_halves bits = {0};
    if (count >= TY_LANES) {
        memcpy(&bits, from, sizeof bits);
        return bits;
    }
#if defined(TY_BUILD_AVX512)
    bits = (ty_halves)_mm256_maskz_loadu_epi16((__mmask16)((1U << count) - 1), from);
#elif defined(TY_BUILD_AVX2) /* its masks are for whole words */
    const ty_halves lane = {0, 1, 2, 3, 4, 5, 6, 7};
    bits = (ty_halves)_mm_maskload_epi32((const int *)from,
                                         (__m128i)(lane < (uint16_t)count)); /* by each word's upper half */
    bits |= (ty_halves)(lane == (uint16_t)(count - 1)) & from[count - 1];
#else
    TY_EACH (i, TY_LANES)
        bits[i] = i < count ? from[i] : 0;
#endif
    return bits;
}

/* Up to `count` elements of float32, float16 or bfloat16, from element `at` on. */
TY_INLINE ty_floats ty_load_as_floats(const void *data, int64_t at, int64_t count, ty_dtype dtype)
{
    if (dtype == TY_FLOAT32)
        return ty_load_up_to((const float *)data + at, count);
    ty_halves bits = ty_load_halves((const uint16_t *)data + at, count);
#if defined(TY_BUILD_AVX512)
    return dtype == TY_FLOAT16 ? (ty_floats)_mm512_cvtph_ps((__m256i)bits)
                               : (ty_floats)((ty_words)_mm512_cvtepu16_epi32((__m256i)bits) << 16);
#elif defined(TY_BUILD_AVX2)
    return dtype == TY_FLOAT16 ? (ty_floats)_mm256_cvtph_ps((__m128i)bits)
                               : (ty_floats)((ty_words)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#elif defined(TY_BUILD_NEON)
    return dtype == TY_FLOAT16 ? (ty_floats)vcvt_f32_f16((float16x4_t)bits)
                               : (ty_floats)vshll_n_u16(bits, 16);
#else
    ty_floats v = (ty_floats)(__builtin_convertvector(bits, ty_words) << 16);
    for (int i = 0; dtype == TY_FLOAT16 && i < TY_LANES; i++)
        v[i] = ty_half_to_float(bits[i]);
    return v;
#endif
}

/* Up to `count` lanes of two vectors. Needs TY_BFLOAT16_DOTS, and may flush subnormal numbers to zero. */
TY_INLINE void ty_store_bfloat16(uint16_t *to, const ty_floats *pair, int64_t count)
{
#ifdef TY_BUILD_AVX512
    __m512i bits;
    __asm__("vcvtne2ps2bf16 %2, %1, %0" : "=v"(bits) : "v"(pair[1]), "v"(pair[0]));
    _mm512_mask_storeu_epi16(to, (__mmask32)((1ULL << TY_MIN(count, 32)) - 1), bits);
#else
    ty_halves bits[2];
    TY_EACH (v, 2) {
        ty_words word = (ty_words)pair[v];
        ty_floats rounded =
            ty_select(ty_magnitude(pair[v]) <= INFINITY, (ty_floats)(word + 0x7fff + (word >> 16 & 1)),
                      (ty_floats)(word | 0x400000));
        bits[v] = __builtin_convertvector((ty_words)rounded >> 16, ty_halves);
    }
    if (count >= 2L * TY_LANES)
        memcpy(to, bits, sizeof bits);
    else
        memcpy(to, bits, (size_t)count * sizeof *to);
#endif
}

#endif
