#include "cpu/conv.h"

#include "cpu/kernels.h"

static ty_convolution convolution_of(const ty_task *task)
{
    const ty_operand *in = task->operand, *out = &task->operand[task->input_count];
    const ty_operand *x = task->kernel == TY_KERNEL_CONV              ? in
                          : task->kernel == TY_KERNEL_CONV_INPUT_GRAD ? out
                                                                      : in + 1;
    const ty_operand *y = task->kernel == TY_KERNEL_CONV ? out : in;
    const ty_operand *weight = task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD ? out : in + 1;
    const ty_conv_parameters *given = &task->as.conv;
    ty_convolution conv = {task->kernel,
                           x->dtype,
                           {.groups = given->groups},
                           ty_image_of(x),
                           ty_image_of(y),
                           ty_image_of(weight),
                           ty_operand_data(x),
                           ty_operand_data(y),
                           ty_operand_data(weight),
                           task->input_count > 2 ? ty_operand_data(&in[2]) : NULL};
    ty_three_dims(conv.as.stride, given->stride, x->rank, 1);
    ty_three_dims(conv.as.pad_before, given->pad_before, x->rank, 0);
    ty_three_dims(conv.as.pad_after, given->pad_after, x->rank, 0);
    ty_three_dims(conv.as.dilation, given->dilation, x->rank, 1);
    return conv;
}

bool ty_cpu_supports_conv(const ty_task *task)
{
    return !ty_is_half(task->operand[0].dtype);
}

ty_status ty_cpu_conv(const ty_task *task, ty_execution *execution)
{
    ty_convolution conv = convolution_of(task);
    return ty_convolve_unfolded(&conv, execution);
}
