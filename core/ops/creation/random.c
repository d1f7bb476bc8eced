/* Random tensors. A draw follows from the generator and the element's row-major position, on any device. */
#include "autograd/complex.h"
#include "ops/creation/creation.h"
#include "ops/geometry.h"

#include <inttypes.h>
#include <math.h>

#define DRAW(title, parameters, value) \
    { \
        .name = (title), .inputs = "#state #place " parameters, .outputs = "y", .body = (value) \
    }

/* Fills x from a formula of three parameters. */
static ty_tensor *fill(ty_tensor *x, ty_formula *formula, const ty_value *parameter, ty_generator *generator)
{
    if (ty_failure() || ty_require_writable(x))
        return ty_placeholder();
    ty_tensor *target = ty_needs_grad(x) ? ty_empty_like(x, x->dtype) : x;
    ty_draws draws = ty_draw(generator, x->device, x->size, x->rank);
    ty_evaluate(
        formula,
        &(ty_evaluation){TY_INPUTS(draws.state, draws.position, parameter[0], parameter[1], parameter[2]),
                         .dtype = x->dtype, .into = {target}},
        NULL);
    return target == x ? x : ty_assign(x, TY_VALUE(target));
}

static double rounded(double value, ty_dtype dtype)
{
    return ty_as_real(ty_round_to(ty_real_value(value), dtype));
}

/* The dtype's next value below `value`, which is one of its own. */
static double next_below(double value, ty_dtype dtype)
{
    double gap = fmax(fabs(value) * 0x1p-54, dtype == TY_FLOAT64 ? 0x1p-1074 : 0x1p-149);
    while (rounded(value - gap, dtype) == value)
        gap *= 2;
    return rounded(value - gap, dtype);
}

static ty_tensor *fill_uniform(ty_tensor *x, double low, double high, ty_generator *generator)
{
    /* Rounding could otherwise reach the upper end, which is left out. */
    static ty_formula formula =
        DRAW("uniform", "low width highest", "y = min(low + width * uniform(state, place), highest)");
    if (ty_is_complex(x->dtype))
        return fill_uniform(ty_view_as_real(x), low, high, generator), x;
    if (ty_require_float(x, "the result"))
        return ty_placeholder();
    double first = rounded(low, x->dtype), end = rounded(high, x->dtype);
    if (!(low <= high && isfinite(rounded(end - first, ty_math_dtype(x->dtype)))))
        return ty_refuse(TY_ERR_ARGUMENT,
                         "needs finite bounds in ascending order, within the range of %s, got %g and %g",
                         ty_dtype_name(x->dtype), low, high);
    return fill(x, &formula, TY_VALUES(low, high - low, fmax(next_below(end, x->dtype), first)), generator);
}

static ty_tensor *fill_normal(ty_tensor *x, ty_value mean, ty_value std, ty_generator *generator)
{
    static ty_formula formula =
        DRAW("normal", "centre scale unused", "y = centre + scale * normal(state, place)");
    if (std.kind != TY_TENSOR && !(ty_as_real(std) >= 0))
        return ty_refuse(TY_ERR_ARGUMENT, "std must be 0 or more, got %g", ty_as_real(std));
    if (ty_is_complex(x->dtype)) /* the two parts share the variance */
        return fill_normal(ty_view_as_real(x), mean, TY_VALUE(ty_as_real(std) * M_SQRT1_2), generator), x;
    ty_require_float(x, "the result");
    return fill(x, &formula, TY_VALUES(mean, std, 0), generator);
}

static ty_tensor *fill_integers(ty_tensor *x, int64_t low, int64_t high, ty_generator *generator)
{
    static ty_formula formula =
        DRAW("randint", "#low #span #bits", "y = low + fmod(bit_and(random_bits(state, place), bits), span)");
    /* The same without a division: `inverse` is 2^63 / span, and the quotient that it gives is under 8 too
     * small. */
    static ty_formula by_inverse = DRAW("randint", "#low #span #inverse",
                                        "x = bit_and(random_bits(state, place), bit_xor(shift_left(int(1), "
                                        "63), -1)); a = shift_right(x, 32); b = shift_right(inverse, 32);"
                                        "q = 2 * b * a + shift_right(a * bit_and(inverse, 4294967295), 31) + "
                                        "shift_right(bit_and(x, 4294967295) * b, 31);"
                                        "r = x - q * span; r = where(r < 4 * span, r, r - 4 * span); r = "
                                        "where(r < 2 * span, r, r - 2 * span);"
                                        "y = low + where(r < span, r, r - span)");
    int64_t width;
    if (low > high || __builtin_sub_overflow(high, low, &width) || width == INT64_MAX)
        return ty_refuse(TY_ERR_ARGUMENT,
                         "needs low <= high, less than 2^63 apart; got %" PRId64 " and %" PRId64, low, high);
    for (int end = 0; end < 2 && !ty_failure(); end++) {
        int64_t bound = end ? high : low;
        if (ty_as_real(ty_round_to(ty_integer_value(bound), x->dtype)) != (double)bound)
            return ty_refuse(TY_ERR_DTYPE, "%s cannot hold %" PRId64, ty_dtype_name(x->dtype), bound);
    }
    if (width < INT64_MAX / 8)
        return fill(x, &by_inverse, TY_VALUES(low, width + 1, INT64_MAX / (width + 1)), generator);
    return fill(x, &formula, TY_VALUES(low, width + 1, INT64_MAX), generator);
}

static ty_tensor *fill_bernoulli(ty_tensor *x, ty_value p, ty_generator *generator)
{
    static ty_formula checked = DRAW(
        "bernoulli", "p a b", "y = check(probability, p >= 0 && p <= 1, 0, 0) * (uniform(state, place) < p)");
    if (p.kind == TY_TENSOR)
        p.tensor = ty_expanded(ty_detach(p.tensor), ty_shape_of(x));
    else if (!(ty_as_real(p) >= 0 && ty_as_real(p) <= 1))
        return ty_refuse(TY_ERR_ARGUMENT, "p must be from 0 to 1, got %g", ty_as_real(p));
    if (ty_is_float(x->dtype))
        return fill(x, &checked, TY_VALUES(p, 0, 0), generator);
    return ty_assign(x,
                     TY_VALUE(fill(ty_empty_like(x, TY_FLOAT32), &checked, TY_VALUES(p, 0, 0), generator)));
}

/* ---- New tensors. `options` is the arguments of TY_FACTORY_OPTIONS, then the generator. ---- */

#define OPTIONS TY_FACTORY_OPTIONS ", generator generator=none"
#define GENERATOR(options) (options)[3].generator

static ty_tensor *rand_shaped(const ty_value *arg)
{
    return ty_made(fill_uniform(ty_make(arg[0], TY_FLOAT32, arg + 1), 0, 1, GENERATOR(arg + 1)), arg + 1);
}

static ty_tensor *rand_like(const ty_value *arg)
{
    return ty_made(fill_uniform(ty_make_like(arg[0].tensor, arg + 1), 0, 1, GENERATOR(arg + 1)), arg + 1);
}

static ty_tensor *standard_normal(ty_tensor *x, const ty_value *options)
{
    return ty_made(fill_normal(x, TY_VALUE(0.0), TY_VALUE(1.0), GENERATOR(options)), options);
}

static ty_tensor *randn(const ty_value *arg)
{
    return standard_normal(ty_make(arg[0], TY_FLOAT32, arg + 1), arg + 1);
}

static ty_tensor *randn_like(const ty_value *arg)
{
    return standard_normal(ty_make_like(arg[0].tensor, arg + 1), arg + 1);
}

static ty_tensor *randint(const ty_value *arg)
{
    ty_tensor *x = ty_make(arg[2], TY_INT64, arg + 3);
    return ty_made(fill_integers(x, arg[0].integer, arg[1].integer, GENERATOR(arg + 3)), arg + 3);
}

static ty_tensor *randint_like(const ty_value *arg)
{
    ty_tensor *x = ty_make_like(arg[0].tensor, arg + 3);
    return ty_made(fill_integers(x, arg[1].integer, arg[2].integer, GENERATOR(arg + 3)), arg + 3);
}

static ty_tensor *randperm(const ty_value *arg)
{
    static ty_formula formula = DRAW("randperm", "#bits a b", "y = bit_and(random_bits(state, place), bits)");
    ty_device *device = arg[2].kind ? arg[2].device : ty_cpu();
    if (arg[1].kind && ty_check_number_fits(ty_integer_value(arg[0].integer - 1 + ty_origin()), arg[1].dtype))
        return ty_placeholder();
    ty_tensor *keys = ty_empty(device, TY_INT64, &arg[0].integer, 1);
    ty_tensor *order = TY_OP("argsort", fill(keys, &formula, TY_VALUES(INT64_MAX, 0, 0), GENERATOR(arg + 1)));
    return ty_made(arg[1].kind ? ty_cast(order, arg[1].dtype) : order, arg + 1);
}

static ty_tensor *normal(const ty_value *arg)
{
    ty_value parameter[] = {arg[0], arg[1]};
    ty_tensor *tensors[2];
    int count = 0;
    for (int i = 0; i < 2; i++)
        if (arg[i].kind == TY_TENSOR)
            tensors[count++] = parameter[i].tensor = ty_detach(arg[i].tensor);
    if (count == 0)
        return ty_refuse(TY_ERR_ARGUMENT, "needs a size when mean and std are both numbers");
    ty_shape shape = ty_common_shape(tensors, count);
    ty_tensor *x = ty_empty(tensors[0]->device, ty_promote_values(arg, 2), shape.size, shape.rank);
    return fill_normal(x, parameter[0], parameter[1], arg[2].generator);
}

static ty_tensor *normal_shaped(const ty_value *arg)
{
    return ty_made(fill_normal(ty_make(arg[2], TY_FLOAT32, arg + 3), arg[0], arg[1], GENERATOR(arg + 3)),
                   arg + 3);
}

static ty_tensor *bernoulli(const ty_value *arg)
{
    ty_require_float(arg[0].tensor, "x");
    return fill_bernoulli(ty_empty_like(arg[0].tensor, arg[0].tensor->dtype), arg[0], arg[1].generator);
}

/* ---- In place ---- */

static ty_tensor *uniform_in_place(const ty_value *arg)
{
    return fill_uniform(arg[0].tensor, arg[1].real, arg[2].real, arg[3].generator);
}

static ty_tensor *normal_in_place(const ty_value *arg)
{
    return fill_normal(arg[0].tensor, arg[1], arg[2], arg[3].generator);
}

static ty_tensor *bernoulli_in_place(const ty_value *arg)
{
    return fill_bernoulli(arg[0].tensor, arg[1], arg[2].generator);
}

static ty_tensor *random_in_place(const ty_value *arg)
{
    return fill_integers(arg[0].tensor, arg[1].integer, arg[2].integer, arg[3].generator);
}

static ty_tensor *exponential_in_place(const ty_value *arg)
{
    static ty_formula formula = DRAW("exponential", "rate a b", "y = -log1p(-uniform(state, place)) / rate");
    if (!(arg[1].real > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "lambd must be positive, got %g", arg[1].real);
    ty_require_float(arg[0].tensor, "x");
    return fill(arg[0].tensor, &formula, TY_VALUES(arg[1], 0, 0), arg[2].generator);
}

static ty_tensor *cauchy_in_place(const ty_value *arg)
{
    static ty_formula formula =
        DRAW("cauchy", "median scale a",
             "y = median + scale * tan(3.141592653589793 * (uniform(state, place) - 0.5))");
    if (!(arg[2].real > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "sigma must be positive, got %g", arg[2].real);
    ty_require_float(arg[0].tensor, "x");
    return fill(arg[0].tensor, &formula, TY_VALUES(arg[1], arg[2], 0), arg[3].generator);
}

static ty_tensor *log_normal_in_place(const ty_value *arg)
{
    static ty_formula formula =
        DRAW("log_normal", "centre scale a", "y = exp(centre + scale * normal(state, place))");
    if (!(arg[2].real > 0))
        return ty_refuse(TY_ERR_ARGUMENT, "std must be positive, got %g", arg[2].real);
    ty_require_float(arg[0].tensor, "x");
    return fill(arg[0].tensor, &formula, TY_VALUES(arg[1], arg[2], 0), arg[3].generator);
}

static ty_tensor *geometric_in_place(const ty_value *arg)
{
    static ty_formula formula =
        DRAW("geometric", "rate a b", "y = floor(log1p(-uniform(state, place)) / rate) + 1");
    if (!(arg[1].real > 0 && arg[1].real <= 1))
        return ty_refuse(TY_ERR_ARGUMENT, "p must be above 0 and at most 1, got %g", arg[1].real);
    ty_tensor *x = arg[0].tensor, *drawn = ty_is_float(x->dtype) ? x : ty_empty_like(x, TY_FLOAT64);
    fill(drawn, &formula, TY_VALUES(log1p(-arg[1].real), 0, 0), arg[2].generator);
    return drawn == x ? x : ty_assign(x, TY_VALUE(drawn));
}

/* ---- Sampling by weight ---- */

#define CHECKED_WEIGHTS \
    "valid = check(weights, w >= 0 && w < inf, 0, 0); positive = sum(int(w != 0));" \
    "ok = valid * check(too_few, positive >= needed, positive, needed);"

/* A race: each category finishes after an exponential time at its weight's rate. In float64, since among many
 * categories a 24-bit draw of 0 would let an unlikely one win too often. */
static ty_tensor *draw_without_replacement(ty_tensor *weights, int64_t count, ty_generator *generator)
{
    static ty_formula race = DRAW("multinomial", "w #needed",
                                  CHECKED_WEIGHTS "time = -log1p(-uniform(state, place));"
                                                  "y = where(ok && w > 0, log(w) - log(time), -inf)");
    ty_draws draws = ty_draw(generator, weights->device, weights->size, weights->rank);
    ty_tensor *speeds =
        ty_evaluate(&race,
                    &(ty_evaluation){TY_INPUTS(draws.state, draws.position, weights, count),
                                     .dtype = TY_FLOAT64, .reduced = 1U << (weights->rank - 1)},
                    NULL);
    return count == 1 ? TY_OP("argmax", speeds, -1, true) : ty_result(TY_OP_MANY("topk", speeds, count), 1);
}

/* Whole-numbered shares sum exactly in any order, so that a zero weight owns no ticket. */
static ty_tensor *draw_with_replacement(ty_tensor *weights, int64_t count, ty_generator *generator)
{
    static ty_formula shares = {.name = "multinomial",
                                .inputs = "w #needed",
                                .outputs = "y",
                                .body = CHECKED_WEIGHTS
                                "y = where(ok, int(ceil(w / amax(w) / count * 9007199254740992)), 1)"};
    static ty_formula ticket =
        DRAW("multinomial", "#total a b", "y = min(int(uniform(state, place) * total), total - 1)");
    int last = weights->rank - 1;
    ty_tensor *ends = TY_OP("cumsum",
                            ty_evaluate(&shares,
                                        &(ty_evaluation){TY_INPUTS(weights, 1), .dtype = TY_FLOAT64,
                                                         .reduced = 1U << last, .output_dtype = {TY_INT64}},
                                        NULL),
                            last);
    ty_shape shape = ty_resized(weights, last, count);
    ty_tensor *tickets = fill(ty_empty(weights->device, TY_FLOAT64, shape.size, shape.rank), &ticket,
                              TY_VALUES(TY_OP("narrow", ends, last, -1, 1), 0, 0), generator);
    return TY_OP("searchsorted", ends, ty_cast(tickets, TY_INT64), true);
}

static ty_tensor *multinomial(const ty_value *arg)
{
    ty_tensor *weights = ty_detach(arg[0].tensor);
    int64_t count = arg[1].integer;
    if (ty_require_float(weights, "x"))
        return ty_placeholder();
    if (weights->rank == 0 || ty_size(weights, -1) == 0)
        return ty_refuse(TY_ERR_SHAPE, "%s has no categories to draw from", ty_describe(weights).text);
    if (count < 1 || (!arg[2].integer && count > ty_size(weights, -1)))
        return ty_refuse(TY_ERR_ARGUMENT, "cannot make %" PRId64 " draws from %" PRId64 " categories%s",
                         count, ty_size(weights, -1), count < 1 ? "" : " without replacement");
    if (arg[2].integer && count > 1)
        return draw_with_replacement(weights, count, arg[3].generator);
    return draw_without_replacement(weights, count, arg[3].generator);
}

#define BY_GENERATOR ", *, generator generator=none"

const ty_operator ty_random_operators[] = {
    {.name = "rand",
     .args = "shape size, *, " OPTIONS,
     .run = rand_shaped,
     .doc = "Uniform draws from [0, 1).",
     .example = "ty.rand(2, 3)"},
    {.name = "randn",
     .args = "shape size, *, " OPTIONS,
     .run = randn,
     .doc = "Draws from the standard normal distribution.",
     .example = "ty.randn(2, 3)"},
    {.name = "randint",
     .args = "int low, int high, shape size, *, " OPTIONS,
     .run = randint,
     .doc = "Whole numbers from low to high, both included, in int64 unless told otherwise.",
     .example = "ty.randint(1, 6, { 8 })"},
    {.name = "randperm",
     .args = "int n, *, " OPTIONS,
     .run = randperm,
     .returns = "tensor positions",
     .doc = "The n first positions in random order.",
     .example = "ty.randperm(5)"},
    {.name = "rand_like",
     .args = "tensor x, *, " OPTIONS,
     .run = rand_like,
     .doc = "As rand, with x's shape, dtype and device.",
     .example = "ty.rand_like(ty.tensor({ 3, 1, 2 }))"},
    {.name = "randn_like",
     .args = "tensor x, *, " OPTIONS,
     .run = randn_like,
     .doc = "As randn, with x's shape, dtype and device.",
     .example = "ty.randn_like(ty.tensor({ 3, 1, 2 }))"},
    {.name = "randint_like",
     .args = "tensor x, int low, int high, *, " OPTIONS,
     .run = randint_like,
     .doc = "As randint, with x's shape, dtype and device.",
     .example = "ty.randint_like(ty.tensor({ 3, 1 }):long(), 1, 6)"},
    {.name = "normal",
     .args = "real mean, real std, shape size, *, " OPTIONS,
     .run = normal_shaped,
     .doc = "Draws from one normal distribution.",
     .example = "ty.normal(10, 2, { 3 })"},
    {.name = "normal",
     .args = "operand mean, operand std=1" BY_GENERATOR,
     .flags = TY_NO_METHOD,
     .run = normal,
     .doc = "One normal draw for each mean and standard deviation. No gradient passes."},
    {.name = "bernoulli",
     .args = "tensor x" BY_GENERATOR,
     .run = bernoulli,
     .doc = "1 with each element's probability, else 0.",
     .example = "ty.full({ 8 }, 0.25):bernoulli()"},
    {.name = "multinomial",
     .args = "tensor x, int num_samples, bool replacement=false" BY_GENERATOR,
     .run = multinomial,
     .returns = "tensor positions",
     .doc = "Draws positions along the last dimension in proportion to the weights there.",
     .example = "ty.tensor({ 1, 10, 3 }):multinomial(2)"},
    {.name = "uniform_",
     .args = "tensor x, real from=0, real to=1" BY_GENERATOR,
     .run = uniform_in_place,
     .doc = "Fills x with uniform draws.",
     .example = "ty.empty(3):uniform_(-1, 1)"},
    {.name = "normal_",
     .args = "tensor x, real mean=0, real std=1" BY_GENERATOR,
     .run = normal_in_place,
     .doc = "Fills x with normal draws.",
     .example = "ty.empty(3):normal_(0, 0.02)"},
    {.name = "bernoulli_",
     .args = "tensor x, operand p=0.5" BY_GENERATOR,
     .run = bernoulli_in_place,
     .doc = "Fills x with 1 at probability p, else 0.",
     .example = "ty.empty(8):bernoulli_(0.25)"},
    {.name = "random_",
     .args = "tensor x, int low, int high" BY_GENERATOR,
     .run = random_in_place,
     .doc = "Fills x with whole numbers from low to high, both included.",
     .example = "ty.empty(3):random_(1, 6)"},
    {.name = "exponential_",
     .args = "tensor x, real lambd=1" BY_GENERATOR,
     .run = exponential_in_place,
     .doc = "Fills x with exponential draws of rate lambd.",
     .example = "ty.empty(3):exponential_()"},
    {"cauchy_", "tensor x, real median=0, real sigma=1" BY_GENERATOR,
     "Fills x with draws from Cauchy's distribution.", .run = cauchy_in_place,
     .example = "ty.empty(3):cauchy_()"},
    {"log_normal_", "tensor x, real mean=1, real std=2" BY_GENERATOR,
     "Fills x with the exponentials of normal draws.", .run = log_normal_in_place,
     .example = "ty.empty(3):log_normal_(0, 1)"},
    {"geometric_", "tensor x, real p" BY_GENERATOR,
     "Fills x with the numbers of trials up to a first success of probability p.", .run = geometric_in_place,
     .example = "ty.empty(3):geometric_(0.25)"},
    {0},
};
