/* Tensors as sets: their distinct values or slices, and membership. */
#include "ops/geometry.h"
#include "ops/indexing/indirect.h"

#define LONGEST_COMPARED_SET 32 /* a longer one is sorted and searched */

/* True where a run of equal elements starts along the last dimension. */
static ty_tensor *run_starts(ty_tensor *x)
{
    int64_t length = ty_size(x, -1);
    ty_tensor *starts = ty_full(x->device, TY_BOOL, x->size, x->rank, ty_boolean_value(true));
    ty_tensor *differs =
        TY_OP("ne", TY_OP("slice", x, -1, 1, length, 1), TY_OP("slice", x, -1, 0, length - 1, 1));
    ty_assign(TY_OP("slice", starts, -1, 1, length, 1), TY_VALUE(differs));
    return starts;
}

/* A number for each column of the matrix, in the columns' lexicographic order. Each turn ranks the rows'
 * elements and joins pairs of rows into one. */
static ty_tensor *column_keys(ty_tensor *rows)
{
    int64_t count = rows->size[1];
    for (int mark = ty_pool_mark(); rows->size[0] > 1 && !ty_failure();) {
        ty_value sorted = TY_OP_MANY("sort", rows, 1);
        ty_tensor *ranks = TY_OP("cumsum", run_starts(ty_result(sorted, 0)), 1);
        int64_t height = rows->size[0] + rows->size[0] % 2;
        ranks =
            ty_append_zeros(TY_OP("scatter", ranks, 1, ty_result(sorted, 1), ranks), 0, rows->size[0] % 2);
        rows = ty_pool_keep(mark, TY_OP("add", TY_OP("slice", ranks, 0, 1, height, 2),
                                        TY_OP("slice", ranks, 0, 0, height, 2), count + 1));
    }
    return ty_flat(rows);
}

/* `option` is return_inverse, return_counts and dim. */
static ty_value distinct(ty_tensor *given, const ty_value *option, bool sorts)
{
    bool by_slices = option[2].kind && given->rank > 0;
    ty_tensor *x = by_slices ? ty_detach(given) : ty_flat(ty_detach(given)), *order = NULL, *starts,
              *results[3];
    int dim = by_slices ? (int)option[2].integer : 0, count = 0;
    int64_t length = ty_size(x, dim), width = length ? ty_numel(x) / length : 0;
    ty_tensor *columns = TY_RESHAPE(ty_move_dim(x, dim, x->rank - 1), width, length);
    if (width == 0)
        columns = ty_full(x->device, TY_BOOL, (int64_t[]){1, length}, 2, ty_boolean_value(false));
    if (ty_failure())
        return TY_DEFAULT;
    if (sorts) {
        ty_value sorted = TY_OP_MANY("sort", column_keys(columns), 0);
        starts = run_starts(ty_result(sorted, 0)), order = ty_result(sorted, 1);
    } else {
        starts = width > 1 ? TY_OP("any", run_starts(columns), 0) : run_starts(ty_flat(columns));
    }
    ty_tensor *firsts = ty_flat_nonzero(starts);
    results[count++] = TY_OP("index_select", x, dim, order ? TY_OP("gather", order, 0, firsts) : firsts);
    if (option[0].integer) {
        ty_tensor *runs = TY_OP("add", TY_OP("cumsum", starts, 0), ty_origin() - 1);
        runs = order ? TY_OP("scatter", runs, 0, order, runs) : runs;
        results[count++] = by_slices ? runs : ty_with_shape(runs, ty_shape_of(given));
    }
    if (option[1].integer) {
        ty_tensor *end = ty_full(x->device, TY_INT64, (int64_t[]){1}, 1, TY_VALUE(length + ty_origin()));
        results[count++] = TY_OP("diff", firsts, 1, 0, TY_DEFAULT, end);
    }
    return ty_results(results, count);
}

static ty_value unique(const ty_value *arg)
{
    return distinct(arg[0].tensor, arg + 2, true);
}

static ty_value unique_consecutive(const ty_value *arg)
{
    return distinct(arg[0].tensor, arg + 1, false);
}

static ty_tensor *isin(const ty_value *arg)
{
    static ty_formula compare = {"isin", "x member #invert", "y'",
                                 "y = (sum(int(x == member)) != 0) != invert"};
    const ty_tensor *placed = arg[0].kind == TY_TENSOR   ? arg[0].tensor
                              : arg[1].kind == TY_TENSOR ? arg[1].tensor
                                                         : NULL;
    if (!placed)
        return ty_refuse(TY_ERR_ARGUMENT, "needs a tensor, got two numbers");
    ty_dtype dtype = ty_promote_values(arg, 2);
    ty_tensor *side[2];
    for (int i = 0; i < 2; i++) {
        dtype = ty_is_float(dtype) ? dtype : TY_INT64; /* so that no value wraps */
        side[i] = arg[i].kind == TY_TENSOR ? ty_cast(ty_detach(arg[i].tensor), dtype)
                                           : ty_full(placed->device, dtype, NULL, 0, arg[i]);
    }
    ty_tensor *x = ty_flat(side[0]), *members = ty_flat(side[1]), *y;
    if (ty_numel(members) <= LONGEST_COMPARED_SET) {
        y = ty_evaluate(
            &compare,
            &(ty_evaluation){TY_INPUTS(x, TY_OP("unsqueeze", members, 1), arg[3]), dtype, 1U, {TY_BOOL}},
            NULL);
    } else {
        members = TY_OP("sort", members, 0);
        ty_tensor *places = TY_OP("searchsorted", TY_OP("slice", members, 0, 0, ty_numel(members) - 1, 1), x);
        y = TY_OP(arg[3].integer ? "ne" : "eq", TY_OP("gather", members, 0, places), x);
    }
    return ty_with_shape(y, ty_shape_of(side[0]));
}

#define OPTIONS "bool return_inverse=false, bool return_counts=false, dim dim=none"
#define RESULTS .returns = "tensor values, tensor? inverse, tensor? counts"

const ty_operator ty_distinct_operators[] = {
    {"unique", "tensor x, bool sorted=true, " OPTIONS,
     "The distinct values, or slices along `dim`, ascending; if asked for, the position of each one of x "
     "among "
     "them and how often each occurs. Waits for the device.",
     RESULTS, .run_many = unique, .example = "ty.tensor({ 3, 1, 3 }):unique({ return_counts = true })"},
    {"unique_consecutive", "tensor x, " OPTIONS,
     "As `unique`, but keeps the order and merges only equal neighbours. Waits for the device.", RESULTS,
     .run_many = unique_consecutive, .example = "ty.tensor({ 3, 3, 1, 3 }):unique_consecutive()"},
    {"isin", "operand elements, operand test_elements, *, bool assume_unique=false, bool invert=false",
     "Where an element is among `test_elements`.", .run = isin,
     .example = "ty.isin(ty.tensor({ 3, 1, 2 }), ty.tensor({ 2, 3 }))"},
    {0},
};
