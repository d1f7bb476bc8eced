/* Matmuls over groups whose sizes only the device knows, as in a mixture of experts. */
#include "ops/geometry.h"
#include "ops/math/matmul.h"
#include "ops/math/quantized.h"

enum { A, B, ENDS };

static ty_tensor *transposed(ty_tensor *x)
{
    return ty_transpose(x, -2, -1);
}

static ty_tensor *grouped_matmul(const ty_value *arg)
{
    ty_tensor *a = arg[A].tensor, *b = arg[B].tensor, *ends = arg[ENDS].tensor;
    bool splits_sums = b->rank == 2;
    int64_t size[] = {ends->size[0], a->size[0], ty_size(b, -1)};
    if (a->size[1] == 0 || size[0] == 0)
        return ty_full(a->device, a->dtype, size + !splits_sums, 2 + splits_sums, ty_integer_value(0));
    ty_tensor *y = ty_empty(a->device, a->dtype, size + !splits_sums, 2 + splits_sums);
    ty_operand operand[] = {ty_matrix_operand(a), ty_matrix_operand(b), ty_operand_of(ends),
                            ty_dense_matrix_operand(y)};
    ty_task task = {TY_KERNEL_GROUPED_MATMUL, a->device, "grouped_mm", TY_GROUPED_OUT, 1, operand};
    task.as.grouped.splits_sums = splits_sums;
    task.as.grouped.tf32 = ty_settings.tf32 && a->dtype == TY_FLOAT32;
    if (ty_is_half(a->dtype) && !ty_failure() && !ty_supports(&task))
        return ty_cast(TY_OP("grouped_matmul", ty_cast(a, TY_FLOAT32), ty_cast(b, TY_FLOAT32), ends),
                       a->dtype);
    ty_run(&task);
    return y;
}

/* The same for groups of b's columns, each of which meets its own matrix of a. */
static ty_tensor *by_columns(ty_tensor *a, ty_tensor *b, ty_tensor *ends)
{
    return transposed(TY_OP("grouped_matmul", transposed(b), transposed(a), ends));
}

static void grouped_matmul_backward(const ty_backward *step)
{
    ty_tensor *a = step->arg[A].tensor, *b = step->arg[B].tensor, *ends = step->arg[ENDS].tensor;
    ty_tensor *g = step->grad[0];
    if (step->needs[A])
        step->d[A] = b->rank == 2 ? by_columns(g, transposed(b), ends)
                                  : TY_OP("grouped_matmul", g, transposed(b), ends);
    /* The weights' gradient lies in memory as they do, and so needs no copy. */
    if (step->needs[B] && b->rank == 3 && ty_is_column_major(b))
        step->d[B] = transposed(TY_OP("grouped_matmul", transposed(g), a, ends));
    else if (step->needs[B])
        step->d[B] = TY_OP("grouped_matmul", transposed(a), g, ends);
}

static ty_status check_ends(const ty_tensor *offs, const ty_tensor *stack)
{
    if (!offs)
        return ty_fail(TY_ERR_ARGUMENT,
                       "needs offs, the end of each group, as in { offs = sizes:cumsum(1) }");
    TY_TRY(ty_require_integer(offs, "offs"));
    TY_TRY(ty_require_rank(offs, 1, "offs"));
    if (stack->rank == 3 && stack->size[0] != offs->size[0])
        return ty_fail(TY_ERR_SHAPE, "offs %s must have an end for each of the %lld matrices of %s",
                       ty_describe(offs).text, (long long)stack->size[0], ty_describe(stack).text);
    return TY_OK;
}

static ty_status check_groups(const ty_tensor *a, const ty_tensor *b, const ty_tensor *offs)
{
    if (a->rank < 2 || a->rank > 3 || b->rank < 2 || b->rank > 3)
        return ty_fail(TY_ERR_SHAPE, "mat_a and mat_b must have 2 or 3 dimensions, got %s and %s",
                       ty_describe(a).text, ty_describe(b).text);
    TY_TRY(ty_require_float(a, "mat_a"));
    TY_TRY(ty_check_factors(a, b, ty_size(b, -2)));
    if (a->rank == 3 && b->rank == 3)
        return offs ? ty_fail(TY_ERR_ARGUMENT, "offs divides a factor of 2 dimensions, but both have 3")
                    : TY_OK;
    return check_ends(offs, a->rank == 3 ? a : b);
}

static ty_tensor *grouped_mm(const ty_value *arg)
{
    ty_tensor *a = arg[A].tensor, *b = arg[B].tensor, *offs = arg[ENDS].tensor;
    if (check_groups(a, b, offs))
        return ty_placeholder();
    if (!offs)
        return TY_OP("bmm", a, b);
    ty_tensor *ends = ty_contiguous(ty_cast(offs, TY_INT64));
    return a->rank == 3 ? by_columns(a, b, ends) : TY_OP("grouped_matmul", a, b, ends);
}

static ty_tensor *grouped_linear(const ty_value *arg)
{
    ty_tensor *x = arg[A].tensor, *weight = arg[B].tensor;
    if (ty_require_unquantized(x->dtype) || ty_require_float(x, "input") || ty_require_rank(x, 2, "input") ||
        ty_require_rank(weight, 3, "weight") || check_ends(arg[ENDS].tensor, weight))
        return ty_placeholder();
    if (x->size[1] != weight->size[2])
        return ty_refuse(TY_ERR_SHAPE, "input %s has %lld features, expected %lld", ty_describe(x).text,
                         (long long)x->size[1], (long long)weight->size[2]);
    ty_tensor *ends = ty_contiguous(ty_cast(arg[ENDS].tensor, TY_INT64));
    if (ty_is_quantized(weight->dtype))
        return ty_quantized_grouped_linear(x, weight, ends);
    ty_require_same_dtype(x, "input", weight, "weight");
    return TY_OP("grouped_matmul", x, transposed(weight), ends);
}

const ty_operator ty_grouped_matmul_operators[] = {
    {"grouped_matmul", "tensor a, tensor b, tensor ends",
     "grouped_mm of a checked matrix a, with dense int64 ends.", .flags = TY_INTERNAL, .run = grouped_matmul,
     .backward = grouped_matmul_backward, .saves = "a b ends"},
    {"grouped_mm", "tensor mat_a, tensor mat_b, *, tensor offs=none",
     "Multiplies each group of the rows of mat_a [m, k] by its own matrix of mat_b [groups, k, n]. Group i "
     "ends "
     "with row offs[i], so `offs` holds the running sums of the groups' sizes. It stays on the device; "
     "groups "
     "may be empty, and rows after the last give zeros. If mat_a is the stack, `offs` divides the columns of "
     "mat_b. If neither is, it divides k, and the result is [groups, m, n].",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_LOW, .run = grouped_mm,
     .example = "F.grouped_mm(ty.randn(5, 4), ty.randn(3, 4, 2), { offs = ty.tensor({ 2, 2, 5 }):long() })"},
    {"grouped_linear", "tensor x, tensor weight, *, tensor offs=none",
     "`linear` for groups of the rows of x [m, k], each with its own matrix of weight [groups, n, k], which "
     "may "
     "be quantised. `offs` is as for `grouped_mm`.",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_LOW | TY_TAKES_QUANTIZED, .run = grouped_linear,
     .example =
         "F.grouped_linear(ty.randn(5, 4), ty.randn(3, 2, 4), { offs = ty.tensor({ 2, 2, 5 }):long() })"},
    {0},
};
