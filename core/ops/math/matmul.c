/* Matrix multiplication. */
#include "ops/math/matmul.h"

#include "autograd/transforms.h"
#include "backend/host.h"
#include "backend/matmul.h"
#include "ops/geometry.h"
#include "ops/math/quantized.h"

enum { A, B, BIAS, ADDEND, ALPHA, BETA };

static _Thread_local bool forbids_tf32;

/* x, a matrix or a batch of them, as [batch, rows, columns]. False if its strides do not suit the kernel. */
static bool as_operand(const ty_tensor *x, ty_operand *operand)
{
    *operand = ty_operand_of(x);
    int64_t rows = ty_size(x, -2);
    int64_t columns = ty_size(x, -1);
    int64_t down = x->stride[TY_MAX(x->rank - 2, 0)];
    int64_t across = x->stride[TY_MAX(x->rank - 1, 0)];
    if (columns == 1 && down >= 1)
        across = 1;
    if (rows == 1) {
        across = columns == 1 ? 1 : across;
        down = across == 1 ? columns : 1;
    }
    operand->view = (ty_view){x->storage,
                              x->offset,
                              x->dtype,
                              3,
                              {ty_size(x, -3), rows, columns},
                              {x->rank == 3 && x->size[0] > 1 ? x->stride[0] : 0, down, across}};
    return (across == 1 && down >= columns) || (down == 1 && across >= rows);
}

ty_operand ty_matrix_operand(ty_tensor *x)
{
    ty_operand operand;
    /* Some BLAS kernels count a few rows' strides in 32 bits, which rows this far apart would overflow. */
    bool is_spread = ty_span(&x->view) > TY_MAX(INT32_MAX, 8 * ty_numel(x));
    if (!as_operand(x, &operand) || is_spread)
        as_operand(ty_copy(x, x->device, x->dtype, NULL), &operand);
    return operand;
}

ty_operand ty_dense_matrix_operand(ty_tensor *x)
{
    ty_operand operand = ty_matrix_operand(ty_contiguous(x));
    ty_row_major_strides(operand.size, 3, operand.stride);
    return operand;
}

static ty_tensor *product_by_formula(const ty_value *arg)
{
    static ty_formula formula = {"matmul", "a b", "y'", "y = sum(a * b)"};
    ty_tensor *a = arg[A].tensor;
    ty_dims inner = 1U << (a->rank - 1);
    ty_evaluation evaluation = {TY_INPUTS(TY_OP("unsqueeze", a, -1), TY_OP("unsqueeze", arg[B], -3)),
                                a->dtype, inner};
    return ty_contiguous(ty_drop_dims(ty_evaluate(&formula, &evaluation, NULL), inner));
}

/* Only the CPU has a kernel for integers, and a recorder's passes take every matmul to be of floats. */
static bool suits_integer_kernel(const ty_tensor *a, const ty_tensor *b)
{
    return ty_is_integer(a->dtype) && ty_is_eager_on_host(a) && ty_is_eager_on_host(b) && ty_numel(a) > 0 &&
           ty_size(b, -1) >= 16 && (ty_size(a, -2) >= 8 || b->stride[b->rank - 1] == 1);
}

static ty_tensor *integer_product(ty_tensor *a, ty_tensor *b)
{
    int64_t size[] = {ty_size(a, -3), ty_size(a, -2), ty_size(b, -1)};
    ty_tensor *y = ty_empty(a->device, a->dtype, size + 3 - a->rank, a->rank);
    ty_operand operand[TY_MATMUL_OPERANDS] = {[TY_MATMUL_A] = ty_matrix_operand(a),
                                              [TY_MATMUL_B] = ty_matrix_operand(b),
                                              [TY_MATMUL_OUT] = ty_dense_matrix_operand(y)};
    if (operand[TY_MATMUL_B].stride[2] != 1)
        operand[TY_MATMUL_B] = ty_dense_matrix_operand(b);
    ty_task task = ty_plain_matmul(a->device, "matmul", operand);
    ty_run(&task);
    return y;
}

/* For integers, and for an inner size of 0. */
static ty_tensor *matmul_in_steps(const ty_value *arg)
{
    ty_tensor *a = arg[A].tensor, *b = arg[B].tensor;
    ty_tensor *y = suits_integer_kernel(a, b) ? integer_product(a, b) : product_by_formula(arg);
    if (ty_as_real(arg[ALPHA]) != 1)
        y = TY_OP("mul", y, arg[ALPHA]);
    if (arg[BIAS].tensor)
        y = TY_OP("add", y, arg[BIAS]);
    return arg[ADDEND].tensor ? TY_OP("add", y, arg[ADDEND], arg[BETA]) : y;
}

static ty_tensor *batched_matmul(const ty_value *arg)
{
    ty_tensor *a = arg[A].tensor;
    ty_tensor *b = arg[B].tensor;
    if (!ty_is_float(a->dtype) || ty_size(a, -1) == 0)
        return matmul_in_steps(arg);
    int64_t size[] = {ty_size(a, -3), ty_size(a, -2), ty_size(b, -1)};
    ty_tensor *y = ty_empty(a->device, a->dtype, size + 3 - a->rank, a->rank);
    ty_operand operand[TY_MATMUL_OPERANDS] = {[TY_MATMUL_A] = ty_matrix_operand(a),
                                              [TY_MATMUL_B] = ty_matrix_operand(b),
                                              [TY_MATMUL_OUT] = ty_dense_matrix_operand(y)};
    if (arg[BIAS].tensor)
        operand[TY_MATMUL_BIAS] = ty_operand_of(ty_contiguous(arg[BIAS].tensor));
    if (arg[ADDEND].tensor)
        operand[TY_MATMUL_ADDEND] = ty_dense_matrix_operand(TY_OP("expand", arg[ADDEND], ty_shape_value(y)));
    ty_task task = ty_plain_matmul(a->device, "matmul", operand);
    task.as.matmul.alpha = ty_as_real(arg[ALPHA]);
    task.as.matmul.beta = arg[ADDEND].tensor ? ty_as_real(arg[BETA]) : 0;
    task.as.matmul.tf32 = ty_settings.tf32 && a->dtype == TY_FLOAT32 && !forbids_tf32;
    if (!ty_is_half(a->dtype) || ty_failure() || ty_supports(&task)) {
        ty_run(&task);
        return y;
    }
    ty_value wide[BETA + 1];
    for (int i = 0; i <= BETA; i++)
        wide[i] = arg[i].kind == TY_TENSOR ? ty_tensor_value(ty_cast(arg[i].tensor, TY_FLOAT32)) : arg[i];
    return ty_cast(batched_matmul(wide), a->dtype);
}

/* alpha * left x right, lying in memory as `like` does, so that a weight's gradient needs no copy. */
static ty_tensor *matmul_like(const ty_tensor *like, ty_tensor *left, ty_tensor *right, ty_value alpha)
{
    if (!ty_is_column_major(like))
        return TY_OP("batched_matmul", left, right, NULL, NULL, alpha);
    ty_tensor *flipped =
        TY_OP("batched_matmul", ty_transpose(right, -2, -1), ty_transpose(left, -2, -1), NULL, NULL, alpha);
    return ty_transpose(flipped, -2, -1);
}

static void batched_matmul_backward(const ty_backward *step)
{
    const ty_value *arg = step->arg;
    ty_tensor *g = step->grad[0];
    ty_computes_gradient_of(A);
    if (step->needs[A])
        step->d[A] = matmul_like(arg[A].tensor, g, ty_transpose(arg[B].tensor, -2, -1), arg[ALPHA]);
    ty_computes_gradient_of(B);
    if (step->needs[B])
        step->d[B] = matmul_like(arg[B].tensor, ty_transpose(arg[A].tensor, -2, -1), g, arg[ALPHA]);
    ty_computes_gradient_of(-1);
    step->d[BIAS] = g;
    if (step->needs[ADDEND])
        step->d[ADDEND] = ty_as_real(arg[BETA]) == 1 ? g : TY_OP("mul", g, arg[BETA]);
}

ty_status ty_check_factors(const ty_tensor *a, const ty_tensor *b, int64_t inner)
{
    if (a->rank == 0 || b->rank == 0)
        return ty_fail(TY_ERR_SHAPE, "cannot multiply %s by %s as matrices; use * for single numbers",
                       ty_describe(a).text, ty_describe(b).text);
    if (ty_size(a, -1) != inner)
        return ty_fail(TY_ERR_SHAPE, "cannot multiply %s by %s: the inner sizes %lld and %lld differ",
                       ty_describe(a).text, ty_describe(b).text, (long long)ty_size(a, -1), (long long)inner);
    if (a->dtype == TY_BOOL)
        return ty_fail(TY_ERR_DTYPE, "does not take bool tensors; convert with :float()");
    return ty_require_same_dtype(a, "one factor", b, "the other");
}

static int64_t padding_for(const ty_tensor *x, int64_t other, int64_t width)
{
    const ty_backend *backend = x->device->backend;
    return backend->matmul_padding && !ty_failure()
               ? backend->matmul_padding(x->dtype, x->size[0], other, width)
               : 0;
}

/* Padding the factors here, not in the kernel, serves both gradients with one copy, and in a compiled step
 * the loops beside it take the copies in. */
static ty_tensor *matrix_times(ty_tensor *x, ty_tensor *b, ty_tensor *bias)
{
    int64_t width = ty_size(b, 1), missing = padding_for(x, ty_size(x, 1), width);
    int64_t more_terms = x->size[0] >= width ? padding_for(x, width, ty_size(x, 1)) : 0;
    if (more_terms) {
        x = ty_append_zeros(x, 1, more_terms);
        b = ty_transpose(ty_append_zeros(ty_transpose(b, 0, 1), 1, more_terms), 0, 1);
    }
    if (!missing)
        return TY_OP("batched_matmul", x, b, bias);
    b = ty_transpose(ty_append_zeros(ty_transpose(b, 0, 1), 0, missing), 0, 1);
    ty_tensor *y = TY_OP("batched_matmul", x, b, bias ? ty_append_zeros(bias, 0, missing) : NULL);
    return ty_contiguous(ty_result(TY_OP_MANY("split", y, TY_INTS(width, missing), 1), 0));
}

/* x[..., k] times the matrix b, as one matmul. */
static ty_tensor *rows_times(ty_tensor *x, ty_tensor *b, ty_tensor *bias)
{
    if (x->rank == 2)
        return matrix_times(x, b, bias);
    ty_view shape = x->view;
    shape.size[x->rank - 1] = ty_size(b, 1);
    ty_tensor *rows = TY_RESHAPE(x, ty_product(x->size, x->rank - 1), ty_size(x, -1));
    return ty_reshape(matrix_times(rows, b, bias), shape.size, shape.rank);
}

/* x with the batch dimensions of `shape`, merged into one. */
static ty_tensor *batch_of(ty_tensor *x, ty_view shape)
{
    int batch_rank = shape.rank - 2;
    shape.size[batch_rank] = ty_size(x, -2);
    shape.size[batch_rank + 1] = ty_size(x, -1);
    if (!ty_same_shape(&x->view, &shape))
        x = TY_OP("expand", x, ty_integers_value(shape.size, shape.rank));
    return shape.rank == 3
               ? x
               : TY_RESHAPE(x, ty_product(shape.size, batch_rank), ty_size(x, -2), ty_size(x, -1));
}

static ty_tensor *broadcast_matmul(ty_tensor *a, ty_tensor *b)
{
    ty_view shape = {.rank = TY_MAX(a->rank, b->rank)};
    for (int d = -shape.rank; d < -2; d++) {
        int64_t left = ty_size(a, d);
        int64_t right = ty_size(b, d);
        if (left != right && left != 1 && right != 1)
            return ty_refuse(TY_ERR_SHAPE, "cannot multiply %s by %s: the batch sizes %lld and %lld differ",
                             ty_describe(a).text, ty_describe(b).text, (long long)left, (long long)right);
        shape.size[shape.rank + d] = left == 1 ? right : left;
    }
    shape.size[shape.rank - 2] = ty_size(a, -2);
    shape.size[shape.rank - 1] = ty_size(b, -1);
    return ty_reshape(TY_OP("batched_matmul", batch_of(a, shape), batch_of(b, shape)), shape.size,
                      shape.rank);
}

static ty_tensor *matmul(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor;
    ty_tensor *b = arg[1].tensor;
    if (ty_check_factors(a, b, ty_size(b, b->rank == 1 ? -1 : -2)))
        return ty_placeholder();
    if (b->rank == 1)
        return ty_drop_dims(rows_times(a, TY_RESHAPE(b, b->size[0], 1), NULL), 1U << (a->rank - 1));
    if (b->rank == 2)
        return rows_times(a, b, NULL);
    ty_tensor *y = broadcast_matmul(a->rank == 1 ? TY_RESHAPE(a, 1, a->size[0]) : a, b);
    return a->rank == 1 ? ty_drop_dims(y, 1U << (b->rank - 2)) : y;
}

ty_tensor *ty_matmul_without_tf32(ty_tensor *a, ty_tensor *b)
{
    forbids_tf32 = true;
    ty_tensor *y = TY_OP("matmul", a, b);
    forbids_tf32 = false;
    return y;
}

static ty_status check_pair(const ty_tensor *a, const ty_tensor *b, int rank)
{
    TY_TRY(ty_require_rank(a, rank, "the first factor"));
    TY_TRY(ty_require_rank(b, rank, "the second factor"));
    if (ty_size(a, -3) != ty_size(b, -3))
        return ty_fail(TY_ERR_SHAPE, "cannot multiply %s by %s: the batch sizes differ", ty_describe(a).text,
                       ty_describe(b).text);
    return ty_check_factors(a, b, ty_size(b, -2));
}

static ty_tensor *mm(const ty_value *arg)
{
    check_pair(arg[0].tensor, arg[1].tensor, 2);
    return TY_OP("batched_matmul", arg[0], arg[1]);
}

static ty_tensor *bmm(const ty_value *arg)
{
    check_pair(arg[0].tensor, arg[1].tensor, 3);
    return TY_OP("batched_matmul", arg[0], arg[1]);
}

static ty_tensor *add_matmul(const ty_value *arg, int rank)
{
    ty_tensor *addend = arg[0].tensor;
    ty_tensor *a = arg[1].tensor;
    if (check_pair(a, arg[2].tensor, rank) || ty_require_same_dtype(addend, "x", a, "a factor") ||
        ty_require_whole(arg[3], "beta", a->dtype) || ty_require_whole(arg[4], "alpha", a->dtype))
        return ty_placeholder();
    ty_view shape = a->view;
    shape.size[rank - 1] = ty_size(arg[2].tensor, -1);
    if (!ty_broadcasts_to(&addend->view, &shape))
        return ty_refuse(TY_ERR_SHAPE, "cannot add %s to a product of shape %s", ty_describe(addend).text,
                         ty_format_shape(shape.size, rank).text);
    double beta = ty_as_real(arg[3]);
    bool is_bias = beta == 1 && addend->rank == 1 && addend->size[0] == shape.size[rank - 1];
    if (beta == 0) /* its values, NaN included, are ignored, but its gradient is zero and not missing */
        addend = ty_needs_grad(addend)
                     ? TY_OP("masked_fill", addend,
                             ty_full(a->device, TY_BOOL, a->size, 0, ty_integer_value(1)), 0)
                     : NULL;
    return TY_OP("batched_matmul", a, arg[2], is_bias ? addend : NULL, is_bias ? NULL : addend, arg[4],
                 arg[3]);
}

static ty_tensor *addmm(const ty_value *arg)
{
    return add_matmul(arg, 2);
}

static ty_tensor *baddbmm(const ty_value *arg)
{
    return add_matmul(arg, 3);
}

static ty_tensor *linear(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor;
    ty_tensor *weight = arg[1].tensor;
    ty_tensor *bias = arg[2].tensor;
    if (ty_require_rank(weight, 2, "weight"))
        return ty_placeholder();
    int64_t features = weight->size[1];
    if (x->rank > 2 && ty_size(x, -1) != features && ty_numel(x) == x->size[0] * features)
        return ty_refuse(
            TY_ERR_SHAPE,
            "input %s has %lld features, expected %lld; flatten it first, as in x:reshape(%lld, %lld)",
            ty_describe(x).text, (long long)ty_size(x, -1), (long long)features, (long long)x->size[0],
            (long long)features);
    if (x->rank == 0 || ty_size(x, -1) != features)
        return ty_refuse(TY_ERR_SHAPE, "input %s has %lld features, expected %lld", ty_describe(x).text,
                         (long long)(x->rank ? ty_size(x, -1) : 0), (long long)features);
    if (bias && (bias->rank != 1 || bias->size[0] != weight->size[0]))
        return ty_refuse(TY_ERR_SHAPE, "bias %s does not go with weight %s", ty_describe(bias).text,
                         ty_describe(weight).text);
    if (ty_require_unquantized(x->dtype) || (bias && ty_require_unquantized(bias->dtype)))
        return ty_placeholder();
    if (ty_is_quantized(weight->dtype))
        return ty_quantized_linear(x, weight, bias);
    if (ty_require_same_dtype(x, "input", weight, "weight") ||
        (bias && ty_require_same_dtype(bias, "bias", weight, "weight")))
        return ty_placeholder();
    return rows_times(x, ty_transpose(weight, 0, 1), bias);
}

#define SCALES "*, number beta=1, number alpha=1"

const ty_operator ty_matmul_operators[] = {
    {"batched_matmul",
     "tensor a, tensor b, tensor bias=none, tensor addend=none, number alpha=1, number beta=1",
     "alpha * a x b + bias + beta * addend, for checked matrices or equal batches of them.",
     .flags = TY_INTERNAL, .run = batched_matmul, .backward = batched_matmul_backward, .saves = "a b"},
    {"matmul", "tensor x, tensor other",
     "The product of vectors, matrices, or broadcast batches of matrices.",
     .example = "ty.ones(2, 3):matmul(ty.ones(3, 4))", .flags = TY_AUTOCAST_LOW, .run = matmul},
    {"mm", "tensor x, tensor other", "The product of two matrices.", .flags = TY_AUTOCAST_LOW, .run = mm,
     .example = "ty.randn(2, 3):mm(ty.randn(3, 4))"},
    {"bmm", "tensor x, tensor other", "The products of two batches of matrices.", .flags = TY_AUTOCAST_LOW,
     .run = bmm, .example = "ty.randn(5, 2, 3):bmm(ty.randn(5, 3, 4))"},
    {"addmm", "tensor x, tensor a, tensor b, " SCALES, "beta * x + alpha * a:mm(b).",
     .flags = TY_AUTOCAST_LOW | TY_IN_PLACE_TOO, .run = addmm,
     .example = "ty.ones(2, 4):addmm(ty.randn(2, 3), ty.randn(3, 4))"},
    {"baddbmm", "tensor x, tensor a, tensor b, " SCALES, "beta * x + alpha * a:bmm(b).",
     .flags = TY_AUTOCAST_LOW | TY_IN_PLACE_TOO, .run = baddbmm,
     .example = "ty.ones(5, 2, 4):baddbmm(ty.randn(5, 2, 3), ty.randn(5, 3, 4))"},
    {"linear", "tensor x, tensor weight, tensor bias=none", "x times the transpose of weight, plus bias.",
     .flags = TY_FUNCTIONAL | TY_AUTOCAST_LOW | TY_TAKES_QUANTIZED, .run = linear,
     .example = "F.linear(ty.randn(2, 3), ty.randn(4, 3), ty.zeros(4))"},
    {0},
};
