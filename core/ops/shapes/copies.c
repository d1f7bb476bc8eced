/* Conversions, copies and fills. */
#include "dispatch/common.h"

#define FORMAT "preserve_format|contiguous_format|channels_last memory_format=preserve_format"
#define TO_OPTIONS "bool non_blocking=false, bool copy=false, " FORMAT

static ty_tensor *in_format(ty_tensor *x, ty_value format)
{
    enum { PRESERVE, CONTIGUOUS, CHANNELS_LAST };
    return format.integer == PRESERVE     ? x
           : format.integer == CONTIGUOUS ? ty_contiguous(x)
                                          : ty_channels_last(x);
}

static ty_tensor *convert(ty_tensor *x, ty_device *device, ty_dtype dtype, bool copy)
{
    device = device ? device : x->device;
    dtype = dtype ? dtype : x->dtype;
    return copy ? ty_copy(x, device, dtype, x->stride) : ty_convert(x, device, dtype);
}

static ty_tensor *to_dtype(const ty_value *arg)
{
    return in_format(convert(arg[0].tensor, arg[2].device, arg[1].dtype, arg[4].integer), arg[5]);
}

static ty_tensor *to_device(const ty_value *arg)
{
    return in_format(convert(arg[0].tensor, arg[1].device, arg[2].dtype, arg[4].integer), arg[5]);
}

static ty_tensor *to_other(const ty_value *arg)
{
    return ty_convert(arg[0].tensor, arg[1].tensor->device, arg[1].tensor->dtype);
}

static ty_tensor *to_cpu(const ty_value *arg)
{
    return convert(arg[0].tensor, ty_cpu(), TY_NO_DTYPE, false);
}

static ty_tensor *to_gpu(const ty_value *arg)
{
    return ty_is_cpu(arg[0].tensor->device) ? TY_OP("to", arg[0], "cuda") : arg[0].tensor;
}

// clang-format off
#define CASTS(X) \
    X(bool, TY_BOOL, "bool") \
    X(byte, TY_UINT8, "uint8") \
    X(char, TY_INT8, "int8") \
    X(short, TY_INT16, "int16") \
    X(int, TY_INT32, "int32") \
    X(long, TY_INT64, "int64") \
    X(half, TY_FLOAT16, "float16") \
    X(bfloat16, TY_BFLOAT16, "bfloat16") \
    X(float, TY_FLOAT32, "float32") \
    X(double, TY_FLOAT64, "float64") \
    X(cfloat, TY_COMPLEX64, "complex64") \
    X(cdouble, TY_COMPLEX128, "complex128")
// clang-format on
#define CAST_FUNCTION(name, dtype, text) \
    static ty_tensor *as_##name(const ty_value *arg) \
    { \
        return in_format(ty_cast(arg[0].tensor, dtype), arg[1]); \
    }
#define CAST_ROW(name, dtype, text) \
    {#name, \
     "tensor x, *, " FORMAT, \
     "x as " text ".", \
     .example = "ty.ones(2):" #name "()", \
     .flags = TY_TAKES_QUANTIZED, \
     .run = as_##name},
CASTS(CAST_FUNCTION)

static ty_tensor *clone_tensor(const ty_value *arg)
{
    return in_format(convert(arg[0].tensor, NULL, TY_NO_DTYPE, true), arg[1]);
}

static ty_tensor *contiguous(const ty_value *arg)
{
    return arg[1].integer ? ty_channels_last(arg[0].tensor) : ty_contiguous(arg[0].tensor);
}

static ty_tensor *copy_into(const ty_value *arg)
{
    ty_tensor *x = arg[0].tensor, *source = arg[1].tensor;
    if (!ty_is_quantized(x->dtype))
        return ty_assign(x, ty_is_quantized(source->dtype) ? ty_tensor_value(ty_cast(source, TY_FLOAT32))
                                                           : arg[1]);
    if (!ty_same_shape(&x->view, &source->view))
        return ty_refuse(TY_ERR_SHAPE, "%s can only be overwritten in its own shape, not by %s",
                         ty_describe(x).text, ty_describe(source).text);
    return ty_require_writable(x) || ty_copy_elements(x, source) ? ty_placeholder() : x;
}

static ty_tensor *fill(const ty_value *arg)
{
    if (arg[1].kind == TY_TENSOR)
        ty_require_rank(arg[1].tensor, 0, "value");
    else
        ty_check_number_fits(arg[1], arg[0].tensor->dtype);
    return ty_assign(arg[0].tensor, arg[1]);
}

static ty_tensor *zero(const ty_value *arg)
{
    return ty_assign(arg[0].tensor, ty_integer_value(0));
}

/* `view` is the operator that finds the part, from x and the arguments after src. */
static ty_tensor *with_part_replaced(const char *view, const ty_value *arg, int count)
{
    ty_value own[4] = {TY_VALUE(TY_OP("clone", arg[0]))};
    for (int i = 2; i < count; i++)
        own[i - 1] = arg[i];
    ty_tensor *part = ty_result(ty_invoke(view, own, count - 1), 0);
    if (!ty_same_shape(&part->view, &arg[1].tensor->view))
        return ty_refuse(TY_ERR_SHAPE, "src %s must have the shape of the part that it replaces, %s",
                         ty_describe(arg[1].tensor).text, ty_format_shape(part->size, part->rank).text);
    ty_assign(part, arg[1]);
    return own[0].tensor;
}

static ty_tensor *select_scatter(const ty_value *arg)
{
    return with_part_replaced("select", arg, 4);
}

static ty_tensor *diagonal_scatter(const ty_value *arg)
{
    return with_part_replaced("diagonal", arg, 5);
}

const ty_operator ty_copies_operators[] = {
    {"to", "tensor x, dtype dtype, *, device device=none, " TO_OPTIONS,
     "x in another dtype, or x itself if it has that one.", .example = "ty.ones(2):to(\"float16\")",
     .flags = TY_TAKES_QUANTIZED, .run = to_dtype},
    {"to", "tensor x, device device=none, dtype dtype=none, *, " TO_OPTIONS,
     "x on another device, or x itself if it is there.", .flags = TY_TAKES_QUANTIZED, .run = to_device},
    {"to", "tensor x, tensor other", "x with other's dtype and device.", .flags = TY_MIXES_DEVICES,
     .run = to_other},
    {"type_as", "tensor x, tensor other", "x with other's dtype and device.", .flags = TY_MIXES_DEVICES,
     .run = to_other, .example = "ty.range(1, 6):view(2, 3):type_as(ty.randn(2, 3))"},
    {"cpu", "tensor x", "x on the CPU.", .flags = TY_TAKES_QUANTIZED, .run = to_cpu,
     .example = "ty.tensor({ 3, 1, 2 }):cpu()"},
    {"cuda", "tensor x", "x on a GPU.", .flags = TY_TAKES_QUANTIZED, .run = to_gpu,
     .example = "ty.tensor({ 3, 1, 2 }):cuda()"},
    CASTS(CAST_ROW){"clone", "tensor x, *, " FORMAT,
                    "A copy with its own memory, through which gradients pass.", .flags = TY_TAKES_QUANTIZED,
                    .run = clone_tensor, .example = "ty.tensor({ 3, 1, 2 }):clone():add_(1)"},
    {"contiguous", "tensor x, *, contiguous_format|channels_last memory_format=contiguous_format",
     "x laid out row by row in memory, or x itself if it is.", .run = contiguous,
     .example = "ty.range(1, 6):view(2, 3):t():contiguous()"},
    {"copy_", "tensor x, tensor source, bool non_blocking=false",
     "Overwrites x with source, which may have another dtype or device.",
     .flags = TY_MIXES_DEVICES | TY_TAKES_QUANTIZED, .run = copy_into,
     .example = "ty.zeros(2, 3):copy_(ty.tensor({ 3, 1, 2 }))"},
    {"fill_", "tensor x, operand value", "Sets every element to one value.", .run = fill,
     .example = "ty.empty(3):fill_(7)"},
    {"zero_", "tensor x", "Sets every element to 0.", .run = zero, .example = "ty.empty(3):zero_()"},
    {"select_scatter", "tensor x, tensor src, dim dim, position index",
     "A copy of x with src in place of that `select`.", .flags = TY_TAKES_COMPLEX, .run = select_scatter,
     .example = "ty.zeros(2, 3):select_scatter(ty.ones(3), 1, 2)"},
    {"diagonal_scatter", "tensor x, tensor src, int offset=0, dim dim1=0, dim dim2=1",
     "A copy of x with src in place of that `diagonal`.", .flags = TY_TAKES_COMPLEX, .run = diagonal_scatter,
     .example = "ty.zeros(3, 3):diagonal_scatter(ty.ones(3))"},
    {0},
};
