/* The transcendental functions that networks spend their time in. They are inline, unlike SLEEF's, so that a
 * loop keeps its constants in registers and overlaps several vectors. */
#ifndef TY_CPU_SIMD_VECTOR_MATH_H
#define TY_CPU_SIMD_VECTOR_MATH_H

#include "cpu/simd/vector.h"

/* Splits x into n ln 2 + r, and returns exp(r) - 1. */
TY_INLINE ty_floats ty_exp_remainder(ty_floats x, ty_ints *n)
{
    const ty_floats rounder = ty_splat(0x1.8p23F); /* adding it leaves an integer in the low bits */
    ty_floats shifted = ty_fma(x, ty_splat(1.442695041F), rounder);
    ty_floats whole = shifted - rounder;
    *n = (ty_ints)((ty_words)shifted - (ty_words)rounder);
    ty_floats r = ty_fma(whole, ty_splat(-0x1.62e4p-1F), x);
    r = ty_fma(whole, ty_splat(-0x1.7f7d1cp-20F), r);
    ty_floats series = ty_fma(ty_splat(1.0F / 5040), r, ty_splat(1.0F / 720));
    series = ty_fma(series, r, ty_splat(1.0F / 120));
    series = ty_fma(series, r, ty_splat(1.0F / 24));
    series = ty_fma(series, r, ty_splat(1.0F / 6));
    series = ty_fma(series, r, ty_splat(0.5F));
    return ty_fma(series, r * r, r);
}

TY_INLINE ty_floats ty_power_of_two(ty_ints n)
{
    return (ty_floats)(((ty_words)n + 127) << 23);
}

TY_INLINE ty_floats ty_exp(ty_floats x)
{
    /* Masked scores are often -inf. Their zeros are set directly, since an underflow is slow on Intel. */
    ty_ints vanishes = x < -104.0F;
    ty_ints n;
    ty_floats bounded = ty_smaller(ty_splat(89.0F), (ty_floats)((ty_ints)x & ~vanishes));
    ty_floats y = ty_exp_remainder(bounded, &n) + 1.0F;
    /* Two factors reach both the subnormal numbers and infinity. */
    y = y * ty_power_of_two(n >> 1) * ty_power_of_two(n - (n >> 1));
    return (ty_floats)((ty_ints)y & ~vanishes);
}

/* One power of two is enough here: a tiny exponential is lost beside the 1, and a huge one is infinite. */
TY_INLINE ty_floats ty_sigmoid(ty_floats x)
{
    ty_ints n;
    ty_floats rest = ty_exp_remainder(ty_smaller(ty_splat(89.0F), ty_larger(ty_splat(-80.0F), -x)), &n);
    return 1.0F / ty_fma(rest + 1.0F, ty_power_of_two(n), ty_splat(1));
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

#endif
