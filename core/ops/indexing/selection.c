/* Selecting and writing whole slices by their positions, and turning masks and labels into positions. */
#include "backend/host.h"
#include "backend/samples.h"
#include "ops/geometry.h"
#include "ops/indexing/indirect.h"

#include <inttypes.h>

static ty_status check_vector_index(const ty_tensor *x, const ty_tensor *index)
{
    if (index->rank > 1 || (x->rank == 0 && ty_numel(index) != 1))
        return ty_fail(TY_ERR_SHAPE, "index must be a vector of positions in %s, got %s", ty_describe(x).text,
                       ty_describe(index).text);
    return ty_require_integer(index, "index");
}

static ty_tensor *index_select(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    if (check_vector_index(x, arg[2].tensor))
        return ty_placeholder();
    return TY_OP("gather", x, arg[1], ty_index_along(x, (int)arg[1].integer, arg[2].tensor));
}

static ty_tensor *write_slices(const ty_value *arg, ty_value source, bool accumulate, bool in_place)
{
    int dim = (int)arg[1].integer;
    check_vector_index(arg[0].tensor, arg[2].tensor);
    ty_tensor *index = ty_index_along(arg[0].tensor, dim, arg[2].tensor);
    return ty_scatter(arg[0].tensor, (ty_scattering){dim, index, source, accumulate}, in_place);
}

ty_status ty_check_slices(const ty_value *arg)
{
    TY_TRY(check_vector_index(arg[0].tensor, arg[2].tensor));
    const ty_tensor *x = arg[0].tensor, *source = arg[3].tensor;
    ty_shape wanted = ty_resized(x, (int)arg[1].integer, ty_numel(arg[2].tensor));
    bool fits = source->rank == x->rank;
    for (int d = 0; fits && d < x->rank; d++)
        fits = source->size[d] == wanted.size[d];
    if (!fits)
        return ty_fail(TY_ERR_SHAPE, "source must have shape %s, a slice for each position, got %s",
                       ty_format_shape(wanted.size, wanted.rank).text, ty_describe(source).text);
    return ty_require_same_dtype(x, "x", source, "source");
}

static ty_tensor *index_copy(const ty_value *arg, bool in_place)
{
    return ty_check_slices(arg) ? ty_placeholder() : write_slices(arg, arg[3], false, in_place);
}
TY_BOTH_FORMS(index_copy)

static ty_tensor *index_add(const ty_value *arg, bool in_place)
{
    if (ty_check_slices(arg) || ty_require_whole(arg[4], "alpha", arg[0].tensor->dtype))
        return ty_placeholder();
    ty_tensor *source = ty_as_real(arg[4]) == 1 ? arg[3].tensor : TY_OP("mul", arg[3], arg[4]);
    return write_slices(arg, TY_VALUE(source), true, in_place);
}
TY_BOTH_FORMS(index_add)

static ty_tensor *index_fill(const ty_value *arg, bool in_place)
{
    if (arg[3].kind == TY_TENSOR && ty_require_rank(arg[3].tensor, 0, "value"))
        return ty_placeholder();
    ty_tensor *x = arg[0].tensor;
    if (arg[3].kind != TY_TENSOR || !ty_needs_grad(arg[3].tensor))
        return write_slices(arg, arg[3], false, in_place);
    /* Through a mask, so that a position that is named twice gives the value one gradient. */
    int64_t size[TY_MAX_RANK];
    for (int d = 0; d < x->rank; d++)
        size[d] = d == arg[1].integer ? x->size[d] : 1;
    ty_tensor *mask = ty_full(x->device, TY_BOOL, size, x->rank, ty_boolean_value(false));
    write_slices(TY_VALUES(mask, arg[1], arg[2]), ty_boolean_value(true), false, true);
    ty_tensor *y = TY_OP("where", mask, ty_cast(arg[3].tensor, x->dtype), x);
    return in_place ? ty_assign(x, TY_VALUE(y)) : y;
}
TY_BOTH_FORMS(index_fill)

static ty_tensor *take(const ty_value *arg)
{
    ty_tensor *index = arg[1].tensor;
    return ty_with_shape(TY_OP("gather", ty_flat(arg[0].tensor), 0, ty_flat(index)), ty_shape_of(index));
}

static ty_tensor *put(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *index = arg[1].tensor, *source = arg[2].tensor;
    if (ty_numel(index) != ty_numel(source))
        return ty_refuse(TY_ERR_SHAPE, "index %s and source %s must have as many elements",
                         ty_describe(index).text, ty_describe(source).text);
    return ty_with_shape(
        TY_OP(arg[3].integer ? "scatter_add" : "scatter", ty_flat(x), 0, ty_flat(index), ty_flat(source)),
        ty_shape_of(x));
}

static ty_tensor *take_along_dim(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *index = arg[1].tensor;
    if (!arg[2].kind)
        return TY_OP("take", x, ty_flat(index));
    if (ty_require_rank(index, x->rank, "indices"))
        return ty_placeholder();
    int dim = (int)arg[2].integer;
    ty_shape whole = ty_shape_of(x), picked = ty_shape_of(index);
    for (int d = 0; d < x->rank; d++)
        if (d != dim)
            whole.size[d] = picked.size[d] = x->size[d] == 1 ? index->size[d] : x->size[d];
    return TY_OP("gather", ty_expanded(x, whole), dim, ty_expanded(index, picked));
}

/* A row of positions for each non-zero element of x, which has dimensions. */
static ty_tensor *list_nonzero(ty_tensor *x)
{
    ty_tensor *mask = ty_contiguous(ty_cast(ty_detach(x), TY_BOOL));
    int64_t count = ty_item(TY_OP("count_nonzero", mask)).integer;
    ty_tensor *table = ty_empty(x->device, TY_INT64, (int64_t[]){ty_failure() ? 0 : count, x->rank}, 2);
    ty_run(&(ty_task){.kernel = TY_KERNEL_NONZERO,
                      .device = x->device,
                      .name = "nonzero",
                      .input_count = 1,
                      .output_count = 1,
                      .operand = (ty_operand[]){ty_operand_of(mask), ty_operand_of(table)},
                      .as.nonzero = {ty_origin()}});
    return table;
}

ty_tensor *ty_flat_nonzero(ty_tensor *x)
{
    return ty_flat(list_nonzero(ty_flat(x)));
}

static ty_value nonzero(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *table = list_nonzero(ty_at_least_vector(x));
    if (arg[1].integer)
        return TY_OP_MANY("unbind", table, 1);
    return TY_RESULTS(x->rank ? table : TY_OP("narrow", table, 1, 0, 0));
}

/* How many classes the largest of the labels implies. Waits for the device. */
static int64_t classes_in(ty_tensor *labels, const char *option)
{
    if (ty_numel(labels) == 0)
        return 0;
    if (ty_this_thread()->recorder || ty_is_sample(labels)) {
        ty_note_failure(ty_is_sample(labels) ? TY_ERR_ARGUMENT : TY_ERR_COMPILE,
                        "cannot read the largest label %s; give the number of classes as %s",
                        ty_is_sample(labels) ? "under vmap" : "inside a compiled function", option);
        return 0;
    }
    int64_t largest = ty_item(TY_OP("amax", labels)).integer;
    return TY_MAX(TY_MIN(largest, INT64_MAX - 1) + 1 - ty_origin(), 1);
}

static ty_tensor *one_hot(const ty_value *arg)
{
    static ty_formula formula = {.name = "one_hot",
                                 .inputs = "#x #class #classes #origin",
                                 .outputs = "y",
                                 .body = "y = label(x, classes, origin) == class"};
    static ty_formula mark = {"one_hot", "#x #classes #origin", "y", "put(y, label(x, classes, origin), 1)"};
    ty_tensor *labels = arg[0].tensor;
    if (ty_require_integer(labels, "x"))
        return ty_placeholder();
    int64_t classes = arg[1].integer == -1 ? classes_in(labels, "num_classes") : arg[1].integer;
    if (classes < 1)
        return ty_refuse(TY_ERR_ARGUMENT,
                         "num_classes must be positive, and given if x is empty; got %" PRId64,
                         arg[1].integer);
    ty_shape shape = ty_spliced(ty_shape_of(labels), labels->rank, 0, &classes, 1);
    if (ty_is_eager_on_host(labels)) { /* no reader can fuse */
        ty_tensor *y = ty_full(labels->device, TY_INT64, shape.size, shape.rank, ty_integer_value(0));
        ty_evaluate(&mark,
                    &(ty_evaluation){TY_INPUTS(labels, classes, ty_origin()), TY_INT64,
                                     .into = {TY_OP("select", y, -1, 0)}},
                    NULL);
        return y;
    }
    return ty_evaluate(&formula,
                       &(ty_evaluation){TY_INPUTS(TY_OP("unsqueeze", labels, -1),
                                                  ty_positions_along(0, classes, 0, 1), classes, ty_origin()),
                                        .dtype = TY_INT64,
                                        .into = {ty_empty(labels->device, TY_INT64, shape.size, shape.rank)}},
                       NULL);
}

static ty_tensor *bincount(const ty_value *arg)
{
    static ty_formula checked = {.name = "bincount",
                                 .inputs = "#x #classes #origin",
                                 .outputs = "y",
                                 .body = "y = label(x, classes, origin)"};
    ty_tensor *labels = arg[0].tensor, *weights = arg[1].tensor;
    if (ty_require_integer(labels, "x") || ty_require_rank(labels, 1, "x"))
        return ty_placeholder();
    if (weights && !ty_same_shape(&labels->view, &weights->view))
        return ty_refuse(TY_ERR_SHAPE, "weights %s must have the shape of x %s", ty_describe(weights).text,
                         ty_describe(labels).text);
    if (arg[2].integer < 0)
        return ty_refuse(TY_ERR_ARGUMENT, "minlength must not be negative, got %" PRId64, arg[2].integer);
    /* A compiled or mapped function cannot look for the largest label, so there a larger one is an error. */
    int64_t classes = (ty_this_thread()->recorder || ty_is_sample(labels)) && arg[2].integer
                          ? 0
                          : classes_in(labels, "minlength");
    classes = TY_MAX(classes, arg[2].integer);
    ty_evaluation evaluation = {TY_INPUTS(labels, classes, ty_origin()), TY_INT64,
                                .output_dtype = {classes <= INT32_MAX ? TY_INT32 : TY_INT64}};
    ty_tensor *bin = ty_evaluate(&checked, &evaluation, NULL);
    ty_dtype dtype = !weights ? TY_INT64 : weights->dtype == TY_FLOAT32 ? TY_FLOAT32 : TY_FLOAT64;
    if (!ty_needs_grad(weights) && classes > 0)
        return ty_cast(ty_tally(bin, classes, weights), dtype);
    return ty_scatter(ty_full(labels->device, dtype, &classes, 1, ty_integer_value(0)),
                      (ty_scattering){0, TY_OP("add", ty_cast(bin, TY_INT64), ty_origin()),
                                      weights ? arg[1] : ty_integer_value(1), true},
                      true);
}

#define SLICES "tensor x, dim dim, tensor index"

const ty_operator ty_selection_operators[] = {
    {.name = "index_select",
     .args = SLICES,
     .run = index_select,
     .doc = "The slices along `dim` at the positions in the vector `index`.",
     .example = "ty.range(1, 6):view(2, 3):index_select(2, ty.tensor({ 3, 1 }):long())"},
    TY_BOTH_ROWS(index_copy, SLICES ", tensor source",
                 "Writes the slices of `source` along `dim` to the positions in the vector `index`.",
                 "(1, ty.tensor({ 3, 1 }):long(), ty.tensor({ 5, 6 }))"),
    TY_BOTH_ROWS(
        index_add, SLICES ", tensor source, *, number alpha=1",
        "Adds alpha times the slices of `source` along `dim` to the positions in the vector `index`.",
        "(1, ty.tensor({ 3, 1 }):long(), ty.tensor({ 5, 6 }))"),
    TY_BOTH_ROWS(index_fill, SLICES ", operand value",
                 "Sets the slices along `dim` at the positions in the vector `index` to one value.",
                 "(1, ty.tensor({ 3, 1 }):long(), 7)"),
    {.name = "take",
     .args = "tensor x, tensor index",
     .run = take,
     .doc = "The elements at row-major positions, in the shape of `index`.",
     .example = "ty.range(1, 6):view(2, 3):take(ty.tensor({ 3, 1 }):long())"},
    {"put", "tensor x, tensor index, tensor source, bool accumulate=false",
     "Writes the elements of `source`, or adds them, at row-major positions.",
     .flags = TY_IN_PLACE_TOO | TY_AUTOCAST_WIDEST | TY_TAKES_COMPLEX, .run = put,
     .example = "ty.zeros(2, 2):put(ty.tensor({ 4, 1 }):long(), ty.tensor({ 5, 6 }))"},
    {.name = "take_along_dim",
     .args = "tensor x, tensor indices, dim dim=none",
     .run = take_along_dim,
     .doc = "As gather, but x and `indices` broadcast in the other dimensions.",
     .example = "ty.tensor({ 3, 1, 2 }):take_along_dim(ty.tensor({ 3, 1 }):long(), 1)"},
    {.name = "nonzero",
     .args = "tensor x, *, bool as_tuple=false",
     .run_many = nonzero,
     .returns = "tensor positions",
     .doc =
         "A row of positions for each non-zero element or, with `as_tuple`, one result for each dimension. "
         "Waits for the device.",
     .example = "ty.eye(2):nonzero()"},
    {.name = "one_hot",
     .args = "tensor x, int num_classes=-1",
     .flags = TY_EVERYWHERE,
     .run = one_hot,
     .doc =
         "Adds a last dimension that is 1 at each label and 0 elsewhere, in int64. Without `num_classes` it "
         "waits for the device to find the largest label.",
     .example = "ty.tensor({ 3, 1 }):long():one_hot(4)"},
    {.name = "bincount",
     .args = "tensor x, tensor weights=none, int minlength=0",
     .run = bincount,
     .doc = "How often each label occurs, or the sum of its weights: element i is for label i. Waits for the "
            "device, except in a compiled function, where `minlength` must be given and is the length.",
     .example = "ty.tensor({ 3, 1, 3 }):long():bincount()"},
    {0},
};
