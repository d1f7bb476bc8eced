/* Launches the convolutions of kernels/narrow_conv.cu. They are compiled for each size, so only replayed
 * steps get them. */
#include "cuda/window/window.h"

#define DEFINES \
    "DTYPE IMAGES INPUTS IN_H IN_W OUTPUTS OUT_H OUT_W WINDOW_H WINDOW_W STRIDE_H STRIDE_W PAD_H PAD_W " \
    "TURNED"

enum { TILE = 32, STEP_BYTES = 64, MOST_INPUTS = 48, MOST_OUTPUTS = 128, MOST_WARPS = 9 };
/* A step is one warp's matmul of two tiles. These are the limits for a warp and for a multiprocessor. */
enum { MOST_STEPS_IN_A_ROW = 36, MOST_STEPS = 512 };

static int64_t pixels_of(const ty_operand *x)
{
    return ty_element_count(x) / x->size[1];
}

static int64_t depth_of(const ty_operand *x)
{
    return STEP_BYTES / (int64_t)ty_dtype_size(x->dtype);
}

/* A warp takes up to two tiles of channels. */
static int64_t warps_across(int64_t channels)
{
    return ty_ceil_div(channels, INT64_C(2) * TILE);
}

static int64_t warps_for_weights(const ty_operand *weight)
{
    return ty_ceil_div(ty_product(weight->size + 1, 3), TILE) * warps_across(weight->size[0]);
}

bool ty_narrow_conv_suits(const ty_task *task, const ty_execution *execution)
{
    const ty_conv_parameters *how = &task->as.conv;
    const ty_gpu *gpu = ty_gpu_of(task->device);
    ty_conv_roles roles = ty_roles_of(task);
    const int64_t *weight = roles.weight->size;
    bool fits = ty_specialises(execution) && gpu->architecture >= 80 && ty_uses_tensor_cores(task) &&
                roles.x->rank == 4 && how->groups == 1 && how->dilation[0] == 1 && how->dilation[1] == 1 &&
                weight[1] <= MOST_INPUTS && weight[1] % 4 == 0 && weight[0] <= MOST_OUTPUTS &&
                weight[0] % 8 == 0 && how->pad_before[0] < weight[2] && how->pad_before[1] < weight[3] &&
                TY_MAX(ty_element_count(roles.x), ty_element_count(roles.y)) <= 1 << 30 &&
                TY_MIN(ty_cuda_alignment(roles.x),
                       TY_MIN(ty_cuda_alignment(roles.weight), ty_cuda_alignment(roles.y))) == 16;
    if (!fits || task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD)
        return fits && warps_for_weights(roles.weight) <= INT64_C(2) * MOST_WARPS;

    bool turned = task->kernel == TY_KERNEL_CONV_INPUT_GRAD;
    const ty_operand *read = turned ? roles.y : roles.x, *written = turned ? roles.x : roles.y;
    int64_t steps = weight[2] * weight[3] * read->size[1] / depth_of(read);
    int64_t tiles = ty_ceil_div(pixels_of(written), TILE) * ty_ceil_div(written->size[1], TILE);
    return (!turned || (how->stride[0] == 1 && how->stride[1] == 1)) && read->size[1] % depth_of(read) == 0 &&
           written->size[1] % 8 == 0 && steps <= MOST_STEPS_IN_A_ROW &&
           tiles * steps <= (int64_t)MOST_STEPS * gpu->multiprocessors;
}

ty_status ty_run_narrow_conv(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source whole = {"narrow_conv.cu", "narrow_conv", DEFINES};
    static const ty_cuda_source partials = {"narrow_conv.cu", "narrow_conv_partials", DEFINES};
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    const int64_t *x = roles.x->size, *y = roles.y->size, *weight = roles.weight->size;
    bool turned = task->kernel == TY_KERNEL_CONV_INPUT_GRAD;
    const int64_t defines[] = {roles.x->dtype,
                               x[0],
                               x[1],
                               x[2],
                               x[3],
                               y[1],
                               y[2],
                               y[3],
                               weight[2],
                               weight[3],
                               how->stride[0],
                               how->stride[1],
                               how->pad_before[0],
                               how->pad_before[1],
                               turned};
    ty_narrow_conv_arguments arguments = {ty_operand_data(roles.x), ty_operand_data(roles.weight),
                                          ty_operand_data(roles.y)};
    if (task->kernel != TY_KERNEL_CONV_WEIGHT_GRAD) {
        const ty_operand *written = turned ? roles.x : roles.y;
        ty_cuda_grid grid = {{ty_ceil_div(pixels_of(written), TILE), warps_across(written->size[1])},
                             written->size[1] > TILE ? 64 : 96};
        return ty_cuda_launch(execution, &whole, defines, &grid, &arguments);
    }

    int64_t needed = warps_for_weights(roles.weight), groups = ty_ceil_div(needed, MOST_WARPS);
    int64_t warps = TY_MAX(ty_ceil_div(needed, groups), 3), depth = depth_of(roles.x);
    int64_t resident = ty_gpu_of(task->device)->multiprocessors * (12 / warps) / groups;
    int64_t run = TY_MAX(ty_ceil_div(pixels_of(roles.y), TY_MAX(resident, 1) * depth), 4) * depth;
    ty_cuda_grid grid = {{ty_ceil_div(pixels_of(roles.y), run), groups}, 32 * (int)warps};
    arguments.run = (int32_t)run;
    size_t bytes = (size_t)(grid.blocks[0] * ty_element_count(roles.weight)) * sizeof(float);
    TY_TRY(ty_scratch(execution, bytes, (void **)&arguments.partials));
    TY_TRY(ty_cuda_launch(execution, &partials, defines, &grid, &arguments));
    return ty_add_partials(roles.weight, arguments.partials, grid.blocks[0], execution);
}
