#include "ops/layers/blend.h"

#include "ops/geometry.h"

#include <string.h>

/* Part of a table, in a loop of `rank` dimensions: its positions lie along `dim`, its taps along `tap_dim`.
 */
static ty_tensor *along(const ty_tensor *column, int dim, int tap_dim, int rank)
{
    ty_view view = column->view;
    view.rank = rank;
    for (int d = 0; d < rank; d++) {
        view.size[d] = d == dim ? column->size[0] : d == tap_dim ? column->size[1] : 1;
        view.stride[d] = d == dim ? column->stride[0] : d == tap_dim ? column->stride[1] : 0;
    }
    return ty_from_view(&view);
}

/* x as [batch, dim, width] in the order of its memory, or an absent operand if it has gaps. */
static ty_operand around(const ty_tensor *x, int dim)
{
    ty_operand operand = ty_operand_of(x);
    int64_t length = x->size[dim], width = x->stride[dim];
    if (length == 1 || !ty_is_dense(&x->view))
        return ty_operand_of(NULL);
    operand.view = (ty_view){x->storage,
                             x->offset,
                             x->dtype,
                             .rank = 3,
                             .size = {ty_numel(x) / length / width, length, width},
                             .stride = {length * width, width, 1}};
    return operand;
}

static bool try_kernel(const ty_tensor *x, int dim, ty_blend_table t, const ty_tensor *y)
{
    ty_operand operand[] = {around(x, dim), ty_operand_of(t.source), ty_operand_of(t.weight), around(y, dim)};
    ty_task task = {TY_KERNEL_BLEND, x->device, "resample", 3, 1, operand};
    if (t.weight->dtype != x->dtype || x->dtype != ty_math_dtype(x->dtype) || !operand[TY_BLEND_X].kind ||
        !operand[TY_BLEND_Y].kind || x->stride[dim] != y->stride[dim] ||
        memcmp(t.source->stride, t.weight->stride, 2 * sizeof(int64_t)) != 0 || !ty_supports(&task))
        return false;
    ty_run(&task);
    return true;
}

#define TAP(i) "where(w" #i " != 0, w" #i " * at(x, s" #i " * step), 0)"

/* The usual numbers of taps are written out, since so short a reduction is mostly overhead. */
static bool try_written_out(const ty_tensor *x, int dim, ty_blend_table t, ty_tensor *y)
{
    static ty_formula two = {"resample", "x #step #s0 w0 #s1 w1", "y", "y = " TAP(0) " + " TAP(1)};
    static ty_formula four = {"resample", "x #step #s0 w0 #s1 w1 #s2 w2 #s3 w3", "y",
                              "y = " TAP(0) " + " TAP(1) " + " TAP(2) " + " TAP(3)};
    int taps = (int)TY_MIN(t.source->size[1], 5);
    if (taps != 2 && taps != 4)
        return false;
    ty_value inputs[10] = {TY_VALUE(ty_first_along(x, 1U << dim)), TY_VALUE(x->stride[dim])};
    for (int i = 0; i < 2 * taps; i++)
        inputs[2 + i] =
            TY_VALUE(along(TY_OP("narrow", i % 2 ? t.weight : t.source, 1, i / 2, 1), dim, -1, x->rank));
    ty_evaluate(taps == 2 ? &two : &four, &(ty_evaluation){inputs, 2 + 2 * taps, x->dtype, .into = {y}},
                NULL);
    return true;
}

ty_tensor *ty_blend_along(ty_tensor *x, int dim, ty_blend_table t)
{
    static ty_formula blend = {.name = "resample",
                               .inputs = "x #source #step weight",
                               .outputs = "y'",
                               .body = "y = sum(where(weight != 0, weight * at(x, source * step), 0))"};
    if (ty_failure())
        return x;
    ty_view first = x->view, result = x->view;
    result.size[dim] = t.source->size[0];
    ty_tensor *y = ty_empty_ordered(x->device, x->dtype, result.size, x->rank, x->stride);
    if (ty_failure() || ty_numel(y) == 0 || try_kernel(x, dim, t, y) || try_written_out(x, dim, t, y))
        return y;
    first.size[dim] = 1;
    result = y->view;
    int rank = x->rank + 1;
    first.rank = result.rank = rank;
    first.size[x->rank] = result.size[x->rank] = 1;
    first.stride[x->rank] = result.stride[x->rank] = 0;
    const ty_value *inputs = TY_VALUES(ty_from_view(&first), along(t.source, dim, x->rank, rank),
                                       x->stride[dim], along(t.weight, dim, x->rank, rank));
    ty_evaluate(&blend,
                &(ty_evaluation){inputs, 4, .dtype = x->dtype, .reduced = 1U << x->rank,
                                 .into = {ty_from_view(&result)}},
                NULL);
    return y;
}
