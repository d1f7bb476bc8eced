#include "backend/quantized.h"

#include "backend/transfer.h"

static ty_tensor *retyped(const ty_tensor *x, ty_dtype dtype, int64_t offset, int64_t row_length)
{
    ty_view view = x->view;
    view.dtype = dtype;
    view.offset = offset;
    view.size[view.rank - 1] = row_length;
    ty_row_major_strides(view.size, view.rank, view.stride);
    return ty_from_view(&view);
}

ty_tensor *ty_blocks_of(const ty_tensor *x)
{
    if (!ty_is_quantized(x->dtype))
        return ty_refuse(TY_ERR_DTYPE, "%s is not quantised", ty_describe(x).text);
    return retyped(x, TY_UINT8, x->offset * (int64_t)ty_dtype_size(x->dtype),
                   ty_bytes_for(x->dtype, ty_size(x, -1)));
}

static ty_tensor *dense_copy(ty_tensor *x, ty_device *device, ty_dtype dtype)
{
    ty_tensor *copy = ty_empty(device, dtype, x->size, x->rank);
    return ty_copy_elements(copy, x) ? ty_placeholder() : copy;
}

ty_tensor *ty_from_blocks(ty_tensor *bytes, ty_dtype dtype)
{
    int64_t size = (int64_t)ty_dtype_size(dtype);
    if (!ty_is_quantized(dtype) || bytes->dtype != TY_UINT8 || bytes->rank == 0 || ty_size(bytes, -1) % size)
        return ty_refuse(TY_ERR_SHAPE, "the rows of %s are not whole blocks of %s", ty_describe(bytes).text,
                         ty_dtype_name(dtype));
    if (!ty_is_contiguous(&bytes->view) || bytes->offset % size)
        bytes = dense_copy(bytes, bytes->device, TY_UINT8);
    int64_t length = ty_size(bytes, -1) / size * ty_traits_of(dtype)->block_length;
    return ty_failure() ? ty_placeholder() : retyped(bytes, dtype, bytes->offset / size, length);
}

static ty_status convert(ty_kernel kernel, ty_dtype format, const ty_tensor *from, const ty_tensor *to)
{
    ty_operand operand[] = {ty_operand_of(from), ty_operand_of(to)};
    ty_task task = {kernel, to->device, kernel == TY_KERNEL_QUANTIZE ? "quantize" : "dequantize",
                    1,      1,          operand};
    task.as.quantized.dtype = format;
    return ty_run(&task);
}

static bool is_dense_float32(const ty_tensor *x)
{
    return x->dtype == TY_FLOAT32 && ty_is_contiguous(&x->view);
}

ty_status ty_copy_quantized(ty_tensor *to, ty_tensor *from)
{
    if (to->dtype == from->dtype)
        return ty_copy_elements(ty_blocks_of(to), ty_blocks_of(from));
    if (ty_is_quantized(to->dtype)) {
        if (!is_dense_float32(from) || from->device != to->device)
            from = dense_copy(from, to->device, TY_FLOAT32);
        return convert(TY_KERNEL_QUANTIZE, to->dtype, from, ty_blocks_of(to));
    }
    if (from->device != to->device)
        from = dense_copy(from, to->device, from->dtype);
    ty_tensor *values = is_dense_float32(to) ? to : ty_empty(to->device, TY_FLOAT32, to->size, to->rank);
    TY_TRY(convert(TY_KERNEL_DEQUANTIZE, from->dtype, ty_blocks_of(from), values));
    return values == to ? TY_OK : ty_copy_elements(to, values);
}
