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

static ty_shape padded_shape(const ty_tensor *x, ty_value amounts, int sign)
{
    ty_shape shape = ty_shape_of(x);
    for (int d = 0; d < x->rank; d++)
        shape.size[d] += sign * (margins_of(x, amounts, d).before + margins_of(x, amounts, d).after);
    return shape;
}

static ty_tensor *constant_pad(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (check_amounts(x, arg[1]) || ty_check_number_fits(arg[2], x->dtype))
        return ty_placeholder();
    ty_tensor *result = ty_assign(ty_empty_as(x, padded_shape(x, arg[1], 1)), arg[2]);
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

#define MOST_DIMS 3 /* that one formula widens */

/* `source` gives the place that position i repeats, in a dimension whose last is `last`. */
#define ALONG(n, source) "i = i" #n "; last = last" #n "; offset" #n " = (" source ") * stride" #n ";"
#define PAD(source, write) \
    { \
        "pad", "x #i0 #last0 #stride0 #i1 #last1 #stride1 #i2 #last2 #stride2", "y", \
            ALONG(0, source) ALONG(1, source) ALONG(2, source) "offset = offset2 + offset1 + offset0;" write \
    }
#define BOTH_WAYS(source) \
    { \
        PAD(source, "y = at(x, offset)"), PAD(source, "put_add(y, offset, x)") \
    }

/* The arguments are x, amounts for at most MOST_DIMS dimensions, the mode, and whether to give the gradient
 * instead. */
static ty_tensor *widen(const ty_value *arg)
{
    static ty_formula formulas[][2] = {[REFLECT] = BOTH_WAYS("last - abs(last - abs(i))"),
                                       [REPLICATE] = BOTH_WAYS("clamp(i, 0, last)"),
                                       [CIRCULAR] = BOTH_WAYS("remainder(i, last + 1)")};
    ty_tensor *x = arg[0].tensor;
    bool transposed = arg[3].integer;
    ty_shape shape = padded_shape(x, arg[1], transposed ? -1 : 1);
    ty_dtype dtype = transposed ? ty_math_dtype(x->dtype) : x->dtype;
    ty_tensor *y = ty_empty_ordered(x->device, dtype, shape.size, shape.rank,
                                    ty_prefers_channels_last(x) ? x->stride : NULL);
    ty_tensor *narrow = transposed ? ty_assign(y, ty_integer_value(0)) : x, *wide = transposed ? x : y;
    if (ty_failure() || ty_numel(wide) == 0)
        return ty_cast(y, x->dtype);
    ty_value inputs[1 + 3 * MOST_DIMS], *next = inputs + 1;
    ty_dims widened = 0;
    for (int d = x->rank - 1; d >= 0; d--) {
        margins m = margins_of(x, arg[1], d);
        if (!m.before && !m.after)
            continue;
        widened |= 1U << d;
        *next++ = TY_VALUE(ty_positions_along(-m.before, wide->size[d], d, x->rank));
        *next++ = ty_integer_value(narrow->size[d] - 1);
        *next++ = ty_integer_value(narrow->stride[d]);
    }
    while (next < inputs + TY_COUNT(inputs))
        *next++ = ty_integer_value(0);
    ty_tensor *corner = ty_first_along(narrow, widened);
    inputs[0] = TY_VALUE(transposed ? x : corner);
    ty_evaluate(&formulas[arg[2].integer][transposed],
                &(ty_evaluation){inputs, TY_COUNT(inputs), dtype, .into = {transposed ? corner : y}}, NULL);
    return ty_cast(y, x->dtype);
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
    for (int first = 0; first < arg[1].count; first += 2 * MOST_DIMS) {
        int64_t amounts[2 * TY_MAX_RANK] = {0};
        for (int i = first; i < TY_MIN(first + 2 * MOST_DIMS, arg[1].count); i++)
            amounts[i] = mode == CIRCULAR ? TY_MAX(arg[1].integers[i], 0) : arg[1].integers[i];
        x = ty_result(TY_PRIVATE_OP(widening, x, ty_integers_value(amounts, arg[1].count), mode, (bool)false),
                      0);
    }
    return x;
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
