/* What ty.distributions needs of the core: draws by rejection, and a check that does not wait for the device.
 */
#include "ops/geometry.h"

#define SEED "seed = real(bit_and(random_bits(state, place), 9007199254740991));"

/* One draw for each element of the broadcast parameters. The arithmetic is in float64, which holds a whole
 * seed. */
static ty_tensor *draw(ty_formula *formula, ty_tensor *a, ty_tensor *b, const char *rule, ty_dtype dtype,
                       ty_generator *generator)
{
    ty_shape shape = ty_common_shape((ty_tensor *[]){a, b}, 2);
    ty_draws draws = ty_draw(generator, a->device, shape.size, shape.rank);
    ty_evaluation evaluation = {TY_INPUTS(draws.state, draws.position, a, b, ty_assertion(rule)), TY_FLOAT64,
                                .output_dtype = {dtype}};
    return ty_evaluate(formula, &evaluation, NULL);
}

static ty_tensor *poisson(const ty_value *arg)
{
    static ty_formula formula = {"poisson", "#state #place rate unused #rule", "y",
                                 SEED
                                 "y = poisson_draw(rate, seed) * check(assertion, !(rate < 0), rule, 0)"};
    ty_tensor *rate = ty_detach(arg[0].tensor);
    ty_require_float(rate, "x");
    return draw(&formula, rate, rate, "a rate is negative", rate->dtype, arg[1].generator);
}

static ty_tensor *binomial(const ty_value *arg)
{
    static ty_formula formula = {
        "binomial", "#state #place n p #rule", "y",
        SEED "y = binomial_draw(n, p, seed) * check(assertion, !(n < 0 || n > floor(n)), rule, 0) *"
             "check(probability, !(p < 0 || p > 1), 0, 0)"};
    ty_require_float(arg[1].tensor, "prob");
    return draw(&formula, ty_detach(arg[0].tensor), ty_detach(arg[1].tensor),
                "a count is negative or not whole", ty_promote_values(arg, 2), arg[2].generator);
}

/* The gradient moves a draw so that it keeps its quantile. Near 0, the share below x is x^a / gamma(a + 1).
 */
static ty_tensor *log_gamma_draw(const ty_value *arg)
{
    static ty_formula formula = {
        "gamma", "#state #place a unused #rule", "y",
        SEED "y = log_gamma_draw(a, seed) * check(assertion, !(a < 0), rule, 0)",
        "x = exp(max(y, -40)); d_a = g * where(y < -40, (polygamma(a + 1, 0) - y) / a,"
        "-igamma_by_shape(a, x) / (x * gamma_density(a, x)))"};
    ty_require_float(arg[0].tensor, "x");
    return draw(&formula, arg[0].tensor, ty_detach(arg[0].tensor), "a concentration is negative", TY_FLOAT64,
                arg[1].generator);
}

static ty_tensor *check_range(const ty_value *arg)
{
    static ty_formula formula = {
        "check_range", "x low high #whole #rule", "y",
        "y = check(assertion, !(x < low || x > high || (whole && x > floor(x))), rule, 0)"};
    ty_value inputs[] = {arg[0], arg[1], arg[2], arg[3], TY_VALUE(ty_assertion(arg[4].text))};
    ty_dtype dtype = ty_promote_values(arg, 3);
    return ty_evaluate(
        &formula,
        &(ty_evaluation){inputs, 5, ty_is_float(dtype) ? dtype : TY_FLOAT32, .output_dtype = {TY_BOOL}},
        NULL);
}

#define BY_GENERATOR ", *, generator generator=none"

const ty_operator ty_distributions_operators[] = {
    {"poisson", "tensor x" BY_GENERATOR, "A draw from Poisson's distribution for each rate.",
     .example = "ty.poisson(ty.tensor({ 0.5, 4, 100 }))", .run = poisson},
    {"binomial", "tensor count, tensor prob" BY_GENERATOR,
     "How many of `count` trials succeed, each with probability `prob`.",
     .example = "ty.binomial(ty.tensor({ 10, 1000 }), ty.tensor(0.3))", .flags = TY_NO_METHOD,
     .run = binomial},
    {"log_gamma_draw", "tensor x" BY_GENERATOR,
     "The float64 logarithm of a gamma draw for each shape, with its gradient.", .flags = TY_INTERNAL,
     .run = log_gamma_draw},
    {"check_range", "operand x, operand low, operand high, bool whole, text message",
     "Fails with the message where x is outside low..high, or is not `whole`. NaN passes.",
     .flags = TY_INTERNAL, .run = check_range},
    {0},
};
