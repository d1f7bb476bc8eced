/* Diagonals and triangles of matrices. */
#include "ops/geometry.h"

static ty_status require_matrices(const ty_tensor *x)
{
    if (x->rank < 2)
        return ty_fail(TY_ERR_SHAPE, "x must have at least 2 dimensions, got %s", ty_describe(x).text);
    return TY_OK;
}

static ty_tensor *triangle(const ty_value *arg, bool upper)
{
    static ty_formula formulas[] = {
        {.name = "tril",
         .inputs = "x #row #column #k",
         .outputs = "y",
         .body = "y = where(column <= row + k, x, 0)"},
        {.name = "triu",
         .inputs = "x #row #column #k",
         .outputs = "y",
         .body = "y = where(column >= row + k, x, 0)"},
    };
    ty_tensor *x = arg[0].tensor;
    if (require_matrices(x))
        return ty_placeholder();
    int64_t k = TY_MAX(TY_MIN(arg[1].integer, ty_size(x, -1)), -ty_size(x, -2));
    return ty_evaluate(&formulas[upper],
                       &(ty_evaluation){TY_INPUTS(x, ty_positions_along(0, ty_size(x, -2), 0, 2),
                                                  ty_positions_along(0, ty_size(x, -1), 1, 2), k),
                                        .dtype = x->dtype},
                       NULL);
}

static ty_tensor *tril(const ty_value *arg)
{
    return triangle(arg, false);
}

static ty_tensor *triu(const ty_value *arg)
{
    return triangle(arg, true);
}

static ty_tensor *diagonal(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int rows = (int)arg[2].integer, columns = (int)arg[3].integer;
    if (require_matrices(x))
        return ty_placeholder();
    if (rows == columns)
        return ty_refuse(TY_ERR_ARGUMENT, "dim1 and dim2 must differ, but both are %d", rows + ty_origin());
    int64_t offset = TY_MAX(TY_MIN(arg[1].integer, x->size[columns]), -x->size[rows]);
    int64_t first_row = TY_MAX(-offset, 0), first_column = TY_MAX(offset, 0);
    int64_t length = TY_MIN(x->size[rows] - first_row, x->size[columns] - first_column);
    ty_view view = {.storage = x->storage, .offset = x->offset, .dtype = x->dtype};
    for (int d = 0; d < x->rank; d++)
        if (d != rows && d != columns) {
            view.size[view.rank] = x->size[d];
            view.stride[view.rank++] = x->stride[d];
        }
    view.size[view.rank] = length;
    view.stride[view.rank++] = x->stride[rows] + x->stride[columns];
    if (length > 0)
        view.offset += first_row * x->stride[rows] + first_column * x->stride[columns];
    return ty_restride(x, &view);
}

static void diagonal_backward(const ty_backward *b)
{
    b->d[0] = ty_zeros_like(b->arg[0].tensor);
    ty_assign(TY_OP("diagonal", b->d[0], b->arg[1], b->arg[2], b->arg[3]), TY_VALUE(b->grad[0]));
}

static ty_tensor *diag_embed(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    int64_t offset = TY_MAX(TY_MIN(arg[1].integer, INT64_MAX / 4), -INT64_MAX / 4);
    if (x->rank == 0)
        return ty_refuse(TY_ERR_SHAPE, "x must have at least 1 dimension, got %s", ty_describe(x).text);
    int64_t side = ty_size(x, -1) + (offset < 0 ? -offset : offset);
    ty_shape shape = ty_spliced(ty_shape_of(x), x->rank - 1, 1, (int64_t[]){side, side}, 2);
    ty_tensor *result = ty_full(x->device, x->dtype, shape.size, shape.rank, ty_integer_value(0));
    ty_assign(TY_OP("diagonal", result, offset, -2, -1), arg[0]);
    return TY_OP("movedim", result, TY_INTS(-2, -1), TY_INTS(arg[2].integer, arg[3].integer));
}

static ty_tensor *diag(const ty_value *arg)
{
    if (arg[0].tensor->rank == 1)
        return TY_OP("diag_embed", arg[0], arg[1]);
    if (arg[0].tensor->rank != 2)
        return ty_refuse(TY_ERR_SHAPE, "x must be a vector or a matrix, got %s",
                         ty_describe(arg[0].tensor).text);
    return TY_OP("clone", TY_OP("diagonal", arg[0], arg[1]));
}

static ty_tensor *diagflat(const ty_value *arg)
{
    return TY_OP("diag_embed", ty_flat(arg[0].tensor), arg[1]);
}

static ty_tensor *trace(const ty_value *arg)
{
    ty_require_rank(arg[0].tensor, 2, "x");
    return TY_OP("sum", TY_OP("diagonal", arg[0]));
}

const ty_operator ty_diagonals_operators[] = {
    {.name = "tril",
     .args = "tensor x, int diagonal=0",
     .flags = TY_IN_PLACE_TOO,
     .run = tril,
     .doc = "Zeroes each matrix above a diagonal: 0 is the main one, and positive ones lie above it.",
     .example = "ty.ones(3, 3):tril()"},
    {.name = "triu",
     .args = "tensor x, int diagonal=0",
     .flags = TY_IN_PLACE_TOO,
     .run = triu,
     .doc = "Zeroes each matrix below a diagonal: 0 is the main one, and positive ones lie above it.",
     .example = "ty.ones(3, 3):triu(1)"},
    {.name = "diagonal",
     .args = "tensor x, int offset=0, dim dim1=0, dim dim2=1",
     .run = diagonal,
     .backward = diagonal_backward,
     .doc = "A view of a diagonal of two dimensions, as the last dimension.",
     .example = "ty.range(1, 6):view(2, 3):diagonal()"},
    {.name = "diag_embed",
     .args = "tensor x, int offset=0, newdim dim1=-2, newdim dim2=-1",
     .run = diag_embed,
     .doc = "Square matrices with x's last dimension on a diagonal and zeros elsewhere.",
     .example = "ty.range(1, 6):view(2, 3):diag_embed()"},
    {.name = "diag",
     .args = "tensor x, int diagonal=0",
     .run = diag,
     .doc = "A matrix with the vector x on a diagonal, or a copy of that diagonal of the matrix x.",
     .example = "ty.tensor({ 3, 1, 2 }):diag()"},
    {"diagflat", "tensor x, int offset=0", "A matrix with all of x's elements on a diagonal.",
     .flags = TY_TAKES_COMPLEX, .run = diagflat, .example = "ty.ones(2, 2):diagflat()"},
    {.name = "trace",
     .args = "tensor x",
     .run = trace,
     .doc = "The sum of a matrix's main diagonal.",
     .example = "ty.eye(3):trace()"},
    {0},
};
