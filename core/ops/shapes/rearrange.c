/* Moving, mirroring and repeating elements. */
#include "ops/geometry.h"

#include <inttypes.h>

static ty_tensor *movedim(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (arg[1].count != arg[2].count)
        return ty_refuse(TY_ERR_ARGUMENT, "got %d sources but %d destinations", arg[1].count, arg[2].count);
    int64_t order[TY_MAX_RANK] = {0};
    ty_dims moved = 0, filled = 0;
    for (int i = 0; i < arg[1].count; i++) {
        order[arg[2].integers[i]] = arg[1].integers[i];
        moved |= 1U << arg[1].integers[i];
        filled |= 1U << arg[2].integers[i];
    }
    for (int to = 0, from = 0; to < x->rank; to++) {
        if (filled >> to & 1)
            continue;
        while (moved >> from & 1)
            from++;
        order[to] = from++;
    }
    return TY_OP("permute", x, ty_integers_value(order, x->rank));
}

static ty_tensor *flip(const ty_value *arg)
{
    static ty_formula formula = {.name = "flip",
                                 .inputs = "corner #forward #last",
                                 .outputs = "y",
                                 .body = "y = at(corner, last - forward)"};
    ty_tensor *x = arg[0].tensor, *result = ty_empty_as(x, ty_shape_of(x));
    ty_dims dims = 0;
    int64_t size[TY_MAX_RANK], last = 0;
    for (int d = 0; d < x->rank; d++)
        size[d] = 1;
    for (int i = 0; i < arg[1].count && ty_numel(x) > 0 && x->rank > 0; i++) {
        int64_t d = arg[1].integers[i];
        size[d] = x->size[d];
        dims |= 1U << d;
        last += (x->size[d] - 1) * x->stride[d];
    }
    return ty_evaluate(
        &formula,
        &(ty_evaluation){TY_INPUTS(ty_first_along(x, dims), ty_positions(0, size, x->stride, x->rank), last),
                         .dtype = x->dtype, .into = {result}},
        NULL);
}

static void flip_backward(const ty_backward *b)
{
    b->d[0] = TY_OP("flip", b->grad[0], b->arg[1]);
}

static ty_tensor *flipud(const ty_value *arg)
{
    return TY_OP("flip", arg[0], 0);
}

static ty_tensor *fliplr(const ty_value *arg)
{
    return TY_OP("flip", arg[0], 1);
}

static ty_tensor *rot90(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    const int64_t *dims = arg[2].kind ? arg[2].integers : (const int64_t[]){0, 1};
    if (x->rank < 2 || (arg[2].kind && arg[2].count != 2))
        return ty_refuse(TY_ERR_ARGUMENT, "needs two dimensions of %s to turn", ty_describe(x).text);
    int turns = (int)(arg[1].integer & 3);
    if (turns % 2)
        return TY_OP("transpose", TY_OP("flip", x, dims[turns == 1]), dims[0], dims[1]);
    return turns ? TY_OP("flip", x, ty_integers_value(dims, 2)) : TY_OP("clone", x);
}

static ty_tensor *roll_along(ty_tensor *x, int dim, int64_t shift)
{
    int64_t size = ty_size(x, dim);
    if (size == 0 || shift % size == 0)
        return TY_OP("clone", x);
    /* cat cannot tell from slices that they were channels-last. */
    int channels = ty_prefers_channels_last(x) ? x->rank - 1 : 1;
    x = ty_move_dim(x, 1, channels);
    dim = dim == 1 ? channels : dim - (dim > 1 && dim <= channels);
    int64_t cut = size - (shift % size + size) % size;
    ty_tensor *parts[] = {TY_OP("slice", x, dim, cut, size, 1), TY_OP("slice", x, dim, 0, cut, 1)};
    return ty_move_dim(TY_OP("cat", ty_tensors_value(parts, 2), dim), channels, 1);
}

/* Two dimensions in one pass, which a compiled step joins to the loop that reads it. */
static ty_tensor *roll_plane(const ty_value *arg)
{
    static ty_formula formula = {.name = "roll",
                                 .inputs = "corner #i #i_shift #i_span #j #j_shift #j_span",
                                 .outputs = "y",
                                 .body = "y = at(corner, i - i_shift + where(i < i_shift, i_span, 0) +"
                                         "               j - j_shift + where(j < j_shift, j_span, 0))"};
    ty_tensor *x = arg[0].tensor;
    ty_value inputs[7] = {TY_VALUE(ty_first_along(x, 1U << arg[2].integers[0] | 1U << arg[2].integers[1]))};
    for (int i = 0; i < 2; i++) {
        int64_t d = arg[2].integers[i], size[TY_MAX_RANK], length = x->size[d];
        for (int other = 0; other < x->rank; other++)
            size[other] = other == d ? length : 1;
        inputs[3 * i + 1] = ty_tensor_value(ty_positions(0, size, x->stride, x->rank));
        inputs[3 * i + 2] = ty_integer_value((arg[1].integers[i] % length + length) % length * x->stride[d]);
        inputs[3 * i + 3] = ty_integer_value(length * x->stride[d]);
    }
    return ty_evaluate(&formula,
                       &(ty_evaluation){inputs, 7, x->dtype, .into = {ty_empty_as(x, ty_shape_of(x))}}, NULL);
}

static ty_tensor *roll(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (arg[1].count != TY_MAX(arg[2].count, 1))
        return ty_refuse(TY_ERR_ARGUMENT, "got %d shifts for %d dimensions", arg[1].count, arg[2].count);
    if (arg[2].count == 0)
        return ty_with_shape(roll_along(ty_flat(x), 0, arg[1].integers[0]), ty_shape_of(x));
    const int64_t *dims = arg[2].integers;
    /* Along the innermost dimension, elements would be gathered one by one. */
    if (arg[2].count == 2 && ty_numel(x) > 0 && x->stride[dims[0]] > 1 && x->stride[dims[1]] > 1 &&
        !ty_is_complex(x->dtype))
        return roll_plane(arg);
    for (int i = 0; i < arg[2].count; i++)
        x = roll_along(x, (int)arg[2].integers[i], arg[1].integers[i]);
    return x;
}

static void roll_backward(const ty_backward *b)
{
    ty_tensor *grad = b->grad[0];
    int64_t back[TY_MAX_RANK];
    for (int i = 0; i < b->arg[1].count; i++) {
        int64_t length = b->arg[2].count ? ty_size(grad, (int)b->arg[2].integers[i]) : ty_numel(grad);
        back[i] = -(b->arg[1].integers[i] % TY_MAX(length, 1));
    }
    b->d[0] = TY_OP("roll", grad, ty_integers_value(back, b->arg[1].count), b->arg[2]);
}

/* A copy with `dim` repeated as a whole, or element by element if `interleaved`. */
static ty_tensor *repeat_along(ty_tensor *x, int dim, int64_t times, bool interleaved)
{
    if (times < 0)
        return ty_refuse(TY_ERR_ARGUMENT, "cannot repeat %" PRId64 " times", times);
    int place = interleaved ? 2 : 1;
    ty_tensor *opened = TY_OP("unsqueeze", ty_around_dim(x, dim), place);
    ty_tensor *repeated = ty_expanded(opened, ty_resized(opened, place, times));
    repeated = ty_is_contiguous(&repeated->view) ? TY_OP("clone", repeated) : ty_contiguous(repeated);
    return ty_failure() ? repeated : ty_with_shape(repeated, ty_resized(x, dim, x->size[dim] * times));
}

static ty_tensor *tile(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    while (x->rank < arg[1].count && !ty_failure())
        x = TY_OP("unsqueeze", x, 0);
    bool copied = false;
    for (int i = 1; i <= arg[1].count && !ty_failure(); i++)
        if (arg[1].integers[arg[1].count - i] != 1) {
            x = repeat_along(x, x->rank - i, arg[1].integers[arg[1].count - i], false);
            copied = true;
        }
    return copied ? x : TY_OP("clone", x);
}

static ty_tensor *repeat_unevenly(ty_tensor *x, int dim, ty_tensor *repeats, ty_value output_size)
{
    static ty_formula counts = {.name = "repeat_interleave",
                                .inputs = "#times",
                                .outputs = "y",
                                .body = "y = times * check(negative, times >= 0, times, 0)"};
    static ty_formula places = {.name = "repeat_interleave",
                                .inputs = "#place #total #wanted",
                                .outputs = "y",
                                .body = "y = place * check(mismatch, total == wanted, wanted, total)"};
    if (ty_require_integer(repeats, "repeats"))
        return ty_placeholder();
    if (repeats->rank > 1 || (ty_numel(repeats) != 1 && ty_numel(repeats) != x->size[dim]))
        return ty_refuse(TY_ERR_SHAPE, "repeats %s must have one count for each of %" PRId64 " slices",
                         ty_describe(repeats).text, x->size[dim]);
    if (x->size[dim] == 0)
        return TY_OP("clone", x);
    repeats = ty_expanded(repeats, (ty_shape){1, {x->size[dim]}});
    ty_tensor *ends = TY_OP(
        "cumsum", ty_evaluate(&counts, &(ty_evaluation){TY_INPUTS(repeats), .dtype = TY_INT64}, NULL), 0);
    ty_tensor *total = TY_OP("select", ends, 0, -1);
    int64_t length = output_size.kind ? output_size.integer : ty_item(total).integer;
    if (ty_failure() || ty_check_shape(&length, 1))
        return ty_placeholder();
    ty_tensor *counted = ty_evaluate(
        &places,
        &(ty_evaluation){TY_INPUTS(ty_positions_along(0, length, 0, 1), total, length), .dtype = TY_INT64},
        NULL);
    return TY_OP("index_select", x, dim, TY_OP("searchsorted", ends, counted, true));
}

static ty_tensor *repeat_interleave(const ty_value *arg)
{
    ty_tensor *x = arg[2].kind ? ty_at_least_vector(arg[0].tensor) : ty_flat(arg[0].tensor);
    int dim = (int)arg[2].integer;
    if (arg[1].kind == TY_TENSOR)
        return repeat_unevenly(x, dim, arg[1].tensor, arg[3]);
    ty_value repeats = ty_unsigned_zero(arg[1]);
    if (repeats.kind != TY_INTEGER)
        return ty_refuse(TY_ERR_ARGUMENT, "repeats must be whole, got %g", ty_as_real(arg[1]));
    return repeat_along(x, dim, repeats.integer, true);
}

static ty_value meshgrid(const ty_value *arg)
{
    int count = arg[0].count;
    if (count < 1 || count > TY_MAX_RANK)
        return TY_VALUE(ty_refuse(TY_ERR_ARGUMENT, "takes 1 to %d vectors, got %d", TY_MAX_RANK, count));
    ty_tensor *grids[TY_MAX_RANK];
    for (int i = 0; i < count; i++) {
        ty_tensor *vector = ty_at_least_vector(arg[0].tensors[i]);
        ty_require_rank(vector, 1, "each tensor");
        ty_shape line = {count, {1, 1, 1, 1, 1, 1, 1, 1}};
        line.size[arg[1].integer && count > 1 && i < 2 ? 1 - i : i] = ty_numel(vector);
        grids[i] = ty_with_shape(vector, line);
    }
    ty_shape shape = ty_common_shape(grids, count);
    for (int i = 0; i < count; i++)
        grids[i] = ty_expanded(grids[i], shape);
    return ty_results(grids, count);
}

const ty_operator ty_rearrange_operators[] = {
    {.name = "movedim",
     .args = "tensor x, dims source, dims destination",
     .run = movedim,
     .doc = "A view with some dimensions moved to new places; the others keep their order.",
     .example = "ty.zeros(2, 3, 4):movedim(1, -1)"},
    {.name = "flip",
     .args = "tensor x, dims dims",
     .run = flip,
     .backward = flip_backward,
     .doc = "A copy with the order of elements reversed along `dims`.",
     .example = "ty.range(1, 6):view(2, 3):flip(2)"},
    {"flipud", "tensor x", "`flip` along the first dimension.", .flags = TY_TAKES_COMPLEX, .run = flipud,
     .example = "ty.range(1, 6):view(2, 3):flipud()"},
    {"fliplr", "tensor x", "`flip` along the second dimension.", .flags = TY_TAKES_COMPLEX, .run = fliplr,
     .example = "ty.range(1, 6):view(2, 3):fliplr()"},
    {"rot90", "tensor x, int k=1, dims dims=none",
     "A copy turned k quarter turns counter-clockwise, in the plane of two dimensions: by default the first "
     "two.",
     .flags = TY_TAKES_COMPLEX, .run = rot90, .example = "ty.range(1, 6):view(2, 3):rot90()"},
    {.name = "roll",
     .args = "tensor x, ints shifts, dims dims=none",
     .run = roll,
     .backward = roll_backward,
     .doc = "Shifts elements toward the end, wrapping round; without `dims`, in row-major order.",
     .example = "ty.range(1, 6):roll(2)"},
    {.name = "tile",
     .args = "tensor x, shape times",
     .run = tile,
     .doc = "Repeats the whole tensor along its last dimensions, as PyTorch's tile and repeat do.",
     .example = "ty.tensor({ 3, 1, 2 }):tile(2, 2)"},
    {.name = "repeat_interleave",
     .args = "tensor x, operand repeats, dim dim=none, *, int output_size=none",
     .run = repeat_interleave,
     .doc =
         "Repeats each slice along `dim`, or each element. A tensor of counts waits for the device, unless "
         "`output_size` gives their sum.",
     .example = "ty.tensor({ 3, 1, 2 }):repeat_interleave(2)"},
    {.name = "meshgrid",
     .args = "tensors tensors, *, ij|xy indexing=ij",
     .run_many = meshgrid,
     .returns = "tensor first, tensor ...",
     .doc = "For each vector, a view of it expanded over the grid that all of them span.",
     .example = "ty.meshgrid({ ty.range(1, 3), ty.range(1, 4) })"},
    {0},
};
