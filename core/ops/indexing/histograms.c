/* Counting values in bins. */
#include "ops/geometry.h"
#include "ops/indexing/indirect.h"

#include <math.h>

#define MOST_TALLIES 64

/* The two ends, as tensors without dimensions in x's arithmetic. */
typedef struct {
    ty_tensor *low, *high;
} interval;

/* Equal ends are moved apart by `slack`. Without ends, those of the finite elements are taken. */
static interval interval_of(ty_tensor *x, const double *ends, double slack)
{
#define WIDENED "low = a - (a == b) * slack; high = b + (a == b) * slack"
    static ty_formula given = {"histogram_range", "a b slack", "low high", WIDENED};
    static ty_formula measured = {
        "histogram_range", "x slack", "low' high'",
        "least = amin(where(isfinite(x), x, inf)); most = amax(where(isfinite(x), x, -inf));"
        "a = where(least > most, 0, least); b = where(least > most, 1, most);" WIDENED};
    ty_dtype dtype = ty_is_float(x->dtype) ? ty_math_dtype(x->dtype) : TY_FLOAT64;
    ty_tensor *found[2] = {ty_placeholder(), ty_placeholder()};
    if (ends && !(ends[0] <= ends[1] && isfinite(ends[1] - ends[0])))
        ty_note_failure(TY_ERR_ARGUMENT, "the range must be finite and ascend, got %g and %g", ends[0],
                        ends[1]);
    else if (ends)
        ty_evaluate(&given,
                    &(ty_evaluation){TY_INPUTS(ends[0], ends[1], slack), dtype,
                                     .like = ty_empty(x->device, dtype, NULL, 0)},
                    found);
    else
        ty_evaluate(&measured, &(ty_evaluation){TY_INPUTS(x, slack), dtype, 1U}, found);
    return (interval){found[0], found[1]};
}

/* NULL if the backend cannot count so many bins. */
static ty_tensor *count_in_kernel(ty_tensor *bin, int64_t bins)
{
    int64_t parts = TY_MAX(TY_MIN(ty_numel(bin) / 8 / TY_MAX(1024, bins), 256), 1);
    ty_tensor *tallies = ty_empty(bin->device, TY_INT64, (int64_t[]){parts, bins}, 2);
    ty_task task = {TY_KERNEL_TALLY,
                    bin->device,
                    "histogram",
                    1,
                    1,
                    (ty_operand[]){ty_operand_of(bin), ty_operand_of(tallies)}};
    if (bin->dtype != TY_INT32 || ty_numel(bin) == 0 || !ty_supports(&task))
        return NULL;
    ty_run(&task);
    return TY_OP("sum", tallies, 0);
}

/* Otherwise neighbouring elements use different tallies, because a GPU's additions to one place wait for each
 * other. */
ty_tensor *ty_tally(ty_tensor *bin, int64_t bins, ty_tensor *weights)
{
    static ty_formula formula = {
        "histogram", "weight #bin #bins #place #mask", "y",
        "inside = bin >= 0 && bin < bins;"
        "put_add(y, bit_and(place, mask) * bins + where(inside, bin, 0), where(inside, weight, 0))"};
    ty_tensor *counts = weights ? NULL : count_in_kernel(bin, bins);
    if (counts)
        return counts;
    int64_t tallies = 1, length = ty_numel(bin);
    while (tallies < MOST_TALLIES && tallies <= length / 16 / bins)
        tallies *= 2;
    ty_dtype dtype = weights ? TY_FLOAT64 : TY_INT64;
    ty_tensor *sums = ty_full(bin->device, dtype, (int64_t[]){tallies, bins}, 2, TY_VALUE(0));
    ty_evaluation evaluation = {TY_INPUTS(weights ? TY_VALUE(weights) : TY_VALUE(1), bin, bins,
                                          ty_positions_along(0, length, 0, 1), tallies - 1),
                                dtype, .into = {TY_OP("narrow", ty_flat(sums), 0, 0, 1)}};
    ty_evaluate(&formula, &evaluation, NULL);
    return TY_OP("sum", sums, 0);
}

static ty_status check_bins(int64_t bins)
{
    if (bins >= 1 && bins <= INT32_MAX)
        return TY_OK;
    return ty_fail(TY_ERR_ARGUMENT, "needs from 1 to %d bins, got %lld", INT32_MAX, (long long)bins);
}

static ty_tensor *histc(const ty_value *arg)
{
    static ty_formula bin_of = {
        "histc", "x low high #bins", "y",
        "y = where(x >= low && x <= high, min(int((x - low) * bins / (high - low)), bins - 1), -1)"};
    ty_tensor *x = ty_flat(ty_detach(arg[0].tensor));
    if (check_bins(arg[1].integer))
        return ty_placeholder();
    interval range =
        interval_of(x, arg[2].real == arg[3].real ? NULL : (double[]){arg[2].real, arg[3].real}, 1);
    ty_evaluation evaluation = {TY_INPUTS(x, range.low, range.high, arg[1]), range.low->dtype,
                                .output_dtype = {TY_INT32}};
    ty_tensor *counts = ty_tally(ty_evaluate(&bin_of, &evaluation, NULL), arg[1].integer, NULL);
    return ty_is_float(x->dtype) ? ty_cast(counts, x->dtype) : counts;
}

/* `option` is weight and density. */
static ty_value between_edges(ty_tensor *given, ty_tensor *edges, const ty_value *option)
{
    static ty_formula bin_of = {"histogram", "x top #after #bins #origin", "y",
                                "y = where(x == top, bins - 1, after - origin - 1)"};
    static ty_formula density = {"histogram_density", "x width", "y", "y = x / sum(x) / width"};
    ty_tensor *x = ty_flat(ty_detach(given)), *weights = option[0].tensor;
    int64_t bins = ty_numel(edges) - 1;
    if (ty_require_float(x, "x") || ty_require_rank(edges, 1, "bins") || check_bins(bins))
        return TY_DEFAULT;
    if (weights && !ty_same_shape(&given->view, &weights->view))
        return TY_VALUE(ty_refuse(TY_ERR_SHAPE, "weight %s must have the shape of x %s",
                                  ty_describe(weights).text, ty_describe(given).text));
    ty_evaluation evaluation = {
        TY_INPUTS(x, TY_OP("select", edges, 0, -1), TY_OP("searchsorted", edges, x, true), bins, ty_origin()),
        ty_promote(x->dtype, edges->dtype), .output_dtype = {TY_INT32}};
    ty_tensor *y =
        ty_tally(ty_evaluate(&bin_of, &evaluation, NULL), bins, weights ? ty_flat(ty_detach(weights)) : NULL);
    if (option[1].integer)
        y = ty_evaluate(&density, &(ty_evaluation){TY_INPUTS(y, TY_OP("diff", edges)), x->dtype, 1U}, NULL);
    return TY_RESULTS(ty_cast(y, x->dtype), edges);
}

static ty_value histogram_by_edges(const ty_value *arg)
{
    return between_edges(arg[0].tensor, TY_OP("clone", ty_detach(arg[1].tensor)), arg + 2);
}

static ty_value histogram(const ty_value *arg)
{
    static ty_formula spaced = {
        "histogram_edges", "low high #i #bins", "y",
        "step = (high - low) / bins; y = where(2 * i < bins, low + i * step, high - (bins - i) * step)"};
    ty_tensor *x = arg[0].tensor;
    int64_t bins = arg[1].integer;
    if (arg[2].kind && arg[2].count != 2)
        return TY_VALUE(ty_refuse(TY_ERR_ARGUMENT, "range must be two numbers, got %d", arg[2].count));
    if (ty_require_float(x, "x") || check_bins(bins))
        return TY_DEFAULT;
    interval range = interval_of(ty_flat(ty_detach(x)), arg[2].kind ? arg[2].reals : NULL, 0.5);
    ty_evaluation edges = {TY_INPUTS(range.low, range.high, ty_positions_along(0, bins + 1, 0, 1), bins),
                           x->dtype};
    return between_edges(x, ty_evaluate(&spaced, &edges, NULL), arg + 3);
}

#define OPTIONS "tensor weight=none, bool density=false"
#define RESULTS .returns = "tensor hist, tensor bin_edges"

const ty_operator ty_histograms_operators[] = {
    {"histc", "tensor x, int bins=100, real min=0, real max=0",
     "How many elements lie in each of equal bins from min to max. If those two are equal, the bins span the "
     "finite "
     "elements.",
     .run = histc, .example = "ty.randn(1000):histc(8, -4, 4)"},
    {"histogram", "tensor x, int bins=100, *, reals range=none, " OPTIONS,
     "The counts, or sums of weights, in equal bins, and the bins' edges. With `density` the area is 1.",
     RESULTS, .run_many = histogram, .example = "ty.randn(1000):histogram(8, { range = { -4, 4 } })"},
    {"histogram", "tensor x, tensor bins, *, " OPTIONS,
     "The same between ascending edges. Only the last bin includes its upper edge.", RESULTS,
     .run_many = histogram_by_edges},
    {0},
};
