/* The primitives that draw until a try is accepted. `seed`, a whole number, keys an element's own stream.
 * Arguments outside a distribution's range give NaN. The GPU's kernels compile this file too. */
#ifndef TY_BACKEND_DRAWS_H
#define TY_BACKEND_DRAWS_H

#ifdef DEVICE
#define ty_random_bits random_bits
#else
#include "backend/special.h"
#include "base/random.h"
#endif

#define TY_SMALL_MEAN 32 /* below it, counting up is quicker; Hoermann's constants hold from 10 */

typedef struct {
    uint64_t key, drawn;
} ty_own_stream;

/* Never 0 or 1. */
TY_SPECIAL double ty_next_uniform(ty_own_stream *stream)
{
    return ((double)((uint64_t)ty_random_bits(stream->key, stream->drawn++) >> 12) + 0.5) * 0x1p-52;
}

/* Marsaglia and Tsang's method. It gives the logarithm, since a small shape's draws underflow. */
TY_SPECIAL double ty_log_gamma_draw(double shape, double seed)
{
    ty_own_stream stream = {(uint64_t)seed, 0};
    if (!(shape > 0 && shape < INFINITY))
        return log(shape);
    double boost = shape < 1 ? log(ty_next_uniform(&stream)) / shape : 0;
    double d = shape + (shape < 1) - 1.0 / 3, c = 1 / (3 * sqrt(d));
    for (;;) {
        double radius = sqrt(-2 * log(ty_next_uniform(&stream)));
        double x = radius * cos(2 * TY_PI * ty_next_uniform(&stream)), u = ty_next_uniform(&stream);
        double t = 1 + c * x, v = t * t * t;
        if (t > 0 && (u < 1 - 0.0331 * x * x * x * x || log(u) < x * x / 2 + d * (1 - v + log(v))))
            return log(d * v) + boost;
    }
}

/* The count at which the sum of probabilities passes u. From k to k + 1 they change by (a - b k) / (k + 1).
 * Both sides are kept times k!, which spares the division. */
TY_SPECIAL double ty_count_up(double u, double probability, double a, double b)
{
    double k = 0;
    for (; u > probability && u < INFINITY && a > b * k; k++) {
        u = (u - probability) * (k + 1);
        probability *= a - b * k;
    }
    return k;
}

/* Hoermann's transformed rejection, PTRS. ty_gamma_prefix(k, rate) is the probability of k. */
TY_SPECIAL double ty_poisson_draw(double rate, double seed)
{
    ty_own_stream stream = {(uint64_t)seed, 0};
    if (!(rate > 0 && rate < INFINITY))
        return rate < 0 ? NAN : rate;
    if (rate < TY_SMALL_MEAN)
        return ty_count_up(ty_next_uniform(&stream), exp(-rate), rate, 0);
    double b = 0.931 + 2.53 * sqrt(rate), a = 0.02483 * b - 0.059, height = 1.1239 + 1.1328 / (b - 3.4);
    for (;;) {
        double u = ty_next_uniform(&stream) - 0.5, v = ty_next_uniform(&stream), edge = 0.5 - fabs(u);
        double k = floor((2 * a / edge + b) * u + rate + 0.43);
        if ((edge >= 0.07 && v <= 0.9277 - 3.6224 / (b - 2)) ||
            (k >= 0 && v * height <= (a / (edge * edge) + b) * ty_gamma_prefix(k, rate)))
            return k;
    }
}

/* The same, BTRS, for a p of at most a half. But for a factor, the probability of k is a product of two of
 * Poisson's. */
TY_SPECIAL double ty_rare_successes(double n, double p, ty_own_stream *stream)
{
    double mean = n * p, odds = p / (1 - p), spread = sqrt(mean * (1 - p));
    if (mean < TY_SMALL_MEAN)
        return ty_count_up(ty_next_uniform(stream), exp(n * log1p(-p)), n * odds, odds);
    double b = 1.15 + 2.53 * spread, a = 0.0248 * b + 0.01 * p - 0.0873, mode = floor(mean + p);
    for (;;) {
        double u = ty_next_uniform(stream) - 0.5, v = ty_next_uniform(stream), edge = 0.5 - fabs(u);
        double k = floor((2 * a / edge + b) * u + mean + 0.5);
        if (k < 0 || k > n)
            continue;
        if (edge >= 0.07 && v <= 0.92 - 4.2 / b)
            return k;
        double ratio = ty_gamma_prefix(k, mean) / ty_gamma_prefix(mode, mean) *
                       ty_gamma_prefix(n - k, n - mean) / ty_gamma_prefix(n - mode, n - mean);
        if (v * (2.83 + 5.1 / b) * spread <= (a / (edge * edge) + b) * ratio)
            return k;
    }
}

TY_SPECIAL double ty_binomial_draw(double n, double p, double seed)
{
    ty_own_stream stream = {(uint64_t)seed, 0};
    if (!(n >= 0 && n < INFINITY && p >= 0 && p <= 1))
        return NAN;
    double rare = ty_rare_successes(n, p > 0.5 ? 1 - p : p, &stream);
    return p > 0.5 ? n - rare : rare;
}

#endif
