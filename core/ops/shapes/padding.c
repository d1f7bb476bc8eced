/* Widening and cropping the last dimensions of a tensor. */
#include "backend/host.h"
#include "ops/geometry.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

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

static ty_tensor *constant_pad(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (check_amounts(x, arg[1]) || ty_check_number_fits(arg[2], x->dtype))
        return ty_placeholder();
    ty_shape shape = ty_shape_of(x);
    for (int d = 0; d < x->rank; d++)
        shape.size[d] += margins_of(x, arg[1], d).before + margins_of(x, arg[1], d).after;
    ty_tensor *result = ty_assign(ty_empty_as(x, shape), arg[2]);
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

#define SOURCE(value) \
    { \
        .name = "pad", .inputs = "#before #i #last #origin", .outputs = "y", \
        .body = "y = before * (last + 1) + origin + " value \
    }

/* The row-major source of each position in the dimensions up to `dim`, given those of the ones `before`. */
static ty_tensor *sources_along(const ty_tensor *x, int dim, margins m, int mode, ty_tensor *before)
{
    static ty_formula sources[] = {[REFLECT] = SOURCE("last - abs(last - abs(i))"),
                                   [REPLICATE] = SOURCE("clamp(i, 0, last)"),
                                   [CIRCULAR] = SOURCE("remainder(i, last + 1)")};
    int64_t size = x->size[dim], limit = mode == REFLECT             ? size - 1
                                         : mode == CIRCULAR || !size ? size
                                                                     : INT64_MAX;
    if (TY_MAX(m.before, m.after) > limit)
        return ty_refuse(TY_ERR_SHAPE,
                         "in this mode dimension %d of %s can gain at most %" PRId64
                         " on a side, got %" PRId64,
                         dim + ty_origin(), ty_describe(x).text, limit, TY_MAX(m.before, m.after));
    int64_t shape[] = {before ? ty_numel(before) : 1, m.before + size + m.after};
    ty_evaluation evaluation = {TY_INPUTS(before ? TY_VALUE(TY_RESHAPE(before, shape[0], 1)) : TY_VALUE(0),
                                          ty_positions_along(-m.before, shape[1], 1, 2), size - 1,
                                          dim == x->rank - 1 ? ty_origin() : 0),
                                TY_INT64, .into = {ty_empty(x->device, TY_INT64, shape, 2)}};
    return ty_evaluate(&sources[mode], &evaluation, NULL);
}

/* Whether x is so small that the host pads its rows sooner than the loops would start. */
static bool has_few_rows(const ty_tensor *x, margins m)
{
    return ty_numel(x) > 0 && ty_numel(x) <= 1024 && TY_MIN(m.before, m.after) >= 0 &&
           TY_MAX(m.before, m.after) < TY_MIN(ty_size(x, -1), 9) && ty_is_contiguous(&x->view) &&
           !ty_is_quantized(x->dtype) && ty_is_eager_on_host(x) && !ty_needs_grad(x);
}

static ty_tensor *pad_few_rows(const ty_tensor *x, margins m, int mode)
{
    int64_t length = ty_size(x, -1), last = length - 1, size = (int64_t)ty_dtype_size(x->dtype);
    ty_shape shape = ty_resized(x, x->rank - 1, m.before + length + m.after);
    ty_tensor *y = ty_empty(x->device, x->dtype, shape.size, shape.rank);
    if (ty_failure())
        return y;
    const char *from = ty_view_data(&x->view);
    char *to = (char *)ty_view_data(&y->view);
    for (int64_t rows = ty_numel(x) / length; rows > 0; rows--, from += length * size)
        for (int64_t i = -m.before, run; i < length + m.after; i += run, to += run * size) {
            int64_t source = mode == REFLECT     ? last - llabs(last - llabs(i))
                             : mode == REPLICATE ? TY_MAX(TY_MIN(i, last), 0)
                                                 : (i + length) % length;
            run = i == 0 ? length : 1;
            memcpy(to, from + source * size, (size_t)(run * size));
        }
    ty_storage_written(y->storage);
    return y;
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
    if (arg[1].count == 2 && has_few_rows(x, margins_of(x, arg[1], x->rank - 1)))
        return pad_few_rows(x, margins_of(x, arg[1], x->rank - 1), mode);
    if (mode == CIRCULAR) /* what is cropped does not come round again */
        x = inside(x, arg[1], -1);
    int first = x->rank - arg[1].count / 2;
    ty_shape shape = ty_shape_of(x);
    ty_tensor *sources = NULL;
    for (int d = first; d < x->rank && !ty_failure(); d++) {
        margins m = margins_of(x, arg[1], d);
        sources = sources_along(
            x, d, mode == CIRCULAR ? (margins){TY_MAX(m.before, 0), TY_MAX(m.after, 0)} : m, mode, sources);
        shape.size[d] = ty_size(sources, -1);
    }
    if (!sources)
        return ty_placeholder();
    if (first < 2 || !ty_prefers_channels_last(x))
        return ty_with_shape(TY_OP("index_select", TY_OP("flatten", x, first), first, ty_flat(sources)),
                             shape);
    ty_tensor *pixels = TY_OP("flatten", ty_move_dim(x, 1, x->rank - 1), first - 1, -2);
    return ty_with_shape(ty_move_dim(TY_OP("index_select", pixels, first - 1, ty_flat(sources)), first, 1),
                         shape);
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
