/* Operators on quantised weights. */
#include "ops/math/quantized.h"

#include "backend/quantized.h"
#include "ops/geometry.h"
#include "ops/math/matmul.h"

enum { X, BLOCKS, DTYPE, FOR_GRADIENT, ENDS };

static ty_tensor *multiply_converted(const ty_value *arg, ty_tensor *weight)
{
    weight = ty_cast(weight, arg[X].tensor->dtype);
    weight = arg[FOR_GRADIENT].integer ? weight : ty_transpose(weight, -2, -1);
    return arg[ENDS].tensor ? TY_OP("grouped_matmul", arg[X], weight, arg[ENDS])
                            : TY_OP("batched_matmul", arg[X], weight);
}

static ty_tensor *quantized_matmul(const ty_value *arg)
{
    ty_tensor *x = arg[X].tensor, *ends = arg[ENDS].tensor;
    ty_tensor *weight = ty_from_blocks(arg[BLOCKS].tensor, arg[DTYPE].dtype);
    bool for_gradient = arg[FOR_GRADIENT].integer;
    if (x->dtype == TY_FLOAT64 || ty_numel(x) == 0 || ty_numel(weight) == 0)
        return multiply_converted(arg, weight);
    ty_tensor *y =
        ty_empty(x->device, x->dtype, (int64_t[]){x->size[0], ty_size(weight, for_gradient ? -1 : -2)}, 2);
    ty_operand operand[TY_GROUPED_OUT + 1] = {ty_operand_of(ty_contiguous(x)),
                                              ty_operand_of(ty_blocks_of(weight)), ty_operand_of(y)};
    ty_task task = {TY_KERNEL_QUANTIZED_MATMUL, x->device, "quantized_matmul", TY_QUANTIZED_OUT, 1, operand};
    if (ends) {
        task.kernel = TY_KERNEL_GROUPED_QUANTIZED_MATMUL;
        task.input_count = TY_GROUPED_OUT;
        operand[TY_GROUPED_A] = ty_dense_matrix_operand(x);
        operand[TY_GROUPED_ENDS] = ty_operand_of(ends);
        operand[TY_GROUPED_OUT] = ty_dense_matrix_operand(y);
    }
    task.as.quantized.dtype = arg[DTYPE].dtype;
    task.as.quantized.for_gradient = for_gradient;
    task.as.quantized.tf32 = ty_settings.tf32 && x->dtype == TY_FLOAT32;
    if (ty_failure() || ty_supports(&task)) {
        ty_run(&task);
        return y;
    }
    if (!ty_is_half(x->dtype))
        return multiply_converted(arg, weight);
    return ty_cast(
        TY_OP("quantized_matmul", ty_cast(x, TY_FLOAT32), arg[BLOCKS], arg[DTYPE], arg[FOR_GRADIENT], ends),
        x->dtype);
}

static void quantized_matmul_backward(const ty_backward *step)
{
    step->d[X] = TY_OP("quantized_matmul", step->grad[0], step->arg[BLOCKS], step->arg[DTYPE],
                       ty_boolean_value(!step->arg[FOR_GRADIENT].integer), step->arg[ENDS].tensor);
}

ty_tensor *ty_quantized_grouped_linear(ty_tensor *x, ty_tensor *weight, ty_tensor *ends)
{
    return TY_OP("quantized_matmul", x, ty_blocks_of(weight), ty_dtype_value(weight->dtype),
                 ty_boolean_value(false), ends);
}

ty_tensor *ty_quantized_linear(ty_tensor *x, ty_tensor *weight, ty_tensor *bias)
{
    if (ty_require_float(x, "input") || (bias && ty_require_same_dtype(bias, "bias", x, "input")))
        return ty_placeholder();
    ty_view shape = x->view;
    shape.size[x->rank - 1] = weight->size[0];
    ty_tensor *rows = TY_RESHAPE(x, ty_product(x->size, x->rank - 1), ty_size(x, -1));
    ty_tensor *y = TY_OP("quantized_matmul", rows, ty_blocks_of(weight), ty_dtype_value(weight->dtype));
    return ty_reshape(bias ? TY_OP("add", y, bias) : y, shape.size, shape.rank);
}

ty_tensor *ty_quantized_rows(ty_tensor *ids, ty_tensor *weight)
{
    return ty_cast(ty_from_blocks(TY_OP("embedding", ids, ty_blocks_of(weight)), weight->dtype), TY_FLOAT32);
}

static ty_tensor *blocks_of(const ty_value *arg)
{
    return ty_blocks_of(arg[0].tensor);
}

static ty_tensor *from_blocks(const ty_value *arg)
{
    return ty_from_blocks(arg[0].tensor, arg[1].dtype);
}

static ty_status check_integers(const ty_tensor *x, const ty_tensor *zeros)
{
    TY_TRY(ty_require_rank(x, 2, "a factor"));
    if (x->dtype != TY_INT8 && x->dtype != TY_UINT8)
        return ty_fail(TY_ERR_DTYPE, "a factor must be int8 or uint8, got %s", ty_describe(x).text);
    if (ty_numel(zeros) != 1 && ty_numel(zeros) != x->size[0])
        return ty_fail(TY_ERR_SHAPE, "%s needs one zero point or %lld, got %s", ty_describe(x).text,
                       (long long)x->size[0], ty_describe(zeros).text);
    return ty_require_same_dtype(zeros, "a zero point", x, "its factor");
}

static ty_tensor *integer_matmul(const ty_value *arg)
{
    ty_tensor *factor[] = {arg[TY_INTEGER_A].tensor, arg[TY_INTEGER_W].tensor}, *zeros[2];
    ty_operand operand[TY_INTEGER_OUT + 1];
    for (int i = 0; i < 2; i++) {
        zeros[i] = arg[TY_INTEGER_A_ZEROS + i].tensor;
        if (check_integers(factor[i], zeros[i]))
            return ty_placeholder();
        zeros[i] =
            TY_OP("expand", TY_RESHAPE(zeros[i], ty_numel(zeros[i]), 1), TY_INTS(factor[i]->size[0], 1));
        operand[i] = ty_operand_of(ty_contiguous(factor[i]));
        operand[TY_INTEGER_A_ZEROS + i] = ty_operand_of(zeros[i]);
    }
    if (factor[0]->size[1] != factor[1]->size[1])
        return ty_refuse(TY_ERR_SHAPE, "cannot multiply %s by the transpose of %s: the inner sizes differ",
                         ty_describe(factor[0]).text, ty_describe(factor[1]).text);
    ty_tensor *y =
        ty_empty(factor[0]->device, TY_INT32, (int64_t[]){factor[0]->size[0], factor[1]->size[0]}, 2);
    operand[TY_INTEGER_OUT] = ty_operand_of(y);
    ty_task task = {TY_KERNEL_INTEGER_MATMUL, y->device, "integer_matmul", TY_INTEGER_OUT, 1, operand};
    if (factor[0]->size[1] > 0 && ty_supports(&task)) {
        ty_run(&task);
        return y;
    }
    for (int i = 0; i < 2; i++) /* float64 holds the sums exactly */
        factor[i] = TY_OP("sub", ty_cast(factor[i], TY_FLOAT64), zeros[i]);
    return ty_cast(ty_cast(TY_OP("batched_matmul", factor[0], ty_transpose(factor[1], 0, 1)), TY_INT64),
                   TY_INT32);
}

static ty_tensor *round_to_integers(const ty_value *arg)
{
    enum { INTEGERS_DTYPE = 5 };
    static ty_formula formula = {"round_to_integers", "x scale zero low high", "y",
                                 "y = min(max(round(detach(x / scale)) + zero, low), high)"};
    ty_evaluation evaluation = {arg, INTEGERS_DTYPE, arg[0].tensor->dtype,
                                .output_dtype = {arg[INTEGERS_DTYPE].dtype}};
    return ty_require_float(arg[0].tensor, "x") ? ty_placeholder() : ty_evaluate(&formula, &evaluation, NULL);
}

const ty_operator ty_quantized_operators[] = {
    {"quantized_matmul", "tensor x, tensor blocks, dtype dtype, bool for_gradient=false, tensor ends=none",
     "A checked matrix times the transpose of a quantised one, or for the gradient times that one itself. "
     "With dense int64 ends, each group of rows has its own.",
     .flags = TY_INTERNAL | TY_TAKES_QUANTIZED, .run = quantized_matmul,
     .backward = quantized_matmul_backward, .saves = "blocks ends"},
    {"integer_matmul", "tensor a, tensor w, tensor a_zeros, tensor w_zeros",
     "(a - a_zeros) times the transpose of (w - w_zeros) in int32, for 8-bit matrices with one zero point, "
     "or "
     "one for each row.",
     .flags = TY_INTERNAL, .run = integer_matmul},
    {"round_to_integers", "tensor x, operand scale, operand zero, number low, number high, dtype dtype",
     "round(x / scale) + zero, kept within two bounds, in a dtype of integers.", .flags = TY_INTERNAL,
     .run = round_to_integers},
    {"blocks_of", "tensor x", "The bytes of a quantised tensor's rows.",
     .flags = TY_INTERNAL | TY_TAKES_QUANTIZED, .run = blocks_of},
    {"from_blocks", "tensor bytes, dtype dtype", "The quantised tensor whose rows are these bytes.",
     .flags = TY_INTERNAL | TY_TAKES_QUANTIZED, .run = from_blocks},
    {0},
};
