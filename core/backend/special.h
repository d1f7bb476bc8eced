/* The primitives that the C library lacks. The GPU's kernels compile this file too. Series stop at a term of
 * relative size `tolerance`. */
#ifndef TY_BACKEND_SPECIAL_H
#define TY_BACKEND_SPECIAL_H

#ifdef DEVICE
#define TY_SPECIAL static __device__ __attribute__((noinline)) /* unrolled copies take seconds to compile */
#define ty_log_gamma lgamma
#else
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#define TY_SPECIAL static inline

static inline double ty_log_gamma(double x)
{
    int sign; /* lgamma() would write it to a global */
    return lgamma_r(x, &sign);
}
#endif

#define TY_PI 3.141592653589793
#define TY_FLOAT_TOLERANCE 1e-9
#define TY_DOUBLE_TOLERANCE 2e-16

/* The base-2 logarithm of the standard normal distribution's probability above z, highest power first. Up to
 * its limit it serves float32 without the division and the wide range that erfc needs. */
#define TY_NORMAL_TAIL_LIMIT 5.5F
#define TY_NORMAL_TAIL_FIT \
    -2.47982435e-08F, 7.47011256e-07F, -9.68450695e-06F, 6.85428895e-05F, -0.00025113218F, -6.11543946e-05F, \
        0.00702288188F, -0.0524923503F, -0.459204733F, -1.15110588F, -1
#define TY_NORMAL_CDF "0.5 * erfc(x * -0.7071067811865476)"

TY_SPECIAL int64_t ty_gcd(int64_t first, int64_t second)
{
    uint64_t a = first < 0 ? -(uint64_t)first : (uint64_t)first;
    uint64_t b = second < 0 ? -(uint64_t)second : (uint64_t)second;
    while (b) {
        uint64_t rest = (a | b) >> 32 ? a % b : (uint32_t)a % (uint32_t)b; /* the short division is faster */
        a = b, b = rest;
    }
    return (int64_t)a;
}

/* ---- Derivatives of lgamma ---- */

/* Reflected if negative, moved up to 10, and then its asymptotic series. */
TY_SPECIAL double ty_digamma(double x)
{
    if (x <= 0 && x == floor(x))
        return x == 0 ? -1 / x : NAN;
    double reflection = x < 0 ? TY_PI / tan(TY_PI * (x - rint(x))) : 0;
    double w = x < 0 ? 1 - x : x, steps = 0, divisor = 1;
    for (; w < 10; w++)
        steps = steps * w + divisor, divisor *= w;
    double v = 1 / w, r = v * v;
    double tail = 1.0 / 240 - r * (1.0 / 132 - r * (691.0 / 32760 - r * (1.0 / 12)));
    double series = r * (1.0 / 12 - r * (1.0 / 120 - r * (1.0 / 252 - r * tail)));
    return log(w) - 0.5 * v - series - steps / divisor - reflection;
}

/* For a positive x, in the same way. Gradients of entropies and divergences need it often. */
TY_SPECIAL double ty_trigamma(double x, double tolerance)
{
    double steps = 0, divisor = 1;
    for (double far = tolerance > TY_DOUBLE_TOLERANCE ? 4 : 14; x < far; x++)
        steps = steps * (x * x) + divisor, divisor *= x * x;
    double v = 1 / x, r = v * v;
    double tail = 1.0 / 30 - r * (5.0 / 66 - r * (691.0 / 2730 - r * (7.0 / 6)));
    return v + r * (0.5 + v * (1.0 / 6 - r * (1.0 / 30 - r * (1.0 / 42 - r * tail)))) + steps / divisor;
}

TY_SPECIAL double ty_inverse_power(double x, double s)
{
    if (s > 16 || s != floor(s))
        return pow(x, -s);
    double v = 1 / x, power = v;
    for (int i = 1; i < (int)s; i++)
        power *= v;
    return power;
}

/* For a positive q: the first terms, and the Euler-Maclaurin formula for the rest. */
TY_SPECIAL double ty_zeta_series(double s, double q, double tolerance)
{
    /* Bernoulli numbers over factorials. */
    const double weights[] = {1.0 / 12,          -1.0 / 720,
                              1.0 / 30240,       -1.0 / 1209600,
                              1.0 / 47900160,    -691.0 / 1307674368000,
                              1.0 / 74724249600, -3617.0 / 10670622842880000.0};
    double sum = 0, term = ty_inverse_power(q, s);
    for (double far = s + (tolerance > TY_DOUBLE_TOLERANCE ? 3 : 11); q < far;) {
        sum += term;
        term = ty_inverse_power(++q, s);
        if (!(term > sum * tolerance))
            return sum + term;
    }
    if (term == 0)
        return sum;
    double v = 1 / q, factor = s * v, rest = q / (s - 1) + 0.5;
    for (int k = 0; k < 8; k++) {
        rest += weights[k] * factor;
        factor *= (s + 2 * k + 1) * v * (s + 2 * k + 2) * v;
    }
    return sum + term * rest;
}

/* The sum of (q + k)^-s over k from 0. */
TY_SPECIAL double ty_zeta(double s, double q, double tolerance)
{
    if (s <= 1)
        return s == 1 ? INFINITY : NAN;
    if (q > 0)
        return ty_zeta_series(s, q, tolerance);
    if (q == floor(q) || s != floor(s))
        return q == floor(q) ? INFINITY : NAN;
    double negative = ty_zeta_series(s, ceil(q) - q, 0) - ty_zeta_series(s, 1 - q, 0);
    return ty_zeta_series(s, q - floor(q), 0) + (fmod(s, 2) == 0 ? negative : -negative);
}

TY_SPECIAL double ty_polygamma(double x, double order, double tolerance)
{
    if (order == 0)
        return ty_digamma(x);
    if (order == 1 && x > 0)
        return ty_trigamma(x, tolerance);
    double factor = 1;
    for (int k = 2; k <= order && fabs(factor) < INFINITY; k++)
        factor *= -k;
    return factor * ty_zeta(order + 1, x, tolerance);
}

/* ---- The regularised incomplete gamma functions ---- */

typedef enum { TY_GAMMA_LOWER, TY_GAMMA_UPPER, TY_GAMMA_LOWER_BY_SHAPE } ty_gamma_part;

/* log(x / a) - (x - a) / a. */
TY_SPECIAL double ty_log_less_linear(double a, double x)
{
    double mu = (x - a) / a;
    return (fabs(mu) < 0.5 ? log1p(mu) : log(x / a)) - mu;
}

/* x^a exp(-x) / gamma(a + 1). For a large a, Stirling's series avoids the cancellation. */
TY_SPECIAL double ty_gamma_prefix(double a, double x)
{
    if (a < 20)
        return exp(a * log(x) - x - ty_log_gamma(a + 1));
    double r = 1 / (a * a);
    double stirling = (1.0 / 12 - r * (1.0 / 360 - r * (1.0 / 1260 - r * (1.0 / 1680 - r / 1188)))) / a;
    return exp(a * ty_log_less_linear(a, x) - stirling) / sqrt(2 * TY_PI * a);
}

/* Temme's uniform expansion. The series would take some sqrt(a) terms. */
TY_SPECIAL double ty_gamma_for_large_shape(double a, double x, ty_gamma_part part)
{
    double mu = (x - a) / a, prefix = ty_gamma_prefix(a, x);
    if (part == TY_GAMMA_LOWER_BY_SHAPE) /* the density, times how fast the quantile moves */
        return prefix == 0 ? 0 : -prefix * (mu == 0 ? 1 : log1p(mu) / mu) * (1 + 1 / (6 * a));
    double eta = (mu < 0 ? -1 : 1) * sqrt(-2 * ty_log_less_linear(a, x));
    double first = -1.0 / 3 + eta * (1.0 / 12 + eta * (-2.0 / 135 + eta * (1.0 / 864 + eta / 2835)));
    double second = -1.0 / 540 - eta / 288 + first / 12;
    double sign = part == TY_GAMMA_UPPER ? 1 : -1;
    return erfc(sign * eta * sqrt(a / 2)) / 2 + (prefix == 0 ? 0 : sign * prefix * (first + second / a));
}

TY_SPECIAL double ty_gamma_by_series(double a, double x, ty_gamma_part part, double tolerance)
{
    double sum = 1, term = 1, rate = 0, sum_by_shape = 0;
    for (double n = a + 1; term > sum * tolerance; n++) {
        double v = 1 / n;
        term *= x * v, rate -= v;
        sum += term, sum_by_shape += term * rate;
    }
    double prefix = ty_gamma_prefix(a, x);
    if (part == TY_GAMMA_LOWER_BY_SHAPE)
        return prefix * (sum * (log(x) - ty_digamma(a + 1)) + sum_by_shape);
    return part == TY_GAMMA_LOWER ? prefix * sum : 1 - prefix * sum;
}

/* Legendre's continued fraction by Lentz's method. Each `_rate` is a logarithm's derivative by a. */
TY_SPECIAL double ty_gamma_by_fraction(double a, double x, ty_gamma_part part, double tolerance)
{
    double b = x + 1 - a, c = INFINITY, d = 1 / b, c_rate = 0, d_rate = d;
    double fraction = d, rate = d, change = 1;
    for (int i = 1; change > 2 * tolerance && i < 10000; i++) {
        double numerator = i * (a - i), v = 1 / c;
        b += 2;
        c = b + numerator * v;
        double next = 1 / (b + numerator * d);
        if (part == TY_GAMMA_LOWER_BY_SHAPE) {
            c_rate = ((i - numerator * c_rate) * v - 1) / c;
            d_rate = (1 - (i + numerator * d_rate) * d) * next;
        }
        d = next, fraction *= c * d;
        rate += part == TY_GAMMA_LOWER_BY_SHAPE ? c_rate + d_rate : 0;
        change = fabs(c * d - 1) + (part == TY_GAMMA_LOWER_BY_SHAPE ? fabs(c_rate + d_rate) : 0);
    }
    double upper = ty_gamma_prefix(a, x) * a * fraction;
    if (part == TY_GAMMA_LOWER_BY_SHAPE)
        return -upper * (log(x) - ty_digamma(a) + rate);
    return part == TY_GAMMA_UPPER ? upper : 1 - upper;
}

TY_SPECIAL double ty_incomplete_gamma(double a, double x, ty_gamma_part part, double tolerance)
{
    bool is_all = a == 0 || x == INFINITY, is_none = x == 0 || a == INFINITY;
    if (!(a >= 0 && x >= 0) || (is_all && is_none))
        return NAN;
    if (is_all || is_none)
        return part == (is_all ? TY_GAMMA_LOWER : TY_GAMMA_UPPER);
    if (a > 1e5)
        return ty_gamma_for_large_shape(a, x, part);
    /* A small upper part is a difference from 1. */
    if (x < a + 1)
        return ty_gamma_by_series(a, x, part, a < 1 ? TY_DOUBLE_TOLERANCE : tolerance);
    return ty_gamma_by_fraction(a, x, part, tolerance);
}

/* ---- exp(-|x|) times the modified Bessel function of order 0 or 1 ---- */

TY_SPECIAL double ty_scaled_bessel(double x, int order, double tolerance)
{
    double size = fabs(x), sum = 1, term = 1, sign = order && x < 0 ? -1 : 1;
    if (size > (tolerance > TY_DOUBLE_TOLERANCE ? 11 : 20)) {
        for (int k = 1; fabs(term) > tolerance; k++)
            sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
        return sign * sum / (sqrt(2 * TY_PI) * sqrt(size));
    }
    /* One fraction, so that no term needs a division. */
    double divisor = 1, quarter = size * size / 4;
    for (double k = 1; term > sum * tolerance; k++) {
        term *= quarter, divisor *= k * (k + order);
        sum = sum * (k * (k + order)) + term;
    }
    return (order ? x / 2 : 1) * exp(-size) * (sum / divisor);
}

#endif
