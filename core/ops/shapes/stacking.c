/* NumPy's ways to join tensors, and to give them a common rank or shape. */
#include "ops/geometry.h"

/* Rank 0 stands for a column. */
static ty_tensor *with_rank(ty_tensor *x, int rank)
{
    if (x->rank >= (rank ? rank : 2))
        return x;
    ty_shape matrix = {2, {ty_size(x, -2), ty_size(x, -1), 1}};
    return ty_with_shape(x, rank == 0   ? (ty_shape){2, {ty_numel(x), 1}}
                            : rank == 1 ? (ty_shape){1, {1}}
                                        : (ty_shape){rank, {matrix.size[0], matrix.size[1], 1}});
}

static ty_value all_with_rank(ty_value tensors, int rank)
{
    ty_value list = ty_results(tensors.tensors, tensors.count);
    for (int i = 0; i < list.count; i++)
        ((ty_tensor **)list.tensors)[i] = with_rank(list.tensors[i], rank);
    return list;
}

#define AT_LEAST(rank) \
    static ty_value atleast_##rank##d(const ty_value *arg) \
    { \
        return all_with_rank(arg[0], rank); \
    }
AT_LEAST(1)
AT_LEAST(2)
AT_LEAST(3)

static ty_tensor *hstack(const ty_value *arg)
{
    return TY_OP("cat", all_with_rank(arg[0], 1), (int)(arg[0].count && arg[0].tensors[0]->rank > 1));
}

static ty_tensor *vstack(const ty_value *arg)
{
    return TY_OP("cat", all_with_rank(arg[0], 2), 0);
}

static ty_tensor *dstack(const ty_value *arg)
{
    return TY_OP("cat", all_with_rank(arg[0], 3), 2);
}

static ty_tensor *column_stack(const ty_value *arg)
{
    return TY_OP("cat", all_with_rank(arg[0], 0), 1);
}

static ty_tensor *block_diag(const ty_value *arg)
{
    ty_value blocks = all_with_rank(arg[0], 2);
    int64_t width = 0, before = 0;
    for (int i = 0; i < blocks.count && !ty_require_rank(blocks.tensors[i], 2, "each block"); i++)
        width += blocks.tensors[i]->size[1];
    for (int i = 0; i < blocks.count && !ty_failure(); i++) {
        int64_t own = blocks.tensors[i]->size[1];
        ((ty_tensor **)blocks.tensors)[i] =
            TY_OP("pad", blocks.tensors[i], TY_INTS(before, width - before - own));
        before += own;
    }
    return TY_OP("cat", blocks, 0);
}

static ty_value broadcast_tensors(const ty_value *arg)
{
    ty_shape shape = ty_common_shape(arg[0].tensors, arg[0].count);
    ty_value list = ty_results(arg[0].tensors, arg[0].count);
    for (int i = 0; i < list.count; i++)
        ((ty_tensor **)list.tensors)[i] = ty_expanded(list.tensors[i], shape);
    return list;
}

static ty_tensor *sum_to_size(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    ty_shape shape = ty_check_shape(arg[1].integers, arg[1].count)
                         ? (ty_shape){0}
                         : ty_spliced((ty_shape){0}, 0, 0, arg[1].integers, arg[1].count);
    int64_t dims[TY_MAX_RANK];
    int count = 0, added = x->rank - shape.rank;
    bool fits = added >= 0;
    for (int d = 0; fits && d < x->rank; d++)
        if (d < added || shape.size[d - added] != x->size[d]) {
            fits = d < added || shape.size[d - added] == 1;
            dims[count++] = d;
        }
    if (!fits)
        return ty_refuse(TY_ERR_SHAPE, "the shape %s does not broadcast to %s",
                         ty_format_shape(shape.size, shape.rank).text, ty_describe(x).text);
    return count ? ty_with_shape(TY_OP("sum", x, ty_integers_value(dims, count)), shape) : x;
}

#define JOIN(name, doc, call) \
    { \
#name, "tensors tensors", (doc), .flags = TY_TAKES_COMPLEX, .run = (name), \
                                         .example = "ty." #name call \
    }
#define EACH(name, doc, call) \
    { \
#name, "tensors tensors", (doc), .returns = "tensor first, tensor ...", .flags = TY_TAKES_COMPLEX, \
                                         .run_many = (name), .example = "ty." #name call \
    }

const ty_operator ty_stacking_operators[] = {
    JOIN(hstack, "Joins vectors end to end, and other tensors along their second dimension.",
         "({ ty.ones(2), ty.zeros(3) })"),
    JOIN(vstack, "Joins tensors along the first dimension, with vectors as rows.",
         "({ ty.ones(3), ty.zeros(2, 3) })"),
    JOIN(dstack, "Joins tensors along the third dimension, after atleast_3d.",
         "({ ty.ones(2, 3), ty.zeros(2, 3) })"),
    JOIN(column_stack, "Joins tensors along the second dimension, with vectors as columns.",
         "({ ty.ones(3), ty.zeros(3, 2) })"),
    JOIN(block_diag, "A matrix with these matrices along its diagonal, and zeros elsewhere.",
         "(ty.ones(2, 2), ty.ones(1, 3))"),
    EACH (atleast_1d, "Each tensor, as a vector if it has no dimensions.", "(ty.tensor(7))"),
    EACH (atleast_2d, "Each tensor, as one row if it has fewer than two dimensions.", "(ty.ones(3))"),
    EACH (atleast_3d,
          "Each tensor after atleast_2d, with a last dimension of size 1 if it then has only two.",
          "(ty.ones(3))"),
    EACH (broadcast_tensors, "Views of the tensors, expanded to their common shape.",
          "(ty.ones(3), ty.zeros(2, 1))"),
    {"sum_to_size", "tensor x, shape size",
     "Sums x over the dimensions along which `size` would broadcast to it.", .flags = TY_TAKES_COMPLEX,
     .run = sum_to_size, .example = "ty.ones(2, 3):sum_to_size(1, 3)"},
    {0},
};
