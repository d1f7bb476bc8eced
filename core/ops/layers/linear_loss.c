/* A linear layer and cross-entropy in one, whose scores never exist whole.
 *
 * The forward pass takes a few rows at a time. If only the input needs a gradient, it finds that at once, for
 * a loss of weight 1. Else the backward pass makes the scores again, a few classes at a time, so that each
 * part of the weight's gradient is one sum, rounded once. That gradient's memory holds as many of the scores
 * as fit, until it replaces them.
 *
 * A recording gets whole matrices instead, which graph/chunks.c cuts as suits the step. */
#include "backend/matmul.h"
#include "backend/quantized.h"
#include "graph/chunks.h"
#include "ops/geometry.h"
#include "ops/layers/classification.h"
#include "ops/math/matmul.h"

#include <string.h>

/* The row losses' arguments start with cross_entropy's, with the input in place of the scores. */
enum { X = TY_SCORES, MATRIX = TY_LABEL_ARGUMENTS, BIAS, FORMAT, KEEPS, ROW_ARGUMENTS };
enum { KEEPS_NOTHING, KEEPS_GRADIENT, KEEPS_SCORES };
/* Results after those of the rows: the input's gradient or memory for the weight's, and more scores. */
enum { KEPT = TY_ROW_RESULTS, SPARE, ALL_RESULTS };

#define ALIGNED_ROWS 8

static ty_tensor *part_of(ty_tensor *x, int dim, int64_t first, int64_t count)
{
    if (!x || ty_failure())
        return x;
    ty_selection part = ty_select_all(x);
    part.start[dim] = first;
    part.size[dim] = count;
    return ty_select(x, &part);
}

static ty_tensor *rows_of(ty_tensor *x, int64_t first, int64_t count)
{
    return part_of(x, 0, first, count);
}

static ty_tensor *flipped(ty_tensor *x)
{
    return ty_transpose(x, 0, 1);
}

static ty_tensor *matrix_rows(const ty_value *arg, int64_t first, int64_t count)
{
    ty_tensor *rows = rows_of(arg[MATRIX].tensor, first, count);
    return arg[FORMAT].kind == TY_NONE ? rows : ty_from_blocks(rows, arg[FORMAT].dtype);
}

static ty_tensor *matrix_of(const ty_value *arg)
{
    return matrix_rows(arg, 0, arg[MATRIX].tensor->size[0]);
}

static ty_tensor *times(ty_tensor *a, ty_tensor *b)
{
    return ty_is_quantized(b->dtype) ? TY_OP("quantized_matmul", a, ty_blocks_of(b), ty_dtype_value(b->dtype),
                                             ty_boolean_value(true))
                                     : TY_OP("batched_matmul", a, b);
}

/* into = a x b, or into += a x b. It is dense, and may be wider than the factors. */
static void multiply_into(ty_tensor *into, ty_tensor *a, ty_tensor *b, bool adds)
{
    if (ty_is_quantized(b->dtype)) {
        TY_OP(adds ? "add_" : "copy_", into, times(a, b));
        return;
    }
    ty_operand out = ty_dense_matrix_operand(into);
    ty_operand operand[TY_MATMUL_OPERANDS] = {[TY_MATMUL_A] = ty_matrix_operand(a),
                                              [TY_MATMUL_B] = ty_matrix_operand(b),
                                              [TY_MATMUL_ADDEND] = adds ? out : ty_operand_of(NULL),
                                              [TY_MATMUL_OUT] = out};
    ty_task task = ty_plain_matmul(a->device, "matmul", operand);
    task.as.matmul.beta = adds;
    task.as.matmul.tf32 = ty_settings.tf32 && a->dtype == TY_FLOAT32;
    if (!ty_is_half(a->dtype) || ty_supports(&task))
        ty_run(&task);
    else if (into->dtype == TY_FLOAT32)
        multiply_into(into, ty_cast(a, TY_FLOAT32), ty_cast(b, TY_FLOAT32), adds);
    else
        TY_OP(adds ? "add_" : "copy_", into, times(a, b));
}

/* ---- Some rows' scores, with their labels and results ---- */

typedef struct {
    ty_value arg[TY_LABEL_ARGUMENTS];
    ty_tensor *row[TY_ROW_RESULTS];
} chunk;

static chunk chunk_of(const ty_value *arg, ty_tensor *const *row, ty_tensor *scores, int64_t first_row)
{
    chunk c;
    memcpy(c.arg, arg, sizeof c.arg);
    c.arg[TY_SCORES].tensor = scores;
    c.arg[TY_TARGET].tensor = rows_of(arg[TY_TARGET].tensor, first_row, ty_size(scores, 0));
    for (int i = 0; i < TY_ROW_RESULTS; i++)
        c.row[i] = rows_of(row[i], first_row, ty_size(scores, 0));
    return c;
}

/* Of the rows, the first have their scores transposed at the end of KEPT, and the next in SPARE. */
static int64_t kept_rows(const ty_value *arg)
{
    const ty_tensor *x = arg[X].tensor;
    bool keeps = arg[KEEPS].integer == KEEPS_SCORES && !arg[BIAS].tensor; /* a transposed product has none */
    return keeps ? TY_MIN(x->size[0], x->size[1]) / ALIGNED_ROWS * ALIGNED_ROWS : 0;
}

static int64_t spare_rows(const ty_value *arg)
{
    const ty_tensor *x = arg[X].tensor;
    int64_t rows =
        ty_spare_rows(x->device, x->size[0], arg[MATRIX].tensor->size[0] * (int64_t)ty_dtype_size(x->dtype));
    return arg[KEEPS].integer == KEEPS_SCORES ? TY_MIN(rows, x->size[0] - kept_rows(arg)) : 0;
}

static ty_tensor *kept_scores(const ty_tensor *kept, int64_t rows)
{
    int64_t classes = kept->size[0];
    return ty_from_view(&(ty_view){
        kept->storage, classes * (kept->size[1] - rows), kept->dtype, 2, {classes, rows}, {rows, 1}});
}

static int64_t missing_classes(const ty_tensor *x, const ty_tensor *matrix)
{
    const ty_backend *backend = x->device->backend;
    return backend->matmul_padding && !ty_is_quantized(matrix->dtype)
               ? backend->matmul_padding(x->dtype, x->size[0], x->size[1], matrix->size[0])
               : 0;
}

/* ---- Forward ---- */

/* Returns the scores. Classes past the true ones are padding, whose scores are 0, as is their gradient. */
static ty_tensor *score_rows(const ty_value *arg, ty_tensor **row, ty_tensor *matrix, ty_tensor *bias,
                             int64_t first, int64_t count)
{
    ty_tensor *x = arg[X].tensor, *padded = TY_OP("linear", rows_of(x, first, count), matrix, bias);
    chunk c = chunk_of(arg, row, part_of(padded, 1, 0, arg[MATRIX].tensor->size[0]), first);
    ty_score_rows(c.arg, ty_real_value(1), c.row);
    if (arg[KEEPS].integer == KEEPS_GRADIENT) {
        ty_tensor *ones = ty_full(x->device, row[TY_ROW_LOSS]->dtype, &count, 1, ty_integer_value(1));
        ty_scores_gradient(c.arg, 0, ones, c.row, c.arg[TY_SCORES].tensor);
        multiply_into(rows_of(row[KEPT], first, count), padded, matrix, false);
    }
    return c.arg[TY_SCORES].tensor;
}

/* All but the kept rows. Returns the scores of the spare ones, or NULL. */
static ty_tensor *score_in_chunks(const ty_value *arg, ty_tensor **row)
{
    int outer = ty_pool_mark();
    ty_tensor *x = arg[X].tensor, *matrix = matrix_of(arg), *bias = arg[BIAS].tensor;
    int64_t rows = x->size[0], kept = kept_rows(arg), spare = spare_rows(arg), first = kept + spare;
    int64_t length =
        ty_chunk_length(x->device, rows - first, matrix->size[0] * (int64_t)ty_dtype_size(x->dtype), false);
    int64_t missing = kept < rows ? missing_classes(x, matrix) : 0;
    if (missing) { /* once, and not for each chunk */
        matrix = ty_append_zeros(matrix, 0, missing);
        bias = bias ? ty_append_zeros(bias, 0, missing) : NULL;
    }
    length = TY_MAX(length, kept); /* the memory for those is still free */
    for (int mark = ty_pool_mark(); first < rows && !ty_failure(); first += length, ty_pool_drain(mark))
        score_rows(arg, row, matrix, bias, first, TY_MIN(length, rows - first));
    if (spare)
        return ty_pool_keep(outer, score_rows(arg, row, matrix, bias, kept, spare));
    ty_pool_drain(outer);
    return NULL;
}

static ty_value row_losses(const ty_value *arg)
{
    ty_tensor *x = arg[X].tensor, *matrix = matrix_of(arg), *row[ALL_RESULTS] = {0};
    if (ty_this_thread()->recorder) {
        ty_score_rows(chunk_of(arg, row, TY_OP("linear", x, matrix, arg[BIAS]), 0).arg, ty_real_value(1),
                      row);
        return ty_results(row, TY_ROW_RESULTS);
    }
    for (int i = 0; i < TY_ROW_RESULTS; i++)
        row[i] = ty_empty(x->device, ty_math_dtype(x->dtype), (int64_t[]){x->size[0], 1}, 2);
    if (arg[KEEPS].integer == KEEPS_GRADIENT)
        row[KEPT] = ty_empty(x->device, ty_math_dtype(x->dtype), x->size, 2);
    row[SPARE] = score_in_chunks(arg, row);
    if (kept_rows(arg)) {
        row[KEPT] = ty_empty(x->device, x->dtype, matrix->size, 2);
        ty_tensor *scores = kept_scores(row[KEPT], kept_rows(arg));
        multiply_into(scores, matrix, flipped(rows_of(x, 0, kept_rows(arg))), false);
        chunk c = chunk_of(arg, row, flipped(scores), 0);
        ty_score_rows(c.arg, ty_real_value(1), c.row);
    }
    for (int i = KEPT; i < ALL_RESULTS; i++)
        row[i] = row[i] ? row[i] : ty_empty(x->device, x->dtype, (int64_t[]){0}, 1);
    return ty_results(row, ALL_RESULTS);
}

/* ---- Backward ---- */

/* With operators that the tape and a recorder see. */
static void backward_at_once(const ty_backward *call, ty_tensor *g)
{
    const ty_value *arg = call->arg;
    ty_tensor *x = arg[X].tensor, *scores = TY_OP("linear", x, matrix_of(arg), arg[BIAS]);
    ty_tensor *d_scores =
        ty_scores_gradient(chunk_of(arg, call->result, scores, 0).arg, 0, g, call->result, NULL);
    if (call->needs[X])
        call->d[X] = times(d_scores, matrix_of(arg));
    if (call->needs[MATRIX])
        call->d[MATRIX] = times(flipped(d_scores), x);
    call->d[BIAS] = d_scores;
}

static void write_gradient(const ty_backward *call, ty_tensor *g, ty_tensor *scores, int64_t first_row,
                           int64_t first_class, ty_tensor *all_rows)
{
    int64_t rows = ty_size(scores, 0);
    chunk c = chunk_of(call->arg, call->result, scores, first_row);
    c.arg[TY_CLASS_WEIGHT].tensor = rows_of(c.arg[TY_CLASS_WEIGHT].tensor, first_class, ty_size(scores, 1));
    ty_scores_gradient(c.arg, first_class, rows_of(g, first_row, rows), c.row,
                       rows_of(all_rows, first_row, rows));
}

/* [rows, count], for the classes from `first` on. */
static ty_tensor *gradient_of_classes(const ty_backward *call, ty_tensor *g, int64_t first, int64_t count)
{
    ty_tensor *x = call->arg[X].tensor, *matrix = matrix_rows(call->arg, first, count);
    ty_tensor *bias = rows_of(call->arg[BIAS].tensor, first, count);
    ty_tensor *gradient = ty_empty(x->device, x->dtype, (int64_t[]){x->size[0], count}, 2);
    int64_t kept = kept_rows(call->arg), spare = spare_rows(call->arg), rest = x->size[0] - kept - spare;
    int mark = ty_pool_mark();
    if (rest) {
        ty_tensor *rows = rows_of(x, kept + spare, rest), *scores = rows_of(gradient, kept + spare, rest);
        if (bias)
            scores = TY_OP("linear", rows, matrix, bias);
        else
            multiply_into(scores, rows, flipped(matrix), false);
        write_gradient(call, g, scores, kept + spare, first, gradient);
    }
    if (spare)
        write_gradient(call, g, part_of(call->result[SPARE], 1, first, count), kept, first, gradient);
    if (kept)
        write_gradient(call, g, flipped(rows_of(kept_scores(call->result[KEPT], kept), first, count)), 0,
                       first, gradient);
    ty_pool_drain(mark);
    return gradient;
}

static void backward_by_classes(const ty_backward *call, ty_tensor *g)
{
    ty_tensor *x = call->arg[X].tensor, *matrix = matrix_of(call->arg), **d = call->d;
    int64_t classes = matrix->size[0];
    if (call->needs[X])
        d[X] = ty_empty(x->device, ty_math_dtype(x->dtype), x->size, 2);
    if (call->needs[MATRIX] && kept_rows(call->arg) && call->is_last)
        d[MATRIX] = call->result[KEPT];
    else if (call->needs[MATRIX])
        d[MATRIX] = ty_empty(x->device, x->dtype, matrix->size, 2);
    if (call->needs[BIAS])
        d[BIAS] = ty_empty(x->device, x->dtype, &classes, 1);
    int64_t length = ty_chunk_length(x->device, classes, x->size[0] * (int64_t)ty_dtype_size(x->dtype), true);
    int mark = ty_pool_mark();
    for (int64_t first = 0; first < classes && !ty_failure(); first += length, ty_pool_drain(mark)) {
        int64_t count = TY_MIN(length, classes - first);
        ty_tensor *gradient = gradient_of_classes(call, g, first, count);
        if (d[X])
            multiply_into(d[X], gradient, matrix_rows(call->arg, first, count), first > 0);
        if (d[MATRIX])
            multiply_into(rows_of(d[MATRIX], first, count), flipped(gradient), x, false);
        if (d[BIAS])
            ty_assign(rows_of(d[BIAS], first, count), ty_tensor_value(ty_sum_to(gradient, &count, 1)));
    }
}

static void row_losses_backward(const ty_backward *call)
{
    const ty_value *arg = call->arg;
    if (!call->grad[TY_ROW_LOSS])
        return;
    /* A mean over no labels gives each an infinite share. */
    ty_tensor *g = TY_OP("masked_fill", ty_flat(call->grad[TY_ROW_LOSS]),
                         TY_OP("eq", arg[TY_TARGET], arg[TY_IGNORED]), 0);
    if (ty_this_thread()->modes.grad || ty_this_thread()->recorder || ty_numel(g) == 0)
        backward_at_once(call, g);
    else if (arg[KEEPS].integer == KEEPS_GRADIENT)
        call->d[X] = TY_OP("mul", call->result[KEPT], TY_OP("unsqueeze", g, 1));
    else
        backward_by_classes(call, g);
}

/* ---- The operator ---- */

static int what_to_keep(const ty_tensor *x, const ty_tensor *matrix, const ty_tensor *bias)
{
    if (ty_this_thread()->recorder)
        return KEEPS_NOTHING;
    if (ty_needs_grad(matrix) || ty_needs_grad(bias))
        return KEEPS_SCORES;
    return ty_needs_grad(x) ? KEEPS_GRADIENT : KEEPS_NOTHING;
}

static bool takes_chunks(const ty_tensor *x, const ty_tensor *matrix, const ty_tensor *bias,
                         const ty_tensor *target)
{
    /* Quantised kernels round differently at other sizes, so the scores could not be made again. */
    if (ty_is_quantized(matrix->dtype) && ty_needs_grad(bias))
        return false;
    if (x->rank != 2 || matrix->rank != 2 || x->size[1] == 0 || ty_is_float(target->dtype))
        return false;
    double bytes = (double)x->size[0] * (double)matrix->size[0] * (double)ty_dtype_size(x->dtype);
    /* The compiler would not see that two padded products are the same. */
    return ty_is_worth_chunks(x->device, bytes) &&
           !(ty_this_thread()->recorder && missing_classes(x, matrix));
}

/* `arg` has the first of the row losses' arguments. */
static ty_tensor *loss_in_chunks(ty_value *arg, ty_tensor *matrix, ty_dtype dtype)
{
    ty_tensor *x = arg[X].tensor, *bias = arg[BIAS].tensor;
    /* Scores that take no memory, for the checks. */
    ty_tensor *none =
        TY_OP("linear", rows_of(ty_detach(x), 0, 0), ty_detach(matrix), bias ? ty_detach(bias) : NULL);
    ty_value whole[TY_LABEL_ARGUMENTS];
    memcpy(whole, arg, sizeof whole);
    ty_view outline = {NULL, 0, none->dtype, 2, {x->size[0], matrix->size[0]}};
    whole[TY_SCORES].tensor = ty_from_view(&outline);
    whole[TY_SCORES].tensor->device = x->device;
    if (ty_failure() || ty_require_fraction(arg[TY_SMOOTHING].real, "label_smoothing"))
        return ty_placeholder();
    ty_value divisor = ty_loss_divisor(whole);
    bool is_quantized = ty_is_quantized(matrix->dtype);
    arg[TY_REDUCTION] = ty_integer_value(TY_LOSS_EACH);
    arg[MATRIX] = ty_tensor_value(is_quantized ? ty_blocks_of(matrix) : matrix);
    arg[FORMAT] = is_quantized ? ty_dtype_value(matrix->dtype) : TY_DEFAULT;
    arg[KEEPS] = ty_integer_value(what_to_keep(x, matrix, bias));
    ty_tensor *losses = ty_result(ty_invoke("linear_row_losses", arg, ROW_ARGUMENTS), TY_ROW_LOSS);
    return ty_reduce_losses(losses, whole, divisor, dtype);
}

static ty_tensor *autocast(ty_tensor *x, ty_dtype low)
{
    return x && low && ty_is_float(x->dtype) && x->dtype != TY_FLOAT64 ? ty_cast(x, low) : x;
}

static ty_tensor *linear_cross_entropy(const ty_value *given)
{
    enum { INPUT, LINEAR_WEIGHT, TARGET, LINEAR_BIAS, WEIGHT, IGNORED, REDUCTION, SMOOTHING, DTYPE };
    ty_modes *modes = &ty_this_thread()->modes;
    ty_dtype low = modes->autocast;
    ty_tensor *x = autocast(given[INPUT].tensor, low), *matrix = autocast(given[LINEAR_WEIGHT].tensor, low);
    ty_tensor *bias = autocast(given[LINEAR_BIAS].tensor, low), *target = given[TARGET].tensor;
    ty_dtype dtype = given[DTYPE].kind == TY_NONE ? ty_precise_dtype(x) : given[DTYPE].dtype;
    if (given[DTYPE].kind != TY_NONE && !ty_is_float(dtype))
        return ty_refuse(TY_ERR_DTYPE, "dtype must be a float dtype, got %s", ty_dtype_name(dtype));
    ty_shape leading = ty_spliced(ty_shape_of(x), TY_MAX(x->rank - 1, 0), x->rank > 0, NULL, 0);
    if (x->rank > 2) {
        int rank = TY_MIN(target->rank, leading.rank);
        if (rank < leading.rank || memcmp(target->size, leading.size, (size_t)rank * sizeof(int64_t)) != 0)
            return ty_refuse(TY_ERR_SHAPE, "input %s needs labels of shape %s, got %s", ty_describe(x).text,
                             ty_format_shape(leading.size, leading.rank).text, ty_describe(target).text);
        int64_t rows = ty_product(leading.size, leading.rank);
        x = TY_RESHAPE(x, rows, ty_size(x, -1));
        target = ty_with_shape(target, ty_spliced(ty_shape_of(target), 0, rank, &rows, 1));
    }
    ty_value arg[ROW_ARGUMENTS] = {ty_tensor_value(x),
                                   ty_tensor_value(target),
                                   given[WEIGHT],
                                   given[IGNORED],
                                   given[REDUCTION],
                                   given[SMOOTHING],
                                   [BIAS] = bias ? ty_tensor_value(bias) : TY_DEFAULT};
    ty_tensor *loss = NULL;
    if (takes_chunks(x, matrix, bias, target)) {
        modes->autocast = TY_NO_DTYPE;
        loss = loss_in_chunks(arg, matrix, dtype);
        modes->autocast = low;
    } else {
        ty_tensor *scores = TY_OP("linear", x, matrix, bias);
        bool widens = ty_is_half(scores->dtype) && !ty_is_half(dtype) && !low;
        arg[TY_SCORES].tensor = widens ? ty_cast(scores, TY_FLOAT32) : scores;
        loss = ty_cast(ty_result(ty_invoke("cross_entropy", arg, TY_LABEL_ARGUMENTS), 0), dtype);
    }
    return given[REDUCTION].integer == TY_LOSS_EACH ? ty_with_shape(loss, leading) : loss;
}

const ty_operator ty_linear_loss_operators[] = {
    {.name = "linear_cross_entropy",
     .args =
         "tensor input, tensor linear_weight, tensor target, *, tensor linear_bias=none, tensor weight=none, "
         "int ignore_index=-100, mean|sum|none reduction=mean, real label_smoothing=0, dtype dtype=none",
     .flags = TY_FUNCTIONAL | TY_TAKES_QUANTIZED,
     .run = linear_cross_entropy,
     .doc = "cross_entropy of linear(input, linear_weight, linear_bias), for input [..., features] and "
            "labels [...]. "
            "Large logits are taken in chunks, and never exist whole. `dtype` is the result's.",
     .example = "F.linear_cross_entropy(ty.randn(3, 4), ty.randn(5, 4), ty.tensor({ 1, 5, 2 }):long())"},
    {.name = "linear_row_losses",
     .args = "tensor input, tensor target, tensor weight=none, int ignore_index=-100, mean|sum|none "
             "reduction=none, "
             "real label_smoothing=0, tensor matrix=none, tensor bias=none, dtype format=none, int keeps=0",
     .flags = TY_INTERNAL | TY_TAKES_QUANTIZED,
     .run_many = row_losses,
     .backward = row_losses_backward,
     .saves = "input target weight matrix bias result2 result3 result4 result5 result6 result7",
     .returns =
         "tensor loss, tensor top, tensor factor, tensor pull, tensor spread, tensor kept, tensor spare",
     .doc = "The loss of each row of checked inputs, and what its gradient needs. Only the loss has a "
            "gradient."},
    {0},
};
