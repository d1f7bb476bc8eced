/* Operators on quantised weights. */
#include "ops/math/quantized.h"

#include "backend/quantized.h"
#include "ops/geometry.h"

enum { X, BLOCKS, DTYPE, FOR_GRADIENT };

static ty_tensor *quantized_matmul(const ty_value *arg)
{
    ty_tensor *x = arg[X].tensor, *weight = ty_from_blocks(arg[BLOCKS].tensor, arg[DTYPE].dtype);
    bool for_gradient = arg[FOR_GRADIENT].integer;
    if (x->dtype == TY_FLOAT64 || ty_numel(x) == 0) {
        weight = ty_cast(weight, x->dtype);
        return TY_OP("batched_matmul", x, for_gradient ? weight : ty_transpose(weight, 0, 1));
    }
    ty_tensor *y = ty_empty(x->device, x->dtype, (int64_t[]){x->size[0], weight->size[for_gradient]}, 2);
    ty_operand operand[] = {ty_operand_of(ty_contiguous(x)), ty_operand_of(ty_blocks_of(weight)),
                            ty_operand_of(y)};
    ty_task task = {TY_KERNEL_QUANTIZED_MATMUL, x->device, "quantized_matmul", TY_QUANTIZED_OUT, 1, operand};
    task.as.quantized.dtype = arg[DTYPE].dtype;
    task.as.quantized.for_gradient = for_gradient;
    task.as.quantized.tf32 = ty_settings.tf32 && x->dtype == TY_FLOAT32;
    if (ty_is_half(x->dtype) && !ty_failure() && !ty_supports(&task))
        return ty_cast(
            TY_OP("quantized_matmul", ty_cast(x, TY_FLOAT32), arg[BLOCKS], arg[DTYPE], arg[FOR_GRADIENT]),
            x->dtype);
    ty_run(&task);
    return y;
}

static void quantized_matmul_backward(const ty_backward *step)
{
    step->d[X] = TY_OP("quantized_matmul", step->grad[0], step->arg[BLOCKS], step->arg[DTYPE],
                       ty_boolean_value(!step->arg[FOR_GRADIENT].integer));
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

const ty_operator ty_quantized_operators[] = {
    {"quantized_matmul", "tensor x, tensor blocks, dtype dtype, bool for_gradient=false",
     "A checked matrix times the transpose of a quantised one, or for the gradient times that one itself.",
     .flags = TY_INTERNAL | TY_TAKES_QUANTIZED, .run = quantized_matmul,
     .backward = quantized_matmul_backward, .saves = "blocks"},
    {"blocks_of", "tensor x", "The bytes of a quantised tensor's rows.",
     .flags = TY_INTERNAL | TY_TAKES_QUANTIZED, .run = blocks_of},
    {"from_blocks", "tensor bytes, dtype dtype", "The quantised tensor whose rows are these bytes.",
     .flags = TY_INTERNAL | TY_TAKES_QUANTIZED, .run = from_blocks},
    {0},
};
