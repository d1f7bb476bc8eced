/* A loop for each arithmetic instruction and type, but for those of common_floats.c and narrow_integers.c. */
#include "backend/draws.h"
#include "backend/special.h"
#include "cpu/simd/double_math.h"
#include "cpu/simd/strips.h"
#include "cpu/simd/vector_math.h"

#if defined(TY_HAVE_SLEEF) && defined(TY_FULL_VECTORS)
#include <sleef.h>
#define USE_SLEEF
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type

/* An expression that the compiler cannot vectorise: no time is spent on the last strip's padding. */
#define SCALAR(name, T, expression) \
    BEGIN_KERNEL(name, T) \
    for (size_t j = 0; j < TY_STRIP; j++) { \
        __attribute__((unused)) T a = x[j], b = y[j], c = z[j]; \
        to[j] = i + j < count ? (T)(expression) : 0; \
    } \
    END_KERNEL

/* The kernel NAME_quickly if all the elements are `ordinary`, or else NAME_in_general. */
#define EITHER(name, T, ordinary) \
    static void name##_##T(void *out, const ty_strips *first, const ty_strips *second, \
                           const ty_strips *third, size_t count) \
    { \
        T unusual[TY_STRIP] = {0}, any = 0; \
        for (size_t i = 0; i < count; i += TY_STRIP) { \
            const T *x = (const T *)first->data + (i & first->mask), \
                    *y = (const T *)second->data + (i & second->mask); \
            TY_INDEPENDENT \
            for (int j = 0; j < TY_STRIP; j++) { \
                __attribute__((unused)) T a = x[j], b = y[j]; \
                unusual[j] = (ordinary) ? unusual[j] : 1; \
            } \
        } \
        for (int j = 0; j < TY_STRIP; j++) \
            any += unusual[j]; \
        (any ? name##_in_general_##T : name##_quickly_##T)(out, first, second, third, count); \
    }

#define MOSTLY_QUICK(name, T, ordinary, general) \
    SCALAR(name##_in_general, T, general) EITHER(name, T, ordinary)
#define MOSTLY_PLAIN(name, T, ordinary, quick, general) \
    PLAIN(name##_quickly, T, quick) MOSTLY_QUICK(name, T, ordinary, general)

/* An expression of whole vectors a and b. */
#define VECTOR(name, T, expression) \
    BEGIN_KERNEL(name, T) \
    TY_UNROLL \
    for (size_t j = 0; j < TY_STRIP; j += TY_VECTOR_BYTES / sizeof(T)) { \
        typedef T vector __attribute__((vector_size(TY_VECTOR_BYTES), aligned(sizeof(T)))); \
        __attribute__((unused)) vector a = *(const vector *)(x + j), b = *(const vector *)(y + j); \
        *(vector *)(to + j) = expression; \
    } \
    END_KERNEL

// NOLINTEND(bugprone-macro-parentheses)

#ifndef USE_SLEEF
#define CALL32(kernel, name, accuracy, ...) SCALAR(kernel, f32, name##f(__VA_ARGS__))
#define CALL64(kernel, name, accuracy, ...) SCALAR(kernel, f64, name(__VA_ARGS__))
#elif defined(TY_BUILD_AVX512)
#define CALL32(kernel, name, accuracy, ...) \
    VECTOR(kernel, f32, Sleef_##name##f16_##accuracy##avx512f(__VA_ARGS__))
#define CALL64(kernel, name, accuracy, ...) \
    VECTOR(kernel, f64, Sleef_##name##d8_##accuracy##avx512f(__VA_ARGS__))
#elif defined(TY_BUILD_NEON)
#define CALL32(kernel, name, accuracy, ...) \
    VECTOR(kernel, f32, Sleef_##name##f4_##accuracy##advsimd(__VA_ARGS__))
#define CALL64(kernel, name, accuracy, ...) \
    VECTOR(kernel, f64, Sleef_##name##d2_##accuracy##advsimd(__VA_ARGS__))
#else
#define CALL32(kernel, name, accuracy, ...) \
    VECTOR(kernel, f32, Sleef_##name##f8_##accuracy##avx2(__VA_ARGS__))
#define CALL64(kernel, name, accuracy, ...) \
    VECTOR(kernel, f64, Sleef_##name##d4_##accuracy##avx2(__VA_ARGS__))
#endif
#define LIBRARY32(name, ...) CALL32(name, name, __VA_ARGS__)
#define LIBRARY64(name, ...) CALL64(name, name, __VA_ARGS__)

#define WIDE_TYPES(name, expression) PLAIN(name, f64, expression) PLAIN(name, i64, expression)
#define WRAPPING(name, expression) \
    PLAIN(name, f64, a expression b) PLAIN(name, i64, (uint64_t)a expression(uint64_t) b)
#define BUILT_IN(name) PLAIN(name, f32, name##f(a)) PLAIN(name, f64, name(a))
#define LIBRARY(name, ...) LIBRARY32(name, __VA_ARGS__) LIBRARY64(name, __VA_ARGS__)
/* SLEEF's versions of these are wrong for very large arguments. */
#define LIBRARY_BELOW(name, limit32, limit64) \
    CALL32(name##_quickly, name, u10, a) \
    MOSTLY_QUICK(name, f32, fabsf(a) < (limit32), name##f(a)) \
    CALL64(name##_quickly, name, u10, a) MOSTLY_QUICK(name, f64, fabs(a) < (limit64), name(a))
#define LIBM(name, ...) SCALAR(name, f32, name##f(__VA_ARGS__)) SCALAR(name, f64, name(__VA_ARGS__))

#define SERIES(name, function, ...) \
    SCALAR(name, f32, function(__VA_ARGS__, TY_FLOAT_TOLERANCE)) \
    SCALAR(name, f64, function(__VA_ARGS__, TY_DOUBLE_TOLERANCE))

#ifdef TY_FULL_VECTORS
#define FUSED(name, a, b, c) PLAIN(name, f64, fma(a, b, c))
#else
#define FUSED(name, a, b, c) PLAIN(name, f64, (a) * (b) + (c))
#endif

static int64_t integer_power(int64_t base, int64_t exponent)
{
    if (exponent < 0)
        return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    uint64_t result = 1;
    for (uint64_t factor = (uint64_t)base; exponent; exponent >>= 1, factor *= factor)
        if (exponent & 1)
            result *= factor;
    return (int64_t)result;
}

/* Of a quotient whose whole part is exact, but for rounding up. The fused product loses nothing. */
#define REMAINDER(T, f, limit) \
    TY_INLINE T short_remainder_##T(T a, T b) \
    { \
        T rest = fma##f(-trunc##f(a / b), b, a); \
        return rest + (rest < 0 ? b : 0); \
    } \
    MOSTLY_PLAIN(fmod, T, (fabs##f(a) < fabs##f(b) * (limit)) & (fabs##f(b) < INFINITY), \
                 copysign##f(short_remainder_##T(fabs##f(a), fabs##f(b)), a), fmod##f(a, b))

/* No processor divides vectors of integers, but small ones are exact as doubles. */
#define ARE_SMALL \
    (((uint64_t)a + INT32_MAX <= 2U * INT32_MAX) & ((uint64_t)b + INT32_MAX <= 2U * INT32_MAX) & (b != 0))
#define SMALL_QUOTIENT ((int32_t)((double)(int32_t)a / (int32_t)b))

/* What rounding takes from the square is put back. From 20 on, the asymptotic series is exact enough. */
static double scaled_erfc(double x)
{
    if (x < 20)
        return x < -27 ? INFINITY : exp(x * x) * erfc(x) * (1 + fma(x, x, -x * x));
    double r = -0.5 / (x * x), series = 1;
    for (int k = 15; k > 0; k -= 2)
        series = 1 + k * r * series;
    return series * 0.5641895835477563 / x;
}

#ifdef TY_FULL_VECTORS
PLAIN(exp, f64, ty_exp64(a))
PLAIN(erf, f64, ty_erf64(a))
MOSTLY_PLAIN(erfc, f64, a < TY_ERFC64_LIMIT, ty_erfc64(a), erfc(a))
#else
LIBRARY64(exp, u10, a)
LIBRARY64(erf, u10, a)
LIBRARY64(erfc, u15, a)
#endif

// clang-format off
WRAPPING(add, +) WRAPPING(sub, -) WRAPPING(mul, *)
FUSED(mul_add, a, b, c) FUSED(mul_sub, a, b, -c) FUSED(sub_mul, -a, b, c)
PLAIN(div, f64, a / b) MOSTLY_PLAIN(div, i64, ARE_SMALL, SMALL_QUOTIENT, b == 0 ? 0 : b == -1 ? -(uint64_t)a : (uint64_t)(a / b))
MOSTLY_PLAIN(fmod, i64, ARE_SMALL, (int32_t)a - SMALL_QUOTIENT * (int32_t)b, b == 0 || b == -1 ? 0 : a % b)
#ifdef TY_FULL_VECTORS
REMAINDER(f32, f, 0x1p23F) REMAINDER(f64, , 0x1p52)
#else
LIBM(fmod, a, b)
#endif
LIBRARY(pow, u10, a, b) SCALAR(pow, i64, integer_power(a, b))
PLAIN(max, f64, isnan(a) ? a : a > b ? a : b) PLAIN(max, i64, a > b ? a : b)
PLAIN(min, f64, isnan(a) ? a : a < b ? a : b) PLAIN(min, i64, a < b ? a : b)
PLAIN(neg, f64, -a) PLAIN(neg, i64, -(uint64_t)a)
PLAIN(fabs, f64, fabs(a)) PLAIN(fabs, i64, a < 0 ? -(uint64_t)a : (uint64_t)a)
WIDE_TYPES(eq, a == b) WIDE_TYPES(ne, a != b) WIDE_TYPES(lt, a < b) WIDE_TYPES(le, a <= b)
WIDE_TYPES(where, a != 0 ? b : c) WIDE_TYPES(copy, a)
PLAIN(bit_and, i64, a & b) PLAIN(bit_or, i64, a | b) PLAIN(bit_xor, i64, a ^ b)
PLAIN(shift_left, i64, (uint64_t)b > 63 ? 0 : (uint64_t)a << (b & 63))
PLAIN(shift_right, i64, a >> ((uint64_t)b > 63 ? 63 : b))
PLAIN(random, i64, ty_random_bits((uint64_t)a, (uint64_t)b))
BUILT_IN(floor) BUILT_IN(ceil) BUILT_IN(trunc) BUILT_IN(nearbyint) PLAIN(sqrt, f64, sqrt(a))
PLAIN(rsqrt, f64, 1 / sqrt(a))
LIBRARY64(tanh, u10, a)
VECTOR(expm1, f32, ty_expm1(a)) LIBRARY64(expm1, u10, a) LIBRARY(exp2, u10, a)
 LIBRARY(log, u10, a) LIBRARY(log1p, u10, a) LIBRARY(log2, u10, a) LIBRARY(log10, u10, a)
LIBRARY(sin, u10, a) LIBRARY(cos, u10, a) LIBRARY(tan, u10, a)
LIBRARY(asin, u10, a) LIBRARY(acos, u10, a) LIBRARY(atan, u10, a) LIBRARY(atan2, u10, a, b)
LIBRARY_BELOW(sinh, 88, 709) LIBRARY_BELOW(cosh, 88, 709)
LIBRARY_BELOW(asinh, 1e18F, 1e150) LIBRARY_BELOW(acosh, 1e18F, 1e150) LIBRARY(atanh, u10, a)
#ifdef TY_FULL_VECTORS /* their accuracy rests on fused multiplications */
VECTOR(erf, f32, ty_erf(a)) VECTOR(erfc, f32, ty_erfc(a)) VECTOR(erfcx, f32, ty_erfcx(a))
#else
LIBRARY32(erf, u10, a) LIBRARY32(erfc, u15, a) SCALAR(erfcx, f32, scaled_erfc(a))
#endif
SCALAR(erfcx, f64, scaled_erfc(a)) SCALAR(lgamma, f64, ty_log_gamma(a))
SERIES(i0e, ty_scaled_bessel, a, 0) SERIES(i1e, ty_scaled_bessel, a, 1)
SERIES(zeta, ty_zeta, a, b) SCALAR(polygamma, f64, ty_polygamma(a, b, TY_DOUBLE_TOLERANCE))
SERIES(igamma, ty_incomplete_gamma, a, b, TY_GAMMA_LOWER) SERIES(igammac, ty_incomplete_gamma, a, b, TY_GAMMA_UPPER)
SERIES(igamma_by_shape, ty_incomplete_gamma, a, b, TY_GAMMA_LOWER_BY_SHAPE) SCALAR(gcd, i64, ty_gcd(a, b))
#define DRAW(name, ...) SCALAR(name, f32, ty_##name(__VA_ARGS__)) SCALAR(name, f64, ty_##name(__VA_ARGS__))
DRAW(log_gamma_draw, a, b) DRAW(poisson_draw, a, b) DRAW(binomial_draw, a, b, c)

#define IS_MODERATE ((a >= 0x1p-100F) & (a < 0x1p30F))
MOSTLY_PLAIN(lgamma, f32, IS_MODERATE, ty_positive_lgamma(a), ty_log_gamma(a))
MOSTLY_PLAIN(polygamma, f32, IS_MODERATE & (b == 0), ty_positive_digamma(a), ty_polygamma(a, b, TY_FLOAT_TOLERANCE))

/* Squares, cubes and those of 2 are the commonest powers, and many times cheaper than the rest. */
#define POWER(T) \
    PLAIN(square, T, a * a) PLAIN(cube, T, a * a * a) PLAIN(inverse_square, T, 1 / (a * a)) \
    static void power_##T(void *out, const ty_strips *a, const ty_strips *b, const ty_strips *c, size_t count) \
    { \
        if (!a->mask && *(const T *)a->data == 2) { \
            exp2_##T(out, b, b, b, count); \
            return; \
        } \
        T exponent = b->mask ? 0 : *(const T *)b->data; \
        (exponent == 2 ? square_##T : exponent == 3 ? cube_##T : exponent == -2 ? inverse_square_##T : pow_##T)(out, a, b, c, count); \
    }
POWER(f32) POWER(f64)

#define ANY(name) {name##_f32, name##_f64, name##_i64}
#define FLOAT(name) {name##_f32, name##_f64, NULL}
#define WIDE(name) {NULL, name##_f64, name##_i64}
#define DOUBLE(name) {NULL, name##_f64, NULL}
#define INTEGER(name) {NULL, NULL, name##_i64}

static ty_arithmetic *const kernels[TY_TILE_OPERATIONS][TY_TYPE_SLOTS] = {
    [TY_ADD] = WIDE(add), [TY_SUB] = WIDE(sub), [TY_MUL] = WIDE(mul), [TY_DIV] = WIDE(div), [TY_FMOD] = ANY(fmod),
    [TY_POW] = {power_f32, power_f64, pow_i64}, [TY_MAX] = WIDE(max), [TY_MIN] = WIDE(min), [TY_NEG] = WIDE(neg),
    [TY_ABS] = WIDE(fabs), [TY_EQ] = WIDE(eq), [TY_NE] = WIDE(ne), [TY_LT] = WIDE(lt), [TY_LE] = WIDE(le),
    [TY_WHERE] = WIDE(where), [TY_BIT_AND] = INTEGER(bit_and), [TY_BIT_OR] = INTEGER(bit_or),
    [TY_BIT_XOR] = INTEGER(bit_xor), [TY_SHIFT_LEFT] = INTEGER(shift_left),
    [TY_SHIFT_RIGHT] = INTEGER(shift_right), [TY_FLOOR] = FLOAT(floor), [TY_CEIL] = FLOAT(ceil),
    [TY_TRUNC] = FLOAT(trunc), [TY_ROUND] = FLOAT(nearbyint), [TY_SQRT] = DOUBLE(sqrt), [TY_RSQRT] = DOUBLE(rsqrt),
    [TY_EXP] = DOUBLE(exp), [TY_EXPM1] = FLOAT(expm1), [TY_LOG] = FLOAT(log), [TY_LOG1P] = FLOAT(log1p),
    [TY_LOG2] = FLOAT(log2), [TY_LOG10] = FLOAT(log10), [TY_SIN] = FLOAT(sin), [TY_COS] = FLOAT(cos),
    [TY_TAN] = FLOAT(tan), [TY_ASIN] = FLOAT(asin), [TY_ACOS] = FLOAT(acos), [TY_ATAN] = FLOAT(atan),
    [TY_ATAN2] = FLOAT(atan2), [TY_SINH] = FLOAT(sinh), [TY_COSH] = FLOAT(cosh), [TY_TANH] = DOUBLE(tanh),
    [TY_ASINH] = FLOAT(asinh), [TY_ACOSH] = FLOAT(acosh), [TY_ATANH] = FLOAT(atanh), [TY_ERF] = FLOAT(erf),
    [TY_ERFC] = FLOAT(erfc), [TY_LGAMMA] = FLOAT(lgamma), [TY_COPY] = WIDE(copy), [TY_DRAW] = INTEGER(random),
    [TY_ERFCX] = FLOAT(erfcx), [TY_I0E] = FLOAT(i0e), [TY_I1E] = FLOAT(i1e), [TY_ZETA] = FLOAT(zeta),
    [TY_POLYGAMMA] = FLOAT(polygamma), [TY_IGAMMA] = FLOAT(igamma), [TY_IGAMMAC] = FLOAT(igammac),
    [TY_IGAMMA_BY_SHAPE] = FLOAT(igamma_by_shape), [TY_GCD] = INTEGER(gcd),
    [TY_LOG_GAMMA_DRAW] = FLOAT(log_gamma_draw), [TY_POISSON_DRAW] = FLOAT(poisson_draw),
    [TY_BINOMIAL_DRAW] = FLOAT(binomial_draw),
    [TY_MUL_ADD] = DOUBLE(mul_add), [TY_MUL_SUB] = DOUBLE(mul_sub), [TY_SUB_MUL] = DOUBLE(sub_mul),
};
// clang-format on

static bool place(int64_t *to, const ty_strips *given, const ty_strips *sizes, const ty_strips *origins,
                  bool from_end, size_t count)
{
    typedef uint64_t words __attribute__((vector_size(TY_VECTOR_BYTES), aligned(8), may_alias));
    const ty_strips xs = *given, ys = *sizes, zs = *origins;
    const size_t lanes = sizeof(words) / sizeof *to;
    words outside = {0}; /* in the sign bits */
    for (size_t i = 0; i < (count + TY_STRIP - 1) / TY_STRIP * TY_STRIP; i += lanes) {
        words a = *(const words *)((const int64_t *)xs.data + (i & xs.mask));
        words size = *(const words *)((const int64_t *)ys.data + (i & ys.mask));
        words origin = *(const words *)((const int64_t *)zs.data + (i & zs.mask));
        words own = a - origin + (-(a >> 63 & (uint64_t)from_end) & (size + origin));
        outside |= own | ~(own - size);
        *(words *)(to + i) = own;
    }
    for (size_t j = 1; j < lanes; j++)
        outside[0] |= outside[j];
    return outside[0] >> 63 == 0;
}

void TY_SIMD(ty_install_arithmetic)(ty_tile_kernels *table)
{
    memcpy(table->arithmetic, kernels, sizeof kernels);
    table->place = place;
}
