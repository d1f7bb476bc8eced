/* Widening and cropping the last dimensions of a tensor. */
#include "dispatch/private.h"
#include "ops/geometry.h"

#include <inttypes.h>

enum { CONSTANT, REFLECT, REPLICATE, CIRCULAR };

/* The amounts before and after dimension `dim`, for which the list may have none. */
typedef struct {
    int64_t before, after;
} margins;

static margins margins_of(const ty_tensor *x, ty_value amounts, int dim)
{
    int first = 2 * (x->rank - 1 - dim);
    return first < amounts.count ? (margins){amounts.integers[first], amounts.integers[first + 1]}
                                 : (margins){0};
}

static ty_status check_amounts(const ty_tensor *x, ty_value amounts)
{
    if (amounts.count % 2 || amounts.count > 2 * x->rank)
        return ty_fail(TY_ERR_ARGUMENT, "needs two amounts for each of the last dimensions of %s, got %d",
                       ty_describe(x).text, amounts.count);
    for (int d = 0; d < x->rank; d++) {
        margins m = margins_of(x, amounts, d);
        if (TY_MAX(m.before, m.after) > INT64_MAX / 4 || TY_MIN(m.before, m.after) < -x->size[d] ||
            TY_MIN(m.before, 0) + TY_MIN(m.after, 0) < -x->size[d])
            return ty_fail(TY_ERR_SHAPE, "cannot pad dimension %d of %s by %" PRId64 " and %" PRId64,
                           d + ty_origin(), ty_describe(x).text, m.before, m.after);
    }
    return TY_OK;
}

/* x without the margins whose amounts have the given sign. */
static ty_tensor *inside(ty_tensor *x, ty_value amounts, int sign)
{
    for (int d = 0; d < x->rank; d++) {
        margins m = margins_of(x, amounts, d);
        int64_t before = TY_MAX(sign * m.before, 0), after = TY_MAX(sign * m.after, 0);
        if (before || after)
            x = TY_OP("slice", x, d, before, x->size[d] - after, 1);
    }
    return x;
}

static ty_shape padded_shape(const ty_tensor *x, ty_value amounts)
{
    ty_shape shape = ty_shape_of(x);
    for (int d = 0; d < x->rank; d++)
        shape.size[d] += margins_of(x, amounts, d).before + margins_of(x, amounts, d).after;
    return shape;
}

static ty_tensor *constant_pad(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (check_amounts(x, arg[1]) || ty_check_number_fits(arg[2], x->dtype))
        return ty_placeholder();
    ty_tensor *result = ty_assign(ty_empty_as(x, padded_shape(x, arg[1])), arg[2]);
    ty_assign(inside(result, arg[1], 1), TY_VALUE(inside(x, arg[1], -1)));
    return result;
}

static void constant_pad_backward(const ty_backward *b)
{
    int64_t opposite[2 * TY_MAX_RANK];
    bool crops = false;
    for (int i = 0; i < b->arg[1].count; i++) {
        opposite[i] = -b->arg[1].integers[i];
        crops |= opposite[i] > 0;
    }
    b->d[0] = crops ? TY_OP("constant_pad", b->grad[0], ty_integers_value(opposite, b->arg[1].count), 0)
                    : inside(b->grad[0], b->arg[1], 1);
}

/* ---- Margins that repeat the inside ---- */

#define MARGINS(source, write) \
    { \
        "pad", "x #k #before #size #stride", "y", \
            "i = k - before + where(k < before, 0, size); last = size - 1; outer = (before + i) * stride;" \
            "inner = (before + " source ") * stride;" write \
    }
#define BOTH_WAYS(source) \
    { \
        MARGINS(source, "put(y, outer, at(x, inner))"), MARGINS(source, "put_add(y, inner, at(x, outer))") \
    }

/* Fills x's margins along `dim` from what lies between or, for a gradient, adds them to that. */
static void visit_margins(ty_view x, int dim, margins m, int mode, bool transposed)
{
    static ty_formula formulas[][2] = {[REFLECT] = BOTH_WAYS("last - abs(last - abs(i))"),
                                       [REPLICATE] = BOTH_WAYS("clamp(i, 0, last)"),
                                       [CIRCULAR] = BOTH_WAYS("remainder(i, size)")};
    int64_t count = m.before + m.after, size = x.size[dim] - count;
    if (count == 0)
        return;
    x.size[dim] = 1;
    ty_tensor *first = ty_from_view(&x);
    ty_evaluation evaluation = {
        TY_INPUTS(first, ty_positions_along(0, count, dim, x.rank), m.before, size, x.stride[dim]), x.dtype,
        .into = {first}};
    ty_evaluate(&formulas[mode][transposed], &evaluation, NULL);
}

/* The arguments are x, amounts that are not negative, the mode, and whether to give the gradient instead.
 * Each dimension's margins take in those of the later ones. */
static ty_tensor *widen(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int count = arg[1].count / 2, mode = (int)arg[2].integer;
    bool transposed = arg[3].integer;
    ty_tensor *whole = transposed ? ty_copy(x, x->device, ty_math_dtype(x->dtype), x->stride)
                                  : ty_empty_as(x, padded_shape(x, arg[1]));
    if (ty_failure())
        return whole;
    ty_view part[TY_MAX_RANK + 1]; /* with the margins of that many last dimensions */
    part[count] = whole->view;
    for (int i = count - 1, d = x->rank - count; i >= 0; i--, d++) {
        margins m = margins_of(x, arg[1], d);
        part[i] = part[i + 1];
        part[i].offset += ty_numel(whole) ? m.before * whole->stride[d] : 0;
        part[i].size[d] -= m.before + m.after;
    }
    if (!transposed)
        ty_copy_elements(ty_from_view(part), x);
    for (int step = 0; step < count && ty_numel(whole) > 0; step++) {
        int i = transposed ? count - 1 - step : step, d = x->rank - 1 - i;
        visit_margins(part[i + 1], d, margins_of(x, arg[1], d), mode, transposed);
    }
    return transposed ? ty_cast(ty_from_view(part), x->dtype) : whole;
}

static void widen_backward(const ty_backward *b);

static ty_private_operator widening = {{"pad", "tensor x, ints pad, int mode, bool transposed",
                                        .flags = TY_INTERNAL | TY_TAKES_COMPLEX, .run = widen,
                                        .backward = widen_backward}};

static void widen_backward(const ty_backward *b)
{
    b->d[0] =
        ty_result(TY_PRIVATE_OP(widening, b->grad[0], b->arg[1], b->arg[2], (bool)!b->arg[3].integer), 0);
}

static ty_status check_gains(const ty_tensor *x, ty_value amounts, int mode)
{
    for (int d = x->rank - amounts.count / 2; d < x->rank; d++) {
        margins m = margins_of(x, amounts, d);
        int64_t size = x->size[d], limit = mode == REFLECT             ? size - 1
                                           : mode == CIRCULAR || !size ? size
                                                                       : INT64_MAX;
        if (TY_MAX(m.before, m.after) > limit)
            return ty_fail(TY_ERR_SHAPE,
                           "in this mode dimension %d of %s can gain at most %" PRId64
                           " on a side, got %" PRId64,
                           d + ty_origin(), ty_describe(x).text, limit, TY_MAX(m.before, m.after));
    }
    return TY_OK;
}

static ty_tensor *pad(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int mode = (int)arg[2].integer;
    if (mode != CONSTANT && ty_as_real(arg[3]) != 0)
        return ty_refuse(TY_ERR_ARGUMENT, "only the constant mode takes a value, got %g", ty_as_real(arg[3]));
    if (mode == CONSTANT || arg[1].count == 0)
        return TY_OP("constant_pad", x, arg[1], arg[3]);
    if (check_amounts(x, arg[1]))
        return ty_placeholder();
    if (mode == CIRCULAR) /* what is cropped does not come round again */
        x = inside(x, arg[1], -1);
    if (ty_failure() || check_gains(x, arg[1], mode))
        return ty_placeholder();
    int64_t gains[2 * TY_MAX_RANK];
    for (int i = 0; i < arg[1].count; i++)
        gains[i] = TY_MAX(arg[1].integers[i], 0);
    ty_tensor *y =
        ty_result(TY_PRIVATE_OP(widening, x, ty_integers_value(gains, arg[1].count), mode, (bool)false), 0);
    ty_tensor *kept = mode == CIRCULAR || ty_failure() ? y : inside(y, arg[1], -1);
    return kept == y ? y : TY_OP("clone", kept);
}

const ty_operator ty_padding_operators[] = {
    {.name = "pad",
     .args = "tensor x, ints pad, constant|reflect|replicate|circular mode=constant, number value=0",
     .flags = TY_EVERYWHERE,
     .run = pad,
     .doc = "Widens x by the amounts before and after its last dimension, then the one before, and so on. "
            "Negative amounts crop.",
     .example = "F.pad(ty.rand(1, 3, 8, 8), { 2, 2, 2, 2 }, \"reflect\")"},
    {.name = "constant_pad",
     .args = "tensor x, ints pad, number value=0",
     .flags = TY_INTERNAL,
     .run = constant_pad,
     .backward = constant_pad_backward,
     .doc = "The constant mode of pad."},
    {0},
};
