/* Distances between tensors, and bounds on lengths. */
#include "backend/host.h"
#include "ops/geometry.h"

#include <float.h>
#include <math.h>

static ty_tensor *dist(const ty_value *arg)
{
    return TY_OP("norm", TY_OP("sub", arg[0], arg[1]), arg[2]);
}

static ty_tensor *pairwise_distance(const ty_value *arg)
{
    static ty_formula gap = {"pairwise_distance", "a b eps", "y", "y = a - b + eps"};
    ty_dtype dtype = ty_promote_values(TY_VALUES(arg[0], arg[1], 0.5), 3);
    ty_tensor *gaps =
        ty_evaluate(&gap, &(ty_evaluation){TY_INPUTS(arg[0], arg[1], arg[3]), ty_math_dtype(dtype)}, NULL);
    return ty_cast(TY_OP("norm", gaps, arg[2], -1, arg[4]), ty_part_dtype(dtype));
}

/* Some rows of x, from `first` on, and their products with all from there. */
typedef struct {
    const double *x, *squares, *products;
    float *y;
    int64_t count, width, first;
} band;

static float distance_by_gaps(const double *a, const double *b, int64_t width)
{
    double sum = 0;
    for (int64_t k = 0; k < width; k++)
        sum += (a[k] - b[k]) * (a[k] - b[k]);
    return (float)sqrt(sum);
}

/* As in cdist, pairs that lie so close that cancellation would cost float32 a digit are measured again. */
static void measure_band(void *context, int64_t first, int64_t end, int worker)
{
    const band *b = context;
    (void)worker;
    for (int64_t row = first; row < end; row++) {
        int64_t i = b->first + row, later = b->count - i - 1;
        const double *product = b->products + row * (b->count - b->first + 1) + 1,
                     *square = b->squares + i + 1;
        float *y = b->y + i * b->count - i * (i + 1) / 2;
        double own = b->squares[i];
        for (int64_t j = 0; j < later; j++) {
            double both = own + square[j], gap = both - 2 * product[j];
            y[j] = __builtin_expect(gap > both * 1e-7 + FLT_MIN && gap < FLT_MAX, 1)
                       ? sqrtf((float)gap)
                       : distance_by_gaps(b->x + i * b->width, b->x + (i + 1 + j) * b->width, b->width);
        }
    }
}

/* From the float64 products of a band of rows at a time, so that few pairs are multiplied twice. */
static ty_tensor *pdist_by_bands(ty_tensor *x)
{
    enum { BAND = 64 };
    int64_t n = x->size[0];
    ty_tensor *y = ty_empty(x->device, TY_FLOAT32, (int64_t[]){n * (n - 1) / 2}, 1);
    x = ty_contiguous(ty_cast(x, TY_FLOAT64));
    ty_tensor *squares = ty_contiguous(TY_OP("sum", TY_OP("square", x), 1));
    int mark = ty_pool_mark();
    for (int64_t first = 0; first < n - 1; first += BAND, ty_pool_drain(mark)) {
        int64_t height = TY_MIN(BAND, n - first);
        ty_tensor *products = ty_contiguous(TY_OP("matmul", TY_OP("narrow", x, 0, first, height),
                                                  TY_OP("t", TY_OP("narrow", x, 0, first, n - first))));
        if (ty_failure())
            break;
        band b = {ty_view_data(&x->view),
                  ty_view_data(&squares->view),
                  ty_view_data(&products->view),
                  ty_view_data(&y->view),
                  n,
                  x->size[1],
                  first};
        ty_parallel_for(height, 2.0 * (double)(n - first), measure_band, &b);
        ty_storage_written(y->storage);
    }
    return y;
}

static ty_tensor *pdist(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (ty_require_rank(x, 2, "input") || ty_require_float(x, "input") || !(arg[1].real >= 0))
        return ty_refuse(TY_ERR_ARGUMENT, "p must be 0 or more, got %g", arg[1].real);
    if (arg[1].real == 2 && x->dtype == TY_FLOAT32 && ty_numel(x) > 0 && ty_is_eager_on_host(x) &&
        !ty_needs_grad(x) && x->size[0] <= INT32_MAX)
        return pdist_by_bands(x);
    ty_value pairs =
        TY_OP_MANY("unbind", TY_OP("triu_indices", x->size[0], x->size[0], 1, TY_INT64, x->device));
    if (arg[1].real == 2) /* which stores no differences */
        return TY_OP("index", TY_OP("cdist", x, x), pairs);
    return TY_OP("pairwise_distance", TY_OP("index_select", x, 0, ty_result(pairs, 0)),
                 TY_OP("index_select", x, 0, ty_result(pairs, 1)), arg[1], 0);
}

static ty_tensor *renorm(const ty_value *arg)
{
    static ty_formula formula = {"renorm", "x length limit", "y",
                                 "y = x * where(length > limit, limit / (max(length, limit) + 1e-7), 1)"};
    ty_tensor *x = arg[0].tensor;
    if (ty_require_float(x, "x"))
        return ty_placeholder();
    if (x->rank < 2 || !(arg[1].real > 0 && arg[3].real >= 0))
        return ty_refuse(TY_ERR_ARGUMENT,
                         "needs two dimensions, a positive p and a maxnorm of 0 or more; got %s, %g and %g",
                         ty_describe(x).text, arg[1].real, arg[3].real);
    int64_t others[TY_MAX_RANK];
    for (int d = 0; d < x->rank - 1; d++)
        others[d] = d + (d >= arg[2].integer);
    ty_tensor *wide = ty_cast(x, ty_math_dtype(x->dtype));
    ty_tensor *length = TY_OP("norm", wide, arg[1], ty_integers_value(others, x->rank - 1), true);
    return ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(wide, length, arg[3]), x->dtype}, NULL);
}

const ty_operator ty_distances_operators[] = {
    {"dist", "tensor x, tensor other, real p=2", "The p-norm of x - other.", .flags = TY_AUTOCAST_FLOAT,
     .run = dist, .example = "ty.dist(ty.ones(3), ty.zeros(3))"},
    {"pairwise_distance", "tensor x1, tensor x2, real p=2, real eps=1e-6, bool keepdim=false",
     "The p-norm of x1 - x2 + eps along the last dimension.", .flags = TY_FUNCTIONAL | TY_AUTOCAST_FLOAT,
     .run = pairwise_distance, .example = "F.pairwise_distance(ty.randn(2, 3), ty.randn(2, 3))"},
    {"pdist", "tensor input, real p=2", "The p-norm distance of each row from every later one, as a vector.",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_FLOAT, .run = pdist, .example = "F.pdist(ty.randn(4, 3))"},
    {"renorm", "tensor x, real p, dim dim, real maxnorm",
     "Scales down each slice along `dim` whose p-norm is above maxnorm.",
     .flags = TY_IN_PLACE_TOO | TY_AUTOCAST_FLOAT, .run = renorm,
     .example = "ty.randn(2, 3):renorm(2, 1, 0.5)"},
    {0},
};
