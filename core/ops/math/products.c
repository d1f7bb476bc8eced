/* Products of vectors and matrices beyond the matmul itself. */
#include "backend/samples.h"
#include "ops/geometry.h"

#include <inttypes.h>

static ty_status require_ranks(const ty_value *arg, int first, int second)
{
    TY_TRY(ty_require_rank(arg[0].tensor, first, "the first factor"));
    return ty_require_rank(arg[1].tensor, second, "the second factor");
}

static ty_tensor *sums_of_products(ty_tensor *a, ty_tensor *b)
{
    static ty_formula formula = {.name = "dot", .inputs = "a b", .outputs = "y'", .body = "y = sum(a * b)"};
    ty_dims last = 1U << (TY_MAX(TY_MAX(a->rank, b->rank), 1) - 1);
    return ty_drop_dims(
        ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(a, b), .dtype = a->dtype, .reduced = last}, NULL),
        last);
}

static ty_tensor *dot(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    if (require_ranks(arg, 1, 1) || ty_require_same_dtype(a, "x", b, "other"))
        return ty_placeholder();
    if (a->size[0] != b->size[0])
        return ty_refuse(TY_ERR_SHAPE, "%s and %s differ in length", ty_describe(a).text,
                         ty_describe(b).text);
    return sums_of_products(a, b);
}

static ty_tensor *mv(const ty_value *arg)
{
    require_ranks(arg, 2, 1);
    return TY_OP("matmul", arg[0], arg[1]);
}

static ty_tensor *outer(const ty_value *arg)
{
    require_ranks(arg, 1, 1);
    return TY_OP("mul", TY_OP("unsqueeze", arg[0], 1), arg[1]);
}

static ty_tensor *addmv(const ty_value *arg)
{
    require_ranks(arg + 1, 2, 1);
    ty_tensor *column = TY_OP("addmm", TY_OP("unsqueeze", arg[0], -1), arg[1], TY_OP("unsqueeze", arg[2], -1),
                              arg[3], arg[4]);
    return ty_flat(column);
}

static ty_tensor *tensordot(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    int64_t count = arg[2].integer;
    bool fits = count >= 0 && count <= a->rank && count <= b->rank;
    for (int d = 0; fits && d < count; d++)
        fits = a->size[a->rank - count + d] == b->size[d];
    if (!fits)
        return ty_refuse(TY_ERR_SHAPE, "the last %" PRId64 " sizes of %s must be the first of %s", count,
                         ty_describe(a).text, ty_describe(b).text);
    int rows = a->rank - (int)count, columns = b->rank - (int)count;
    int64_t inner = ty_product(b->size, (int)count);
    ty_tensor *product = TY_OP("mm", TY_RESHAPE(a, ty_product(a->size, rows), inner),
                               TY_RESHAPE(b, inner, ty_product(b->size + count, columns)));
    return ty_with_shape(product, ty_spliced(ty_shape_of(a), rows, (int)count, b->size + count, columns));
}

/* x with the listed dimensions, in their order, at its end or else at its front. */
static ty_tensor *gathered_at(ty_tensor *x, ty_value dims, bool at_end)
{
    int64_t places[TY_MAX_RANK];
    for (int i = 0; i < TY_MIN(dims.count, TY_MAX_RANK); i++)
        places[i] = at_end ? i - dims.count : i;
    return TY_OP("movedim", x, dims, ty_integers_value(places, TY_MIN(dims.count, TY_MAX_RANK)));
}

static ty_tensor *tensordot_of_lists(const ty_value *arg)
{
    if (arg[2].count != arg[3].count)
        return ty_refuse(TY_ERR_ARGUMENT, "got %d dimensions of x but %d of other", arg[2].count,
                         arg[3].count);
    return TY_OP("tensordot", gathered_at(arg[0].tensor, arg[2], true),
                 gathered_at(arg[1].tensor, arg[3], false), arg[2].count);
}

/* beta * x + alpha * a:mm(b), with `arg` as for addmm. */
static ty_tensor *add_product(const ty_value *arg, ty_tensor *a, ty_tensor *b)
{
    return TY_OP("addmm", arg[0], a, b, arg[3], arg[4]);
}

static ty_tensor *addr(const ty_value *arg)
{
    require_ranks(arg + 1, 1, 1);
    return add_product(arg, TY_OP("unsqueeze", arg[1], 1), TY_OP("unsqueeze", arg[2], 0));
}

static ty_tensor *addbmm(const ty_value *arg)
{
    ty_tensor *a = arg[1].tensor, *b = arg[2].tensor;
    if (require_ranks(arg + 1, 3, 3) || a->size[0] != b->size[0] || a->size[2] != b->size[1])
        return ty_refuse(TY_ERR_SHAPE, "cannot multiply the batches %s and %s", ty_describe(a).text,
                         ty_describe(b).text);
    return add_product(arg, TY_OP("flatten", TY_OP("transpose", a, 0, 1), 1), TY_OP("flatten", b, 0, 1));
}

static ty_tensor *inner(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    if (a->rank == 0 || b->rank == 0)
        return TY_OP("mul", a, b);
    return TY_OP("tensordot", a, ty_move_dim(b, b->rank - 1, 0), 1);
}

static ty_tensor *kron(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    ty_shape shape = {TY_MAX(a->rank, b->rank)}, coarse = {0}, fine = {0};
    for (int d = 0; d < shape.rank; d++) {
        int64_t blocks = ty_size(a, d - shape.rank), within = ty_size(b, d - shape.rank);
        if (blocks != 1)
            coarse = ty_spliced(coarse, coarse.rank, 0, &blocks, 1),
            fine = ty_spliced(fine, fine.rank, 0, &(int64_t){1}, 1);
        if (within != 1)
            coarse = ty_spliced(coarse, coarse.rank, 0, &(int64_t){1}, 1),
            fine = ty_spliced(fine, fine.rank, 0, &within, 1);
        if (__builtin_mul_overflow(blocks, within, &shape.size[d]))
            return ty_refuse(TY_ERR_SHAPE, "the product of %s and %s is too large", ty_describe(a).text,
                             ty_describe(b).text);
    }
    return ty_with_shape(TY_OP("mul", ty_with_shape(a, coarse), ty_with_shape(b, fine)), shape);
}

static ty_tensor *bilinear(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor, *weight = arg[2].tensor;
    bool fits = weight->rank == 3 && a->rank > 0 && a->rank == b->rank && ty_size(a, -1) == weight->size[1] &&
                ty_size(b, -1) == weight->size[2];
    for (int d = 0; fits && d < a->rank - 1; d++)
        fits = a->size[d] == b->size[d];
    if (!fits)
        return ty_refuse(TY_ERR_SHAPE,
                         "needs inputs [..., m] and [..., n] and a weight [outputs, m, n], got %s, %s and %s",
                         ty_describe(a).text, ty_describe(b).text, ty_describe(weight).text);
    ty_tensor *pairs = TY_OP("mul", TY_OP("unsqueeze", a, -1), TY_OP("unsqueeze", b, -2));
    return TY_OP("linear", TY_OP("flatten", pairs, -2), TY_OP("flatten", weight, 1), arg[3]);
}

static ty_tensor *cross(const ty_value *arg)
{
    static ty_formula formula = {"cross", "a b c u v w", "x y z",
                                 "x = b * w - c * v; y = c * u - a * w; z = a * v - b * u"};
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    ty_value dim = arg[2];
    if (a->rank != b->rank || ty_size(a, (int)dim.integer) != 3 || ty_size(b, (int)dim.integer) != 3)
        return ty_refuse(TY_ERR_SHAPE, "%s and %s must both have size 3 in dimension %d", ty_describe(a).text,
                         ty_describe(b).text, (int)dim.integer + ty_origin());
    ty_dtype dtype = ty_promote_values(arg, 2);
    if (dtype == TY_BOOL)
        return ty_refuse(TY_ERR_DTYPE, "bool tensors have no cross product; convert with :long()");
    ty_shape shape = ty_common_shape((ty_tensor *[]){a, b}, 2);
    ty_tensor *y = ty_empty(a->device, dtype, shape.size, shape.rank);
    ty_value parts[6];
    ty_evaluation evaluation = {parts, 6, dtype};
    for (int i = 0; i < 3; i++) {
        parts[i] = TY_VALUE(TY_OP("select", a, dim, i)), parts[3 + i] = TY_VALUE(TY_OP("select", b, dim, i));
        evaluation.into[i] = TY_OP("select", y, dim, i);
    }
    ty_evaluate(&formula, &evaluation, NULL);
    return y;
}

static void cross_backward(const ty_backward *b)
{
    if (b->needs[0])
        b->d[0] = TY_OP("cross", TY_OP("conj", b->arg[1]), b->grad[0], b->arg[2]);
    if (b->needs[1])
        b->d[1] = TY_OP("cross", b->grad[0], TY_OP("conj", b->arg[0]), b->arg[2]);
}

/* Between the rows of a and b, which broadcast, for a p of 1 or 2. The differences are never stored. */
static ty_tensor *distances_by_gaps(ty_tensor *a, ty_tensor *b, double p)
{
    static ty_formula manhattan = {"cdist", "a b", "y'", "y = sum(abs(a - b))"};
    static ty_formula euclidean = {"cdist", "a b", "y'", "y = sqrt(sum(square(a - b)))",
                                   "d_a = where(y == 0, 0, g * (a - b) / where(y == 0, 1, y)); d_b = -d_a"};
    ty_dims last = 1U << (TY_MAX(TY_MAX(a->rank, b->rank), 1) - 1);
    return ty_drop_dims(ty_evaluate(p == 1 ? &manhattan : &euclidean,
                                    &(ty_evaluation){TY_INPUTS(a, b), ty_precise_dtype(a), last}, NULL),
                        last);
}

/* The rows of x, broadcast to the batch of `table`, at the positions `along` and those of `pairs` in the
 * batch. */
static ty_tensor *rows_at(ty_tensor *x, const ty_tensor *table, ty_value pairs, ty_tensor *along)
{
    ty_tensor *positions[TY_MAX_RANK];
    for (int d = 0; d < table->rank - 1; d++)
        positions[d] = d < table->rank - 2 ? pairs.tensors[d] : along;
    x = ty_expanded(x, ty_spliced(ty_shape_of(table), table->rank - 2, 2, x->size + x->rank - 2, 2));
    return TY_OP("index", x, ty_tensors_value(positions, table->rank - 1));
}

/* From the rows' products, in float64. The pairs that lie so close that cancellation would cost float32 a
 * digit are measured again, which waits for the device. NULL if those are many. */
static ty_tensor *distances_by_matmul(ty_tensor *a, ty_tensor *b)
{
    static ty_formula squares = {"cdist_lengths", "x", "y'", "y = sum(x * x)"};
    static ty_formula distances = {
        "cdist", "product of_a of_b", "y is_near",
        "both = of_a + of_b; square = both - 2 * product; is_far = square > both * 1e-7;"
        "y = sqrt(where(is_far, square, 1)); is_near = !is_far"};
    ty_tensor *rows[2], *lengths[2], *found[2];
    for (int i = 0; i < 2; i++) {
        rows[i] = ty_cast(i ? b : a, TY_FLOAT64);
        lengths[i] = ty_evaluate(
            &squares, &(ty_evaluation){TY_INPUTS(rows[i]), TY_FLOAT64, 1U << ((i ? b : a)->rank - 1)}, NULL);
    }
    ty_evaluation evaluation = {TY_INPUTS(TY_OP("matmul", rows[0], TY_OP("transpose", rows[1], -1, -2)),
                                          lengths[0], TY_OP("transpose", lengths[1], -1, -2)),
                                TY_FLOAT64, .output_dtype = {ty_precise_dtype(a), TY_BOOL}};
    ty_tensor *y = ty_evaluate(&distances, &evaluation, found);
    ty_value pairs = ty_failure() ? TY_DEFAULT : TY_OP_MANY("nonzero", found[1], true);
    if (ty_failure() || ty_numel(pairs.tensors[0]) == 0)
        return y;
    if (ty_numel(pairs.tensors[0]) * ty_size(a, -1) > ty_numel(y) + ty_numel(a) + ty_numel(b))
        return NULL;
    ty_tensor *exact = distances_by_gaps(rows_at(a, y, pairs, pairs.tensors[y->rank - 2]),
                                         rows_at(b, y, pairs, pairs.tensors[y->rank - 1]), 2);
    return TY_OP(ty_needs_grad(y) ? "index_put" : "index_put_", y, pairs, exact);
}

static ty_tensor *cdist(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    if (ty_require_float(a, "x1") || ty_require_same_dtype(a, "x1", b, "x2"))
        return ty_placeholder();
    if (a->rank < 2 || b->rank < 2 || ty_size(a, -1) != ty_size(b, -1) || !(arg[2].real >= 0))
        return ty_refuse(TY_ERR_SHAPE, "needs rows of one length and a p of 0 or more, got %s, %s and %g",
                         ty_describe(a).text, ty_describe(b).text, arg[2].real);
    bool may_wait = !ty_this_thread()->recorder && !ty_is_sample(a) && !ty_is_sample(b);
    ty_tensor *y =
        arg[2].real == 2 && may_wait && a->dtype != TY_FLOAT64 && TY_MIN(ty_size(a, -2), ty_size(b, -2)) >= 32
            ? distances_by_matmul(a, b)
            : NULL;
    if (y)
        return y;
    a = TY_OP("unsqueeze", a, -2), b = TY_OP("unsqueeze", b, -3);
    return arg[2].real == 1 || arg[2].real == 2 ? distances_by_gaps(a, b, arg[2].real)
                                                : TY_OP("norm", TY_OP("sub", a, b), arg[2], -1);
}

static ty_tensor *sparse_mv(const ty_value *arg)
{
    ty_tensor *matrix = arg[0].tensor, *positions = arg[1].tensor, *values = arg[2].tensor;
    if (ty_require_rank(matrix, 2, "matrix") || ty_require_integer(positions, "positions") ||
        ty_require_same_dtype(matrix, "matrix", values, "values"))
        return ty_placeholder();
    if (positions->rank == 0 || !ty_same_shape(&positions->view, &values->view))
        return ty_refuse(TY_ERR_SHAPE,
                         "positions %s and values %s must be vectors, or batches of them, of one shape",
                         ty_describe(positions).text, ty_describe(values).text);
    ty_tensor *columns = TY_OP("index_select", TY_OP("t", matrix), 0, ty_flat(positions));
    columns = ty_with_shape(columns, ty_spliced(ty_shape_of(positions), positions->rank, 0, matrix->size, 1));
    return sums_of_products(TY_OP("transpose", columns, -1, -2), TY_OP("unsqueeze", values, -2));
}

const ty_operator ty_products_operators[] = {
    {.name = "dot",
     .args = "tensor x, tensor other",
     .flags = TY_AUTOCAST_FLOAT,
     .run = dot,
     .doc = "The sum of the products of two vectors' elements.",
     .example = "ty.tensor({ 3, 1, 2 }):dot(ty.ones(3))"},
    {.name = "mv",
     .args = "tensor x, tensor vec",
     .run = mv,
     .doc = "A matrix times a vector.",
     .example = "ty.randn(2, 3):mv(ty.ones(3))"},
    {.name = "outer",
     .args = "tensor x, tensor vec2",
     .run = outer,
     .doc = "The matrix of products of two vectors' elements.",
     .example = "ty.tensor({ 3, 1, 2 }):outer(ty.ones(2))"},
    {.name = "addmv",
     .args = "tensor x, tensor mat, tensor vec, *, number beta=1, number alpha=1",
     .run = addmv,
     .doc = "beta * x + alpha * mv(mat, vec).",
     .example = "ty.ones(2):addmv(ty.randn(2, 3), ty.ones(3))"},
    {.name = "tensordot",
     .args = "tensor x, tensor other, int dims=2",
     .run = tensordot,
     .doc = "Contracts the last `dims` dimensions of x with the first of `other`. einsum does the general "
            "case.",
     .example = "ty.tensordot(ty.ones(2, 3, 4), ty.ones(3, 4, 5))"},
    {"tensordot", "tensor x, tensor other, positions dims, positions other_dims",
     "Contracts the listed dimensions of x with those of `other`, in pairs.", .run = tensordot_of_lists},
    {"addr", "tensor x, tensor vec1, tensor vec2, *, number beta=1, number alpha=1",
     "beta * x + alpha * outer(vec1, vec2).", .flags = TY_TAKES_COMPLEX, .run = addr,
     .example = "ty.zeros(2, 3):addr(ty.ones(2), ty.range(1, 3):float())"},
    {"addbmm", "tensor x, tensor batch1, tensor batch2, *, number beta=1, number alpha=1",
     "beta * x + alpha * the sum over the batch of bmm(batch1, batch2).", .flags = TY_TAKES_COMPLEX,
     .run = addbmm, .example = "ty.zeros(2, 4):addbmm(ty.randn(5, 2, 3), ty.randn(5, 3, 4))"},
    {"inner", "tensor x, tensor other",
     "The dot product of each of x's vectors along the last dimension with each of other's.",
     .flags = TY_TAKES_COMPLEX, .run = inner, .example = "ty.inner(ty.randn(2, 3), ty.randn(4, 3))"},
    {"kron", "tensor x, tensor other",
     "The Kronecker product: a block for each element of x, which is that times `other`.",
     .flags = TY_TAKES_COMPLEX, .run = kron, .example = "ty.kron(ty.eye(2), ty.ones(2, 2))"},
    {"bilinear", "tensor input1, tensor input2, tensor weight, tensor bias=none",
     "For each matrix of `weight`, input1 times it times input2, plus bias.",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_LOW, .run = bilinear,
     .example = "F.bilinear(ty.randn(5, 2), ty.randn(5, 3), ty.randn(4, 2, 3))"},
    {.name = "cross",
     .args = "tensor x, tensor other, dim dim=-1",
     .run = cross,
     .backward = cross_backward,
     .saves = "x other",
     .doc = "The cross products of the vectors of length 3 along `dim`.",
     .example = "ty.eye(3)[1]:cross(ty.eye(3)[2])"},
    {.name = "cdist",
     .args = "tensor x1, tensor x2, real p=2",
     .flags = TY_AUTOCAST_FLOAT,
     .run = cdist,
     .doc = "The p-norm distance between each row of x1 and each row of x2.",
     .example = "ty.cdist(ty.randn(2, 3), ty.randn(4, 3))"},
    {.name = "sparse_mv",
     .args = "tensor matrix, tensor positions, tensor values",
     .run = sparse_mv,
     .doc = "A matrix times the vector that has `values` at `positions` and zeros elsewhere, at a cost that "
            "follows their number. Leading dimensions of both are a batch, and repeated positions add up.",
     .example = "ty.randn(2, 1000):sparse_mv(ty.tensor({ 7, 950 }):long(), ty.tensor({ 1, 2 }))"},
    {0},
};
