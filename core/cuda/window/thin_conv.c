/* Launches the convolutions of kernels/thin_conv.cu. */
#include "cuda/window/window.h"

#define DEFINES "DTYPE LANES INPUTS OUTPUTS HEIGHT WIDTH"
enum { THREADS = 256, MOST_INPUTS = 4, LARGEST_PATCH = 32 };

static int64_t patch_of(const ty_operand *weight)
{
    return ty_product(weight->size + 1, 3);
}

/* Whether the input's offsets fit in 32 bits, even those of a corner in the padding. */
static bool is_small_enough(const ty_conv_parameters *how, ty_conv_roles roles)
{
    double height = (double)(roles.x->size[2] + how->pad_before[0] + how->pad_after[0]);
    double width = (double)(roles.x->size[3] + how->pad_before[1] + how->pad_after[1]);
    return (double)roles.x->size[0] * height * width * (double)roles.x->size[1] <= 0x1p30;
}

bool ty_thin_conv_suits(const ty_task *task)
{
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    return task->kernel != TY_KERNEL_CONV_INPUT_GRAD && roles.x->rank == 4 && roles.x->dtype != TY_FLOAT64 &&
           how->groups == 1 && how->dilation[0] == 1 && how->dilation[1] == 1 &&
           roles.x->size[1] <= MOST_INPUTS && patch_of(roles.weight) <= LARGEST_PATCH &&
           roles.y->size[1] <= THREADS && is_small_enough(how, roles);
}

ty_status ty_run_thin_conv(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source forward = {"thin_conv.cu", "thin_conv", DEFINES};
    static const ty_cuda_source partials = {"thin_conv.cu", "thin_conv_partials", DEFINES};
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    const int64_t *weight = roles.weight->size;
    int lanes = ty_cuda_lanes(roles.y, weight[0], 4);
    int64_t defines[] = {roles.x->dtype, lanes, weight[1], weight[0], weight[2], weight[3]};

    /* As many blocks as can run at once, which the registers for the weights decide. */
    int64_t resident =
        (int64_t)ty_gpu_of(task->device)->multiprocessors * (patch_of(roles.weight) * lanes <= 36 ? 3 : 1);
    int64_t pixels = ty_element_count(roles.y) / weight[0];
    ty_cuda_grid grid = {{TY_MIN(ty_ceil_div(pixels, THREADS / (weight[0] / lanes)), resident)}, THREADS};
    ty_thin_conv_arguments arguments = {.x = ty_operand_data(roles.x),
                                        .weight = ty_operand_data(roles.weight),
                                        .y = ty_operand_data(roles.y),
                                        .pixels = (uint32_t)pixels,
                                        .blocks = (uint32_t)grid.blocks[0],
                                        .output_height = ty_make_divisor(roles.y->size[2]),
                                        .output_width = ty_make_divisor(roles.y->size[3]),
                                        .height = (int32_t)roles.x->size[2],
                                        .width = (int32_t)roles.x->size[3],
                                        .stride = {(int32_t)how->stride[0], (int32_t)how->stride[1]},
                                        .pad = {(int32_t)how->pad_before[0], (int32_t)how->pad_before[1]}};
    if (task->kernel == TY_KERNEL_CONV) {
        arguments.bias = ty_operand_data(&task->operand[2]);
        return ty_cuda_launch(execution, &forward, defines, &grid, &arguments);
    }

    int64_t weights = ty_element_count(roles.weight);
    void *sums;
    TY_TRY(ty_scratch(execution, (size_t)(weights * grid.blocks[0]) * sizeof(float), &sums));
    arguments.partials = sums;
    TY_TRY(ty_cuda_launch(execution, &partials, defines, &grid, &arguments));
    return ty_add_partials(roles.weight, sums, grid.blocks[0], execution);
}
