/* The transcendental functions that networks spend their time in. They are inline, unlike SLEEF's, so that a
 * loop keeps its constants in registers and overlaps several vectors. */
#ifndef TY_CPU_SIMD_VECTOR_MATH_H
#define TY_CPU_SIMD_VECTOR_MATH_H

#include "backend/special.h"
#include "cpu/exponential.h"
#include "cpu/simd/vector.h"

TY_INLINE ty_floats ty_polynomial(ty_floats x, const float *highest_first, int count)
{
    ty_floats y = ty_splat(highest_first[0]);
    TY_UNROLL
    for (int i = 1; i < count; i++)
        y = ty_fma(y, x, ty_splat(highest_first[i]));
    return y;
}

TY_INLINE ty_floats ty_exp_shifted(ty_floats x)
{
    return ty_fma(x, ty_splat(TY_LOG2_E), ty_splat(TY_ROUNDER));
}

/* Splits x into n ln 2 + r, and returns exp(r) - 1. */
TY_INLINE ty_floats ty_exp_remainder(ty_floats x, ty_ints *n)
{
    static const float series[] = {TY_EXP_SERIES}, ln2[] = {TY_MINUS_LN2_PARTS};
    ty_floats shifted = ty_exp_shifted(x), whole = shifted - TY_ROUNDER;
    *n = (ty_ints)((ty_words)shifted - (ty_words)ty_splat(TY_ROUNDER));
    ty_floats r = ty_fma(whole, ty_splat(ln2[1]), ty_fma(whole, ty_splat(ln2[0]), x));
    return ty_fma(ty_polynomial(r, series, sizeof series / sizeof *series), r * r, r);
}

TY_INLINE ty_floats ty_power_of_two(ty_ints n)
{
    return (ty_floats)(((ty_words)n + 127) << 23);
}

/* Masked scores are often -inf. Their zeros are set directly, since an underflow is slow on Intel. */
TY_INLINE ty_floats ty_exp(ty_floats x)
{
#ifdef TY_BUILD_AVX512
    __mmask16 remains = _mm512_cmp_ps_mask(x, ty_splat(-104.0F), _CMP_NLT_UQ);
    ty_floats bounded = _mm512_maskz_min_ps(remains, ty_splat(89.0F), x);
    ty_ints unused;
    return _mm512_maskz_scalef_ps(remains, ty_exp_remainder(bounded, &unused) + 1.0F,
                                  ty_exp_shifted(bounded) - TY_ROUNDER);
#else
    ty_ints vanishes = x < -104.0F;
    ty_ints n;
    ty_floats bounded = ty_smaller(ty_splat(89.0F), (ty_floats)((ty_ints)x & ~vanishes));
    ty_floats y = ty_exp_remainder(bounded, &n) + 1.0F;
    /* Two factors reach both the subnormal numbers and infinity. */
    y = y * ty_power_of_two(n >> 1) * ty_power_of_two(n - (n >> 1));
    return (ty_floats)((ty_ints)y & ~vanishes);
#endif
}

/* One power of two is enough here: a tiny exponential is lost beside the 1, and a huge one is infinite. */
TY_INLINE ty_floats ty_sigmoid(ty_floats x)
{
    ty_ints n;
    ty_floats rest = ty_exp_remainder(ty_smaller(ty_splat(89.0F), ty_larger(ty_splat(-80.0F), -x)), &n);
    return 1.0F / ty_fma(rest + 1.0F, ty_power_of_two(n), ty_splat(1));
}

/* Half of the power of two is finite wherever the result is. */
TY_INLINE ty_floats ty_expm1(ty_floats x)
{
    ty_ints n;
    ty_floats rest = ty_exp_remainder(ty_smaller(ty_splat(89.0F), ty_larger(ty_splat(-20.0F), x)), &n);
    ty_floats half_scale = ty_power_of_two(n - 1);
    return ty_select(ty_magnitude(x) < 0x1p-25F, x, 2 * ty_fma(rest, half_scale, half_scale - 0.5F));
}

/* With e = exp(2|x|) - 1, which is accurate near 0, tanh |x| = e / (e + 2). */
TY_INLINE ty_floats ty_tanh(ty_floats x)
{
    ty_ints n;
    ty_floats rest = ty_exp_remainder(ty_smaller(ty_splat(20.0F), ty_magnitude(x + x)), &n);
    ty_floats scale = ty_power_of_two(n);
    ty_floats e = ty_fma(rest, scale, scale - 1.0F);
    return (ty_floats)((ty_ints)(e / (e + 2.0F)) | ((ty_ints)x & INT32_MIN));
}

/* With t = 2 / (2 + z), exp(z^2) erfc z is t times a polynomial in t, fitted to 2e-8 from 0 to 10.2. */
TY_INLINE ty_floats ty_fitted_erfcx(ty_floats z)
{
    static const float fit[] = {0.0116910248F, -0.0674951607F, 0.0465092794F, 0.0973234385F, -0.102960688F,
                                -0.172019144F, 0.145743375F,   0.558942964F,  0.687160928F,  0.510791357F};
    ty_floats t = 2 / (2 + z);
    return ty_polynomial(t - 0.5F, fit, sizeof fit / sizeof *fit) * t;
}

TY_INLINE ty_floats ty_erfc(ty_floats x)
{
    ty_floats z = ty_smaller(ty_splat(11), ty_magnitude(x)), square = z * z, y = ty_fitted_erfcx(z);
    y = ty_fma(y, ty_fma(-z, z, square), y) * ty_exp(-square); /* with what rounding took from the square */
    return ty_select(x < 0, 2 - y, y);
}

#ifdef TY_FULL_VECTORS
/* The base-2 logarithm of the normal distribution's tail beyond |x|. */
TY_INLINE ty_floats ty_normal_tail_exponent(ty_floats x)
{
    static const float fit[] = {TY_NORMAL_TAIL_FIT};
    ty_floats z = ty_smaller(ty_splat(TY_NORMAL_TAIL_LIMIT), ty_magnitude(x));
    return ty_polynomial(z, fit, sizeof fit / sizeof *fit);
}

/* From -TY_NORMAL_TAIL_LIMIT on. */
TY_INLINE ty_floats ty_near_normal_cdf(ty_floats x, ty_floats exponent)
{
    static const float power_of_two[] = {
        1.53533e-4F, 1.339887e-3F, 9.618437e-3F, 5.550332e-2F, 0.2402265F, 0.6931472F, 1};
    ty_floats shifted = exponent + TY_ROUNDER;
    ty_floats whole = shifted - TY_ROUNDER;
    ty_floats tail =
        ty_polynomial(exponent - whole, power_of_two, sizeof power_of_two / sizeof *power_of_two);
#ifdef TY_BUILD_AVX512
    tail = _mm512_scalef_ps(tail, whole);
#else
    tail *= ty_power_of_two((ty_ints)shifted);
#endif
    return ty_select(x < 0, tail, 1 - tail);
}

TY_INLINE bool ty_is_in_far_tail(ty_floats x)
{
#ifdef TY_BUILD_AVX512
    return _mm512_cmp_ps_mask(x, ty_splat(-TY_NORMAL_TAIL_LIMIT), _CMP_LT_OQ);
#elif defined(TY_BUILD_NEON)
    return vmaxvq_u32((ty_words)(x < -TY_NORMAL_TAIL_LIMIT));
#else
    return _mm256_movemask_ps((ty_floats)(x < -TY_NORMAL_TAIL_LIMIT));
#endif
}

TY_INLINE ty_floats ty_normal_cdf(ty_floats x)
{
    ty_floats y = ty_near_normal_cdf(x, ty_normal_tail_exponent(x));
    return __builtin_expect(ty_is_in_far_tail(x), 0)
               ? ty_select(x < -TY_NORMAL_TAIL_LIMIT, 0.5F * ty_erfc(x * -0.70710678F), y)
               : y;
}
#else /* the fits' accuracy rests on fused multiplications */
static inline ty_floats ty_normal_cdf(ty_floats x)
{
    for (int i = 0; i < TY_LANES; i++)
        x[i] = 0.5F * erfcf(x[i] * -0.70710678F);
    return x;
}
#endif

TY_INLINE ty_floats ty_erfcx(ty_floats x)
{
    static const float asymptotic[] = {6.5625F, -1.875F, 0.75F, -0.5F, 1};
    ty_floats z = ty_smaller(ty_splat(11), ty_magnitude(x)), square = z * z, y = ty_fitted_erfcx(z),
              v = 1 / x;
    ty_floats far =
        0.5641895835F * v * ty_polynomial(v * v, asymptotic, sizeof asymptotic / sizeof *asymptotic);
    ty_floats reflected = 2 * (1 + ty_fma(z, z, -square)) * ty_exp(square) - y;
    return ty_select(x < 0, reflected, ty_select(x > 10, far, y));
}

TY_INLINE ty_floats ty_erf(ty_floats x)
{
    static const float fit[] = {7.85372739e-05F, -0.000801015827F, 0.00518832425F, -0.0268538104F,
                                0.112835851F,    -0.376126258F,    1.12837917F};
    ty_floats z = ty_magnitude(x), near_zero = z * ty_polynomial(z * z, fit, sizeof fit / sizeof *fit);
    return (ty_floats)((ty_ints)ty_select(z < 1, near_zero, 1 - ty_erfc(z)) | ((ty_ints)x & INT32_MIN));
}

#endif
