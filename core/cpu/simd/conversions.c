/* Conversions between stored dtypes and the three arithmetic types. */
#include "cpu/simd/vector.h"
#include "cpu/tile_kernels.h"

// NOLINTBEGIN(bugprone-macro-parentheses): To and From are types
#define CONVERTER(name, To, From, expression) \
    static void name(void *to, const void *from, size_t count) \
    { \
        TY_INDEPENDENT for (size_t i = 0; i < count; i++) \
        { \
            From v = ((const From *)from)[i]; \
            ((To *)to)[i] = (To)(expression); \
        } \
    }
// NOLINTEND(bugprone-macro-parentheses)

#define LOADS(name, T, real, integer) \
    CONVERTER(name##_to_f32, float, T, real) \
    CONVERTER(name##_to_f64, double, T, real) \
    CONVERTER(name##_to_i64, int64_t, T, integer)

#define STORES(name, T, from_real, from_integer) \
    CONVERTER(f32_to_##name, T, float, from_real) \
    CONVERTER(f64_to_##name, T, double, from_real) \
    CONVERTER(i64_to_##name, T, int64_t, from_integer)

#define INTEGER(name, T) \
    LOADS(name, T, v, v) \
    STORES(name, T, ty_real_to_integer(v), v)

TY_INLINE float widen_bfloat(uint16_t bits)
{
    uint32_t word = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &word, sizeof value);
    return value;
}

TY_INLINE uint32_t round_to_bfloat(float value)
{
    uint32_t word;
    memcpy(&word, &value, sizeof word);
    return (isnan(value) ? word | 0x400000 : word + 0x7fff + ((word >> 16) & 1)) >> 16;
}

LOADS(flag, uint8_t, v != 0, v != 0)
STORES(flag, uint8_t, v != 0, v != 0)
INTEGER(u8, uint8_t)
INTEGER(i8, int8_t)
INTEGER(i16, int16_t)
INTEGER(i32, int32_t)
LOADS(f32, float, v, ty_real_to_integer(v))
LOADS(f64, double, v, ty_real_to_integer(v))
LOADS(i64, int64_t, v, v)
LOADS(bf16, uint16_t, widen_bfloat(v), ty_real_to_integer(widen_bfloat(v)))
STORES(bf16, uint16_t, round_to_bfloat((float)v), round_to_bfloat((float)v))
LOADS(f16, uint16_t, ty_half_to_float(v), ty_real_to_integer(ty_half_to_float(v)))
STORES(f16, uint16_t, ty_float_to_half((float)v), ty_float_to_half((float)v))
CONVERTER(flag_to_u8, uint8_t, uint8_t, v != 0)
CONVERTER(flag_to_i16, int16_t, uint8_t, v != 0)
CONVERTER(flag_to_i32, int32_t, uint8_t, v != 0)
CONVERTER(i16_to_flag, uint8_t, int16_t, v != 0)
CONVERTER(i32_to_flag, uint8_t, int32_t, v != 0)
CONVERTER(small_i64_to_f32, float, int64_t, (int32_t)v)

static void widen_halves(void *to, const void *from, size_t count)
{
    size_t i = 0;
#ifdef TY_INTRINSIC
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps((float *)to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from + i / 8)));
#elif defined(TY_BUILD_NEON)
    for (; i + 4 <= count; i += 4)
        vst1q_f32((float *)to + i, vcvt_f32_f16((float16x4_t)vld1_u16((const uint16_t *)from + i)));
#endif
    f16_to_f32((float *)to + i, (const uint16_t *)from + i, count - i);
}

static void narrow_to_halves(void *to, const void *from, size_t count)
{
    size_t i = 0;
#ifdef TY_INTRINSIC
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)to + i / 8, _mm256_cvtps_ph(_mm256_loadu_ps((const float *)from + i),
                                                                _MM_FROUND_TO_NEAREST_INT));
#elif defined(TY_BUILD_NEON)
    for (; i + 4 <= count; i += 4)
        vst1_u16((uint16_t *)to + i, (uint16x4_t)vcvt_f16_f32(vld1q_f32((const float *)from + i)));
#endif
    f32_to_f16((uint16_t *)to + i, (const float *)from + i, count - i);
}

/* Before AVX-512 only 32-bit integers convert as vectors; masks, positions and random draws all fit. */
static void integers_to_f32(void *to, const void *from, size_t count)
{
    uint64_t high = 0;
    for (size_t i = 0; i < count && TY_VECTOR_BYTES < 64; i++)
        high |= ((const uint64_t *)from)[i] + 0x80000000U;
    (high >> 32 || TY_VECTOR_BYTES == 64 ? i64_to_f32 : small_i64_to_f32)(to, from, count);
}

static bool fit_32_bits(const float *values, size_t count)
{
    int large = 0;
    for (size_t i = 0; i < count; i++)
        large |= !(fabsf(values[i]) < 0x1p31F);
    return !large;
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define TRUNCATION(name, T) \
    CONVERTER(small_f32_to_##name, T, float, (int32_t)v) \
    static void truncate_to_##name(void *to, const void *from, size_t count) \
    { \
        (fit_32_bits(from, count) ? small_f32_to_##name : f32_to_##name)(to, from, count); \
    }
// NOLINTEND(bugprone-macro-parentheses)
TRUNCATION(u8, uint8_t)
TRUNCATION(i8, int8_t)
TRUNCATION(i16, int16_t)
TRUNCATION(i32, int32_t)
TRUNCATION(i64, int64_t)

#define TO_INTEGER(name) \
    { \
        truncate_to_##name, f64_to_##name, i64_to_##name \
    }
#define FROM(name) \
    { \
        name##_to_f32, name##_to_f64, name##_to_i64 \
    }
#define TO(name) \
    { \
        f32_to_##name, f64_to_##name, i64_to_##name \
    }

void TY_SIMD(ty_install_conversions)(ty_tile_kernels *table)
{
    static ty_converter *const loads[TY_DTYPE_COUNT][TY_TYPE_SLOTS] = {
        [TY_BOOL] = {flag_to_f32, flag_to_f64, flag_to_i64, flag_to_u8, flag_to_u8, flag_to_i16, flag_to_i32},
        [TY_UINT8] = FROM(u8),
        [TY_INT8] = FROM(i8),
        [TY_INT16] = FROM(i16),
        [TY_INT32] = FROM(i32),
        [TY_INT64] = {integers_to_f32, i64_to_f64, i64_to_i64},
        [TY_BFLOAT16] = FROM(bf16),
        [TY_FLOAT16] = {widen_halves, f16_to_f64, f16_to_i64},
        [TY_FLOAT32] = {f32_to_f32, f32_to_f64, truncate_to_i64},
        [TY_FLOAT64] = FROM(f64),
    };
    static ty_converter *const stores[TY_DTYPE_COUNT][TY_TYPE_SLOTS] = {
        [TY_BOOL] = {f32_to_flag, f64_to_flag, i64_to_flag, flag_to_u8, flag_to_u8, i16_to_flag, i32_to_flag},
        [TY_UINT8] = TO_INTEGER(u8),
        [TY_INT8] = TO_INTEGER(i8),
        [TY_INT16] = TO_INTEGER(i16),
        [TY_INT32] = TO_INTEGER(i32),
        [TY_INT64] = TO_INTEGER(i64),
        [TY_BFLOAT16] = TO(bf16),
        [TY_FLOAT16] = {narrow_to_halves, f64_to_f16, i64_to_f16},
        [TY_FLOAT32] = TO(f32),
        [TY_FLOAT64] = TO(f64),
    };
    memcpy(table->load, loads, sizeof loads);
    memcpy(table->store, stores, sizeof stores);
}
