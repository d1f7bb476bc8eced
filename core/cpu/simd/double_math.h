/* Functions of a float64 with no branches or calls, so that the compiler vectorises a loop over them. */
#ifndef TY_CPU_SIMD_DOUBLE_MATH_H
#define TY_CPU_SIMD_DOUBLE_MATH_H

#include "base/status.h"
#include "cpu/exponential.h"
#include "cpu/simd/vector.h"

#ifdef TY_FULL_VECTORS /* their accuracy rests on fused multiplications */
TY_INLINE double ty_polynomial64(double x, const double *highest_first, int count)
{
    double y = highest_first[0];
    TY_UNROLL
    for (int i = 1; i < count; i++)
        y = fma(y, x, highest_first[i]);
    return y;
}

/* Of a whole number from -1022 to 1023. */
TY_INLINE double ty_power_of_two64(double n)
{
    double shifted = n + (TY_ROUNDER64 + 1023);
    uint64_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits <<= 52;
    memcpy(&shifted, &bits, sizeof bits);
    return shifted;
}

/* As ty_exp of vector_math.h. */
TY_INLINE double ty_exp64(double x)
{
    static const double series[] = {TY_EXP_SERIES64}, ln2[] = {TY_MINUS_LN2_PARTS64};
    double bounded = x < -746 ? 0 : x > 710 ? 710 : x;
    double whole = fma(bounded, M_LOG2E, TY_ROUNDER64) - TY_ROUNDER64, half = floor(whole * 0.5);
    double r = fma(whole, ln2[1], fma(whole, ln2[0], bounded));
    double y = fma(ty_polynomial64(r, series, TY_COUNT(series)), r * r, r) + 1;
    y = y * ty_power_of_two64(half) * ty_power_of_two64(whole - half);
    return x < -746 ? 0 : y;
}

#define TY_ERFC64_LIMIT 26.0

/* Below its limit. (z + 4) exp(z^2) erfc z is a polynomial in (z - 4) / (z + 4), fitted to 3e-17. */
TY_INLINE double ty_erfc64(double x)
{
    static const double fit[] = {
        -3.420813034667552e-09,  -1.5528567304548473e-08, 1.0090097925763944e-08, 1.2866168319515814e-07,
        -8.550157833570045e-08,  -8.531868045773753e-07,  1.4299908856358055e-06, 4.699523862440522e-06,
        -1.886282548035355e-05,  -3.637323445881737e-06,  0.00017681318302548084, -0.00045505213344983767,
        -0.00028095889789986496, 0.0061120555705450825,   -0.026370053340267385,  0.0763815149168748,
        -0.17401093723974181,    0.3308515878776688,      -0.5408538313132454,    0.7732087022652432,
        -0.9765487290808819,     1.095995661000491};
    double z = fabs(x) < TY_ERFC64_LIMIT ? fabs(x) : TY_ERFC64_LIMIT, v = 1 / (z + 4), square = z * z;
    double y = ty_polynomial64((z - 4) * v, fit, TY_COUNT(fit)) * v;
    y = fma(y, fma(-z, z, square), y) * ty_exp64(-square); /* and from the square */
    return x < 0 ? 2 - y : y;
}

TY_INLINE double ty_erf64(double x)
{
    static const double fit[] = {-7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
                                 1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
                                 -0.0008548325975389692, 0.0052239776071164225,  -0.02686617064323777,
                                 0.11283791670945006,    -0.37612638903183543,   1.1283791670955126};
    double z = fabs(x), near_zero = z * ty_polynomial64(z * z, fit, TY_COUNT(fit)), far = 1 - ty_erfc64(z);
    return copysign(z >= 1 ? far : near_zero, x);
}
#endif

/* These three have twice the digits that float32 needs, since their terms cancel. */
TY_INLINE double ty_positive_log(double x)
{
    uint64_t bits, rounder = 0x4330000000000000; /* 2^52, whose low bits count in ones */
    memcpy(&bits, &x, sizeof bits);
    uint64_t exponent =
        (bits + 0x00095f619980c433) >> 52; /* leaves a fraction between the roots of 1/2 and 2 */
    bits -= (exponent - 1023) << 52, rounder |= exponent;
    double fraction, power;
    memcpy(&fraction, &bits, sizeof bits), memcpy(&power, &rounder, sizeof bits);
    double s = (fraction - 1) / (fraction + 1), r = s * s, series = 0;
    TY_UNROLL
    for (int k = 17; k > 0; k -= 2)
        series = series * r + 2.0 / k;
    return (power - (0x1p52 + 1023)) * M_LN2 + s * series;
}

/* Stirling's series at x + 10, and the ten factors between. */
TY_INLINE double ty_positive_lgamma(double x)
{
    double w = x + 10, v = 1 / w, r = v * v, factors = x;
    TY_UNROLL
    for (int k = 1; k < 10; k++)
        factors *= x + k;
    double series = v * (1.0 / 12 - r * (1.0 / 360 - r * (1.0 / 1260 - r * (1.0 / 1680 - r * (1.0 / 1188)))));
    double y = (w - 0.5) * ty_positive_log(w) - w + 0.9189385332046728 + series - ty_positive_log(factors);
    return ((x == 1) | (x == 2)) ? 0 : y;
}

TY_INLINE double ty_positive_digamma(double x)
{
    double w = x + 10, v = 1 / w, r = v * v, steps = 1, factors = x;
    TY_UNROLL
    for (int k = 1; k < 10; k++)
        steps = steps * (x + k) + factors, factors *= x + k;
    double series = r * (1.0 / 12 - r * (1.0 / 120 - r * (1.0 / 252 - r * (1.0 / 240 - r * (1.0 / 132)))));
    return ty_positive_log(w) - 0.5 * v - series - steps / factors;
}

#endif
