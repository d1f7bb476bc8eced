/* Products of vectors and matrices beyond the matmul itself. */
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

static ty_tensor *cross(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    ty_value dim = arg[2];
    if (a->rank != b->rank || ty_size(a, (int)dim.integer) != 3 || ty_size(b, (int)dim.integer) != 3)
        return ty_refuse(TY_ERR_SHAPE, "%s and %s must both have size 3 in dimension %d", ty_describe(a).text,
                         ty_describe(b).text, (int)dim.integer + ty_origin());
    ty_tensor *shifted =
        TY_OP("sub", TY_OP("mul", a, TY_OP("roll", b, -1, dim)), TY_OP("mul", TY_OP("roll", a, -1, dim), b));
    return TY_OP("roll", shifted, -1, dim);
}

static ty_tensor *cdist(const ty_value *arg)
{
    /* The differences are never stored for the usual p. */
    static ty_formula euclidean = {
        .name = "cdist",
        .inputs = "a b",
        .outputs = "y'",
        .body = "y = sqrt(sum(square(a - b)))",
        .grad = "d_a = where(y == 0, 0, g * (a - b) / where(y == 0, 1, y)); d_b = -d_a"};
    ty_tensor *a = arg[0].tensor, *b = arg[1].tensor;
    if (ty_require_float(a, "x1") || ty_require_same_dtype(a, "x1", b, "x2"))
        return ty_placeholder();
    if (a->rank < 2 || b->rank < 2 || ty_size(a, -1) != ty_size(b, -1) || !(arg[2].real >= 0))
        return ty_refuse(TY_ERR_SHAPE, "needs rows of one length and a p of 0 or more, got %s, %s and %g",
                         ty_describe(a).text, ty_describe(b).text, arg[2].real);
    a = TY_OP("unsqueeze", a, -2), b = TY_OP("unsqueeze", b, -3);
    if (arg[2].real != 2)
        return TY_OP("norm", TY_OP("sub", a, b), arg[2], -1);
    ty_dims last = 1U << (TY_MAX(TY_MAX(a->rank, b->rank), 1) - 1);
    return ty_drop_dims(
        ty_evaluate(&euclidean,
                    &(ty_evaluation){TY_INPUTS(a, b), .dtype = ty_precise_dtype(a), .reduced = last}, NULL),
        last);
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
    {.name = "cross",
     .args = "tensor x, tensor other, dim dim=-1",
     .run = cross,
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
