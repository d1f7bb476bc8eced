/* Windows for spectral analysis. They are computed in float64, and rounded once. */
#include "ops/creation/creation.h"

#include <inttypes.h>

typedef struct {
    int64_t length;
    double period; /* the distance between the two ends, the second of which a periodic window leaves out */
    const ty_value *options;
} window;

static window window_of(ty_value length, bool is_symmetric, const ty_value *options)
{
    if (length.integer < 0)
        ty_note_failure(TY_ERR_ARGUMENT, "the length must be 0 or more, got %" PRId64, length.integer);
    int64_t count = TY_MAX(length.integer, 0);
    return (window){count, (double)(count - (is_symmetric || count == 1)), options};
}

/* The formulas have the same inputs: the position n, the period, and two more. */
static ty_tensor *evaluate(ty_formula *formula, window w, ty_value a, ty_value b)
{
    ty_tensor *y = ty_make(TY_INTS(w.length), TY_FLOAT32, w.options);
    if (!ty_failure() && !ty_require_float(y, "the result"))
        ty_evaluate(formula,
                    &(ty_evaluation){TY_INPUTS(ty_positions_along(0, w.length, 0, 1), w.period, a, b),
                                     TY_FLOAT64, .into = {y}},
                    NULL);
    return ty_made(y, w.options);
}

/* u runs from -1 to 1. */
#define SHAPE(body) \
    { \
        "window", "n period a b", "y", "u = where(period == 0, 0, 2 * n / period - 1); y = " body \
    }

static ty_tensor *sum_of_cosines(window w, const double *weights, int count)
{
    static ty_formula formula = {"window", "n period sum weight order", "y",
                                 "y = sum + weight * cos(3.141592653589793 * order * (2 * n / period - 1))"};
    static ty_formula rounded = SHAPE("where(period == 0, 1, a)");
    if (count == 0)
        return ty_refuse(TY_ERR_ARGUMENT, "a needs at least one weight");
    ty_value sum = TY_VALUE(weights[0]);
    ty_tensor *exact =
        ty_empty(w.options[1].device ? w.options[1].device : ty_cpu(), TY_FLOAT64, &w.length, 1);
    for (int i = 1; i < count; i++)
        sum = TY_VALUE(ty_evaluate(
            &formula,
            &(ty_evaluation){TY_INPUTS(ty_positions_along(0, w.length, 0, 1), w.period, sum, weights[i], i),
                             TY_FLOAT64, .into = {exact}},
            NULL));
    return evaluate(&rounded, w, sum, TY_VALUE(0));
}

#define COSINES(w, ...) \
    sum_of_cosines(w, (const double[]){__VA_ARGS__}, TY_COUNT(((const double[]){__VA_ARGS__})))

static ty_tensor *triangle(window w)
{
    static ty_formula formula = SHAPE("1 - abs(u)");
    return evaluate(&formula, w, TY_VALUE(0), TY_VALUE(0));
}

static ty_tensor *bessel(window w, ty_value beta)
{
    static ty_formula formula = {
        "window", "n period a b", "y",
        "u = where(period == 0, 0, 2 * n / period - 1); v = a * sqrt(max(1 - u * u, 0));"
        "y = i0e(v) / i0e(a) * exp(v - a)"};
    if (!(beta.real >= 0))
        return ty_refuse(TY_ERR_ARGUMENT, "beta must be 0 or more, got %g", beta.real);
    return evaluate(&formula, w, beta, TY_VALUE(0));
}

/* ---- In ty, and periodic by default: window_length, periodic, `extra` arguments, the options ---- */

static window periodic(const ty_value *arg, int extra)
{
    return window_of(arg[0], !arg[1].integer, arg + 2 + extra);
}

static ty_tensor *hann_window(const ty_value *arg)
{
    return COSINES(periodic(arg, 0), 0.5, 0.5);
}

static ty_tensor *hamming_window(const ty_value *arg)
{
    return COSINES(periodic(arg, 2), arg[2].real, arg[3].real);
}

static ty_tensor *blackman_window(const ty_value *arg)
{
    return COSINES(periodic(arg, 0), 0.42, 0.5, 0.08);
}

static ty_tensor *bartlett_window(const ty_value *arg)
{
    return triangle(periodic(arg, 0));
}

static ty_tensor *kaiser_window(const ty_value *arg)
{
    return bessel(periodic(arg, 1), arg[2]);
}

/* ---- In ty.signal.windows, and symmetric by default: M, `extra` arguments, sym, the options ---- */

static window symmetric(const ty_value *arg, int extra)
{
    return window_of(arg[0], arg[1 + extra].integer, arg + 2 + extra);
}

static ty_tensor *hann(const ty_value *arg)
{
    return COSINES(symmetric(arg, 0), 0.5, 0.5);
}

static ty_tensor *hamming(const ty_value *arg)
{
    return COSINES(symmetric(arg, 0), 0.54, 0.46);
}

static ty_tensor *general_hamming(const ty_value *arg)
{
    return COSINES(symmetric(arg, 1), arg[1].real, 1 - arg[1].real);
}

static ty_tensor *blackman(const ty_value *arg)
{
    return COSINES(symmetric(arg, 0), 0.42, 0.5, 0.08);
}

static ty_tensor *nuttall(const ty_value *arg)
{
    return COSINES(symmetric(arg, 0), 0.3635819, 0.4891775, 0.1365995, 0.0106411);
}

static ty_tensor *general_cosine(const ty_value *arg)
{
    return sum_of_cosines(symmetric(arg, 1), arg[1].reals, arg[1].count);
}

static ty_tensor *bartlett(const ty_value *arg)
{
    return triangle(symmetric(arg, 0));
}

static ty_tensor *kaiser(const ty_value *arg)
{
    return bessel(symmetric(arg, 1), arg[1]);
}

static ty_tensor *cosine(const ty_value *arg)
{
    static ty_formula formula = SHAPE("sin(3.141592653589793 * (n + 0.5) / (period + 1))");
    return evaluate(&formula, symmetric(arg, 0), TY_VALUE(0), TY_VALUE(0));
}

static ty_tensor *gaussian(const ty_value *arg)
{
    static ty_formula formula = SHAPE("exp(-square((n - period / 2) / a) / 2)");
    if (!(arg[1].real > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "std must be above 0, got %g", arg[1].real);
    return evaluate(&formula, symmetric(arg, 1), arg[1], TY_VALUE(0));
}

static ty_tensor *exponential(const ty_value *arg)
{
    enum { CENTER = 1, TAU, SYM };
    static ty_formula formula = SHAPE("exp(-abs(n - a) / b)");
    if (!(arg[TAU].real > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "tau must be above 0, got %g", arg[TAU].real);
    if (arg[CENTER].kind && arg[SYM].integer)
        return ty_refuse(TY_ERR_ARGUMENT, "center needs sym = false");
    window w = symmetric(arg, 2);
    return evaluate(&formula, w, arg[CENTER].kind ? arg[CENTER] : TY_VALUE(w.period / 2), arg[TAU]);
}

// clang-format off
#define PERIODIC(name, extra, doc) \
    {#name, "int window_length, bool periodic=true, " extra "*, " TY_FACTORY_OPTIONS, doc, \
     .example = "ty." #name "(8)", .run = (name)}
#define SYMMETRIC(name, extra, doc, options) \
    {"signal.windows." #name, "int M, *, " extra "bool sym=true, " TY_FACTORY_OPTIONS, doc, \
     .example = "ty.signal.windows." #name "(7" options ")", .run = (name)}
// clang-format on

const ty_operator ty_windows_operators[] = {
    PERIODIC(hann_window, "",
             "One period of a raised cosine. A periodic window, as `stft` wants it, is the symmetric one of "
             "one more element without its last."),
    PERIODIC(hamming_window, "real alpha=0.54, real beta=0.46, ",
             "alpha less beta times one period of a cosine."),
    PERIODIC(blackman_window, "", "Blackman's window of three cosines."),
    PERIODIC(bartlett_window, "", "A triangle from 0 to 1 and back."),
    PERIODIC(kaiser_window, "real beta=12, ", "Kaiser's window, which a larger beta makes narrower."),
    SYMMETRIC(hann, "", "`hann_window`, symmetric by default.", ""),
    SYMMETRIC(hamming, "", "`hamming_window`, symmetric by default.", ""),
    SYMMETRIC(blackman, "", "`blackman_window`, symmetric by default.", ""),
    SYMMETRIC(bartlett, "", "`bartlett_window`, symmetric by default.", ""),
    SYMMETRIC(kaiser, "real beta=12, ", "`kaiser_window`, symmetric by default.", ", { beta = 8 }"),
    SYMMETRIC(nuttall, "", "Nuttall's window of four cosines, which has very low side lobes.", ""),
    SYMMETRIC(general_hamming, "real alpha=0.54, ", "alpha less 1 - alpha times one period of a cosine.",
              ", { alpha = 0.6 }"),
    SYMMETRIC(general_cosine, "reals a, ",
              "Cosines of 0, 1, 2, ... periods that peak in the middle, summed with the weights a.",
              ", { a = { 0.5, 0.5 } }"),
    SYMMETRIC(cosine, "", "Half a period of a sine.", ""),
    SYMMETRIC(gaussian, "real std=1, ", "A bell curve with 1 at its top, and a deviation of std elements.",
              ", { std = 2 }"),
    SYMMETRIC(exponential, "real center=none, real tau=1, ",
              "exp(-distance / tau) from the middle, or from `center` elements after the first.",
              ", { tau = 3 }"),
    {0},
};
