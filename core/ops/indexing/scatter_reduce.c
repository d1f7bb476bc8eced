/* Scatters that reduce the values which meet at one position. */
#include "ops/geometry.h"
#include "ops/indexing/indirect.h"

#include <math.h>

enum { SUM, PRODUCT, MEAN, LARGEST, SMALLEST };

static ty_tensor *added(ty_tensor *x, const ty_value *arg, ty_tensor *source)
{
    return TY_OP("scattered", x, arg[1], arg[2], source, true);
}

static ty_tensor *scatter_combined(const ty_value *arg)
{
    return ty_scattered_copy(arg[0].tensor, (ty_scattering){(int)arg[1].integer, arg[2].tensor, arg[3],
                                                            TY_MULTIPLY + (ty_combining)arg[4].integer});
}

/* As for `prod`: zeros are set aside, and their sum, which is 0, carries the second derivative. */
static void product_backward(const ty_backward *b)
{
    static ty_formula parts = {"scatter_prod_parts", "x", "safe zero own",
                               "zero = x == 0; safe = where(zero, 1, x); own = where(zero, x, 0)"};
    static ty_formula gradient = {
        "scatter_prod_gradient", "x scaled zeros zero_sum", "y",
        "zero = x == 0; others = zeros - zero; lone = zero_sum - where(zero, x, 0);"
        "y = scaled / where(zero, 1, x) * where(others == 0, 1, where(others == 1, lone, 0))"};
    const ty_value *arg = b->arg;
    ty_dtype dtype = ty_math_dtype(b->grad[0]->dtype);
    ty_tensor *own[3], *sent[3], *totals[3];
    ty_evaluate(&parts, &(ty_evaluation){arg, 1, dtype}, own);
    ty_evaluate(&parts, &(ty_evaluation){arg + 3, 1, dtype}, sent);
    totals[0] = TY_OP("mul", TY_OP("scatter_combined", own[0], arg[1], arg[2], sent[0], "prod"), b->grad[0]);
    totals[1] = added(own[1], arg, sent[1]), totals[2] = added(own[2], arg, sent[2]);
    if (b->needs[0])
        b->d[0] = ty_evaluate(
            &gradient, &(ty_evaluation){TY_INPUTS(arg[0], totals[0], totals[1], totals[2]), dtype}, NULL);
    if (!b->needs[3])
        return;
    for (int i = 0; i < 3; i++)
        totals[i] = TY_OP("gather", totals[i], arg[1], arg[2]);
    b->d[3] = ty_evaluate(&gradient,
                          &(ty_evaluation){TY_INPUTS(arg[3], totals[0], totals[1], totals[2]), dtype}, NULL);
}

static void extreme_backward(const ty_backward *b)
{
    static ty_formula ties = {"scatter_ties", "x top", "y", "y = x == top || x != x"};
    const ty_value *arg = b->arg;
    ty_dtype dtype = ty_math_dtype(b->grad[0]->dtype);
    ty_tensor *top = ty_detach(b->result[0]), *source = ty_detach(arg[3].tensor);
    ty_tensor *own =
        ty_evaluate(&ties, &(ty_evaluation){TY_INPUTS(ty_detach(arg[0].tensor), top), dtype}, NULL);
    ty_tensor *sent = ty_evaluate(
        &ties, &(ty_evaluation){TY_INPUTS(source, TY_OP("gather", top, arg[1], arg[2])), dtype}, NULL);
    ty_tensor *share = TY_OP("div", b->grad[0], added(own, arg, sent));
    if (b->needs[0])
        b->d[0] = TY_OP("mul", share, own);
    if (b->needs[3])
        b->d[3] = TY_OP("mul", TY_OP("gather", share, arg[1], arg[2]), sent);
}

static void scatter_combined_backward(const ty_backward *b)
{
    (b->arg[4].integer == 0 ? product_backward : extreme_backward)(b);
}

static ty_value identity_of(int how, ty_dtype dtype)
{
    if (how < LARGEST)
        return ty_integer_value(how == PRODUCT);
    if (ty_is_float(dtype))
        return ty_real_value(how == LARGEST ? -INFINITY : INFINITY);
    return ty_integer_value(how == LARGEST ? INT64_MIN : INT64_MAX);
}

/* `arg` is x and dim, and from its fifth on the reduction and include_self. */
static ty_tensor *reduce_at(const ty_value *arg, ty_tensor *index, ty_tensor *source)
{
    ty_tensor *x = arg[0].tensor;
    int how = (int)arg[4].integer;
    bool includes_self = arg[5].integer;
    if (ty_failure() || (how == MEAN && x->dtype == TY_BOOL))
        return ty_failure() ? x : ty_refuse(TY_ERR_DTYPE, "bool tensors have no mean; convert with :float()");
    ty_tensor *y = ty_cast(x, ty_math_dtype(x->dtype));
    if (!includes_self)
        y = TY_OP("scattered", y, arg[1], index, identity_of(how, y->dtype), false);
    if (how != SUM && how != MEAN)
        return ty_cast(TY_OP("scatter_combined", y, arg[1], index, source, how == PRODUCT ? 0 : how - MEAN),
                       x->dtype);
    y = TY_OP("scattered", y, arg[1], index, source, true);
    if (how == SUM || ty_failure())
        return ty_cast(y, x->dtype);
    /* Where the index repeats along a dimension that it covers, so do the counts. */
    ty_shape shape = ty_shape_of(x);
    for (int d = 0; d < x->rank; d++)
        if (d != arg[1].integer && index->size[d] == x->size[d] && x->size[d] > 1 && index->stride[d] == 0)
            index = TY_OP("narrow", index, d, 0, shape.size[d] = 1);
    ty_tensor *counts = ty_full(x->device, TY_INT64, shape.size, shape.rank, ty_integer_value(includes_self));
    counts = TY_OP("clamp_min", TY_OP("scatter_add_", counts, arg[1], index, 1), 1);
    return ty_cast(TY_OP(ty_is_float(x->dtype) ? "div" : "floor_divide", y, counts), x->dtype);
}

static ty_tensor *scatter_reduce(const ty_value *arg)
{
    return reduce_at(arg, arg[2].tensor, ty_covered_source(arg[0].tensor, arg[2].tensor, arg[3]).tensor);
}

static ty_tensor *index_reduce(const ty_value *arg)
{
    ty_check_slices(arg);
    return reduce_at(arg, ty_index_along(arg[0].tensor, (int)arg[1].integer, arg[2].tensor), arg[3].tensor);
}

#define PLACES "tensor x, dim dim, tensor index, "
#define HOW ", sum|prod|mean|amax|amin reduce, *, bool include_self=true"

const ty_operator ty_scatter_reduce_operators[] = {
    {"scatter_reduce", PLACES "tensor src" HOW,
     "As scatter_add, with a choice of reduction. Without `include_self`, x counts only where nothing is "
     "sent.",
     .flags = TY_AUTOCAST_WIDEST | TY_IN_PLACE_TOO, .run = scatter_reduce,
     .example =
         "ty.zeros(2):scatter_reduce(1, ty.tensor({ 2, 1, 2 }):long(), ty.tensor({ 5, 6, 7 }), \"amax\")"},
    {"index_reduce", PLACES "tensor source" HOW, "As index_add, with the reductions of scatter_reduce.",
     .flags = TY_AUTOCAST_WIDEST | TY_IN_PLACE_TOO, .run = index_reduce,
     .example = "ty.zeros(2, 4):index_reduce(1, ty.tensor({ 2, 1, 2 }):long(), ty.rand(3, 4), \"amax\")"},
    {"scatter_combined", PLACES "tensor src, prod|amax|amin how",
     "A copy of x with src, which has index's shape, combined into those positions.", .flags = TY_INTERNAL,
     .run = scatter_combined, .backward = scatter_combined_backward, .saves = "x index src result"},
    {0},
};
