/* Products of many matrices: chains, powers and the exponential; and the products that linalg has its own
 * names for. */
#include "ops/linalg/matrices.h"
#include "ops/math/matmul.h"

#include <math.h>

#define LONGEST_CHAIN 1000 /* finding the best order takes cubic time */

/* ---- Chains ---- */

/* For the run of matrices from `first` to `last`: its least cost, and where the left factor ends for that. */
typedef struct {
    double cost;
    int split;
} bracket;

static ty_tensor *multiply_run(ty_tensor *const *factors, const bracket *best, int count, int first, int last)
{
    if (first == last)
        return factors[first];
    int split = best[first * count + last].split;
    ty_tensor *left = multiply_run(factors, best, count, first, split);
    return TY_OP("mm", left, multiply_run(factors, best, count, split + 1, last));
}

static void find_brackets(ty_tensor *const *factors, bracket *best, int count)
{
    for (int first = count - 2; first >= 0; first--)
        for (int last = first + 1; last < count; last++)
            for (int split = first; split < last; split++) {
                double cost = best[first * count + split].cost + best[(split + 1) * count + last].cost +
                              (double)factors[first]->size[0] * (double)factors[split]->size[1] *
                                  (double)factors[last]->size[1];
                if (split == first || cost < best[first * count + last].cost)
                    best[first * count + last] = (bracket){cost, split};
            }
}

static ty_tensor *multi_dot(const ty_value *arg)
{
    int count = arg[0].count, last = count - 1;
    if (count < 2 || count > LONGEST_CHAIN)
        return ty_refuse(TY_ERR_ARGUMENT, "needs from 2 to %d tensors, got %d", LONGEST_CHAIN, count);
    ty_tensor **factors = ty_pool_calloc((size_t)count, sizeof(ty_tensor *));
    bracket *best = ty_pool_calloc((size_t)count * (size_t)count, sizeof *best);
    ty_dims dropped = 0;
    for (int i = 0; i < count && !ty_failure(); i++) {
        ty_tensor *x = arg[0].tensors[i];
        bool is_vector = x->rank == 1 && (i == 0 || i == last);
        dropped |= is_vector ? 1U << (i == last) : 0;
        factors[i] = !is_vector ? x : i == 0 ? ty_as_row(x) : ty_as_column(x);
        if (!ty_require_rank(factors[i], 2, "each tensor but a vector at either end") && i > 0)
            ty_check_factors(factors[i - 1], factors[i], factors[i]->size[0]);
    }
    if (ty_failure())
        return ty_placeholder();
    find_brackets(factors, best, count);
    return ty_drop_dims(multiply_run(factors, best, count, 0, last), dropped);
}

/* ---- Powers ---- */

static ty_tensor *matrix_power(const ty_value *arg)
{
    ty_tensor *a = arg[0].tensor, *y = NULL;
    int64_t n = arg[1].integer;
    if (a->rank < 2 || ty_size(a, -1) != ty_size(a, -2))
        return ty_refuse(TY_ERR_SHAPE, "A must be square, got %s", ty_describe(a).text);
    if (n == 0) { /* written over a copy, so that its gradient is zero and not missing */
        y = TY_OP("clone", a);
        return ty_assign(y, TY_VALUE(ty_identity(a, ty_size(a, -1), ty_size(a, -1))));
    }
    ty_tensor *square = n < 0 ? TY_OP("linalg.inv", a) : a;
    for (uint64_t bits = n < 0 ? -(uint64_t)n : (uint64_t)n; bits; bits >>= 1) {
        if (bits & 1)
            y = y ? TY_OP("matmul", y, square) : square;
        if (bits > 1)
            square = TY_OP("matmul", square, square);
    }
    return y == a ? TY_OP("clone", a) : y;
}

static ty_tensor *vander(const ty_value *arg)
{
    ty_tensor *x = ty_at_least_vector(arg[0].tensor);
    int64_t count = arg[1].kind ? arg[1].integer : ty_size(x, -1);
    if (count < 1)
        return ty_refuse(TY_ERR_ARGUMENT, "N must be at least 1, got %lld", (long long)count);
    x = ty_as_column(x);
    ty_tensor *powers =
        TY_OP("cumprod", ty_expanded(x, ty_resized(x, TY_MAX(x->rank - 1, 0), count - 1)), -1);
    return TY_OP("pad", powers, TY_INTS(1, 0), "constant", 1);
}

/* ---- The exponential ---- */

/* Its Taylor series, to within rounding for a norm of at most 1, as a polynomial in the fourth power. */
static ty_tensor *taylor_series(ty_tensor *a)
{
    static ty_formula formula = {"matrix_exp", "a a2 a3 rest c0 c1 c2 c3 c4 #row #column", "y",
                                 "y = c4 * rest + c3 * a3 + c2 * a2 + c1 * a + where(row == column, c0, 0)"};
    int degree = ty_part_dtype(a->dtype) == TY_FLOAT64 ? 20 : 12;
    double c[21] = {1};
    for (int i = 1; i <= degree; i++)
        c[i] = c[i - 1] / i;
    ty_tensor *a2 = ty_times(a, a), *a3 = ty_times(a2, a), *a4 = ty_times(a2, a2), *y = NULL;
    ty_tensor *row = ty_positions_along(0, ty_size(a, -1), 0, 2),
              *column = ty_positions_along(0, ty_size(a, -1), 1, 2);
    for (int i = degree - 4; i >= 0; i -= 4)
        y = ty_evaluate(&formula,
                        &(ty_evaluation){TY_INPUTS(a, a2, a3, y ? ty_times(a4, y) : a4, c[i], c[i + 1],
                                                   c[i + 2], c[i + 3], y ? 1 : c[degree], row, column),
                                         a->dtype},
                        NULL);
    return y;
}

/* Each matrix is halved until its norm is at most 1, and the series is then squared as often. */
static ty_tensor *exponential(const ty_value *arg)
{
    static ty_formula formula = {
        "matrix_exp", "norm", "scale times",
        "times = where(norm > 1 && norm < inf, ceil(log2(norm)), 0); scale = pow(0.5, times)"};
    ty_tensor *a = ty_is_half(arg[0].tensor->dtype) ? ty_cast(arg[0].tensor, TY_FLOAT32) : arg[0].tensor;
    if (ty_require_square(a, "A"))
        return ty_placeholder();
    ty_tensor *norm = TY_OP("linalg.matrix_norm", a, 1.0), *halving[TY_MAX_FORMULA_OUTPUTS];
    ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(norm), norm->dtype, .output_dtype = {[1] = TY_INT32}},
                halving);
    /* To the kernel the row-major series is its transpose, whose square is the transpose of its square. */
    ty_tensor *y = ty_contiguous(taylor_series(TY_OP("mul", a, ty_per_matrix(halving[0]))));
    ty_run_linalg(TY_REPEATED_SQUARING, 0,
                  (ty_linalg_operands){ty_transpose(y, -2, -1), .integers = halving[1]});
    return ty_cast(y, arg[0].tensor->dtype);
}

/* The exponential of [[A^H, g], [0, A^H]] has it in its corner. A large g would only add squarings. */
static void exponential_backward(const ty_backward *step)
{
    ty_dtype dtype = ty_math_dtype(step->grad[0]->dtype);
    ty_tensor *adjoint = ty_adjoint(ty_cast(step->arg[0].tensor, dtype)), *g = ty_cast(step->grad[0], dtype);
    int64_t n = ty_size(g, -1);
    ty_tensor *scale = TY_OP("linalg.matrix_norm", ty_detach(g), 1.0, TY_DEFAULT, true);
    scale = TY_OP("masked_fill", scale, TY_OP("eq", scale, 0), 1);
    ty_tensor *rows[] = {
        TY_OP("cat", ty_tensors_value((ty_tensor *[]){adjoint, TY_OP("div", g, scale)}, 2), -1),
        TY_OP("pad", adjoint, TY_INTS(n, 0))};
    ty_tensor *whole = TY_OP("linalg.matrix_exp", TY_OP("cat", ty_tensors_value(rows, 2), -2));
    step->d[0] = TY_OP("mul", TY_OP("slice", ty_first_rows(whole, n), -1, n, 2 * n), scale);
}

static ty_tensor *matrix_exp(const ty_value *arg)
{
    return TY_OP("linalg.matrix_exp", arg[0]);
}

/* ---- Other names ---- */

static ty_tensor *vecdot(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *y = arg[1].tensor;
    if (ty_require_same_dtype(x, "x", y, "y"))
        return ty_placeholder();
    int64_t dim = arg[2].integer, rank = TY_MAX(TY_MAX(x->rank, y->rank), 1);
    if (dim < -rank || dim >= rank)
        return ty_refuse(TY_ERR_INDEX, "the product of %s and %s has no such dimension", ty_describe(x).text,
                         ty_describe(y).text);
    return TY_OP("sum", TY_OP("mul", ty_conj(x), y), dim);
}

static ty_tensor *cross(const ty_value *arg)
{
    return TY_OP("cross", arg[0], arg[1], arg[2]);
}

static ty_tensor *matmul(const ty_value *arg)
{
    return TY_OP("matmul", arg[0], arg[1]);
}

static ty_tensor *diagonal(const ty_value *arg)
{
    return TY_OP("diagonal", arg[0], arg[1], arg[2], arg[3]);
}

#define FIBONACCI "ty.tensor({ { 1, 1 }, { 1, 0 } })"

const ty_operator ty_powers_operators[] = {
    {"linalg.multi_dot", "tensors tensors",
     "The product of a list of matrices, in the cheapest order. The first and last may be vectors.",
     .example = "ty.linalg.multi_dot({ ty.randn(9, 2), ty.randn(2, 9), ty.randn(9) })",
     .flags = TY_TAKES_COMPLEX | TY_AUTOCAST_LOW, .run = multi_dot},
    {"linalg.matrix_power", "tensor A, int n",
     "A times itself, with `n` factors. For a negative `n`, that of the inverse.",
     .example = "ty.linalg.matrix_power(" FIBONACCI ", 10)", .flags = TY_TAKES_COMPLEX, .run = matrix_power},
    {"matrix_power", "tensor A, int n", "Another name for `linalg.matrix_power`.",
     .example = FIBONACCI ":matrix_power(10)", .flags = TY_TAKES_COMPLEX, .run = matrix_power},
    {"linalg.matrix_exp", "tensor A", "The matrix exponential.",
     .example = "ty.linalg.matrix_exp(ty.tensor({ { 0, -1 }, { 1, 0 } }))", .flags = TY_LINALG_FLAGS,
     .run = exponential, .backward = exponential_backward, .saves = "A"},
    {"matrix_exp", "tensor A", "Another name for `linalg.matrix_exp`.", .example = "ty.eye(2):matrix_exp()",
     .flags = TY_TAKES_COMPLEX, .run = matrix_exp},
    {"linalg.vander", "tensor x, *, int N=none",
     "The powers 0 to N - 1 of each element, as a row. N is the length of x if absent.",
     .example = "ty.linalg.vander(ty.tensor({ 1, 2, 3 }))", .flags = TY_TAKES_COMPLEX, .run = vander},
    {"linalg.vecdot", "tensor x, tensor y, *, position dim=-1",
     "The dot products along `dim` of the conjugate of x with y, which broadcast.",
     .example = "ty.linalg.vecdot(ty.randn(2, 3), ty.randn(3))", .flags = TY_TAKES_COMPLEX, .run = vecdot},
    {"linalg.cross", "tensor x, tensor other, *, dim dim=-1",
     "The cross products of the vectors of length 3 along `dim`.",
     .example = "ty.linalg.cross(ty.randn(2, 3), ty.randn(2, 3))", .flags = TY_TAKES_COMPLEX, .run = cross},
    {"linalg.matmul", "tensor x, tensor other", "Another name for `matmul`.",
     .example = "ty.linalg.matmul(ty.ones(2, 3), ty.ones(3, 4))", .flags = TY_TAKES_COMPLEX, .run = matmul},
    {"linalg.diagonal", "tensor A, *, int offset=0, dim dim1=-2, dim dim2=-1",
     "`diagonal`, of the last two dimensions by default.", .example = "ty.linalg.diagonal(ty.randn(2, 3, 3))",
     .flags = TY_TAKES_COMPLEX, .run = diagonal},
    {0},
};
