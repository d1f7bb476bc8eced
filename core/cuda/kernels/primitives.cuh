// The instructions of backend/primitives.h, for float, double and int64_t.
#include "special.h"

#include "draws.h"

// A series that starts with 1, from the ratios of its coefficients, which are folded when it is unrolled.
template <int SERIES_LENGTH, class Ratio> DEVICE float sum_series(float x, Ratio ratio)
{
    double coefficient[SERIES_LENGTH] = {1};
    EACH_OF (k, SERIES_LENGTH - 1)
        coefficient[k + 1] = coefficient[k] * ratio(k + 1.0);
    float sum = 0;
    EACH_OF (k, SERIES_LENGTH)
        sum = sum * x + (float)coefficient[SERIES_LENGTH - 1 - k];
    return sum;
}

// The two series of ty_scaled_bessel. Their terms do not cancel, so float32 serves.
template <int ORDER> DEVICE float scaled_bessel(float x)
{
    float size = fabsf(x);
    if (size <= 11)
        return (ORDER ? x / 2 : 1) * expf(-size) *
               sum_series<19>(x * x / 4, [](double k) { return 1 / (k * (k + ORDER)); });
    float root = rsqrtf(size);
    return (ORDER && x < 0 ? -root : root) * 0.39894228F * sum_series<9>(root * root, [](double k) {
               return ((2 * k - 1) * (2 * k - 1) - 4 * ORDER) / (8 * k);
           });
}

// clang-format off
#define FOR_REALS(name, parameters, of_float, of_double) \
    DEVICE float op_##name parameters(float) { return of_float; } \
    DEVICE double op_##name parameters(double) { return of_double; }
#define ONE(T) (T a)
#define TWO(T) (T a, T b)
#define LIBRARY_UNARY(name) FOR_REALS(name, ONE, name##f(a), name(a))
#define SERIES(name, parameters, function, ...) \
    FOR_REALS(name, parameters, function(__VA_ARGS__, TY_FLOAT_TOLERANCE), function(__VA_ARGS__, TY_DOUBLE_TOLERANCE))

LIBRARY_UNARY(floor) LIBRARY_UNARY(ceil) LIBRARY_UNARY(trunc) LIBRARY_UNARY(sqrt) LIBRARY_UNARY(rsqrt)
LIBRARY_UNARY(exp) LIBRARY_UNARY(expm1) LIBRARY_UNARY(log) LIBRARY_UNARY(log1p) LIBRARY_UNARY(log2)
LIBRARY_UNARY(log10) LIBRARY_UNARY(sin) LIBRARY_UNARY(cos) LIBRARY_UNARY(tan) LIBRARY_UNARY(asin)
LIBRARY_UNARY(acos) LIBRARY_UNARY(atan) LIBRARY_UNARY(sinh) LIBRARY_UNARY(cosh) LIBRARY_UNARY(tanh)
LIBRARY_UNARY(asinh) LIBRARY_UNARY(acosh) LIBRARY_UNARY(atanh) LIBRARY_UNARY(erf) LIBRARY_UNARY(erfc)
LIBRARY_UNARY(lgamma) LIBRARY_UNARY(erfcx)
FOR_REALS(i0e, ONE, scaled_bessel<0>(a), ty_scaled_bessel(a, 0, TY_DOUBLE_TOLERANCE))
FOR_REALS(i1e, ONE, scaled_bessel<1>(a), ty_scaled_bessel(a, 1, TY_DOUBLE_TOLERANCE))
SERIES(zeta, TWO, ty_zeta, a, b) SERIES(polygamma, TWO, ty_polygamma, a, b)
SERIES(igamma, TWO, ty_incomplete_gamma, a, b, TY_GAMMA_LOWER)
SERIES(igammac, TWO, ty_incomplete_gamma, a, b, TY_GAMMA_UPPER)
SERIES(igamma_by_shape, TWO, ty_incomplete_gamma, a, b, TY_GAMMA_LOWER_BY_SHAPE)
FOR_REALS(round, ONE, rintf(a), rint(a))
FOR_REALS(abs, ONE, fabsf(a), fabs(a))
FOR_REALS(fmod, TWO, fmodf(a, b), fmod(a, b))
FOR_REALS(atan2, TWO, atan2f(a, b), atan2(a, b))
FOR_REALS(pow, TWO, b == 1 ? a : b == 2 ? a * a : b == 3 ? a * a * a : powf(a, b),
          b == 1 ? a : b == 2 ? a * a : b == 3 ? a * a * a : pow(a, b))

template <class T> DEVICE T op_add(T a, T b) { return a + b; }
template <class T> DEVICE T op_sub(T a, T b) { return a - b; }
template <class T> DEVICE T op_mul(T a, T b) { return a * b; }
template <class T> DEVICE T op_div(T a, T b) { return a / b; }
template <class T> DEVICE T op_neg(T a) { return -a; }
template <class T> DEVICE T op_max(T a, T b) { return maximum(a, b); }
template <class T> DEVICE T op_min(T a, T b) { return minimum(a, b); }
template <class T> DEVICE T op_eq(T a, T b) { return a == b; }
template <class T> DEVICE T op_ne(T a, T b) { return a != b; }
template <class T> DEVICE T op_lt(T a, T b) { return a < b; }
template <class T> DEVICE T op_le(T a, T b) { return a <= b; }
template <class T> DEVICE T op_where(T a, T b, T c) { return a != 0 ? b : c; }

DEVICE int64_t op_add(int64_t a, int64_t b) { return (uint64_t)a + (uint64_t)b; }
DEVICE int64_t op_sub(int64_t a, int64_t b) { return (uint64_t)a - (uint64_t)b; }
DEVICE int64_t op_mul(int64_t a, int64_t b) { return (uint64_t)a * (uint64_t)b; }
DEVICE int64_t op_neg(int64_t a) { return -(uint64_t)a; }
DEVICE int64_t op_abs(int64_t a) { return a < 0 ? op_neg(a) : a; }
DEVICE int64_t op_div(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? op_neg(a) : a / b; }
DEVICE int64_t op_fmod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }
DEVICE int64_t op_bit_and(int64_t a, int64_t b) { return a & b; }
DEVICE int64_t op_bit_or(int64_t a, int64_t b) { return a | b; }
DEVICE int64_t op_bit_xor(int64_t a, int64_t b) { return a ^ b; }
DEVICE int64_t op_shift_left(int64_t a, int64_t b) { return (uint64_t)b < 64 ? (uint64_t)a << b : 0; }
DEVICE int64_t op_shift_right(int64_t a, int64_t b) { return a >> ((uint64_t)b < 64 ? b : 63); }
DEVICE int64_t op_gcd(int64_t a, int64_t b) { return ty_gcd(a, b); }
template <class T> DEVICE T op_log_gamma_draw(T a, T b) { return ty_log_gamma_draw(a, b); }
template <class T> DEVICE T op_poisson_draw(T a, T b) { return ty_poisson_draw(a, b); }
template <class T> DEVICE T op_binomial_draw(T a, T b, T c) { return ty_binomial_draw(a, b, c); }
DEVICE int64_t op_random(int64_t a, int64_t b) { return random_bits(a, b); }

// Products that the compiler may not fuse with an addition.
DEVICE float rounded_mul(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_mul(double a, double b) { return __dmul_rn(a, b); }
DEVICE int64_t rounded_mul(int64_t a, int64_t b) { return op_mul(a, b); }
// clang-format on

DEVICE int64_t op_pow(int64_t base, int64_t exponent)
{
    if (exponent < 0)
        return base == 1 ? 1 : base == -1 ? (exponent & 1 ? -1 : 1) : 0;
    int64_t power = 1;
    for (; exponent > 0; exponent /= 2, base = op_mul(base, base))
        power = exponent & 1 ? op_mul(power, base) : power;
    return power;
}

// ---- Whole formulas, as loop/values.c finds them ----

DEVICE float normal_cdf(float x)
{
    constexpr float FIT[] = {TY_NORMAL_TAIL_FIT};
    float z = minimum(fabsf(x), TY_NORMAL_TAIL_LIMIT), exponent = FIT[0];
    EACH_OF (i, (int)(sizeof FIT / sizeof *FIT) - 1)
        exponent = exponent * z + FIT[i + 1];
    float tail = fast_exp2(exponent);
    return x < -TY_NORMAL_TAIL_LIMIT ? 0.5F * erfcf(x * -0.70710678F) : x < 0 ? tail : 1 - tail;
}

// Of two uniform draws, to within 5e-6. The hardware's logarithm has no relative accuracy near 1.
DEVICE float box_muller(float u, float v)
{
    float square = u < 0.03125F ? u * (2 + u * (1 + u * (2.0F / 3 + u * 0.5F))) : -2 * __logf(1 - u);
    return -square * rsqrtf(square + 1e-30F) * __cosf(6.2831853F * (v - 0.5F));
}

template <class Stored, class T> DEVICE T narrow(T a)
{
    if constexpr (is_same<Stored, bfloat16>)
        return convert<T>(__uint_as_float(pack_bfloat16(0, convert<float>(a))));
    else
        return convert<T>(convert<Stored>(a));
}

DEVICE int64_t check(int64_t ok, int64_t value, int64_t limit, int fault, bool live, void *faults)
{
    if (!ok && live)
        flag_fault(faults, fault, value, limit);
    return ok;
}
