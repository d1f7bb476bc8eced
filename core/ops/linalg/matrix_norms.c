/* Norms of vectors and matrices, and condition numbers. */
#include "ops/linalg/matrices.h"

#include <math.h>

enum { X, ORD, DIM, KEEPDIM, DTYPE };
enum { FROBENIUS, NUCLEAR }; /* an `ord` that is a word arrives as an integer, and a number as a real */

static ty_tensor *input_of(const ty_value *arg)
{
    return arg[DTYPE].kind ? ty_cast(arg[X].tensor, arg[DTYPE].dtype) : arg[X].tensor;
}

static ty_tensor *vector_norm(const ty_value *arg)
{
    return TY_OP("norm", input_of(arg), arg[ORD].kind ? arg[ORD].real : 2.0, arg[DIM], arg[KEEPDIM]);
}

/* Of no sizes at all, the largest is 0. */
static ty_tensor *extreme(ty_tensor *sizes, bool largest)
{
    return TY_OP(!largest ? "amin" : ty_size(sizes, -1) ? "amax" : "sum", sizes, -1);
}

static ty_tensor *norm_of_matrices(ty_tensor *a, ty_value ord)
{
    if (ord.kind == TY_INTEGER)
        return ord.integer == NUCLEAR ? TY_OP("sum", TY_OP("linalg.svdvals", a), -1)
                                      : TY_OP("norm", a, 2.0, TY_INTS(-2, -1));
    double size = fabs(ord.real);
    if (size != 1 && size != 2 && size != INFINITY)
        return ty_refuse(TY_ERR_ARGUMENT,
                         "a matrix norm is \"fro\", \"nuc\", 1, 2, math.huge or minus one of those, not %g",
                         ord.real);
    return extreme(size == 2 ? TY_OP("linalg.svdvals", a) : TY_OP("norm", a, 1.0, size == 1 ? -2 : -1),
                   ord.real > 0);
}

static ty_tensor *matrix_norm(const ty_value *arg)
{
    ty_tensor *a = input_of(arg);
    if (ty_require_matrices(a, "A"))
        return ty_placeholder();
    ty_value dims = arg[DIM].kind ? arg[DIM] : TY_INTS(a->rank - 2, a->rank - 1);
    if (dims.count != 2)
        return ty_refuse(TY_ERR_ARGUMENT, "a matrix norm is over 2 dimensions, not %d", dims.count);
    ty_shape kept = ty_shape_of(a);
    kept.size[dims.integers[0]] = kept.size[dims.integers[1]] = 1;
    ty_tensor *y = norm_of_matrices(TY_OP("movedim", a, dims, TY_INTS(-2, -1)), arg[ORD]);
    return arg[KEEPDIM].integer ? ty_with_shape(y, kept) : y;
}

static ty_tensor *norm(const ty_value *arg)
{
    int count = arg[DIM].kind ? arg[DIM].count : arg[X].tensor->rank;
    if (!arg[ORD].kind || (count <= 1 && arg[ORD].kind == TY_REAL))
        return vector_norm(arg);
    if (count != 2)
        return ty_refuse(TY_ERR_ARGUMENT,
                         "this ord is for %s2 dimensions, not %d; name them in dim, or use vector_norm",
                         arg[ORD].kind == TY_REAL ? "1 or " : "", count);
    return matrix_norm(arg);
}

/* The `norm` outside linalg takes "fro" over any dimensions. */
static ty_tensor *norm_by_word(const ty_value *arg)
{
    if (arg[ORD].integer == FROBENIUS)
        return TY_OP("norm", arg[X], 2.0, arg[DIM], arg[KEEPDIM]);
    return TY_OP("linalg.norm", arg[X], "nuc", arg[DIM], arg[KEEPDIM]);
}

static ty_tensor *cond(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    ty_value p = arg[1].kind ? arg[1] : TY_VALUE(2.0);
    if (p.kind == TY_REAL && fabs(p.real) == 2) {
        ty_tensor *values = TY_OP("linalg.svdvals", a);
        if (ty_size(values, -1) == 0)
            return TY_OP("sum", values, -1);
        return TY_OP("div", TY_OP("select", values, -1, p.real > 0 ? 0 : -1),
                     TY_OP("select", values, -1, p.real > 0 ? -1 : 0));
    }
    ty_value inverse = TY_OP_MANY("linalg.inv_ex", a);
    ty_tensor *is_singular = TY_OP("ne", ty_result(inverse, 1), 0);
    ty_tensor *finite = TY_OP("masked_fill", ty_result(inverse, 0), ty_per_matrix(is_singular), 0);
    return TY_OP("masked_fill", TY_OP("mul", norm_of_matrices(a, p), norm_of_matrices(finite, p)),
                 is_singular, INFINITY);
}

#define OVER ", dims dim=none, bool keepdim=false, *, dtype dtype=none"

const ty_operator ty_matrix_norms_operators[] = {
    {"linalg.vector_norm", "tensor x, real ord=2" OVER,
     "The `ord`-norm over any dimensions, taken as one vector. `ord` may be 0 or infinite.",
     .example = "ty.linalg.vector_norm(ty.randn(2, 3), 1, 2)", .flags = TY_TAKES_COMPLEX, .run = vector_norm},
    {"linalg.matrix_norm", "tensor A, fro|nuc ord=fro" OVER,
     "Over two dimensions, by default the last: the Frobenius norm, or the sum of the singular values.",
     .example = "ty.linalg.matrix_norm(ty.randn(2, 3), \"nuc\")", .flags = TY_TAKES_COMPLEX,
     .run = matrix_norm},
    {"linalg.matrix_norm", "tensor A, real ord" OVER,
     "The largest 1-norm of a column for 1 or of a row for math.huge, or the largest singular value for 2. "
     "Minus those give the smallest.",
     .flags = TY_TAKES_COMPLEX, .run = matrix_norm},
    {"linalg.norm", "tensor x, real ord=none" OVER,
     "`vector_norm` over one dimension, and `matrix_norm` over two. Without `ord`, the 2-norm of the "
     "elements.",
     .example = "ty.linalg.norm(ty.randn(2, 3), 2)", .flags = TY_TAKES_COMPLEX, .run = norm},
    {"linalg.norm", "tensor x, fro|nuc ord" OVER, "`matrix_norm`.", .flags = TY_TAKES_COMPLEX, .run = norm},
    {"norm", "tensor x, fro|nuc p, dims dim=none, bool keepdim=false",
     "The 2-norm, or the sum of a matrix's singular values.", .flags = TY_TAKES_COMPLEX, .run = norm_by_word},
    {"linalg.cond", "tensor A, real p=none",
     "The condition number: the `matrix_norm` of A, by default 2, times that of its inverse.",
     .example = "ty.linalg.cond(ty.randn(3, 3))", .flags = TY_LINALG_FLAGS, .run = cond},
    {"linalg.cond", "tensor A, fro|nuc p", "The same in those norms.", .flags = TY_LINALG_FLAGS, .run = cond},
    {0},
};
