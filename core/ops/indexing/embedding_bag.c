/* Sums, means and maxima of embeddings, by bag. */
#include "ops/geometry.h"
#include "ops/indexing/indirect.h"

enum { INPUT, WEIGHT, OFFSETS, MAX_NORM, NORM_TYPE, MODE, FACTORS, LAST_OFFSET, PADDING };
enum { SUM, MEAN, MAX };

/* The rows that are read are never stored. With the two lists swapped, this is its own gradient. */
static ty_tensor *add_rows(const ty_value *arg)
{
    static ty_formula formula = {"embedding_bag",
                                 "row factor #from #sources #stride #to #targets #width #origin", "y",
                                 "put_add(y, position(to, targets, origin) * width,"
                                 "        at(row, id(from, sources, origin) * stride) * factor)"};
    ty_tensor *table = arg[0].tensor, *from = arg[1].tensor, *to = arg[2].tensor, *factors = arg[4].tensor;
    if (ty_require_rank(table, 2, "weight") || ty_require_integer(from, "input") ||
        ty_require_integer(to, "to"))
        return ty_placeholder();
    int64_t count = ty_numel(from), size[] = {arg[3].integer, table->size[1]};
    ty_tensor *y = ty_full(table->device, ty_math_dtype(table->dtype), size, 2, TY_VALUE(0));
    if (count > 0 && (table->size[0] == 0 || size[0] == 0))
        return ty_refuse(TY_ERR_INDEX, "weight %s has no rows to look up", ty_describe(table).text);
    ty_evaluation evaluation = {TY_INPUTS(ty_first_along(table, 1U << 0),
                                          factors ? TY_VALUE(TY_RESHAPE(factors, count, 1)) : TY_VALUE(1),
                                          TY_RESHAPE(from, count, 1), table->size[0], table->stride[0],
                                          TY_RESHAPE(to, count, 1), size[0], size[1], ty_origin()),
                                y->dtype, .into = {ty_first_along(y, 1U << 0)}};
    ty_evaluate(&formula, &evaluation, NULL);
    return y;
}

static void add_rows_backward(const ty_backward *b)
{
    const ty_value *arg = b->arg;
    if (b->needs[0])
        b->d[0] = TY_OP("add_rows", b->grad[0], arg[2], arg[1], arg[0].tensor->size[0], arg[4]);
    if (b->needs[4])
        b->d[4] = TY_OP(
            "sum", TY_OP("mul", TY_OP("embedding", arg[1], arg[0]), TY_OP("embedding", arg[2], b->grad[0])),
            -1);
}

/* Each id's bag, counted from 1: how many offsets lie at or before it. */
static ty_tensor *bags_by_offsets(ty_tensor *offsets, int64_t count)
{
    static ty_formula mark = {
        "bag_starts", "#offset #before #place #ids #origin", "y",
        "ok = where(place == 0, offset == origin, offset >= before && offset <= ids + origin);"
        "put_add(y, where(check(offset, ok, offset, ids + 1), offset - origin, 0), 1)"};
    ty_tensor *marks = ty_full(offsets->device, TY_INT64, (int64_t[]){count + 1}, 1, TY_VALUE(0));
    ty_evaluation evaluation = {TY_INPUTS(offsets, TY_OP("clamp_min", TY_OP("roll", offsets, 1), ty_origin()),
                                          ty_positions_along(0, ty_numel(offsets), 0, 1), count, ty_origin()),
                                TY_INT64, .into = {TY_OP("narrow", marks, 0, 0, 1)}};
    ty_evaluate(&mark, &evaluation, NULL);
    return TY_OP("cumsum", TY_OP("narrow", marks, 0, 0, count), 0);
}

/* The position of each id's bag. Padding, and what lies past the last offset, go to a spare one at the end.
 */
static ty_tensor *assign_bags(const ty_value *arg, int64_t *bags)
{
    static ty_formula formula = {
        "bags", "#ids #number #bags #padding #pads #origin", "y",
        "y = origin + where(number < 1 || (pads && ids == padding), bags, number - 1)"};
    ty_tensor *ids = arg[INPUT].tensor, *offsets = arg[OFFSETS].tensor;
    int64_t padding = 0;
    if (ids->rank != (offsets ? 1 : 2) || (offsets && offsets->rank != 1))
        return ty_refuse(TY_ERR_SHAPE,
                         "input must be [bags, ids], or a vector with a vector of offsets; got %s %s offsets",
                         ty_describe(ids).text, offsets ? "and" : "without");
    if ((offsets && ty_require_integer(offsets, "offsets")) ||
        (arg[PADDING].kind && ty_check_position(arg[PADDING].integer, arg[WEIGHT].tensor->size[0], &padding)))
        return ty_placeholder();
    *bags = offsets ? offsets->size[0] - arg[LAST_OFFSET].integer : ids->size[0];
    if (*bags < 0)
        return ty_refuse(TY_ERR_SHAPE, "with include_last_offset, offsets cannot be empty");
    ty_tensor *number = offsets ? bags_by_offsets(offsets, ids->size[0]) : ty_positions_along(1, *bags, 0, 2);
    ty_evaluation evaluation = {
        TY_INPUTS(ids, number, *bags, padding + ty_origin(), arg[PADDING].kind != TY_NONE, ty_origin()),
        TY_INT64};
    return ty_flat(ty_evaluate(&formula, &evaluation, NULL));
}

static ty_tensor *embedding_bag(const ty_value *arg)
{
    ty_tensor *ids = arg[INPUT].tensor, *weight = arg[WEIGHT].tensor, *factors = arg[FACTORS].tensor, *y;
    if (ty_require_integer(ids, "input") || ty_require_rank(weight, 2, "weight") ||
        ty_require_float(weight, "weight"))
        return ty_placeholder();
    if (factors && (arg[MODE].integer != SUM || !ty_same_shape(&factors->view, &ids->view)))
        return ty_refuse(TY_ERR_ARGUMENT,
                         "per_sample_weights %s need the mode \"sum\" and the shape of input %s",
                         ty_describe(factors).text, ty_describe(ids).text);
    if (ids->rank == 2 && ty_numel(ids) > 0 && weight->size[0] > 0 && arg[MODE].integer != MAX &&
        !arg[OFFSETS].kind && !arg[PADDING].kind && !arg[MAX_NORM].kind) {
        ty_value share = TY_VALUE(arg[MODE].integer == MEAN ? 1 / (double)ids->size[1] : 1);
        return TY_OP("blend_rows", weight, ids,
                     factors ? factors
                             : ty_full(ids->device, ty_math_dtype(weight->dtype), ids->size, 2, share));
    }
    int64_t bags = 0;
    ty_tensor *bag = assign_bags(arg, &bags);
    ids = ty_flat(ids);
    if (arg[MAX_NORM].kind)
        ty_limit_row_norms(weight, ids, arg + MAX_NORM);
    if (arg[MODE].integer == MAX) {
        ty_tensor *zeros = TY_OP("new_zeros", weight, TY_INTS(bags + 1, weight->size[1]));
        y = TY_OP("index_reduce", zeros, 0, bag, TY_OP("embedding", ids, weight), "amax", false);
    } else {
        y = TY_OP("add_rows", weight, ids, bag, bags + 1, factors ? ty_flat(factors) : NULL);
    }
    if (arg[MODE].integer == MEAN) {
        ty_tensor *sizes = TY_OP("scatter_add_", TY_OP("new_zeros", bag, bags + 1), 0, bag, 1);
        y = TY_OP("div", y, TY_OP("unsqueeze", TY_OP("clamp_min", sizes, 1), 1));
    }
    return ty_cast(TY_OP("narrow", y, 0, 0, bags), weight->dtype);
}

const ty_operator ty_embedding_bag_operators[] = {
    {"embedding_bag",
     "tensor input, tensor weight, tensor offsets=none, real max_norm=none, real norm_type=2, *, "
     "sum|mean|max "
     "mode=mean, tensor per_sample_weights=none, bool include_last_offset=false, position padding_idx=none",
     "Reduces the rows of `weight` that each bag of ids names. The bags are the rows of `input`, or the runs "
     "of a "
     "vector that start at the positions `offsets`. An empty bag gives zeros.",
     .flags = TY_FUNCTIONAL, .run = embedding_bag,
     .example = "F.embedding_bag(ty.tensor({ 3, 1, 2 }):long(), ty.randn(3, 4), ty.tensor({ 1, 3 }):long())"},
    {"add_rows", "tensor table, tensor from, tensor to, int rows, tensor factors=none",
     "Adds each row `from` of the table, times its factor, to the row `to` of a matrix of zeros, in full "
     "precision.",
     .flags = TY_INTERNAL, .run = add_rows, .backward = add_rows_backward, .saves = "table from to factors"},
    {0},
};
