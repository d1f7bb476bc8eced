/* Launches the convolutions of kernels/stem_conv.cu. */
#include "cuda/window/window.h"

#define DEFINES "DTYPE INPUTS OUTPUTS WIDE HEIGHT WIDTH DOWN ACROSS TALL BLOCKS_PER_MULTIPROCESSOR"
enum {
    WARPS = 8,
    RESULTS = 256,
    MOST_INPUTS = 4,
    MOST_OUTPUTS = 1024,
    MOST_TAPS = 64,
    MOST_PIXELS = 1536 /* of a tile */
};

static int64_t tile_height(const ty_operand *y)
{
    return y->size[2] < 4 ? 1 : 16;
}

static int64_t tiles_along(const ty_operand *y, int d)
{
    return ty_ceil_div(y->size[2 + d], d ? RESULTS / tile_height(y) : tile_height(y));
}

bool ty_stem_conv_suits(const ty_task *task)
{
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    const int64_t *x = roles.x->size, *weight = roles.weight->size;
    if (task->kernel == TY_KERNEL_CONV_INPUT_GRAD || roles.x->rank != 4 || !ty_is_half(roles.x->dtype) ||
        ty_gpu_of(task->device)->architecture < 80 || how->groups != 1 || how->dilation[0] != 1 ||
        how->dilation[1] != 1 || x[1] > MOST_INPUTS || weight[0] > MOST_OUTPUTS ||
        weight[2] * weight[3] > MOST_TAPS)
        return false;
    int64_t tall = tile_height(roles.y);
    double pixels = (double)((tall - 1) * how->stride[0] + weight[2]) *
                    (double)((RESULTS / tall - 1) * how->stride[1] + weight[3]);
    double padded = (double)(x[2] + how->pad_before[0] + how->pad_after[0] + MOST_PIXELS) *
                    (double)(x[3] + how->pad_before[1] + how->pad_after[1]);
    return pixels <= MOST_PIXELS && padded <= 0x1p28 &&
           x[0] * tiles_along(roles.y, 0) * tiles_along(roles.y, 1) <= 1 << 30 &&
           ty_cuda_lanes(roles.y, weight[0], 8) == 8;
}

ty_status ty_run_stem_conv(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source forward = {"stem_conv.cu", "stem_conv", DEFINES};
    static const ty_cuda_source partials = {"stem_conv.cu", "stem_conv_partials", DEFINES};
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    const int64_t *x = roles.x->size, *y = roles.y->size, *weight = roles.weight->size;
    int64_t wide = weight[0] > 32 ? 64 : 32, together = wide == 64 ? 2 : 3,
            slices = ty_ceil_div(weight[0], wide);
    int64_t tiles = x[0] * tiles_along(roles.y, 0) * tiles_along(roles.y, 1);
    const int64_t defines[] = {
        roles.x->dtype,       x[1],    weight[0], wide, weight[2], weight[3], how->stride[0], how->stride[1],
        tile_height(roles.y), together};
    ty_stem_conv_arguments arguments = {.x = ty_operand_data(roles.x),
                                        .weight = ty_operand_data(roles.weight),
                                        .y = ty_operand_data(roles.y),
                                        .tiles = (uint32_t)tiles,
                                        .tiles_down = ty_make_divisor(tiles_along(roles.y, 0)),
                                        .tiles_across = ty_make_divisor(tiles_along(roles.y, 1)),
                                        .input = {(int32_t)x[2], (int32_t)x[3]},
                                        .output = {(int32_t)y[2], (int32_t)y[3]},
                                        .pad = {(int32_t)how->pad_before[0], (int32_t)how->pad_before[1]}};
    int64_t resident = TY_MAX(together * ty_gpu_of(task->device)->multiprocessors / slices, 1);
    ty_cuda_grid grid = {{TY_MIN(tiles, resident), slices}, 32 * WARPS};
    if (task->kernel == TY_KERNEL_CONV) {
        arguments.bias = ty_operand_data(&task->operand[2]);
        return ty_cuda_launch(execution, &forward, defines, &grid, &arguments);
    }

    int64_t groups = ty_ceil_div(weight[2] * weight[3], 8), shares = WARPS / groups,
            count = grid.blocks[0] * shares;
    grid.threads = (int)(32 * groups * shares);
    TY_TRY(ty_scratch(execution, (size_t)(count * ty_element_count(roles.weight)) * sizeof(float),
                      (void **)&arguments.partials));
    TY_TRY(ty_cuda_launch(execution, &partials, defines, &grid, &arguments));
    return ty_add_partials(roles.weight, arguments.partials, count, execution);
}
