/* Which of the operators that were written for real numbers take complex ones, and how. Most need nothing:
 * views ignore the dtype, and formulas are lowered onto the two parts. The others are put together from real
 * ones here. */
#include "autograd/complex.h"
#include "dispatch/table.h"
#include "ops/geometry.h"
#include "ops/math/matmul.h"

#include <string.h>

static const double imaginary_unit[] = {0, 1};

/* The same call with another first argument. A complex `dtype` option becomes that of the parts. */
static ty_value call_with(const ty_entry *entry, const ty_value *arg, ty_tensor *first)
{
    ty_value own[TY_MAX_ARGS] = {TY_VALUE(first)};
    for (int i = 1; i < entry->count; i++) {
        own[i] = arg[i].kind == TY_DTYPE ? ty_dtype_value(ty_part_dtype(arg[i].dtype)) : arg[i];
        if (arg[i].kind == TY_COMPLEX || (arg[i].kind == TY_TENSOR && ty_is_complex(arg[i].tensor->dtype)))
            ty_note_failure(TY_ERR_DTYPE, "%s must be real", entry->parameter[i].name);
    }
    return ty_invoke(entry->row->name, own, entry->count);
}

/* The first argument, in the `dtype` option if there is one. */
static ty_tensor *in_wanted_dtype(const ty_entry *entry, const ty_value *arg)
{
    for (int i = 1; i < entry->count; i++)
        if (arg[i].kind == TY_DTYPE)
            return ty_cast(arg[0].tensor, arg[i].dtype);
    return arg[0].tensor;
}

static ty_value part_by_part(const ty_entry *entry, const ty_value *arg)
{
    ty_tensor *x = in_wanted_dtype(entry, arg);
    if (ty_failure())
        return TY_DEFAULT;
    ty_parts z = ty_parts_of(x);
    ty_tensor *re = ty_result(call_with(entry, arg, z.re), 0);
    return TY_VALUE(ty_complex_of(re, ty_result(call_with(entry, arg, z.im), 0)));
}

static ty_value of_magnitudes(const ty_entry *entry, const ty_value *arg)
{
    return call_with(entry, arg, TY_OP("abs", in_wanted_dtype(entry, arg)));
}

static ty_value of_truth(const ty_entry *entry, const ty_value *arg)
{
    return call_with(entry, arg, TY_OP("ne", arg[0], 0));
}

static ty_value magnitude(const ty_entry *entry, const ty_value *arg)
{
    static ty_formula formula = {"abs", "x", "y", "y = abs(x)"};
    ty_dtype dtype = arg[0].tensor->dtype;
    return TY_VALUE(ty_evaluate(
        &formula, &(ty_evaluation){arg, entry->count, dtype, .output_dtype = {ty_part_dtype(dtype)}}, NULL));
}

static ty_value sigmoid(const ty_entry *entry, const ty_value *arg)
{
    /* As for real numbers, the exponential must not overflow. */
    static ty_formula formula = {"sigmoid", "x re", "y",
                                 "e = exp(where(re < 0, x, -x)); y = where(re < 0, e, 1) / (1 + e)"};
    (void)entry;
    ty_tensor *x = arg[0].tensor;
    return TY_VALUE(ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(x, ty_part_of(x, 0)), x->dtype}, NULL));
}

static ty_value absolute_error(const ty_entry *entry, const ty_value *arg)
{
    ty_value own[TY_MAX_ARGS];
    memcpy(own, arg, (size_t)entry->count * sizeof *own);
    own[1] = TY_VALUE(TY_OP("zeros_like", arg[1], ty_part_dtype(arg[1].tensor->dtype)));
    bool fits = ty_same_shape(&arg[0].tensor->view, &arg[1].tensor->view); /* if not, the row says so */
    return call_with(entry, own, TY_OP("abs", fits ? TY_OP("sub", arg[0], arg[1]) : arg[0].tensor));
}

/* ---- Reductions ---- */

/* var, std, var_mean and std_mean. */
static ty_value spread(const ty_entry *entry, const ty_value *arg)
{
    ty_parts z = ty_parts_of(arg[0].tensor);
    ty_value re = call_with(entry, arg, z.re), im = call_with(entry, arg, z.im);
    ty_tensor *y = strncmp(entry->name, "std", 3) == 0
                       ? TY_OP("abs", ty_complex_of(ty_result(re, 0), ty_result(im, 0)))
                       : TY_OP("add", ty_result(re, 0), ty_result(im, 0));
    return re.kind == TY_TENSORS ? TY_RESULTS(y, ty_complex_of(ty_result(re, 1), ty_result(im, 1)))
                                 : TY_VALUE(y);
}

static ty_tensor *slice(ty_tensor *x, int dim, int64_t start, int64_t stop)
{
    return TY_OP("slice", x, dim, start, stop, 1);
}

static ty_tensor *joined(ty_tensor *a, ty_tensor *b, int dim)
{
    return TY_OP("cat", ty_tensors_value((ty_tensor *[]){a, b}, 2), dim);
}

/* By halves, since a loop's product cannot mix two parts. */
static ty_value product(const ty_entry *entry, const ty_value *arg)
{
    ty_tensor *x = TY_OP("clone", in_wanted_dtype(entry, arg));
    ty_dims dims = ty_dims_of(arg[1], x);
    for (int d = 0; d < x->rank; d++) {
        if (dims >> d & 1 && x->size[d] == 0)
            x = TY_OP("add", TY_OP("sum", x, d, true), 1);
        for (int64_t size; dims >> d & 1 && (size = ty_size(x, d)) > 1 && !ty_failure();) {
            ty_tensor *pairs = TY_OP("mul", slice(x, d, 0, size / 2), slice(x, d, size - size / 2, size));
            x = size % 2 ? joined(pairs, slice(x, d, size / 2, size / 2 + 1), d) : pairs;
        }
    }
    return TY_VALUE(arg[2].integer || ty_failure() ? x : ty_drop_dims(x, dims));
}

/* Each turn doubles how many factors an element holds. */
static ty_value running_product(const ty_entry *entry, const ty_value *arg)
{
    ty_tensor *x = TY_OP("clone", in_wanted_dtype(entry, arg));
    int dim = (int)arg[1].integer, mark = ty_pool_mark();
    for (int64_t held = 1, size = ty_size(x, dim); held < size && !ty_failure(); held *= 2)
        x = ty_pool_keep(mark,
                         joined(slice(x, dim, 0, held),
                                TY_OP("mul", slice(x, dim, held, size), slice(x, dim, 0, size - held)), dim));
    return TY_VALUE(x);
}

static ty_value logsumexp(const ty_entry *entry, const ty_value *arg)
{
    static ty_formula formula = {
        "logsumexp", "x re", "y'",
        "top = amax(re); shift = where(isinf(top), 0, top); y = log(sum(exp(x - shift))) + shift"};
    (void)entry;
    ty_tensor *x = arg[0].tensor;
    ty_dims dims = ty_dims_of(arg[1], x);
    ty_tensor *y =
        ty_evaluate(&formula, &(ty_evaluation){TY_INPUTS(x, ty_part_of(x, 0)), x->dtype, dims}, NULL);
    return TY_VALUE(arg[2].integer ? y : ty_drop_dims(y, dims));
}

/* ---- Products ---- */

/* [..., rows, columns] as the real [..., rows, 2 * columns]. */
static ty_tensor *real_rows(ty_tensor *z)
{
    return TY_OP("flatten", ty_view_as_real(z), -2);
}

static ty_tensor *complex_rows(ty_tensor *x)
{
    return ty_view_as_complex(TY_OP("unflatten", x, -1, TY_INTS(ty_size(x, -1) / 2, 2)));
}

/* One real matmul that reads a as it lies: each row of b is followed by i times itself. */
static ty_tensor *times_widened(ty_tensor *a, ty_tensor *b)
{
    static ty_formula formula = {"matmul", "b i #turned", "y", "y = where(turned, i * b, b)"};
    b = TY_OP("unsqueeze", b, -2);
    ty_shape shape = ty_resized(b, TY_MAX(b->rank - 2, 0), 2);
    ty_tensor *wide = ty_evaluate(
        &formula,
        &(ty_evaluation){TY_INPUTS(b, ty_complex_value(imaginary_unit), ty_positions_along(0, 2, 0, 2)),
                         b->dtype, .like = ty_positions(0, shape.size, NULL, shape.rank)},
        NULL);
    return complex_rows(TY_OP("batched_matmul", real_rows(a), real_rows(TY_OP("flatten", wide, -3, -2))));
}

/* One that reads b as it lies: the real parts of a are followed by its imaginary ones. */
static ty_tensor *stacked_times(ty_tensor *a, ty_tensor *b)
{
    ty_parts z = ty_parts_of(a);
    ty_tensor *both = complex_rows(TY_OP("batched_matmul", joined(z.re, z.im, -2), real_rows(b)));
    ty_value halves = TY_OP_MANY("split", both, TY_INTS(ty_size(a, -2), ty_size(a, -2)), -2);
    return TY_OP("add", ty_result(halves, 0), ty_result(halves, 1), ty_complex_value(imaginary_unit));
}

/* Only the smaller factor is copied. */
static ty_tensor *matrix_product(ty_tensor *a, ty_tensor *b)
{
    bool keeps_a = ty_size(a, -2) >= ty_size(b, -1);
    if (!ty_is_column_major(keeps_a ? a : b))
        return keeps_a ? times_widened(a, b) : stacked_times(a, b);
    a = ty_transpose(a, -2, -1), b = ty_transpose(b, -2, -1);
    return ty_contiguous(ty_transpose(keeps_a ? stacked_times(b, a) : times_widened(b, a), -2, -1));
}

static ty_value batched_matmul(const ty_entry *entry, const ty_value *arg)
{
    enum { A, B, BIAS, ADDEND, ALPHA, BETA };
    (void)entry;
    if (!ty_is_complex(arg[A].tensor->dtype))
        return TY_VALUE(
            ty_refuse(TY_ERR_DTYPE, "alpha and beta must be real for %s", ty_describe(arg[A].tensor).text));
    ty_tensor *y = matrix_product(arg[A].tensor, arg[B].tensor);
    if (ty_as_real(arg[ALPHA]) != 1)
        y = TY_OP("mul", y, arg[ALPHA]);
    if (arg[BIAS].tensor)
        y = TY_OP("add", y, arg[BIAS]);
    return TY_VALUE(arg[ADDEND].tensor ? TY_OP("add", y, arg[ADDEND], arg[BETA]) : y);
}

/* Four real convolutions. The arguments start with input, weight and bias. */
static ty_value convolution(const ty_entry *entry, const ty_value *arg)
{
    ty_tensor *bias = arg[2].tensor;
    if (ty_require_same_dtype(arg[0].tensor, "input", arg[1].tensor, "weight") ||
        (bias && ty_require_same_dtype(bias, "bias", arg[1].tensor, "weight")))
        return TY_DEFAULT;
    ty_parts x = ty_parts_of(arg[0].tensor), w = ty_parts_of(arg[1].tensor),
             b = bias ? ty_parts_of(bias) : (ty_parts){0};
    ty_tensor *terms[4][3] = {{x.re, w.re, b.re}, {x.im, w.im}, {x.re, w.im, b.im}, {x.im, w.re}}, *y[4];
    ty_value own[TY_MAX_ARGS];
    memcpy(own, arg, (size_t)entry->count * sizeof *own);
    for (int i = 0; i < 4; i++) {
        own[1] = TY_VALUE(terms[i][1]), own[2] = TY_VALUE(terms[i][2]);
        y[i] = ty_result(call_with(entry, own, terms[i][0]), 0);
    }
    return TY_VALUE(ty_complex_of(TY_OP("sub", y[0], y[1]), TY_OP("add", y[2], y[3])));
}

const ty_complex_form ty_complex_forms[] = {
    {"add sub mul div neg square reciprocal pow lerp addcmul addcdiv sqrt rsqrt exp expm1 exp2 log log1p "
     "log2 log10 "
     "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"},
    {"eq ne logical_and logical_or logical_xor logical_not isnan isinf isfinite where masked_fill isclose "
     "allclose equal"},
    {"empty zeros ones full empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full "
     "eye linspace "
     "logspace rand randn rand_like randn_like uniform_ normal_"},
    {"to cfloat cdouble type_as cpu cuda clone contiguous copy_ fill_ zero_ detach"},
    {"view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose t expand "
     "broadcast_to expand_as "
     "narrow select slice unfold as_strided movedim diagonal"},
    {"cat stack split chunk unbind flip roll tile repeat_interleave meshgrid tril triu diag_embed diag trace "
     "pad constant_pad"},
    {"gather scattered scatter scatter_add embedding index_select index_copy index_add index_fill take "
     "take_along_dim index "
     "index_put masked_select masked_scatter"},
    {"pixel_shuffle pixel_unshuffle channel_shuffle nn.functional.unfold softsign tanhshrink"},
    {"dist pairwise_distance normalize cov corrcoef gradient trapezoid cumulative_trapezoid"},
    {"sum mean any all count_nonzero"},
    {"matmul mm bmm addmm baddbmm linear dot mv outer addmv tensordot cross einsum"},
    {"update_each parameter_census gradient_norm scale_gradients"},
    {"cumsum nan_to_num fold", part_by_part},
    {"norm", of_magnitudes},
    {"bool nonzero", of_truth},
    {"abs", magnitude},
    {"l1_loss", absolute_error},
    {"sigmoid", sigmoid},
    {"var std var_mean std_mean", spread},
    {"prod", product},
    {"cumprod", running_product},
    {"logsumexp", logsumexp},
    {"batched_matmul", batched_matmul},
    {"conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", convolution},
    {0},
};
