/* Launches the convolutions of kernels/depthwise_conv.cu. */
#include "cuda/window/window.h"

#define DEFINES \
    "DTYPE LANES CHANNELS COLUMNS HEIGHT WIDTH DOWN ACROSS SPACING TALL WIDE BACKWARD " \
    "BLOCKS_PER_MULTIPROCESSOR"
enum { THREADS = 128, MOST_WEIGHTS = 128 /* in a thread's registers */, LONGEST_STRIDE = 4 };

bool ty_depthwise_conv_suits(const ty_task *task)
{
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    const int64_t *x = roles.x->size, *weight = roles.weight->size;
    bool suits = roles.x->rank == 4 && roles.x->dtype != TY_FLOAT64 && how->groups > 1 &&
                 how->groups == x[1] && weight[0] == x[1] && weight[2] * weight[3] <= MOST_WEIGHTS &&
                 x[1] <= 1 << 20;
    double pixels = (double)x[0]; /* bounds the count of tiles and their coordinates, which have 32 bits */
    for (int d = 0; suits && d < 2; d++) {
        suits = how->stride[d] <= LONGEST_STRIDE && (how->stride[d] == 1 || how->dilation[d] == 1) &&
                how->dilation[d] <= 1 << 20;
        pixels *= (double)(x[2 + d] + how->pad_before[d] + how->pad_after[d] + 2 * (how->dilation[d] - 1));
    }
    return suits && pixels <= 0x1p30;
}

ty_status ty_run_depthwise_conv(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source apply = {"depthwise_conv.cu", "depthwise_conv", DEFINES};
    static const ty_cuda_source partials = {"depthwise_conv.cu", "depthwise_conv_partials", DEFINES};
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    bool backward = task->kernel == TY_KERNEL_CONV_INPUT_GRAD;
    const ty_operand *source = backward ? roles.y : roles.x, *target = backward ? roles.x : roles.y;
    const int64_t *window = roles.weight->size + 2;
    int64_t channels = how->groups, taps = window[0] * window[1];
    int lanes = taps <= 16 ? 4 : taps <= MOST_WEIGHTS / 2 ? 2 : 1;
    for (int i = 0; i < task->input_count + task->output_count; i++)
        lanes = ty_cuda_lanes(&task->operand[i], channels, lanes);

    int64_t tile[2] = {target->size[2] == 1 ? 1 : 4, target->size[2] == 1 ? 16 : 4}, tiles[2];
    for (int d = 0; d < 2; d++) {
        int64_t stride = how->stride[d], spacing = how->dilation[d];
        tile[d] = ty_ceil_div(tile[d], stride) * (backward ? stride : 1);
        int64_t length = target->size[2 + d] + (backward ? how->pad_before[d] % stride : 0);
        tiles[d] = ty_ceil_div(length, tile[d] * spacing) * spacing;
    }
    ty_depthwise_conv_arguments arguments = {
        .source = ty_operand_data(source),
        .target = ty_operand_data(target),
        .weight = ty_operand_data(roles.weight),
        .bias = task->kernel == TY_KERNEL_CONV ? ty_operand_data(&task->operand[2]) : NULL,
        .tiles = (uint32_t)(target->size[0] * tiles[0] * tiles[1]),
        .tiles_down = ty_make_divisor(tiles[0]),
        .tiles_across = ty_make_divisor(tiles[1]),
        .source_size = {(int32_t)source->size[2], (int32_t)source->size[3]},
        .target_size = {(int32_t)target->size[2], (int32_t)target->size[3]},
        .pad = {(int32_t)how->pad_before[0], (int32_t)how->pad_before[1]},
        .row_spacing = (int32_t)how->dilation[0]};

    /* A block takes a slice of the channels, and there are as many blocks as can run at once. */
    int64_t slices = ty_ceil_div(channels / lanes, 32), columns = ty_ceil_div(channels / lanes, slices);
    int64_t together = taps * lanes > 100 ? 2 : 3;
    int64_t resident = TY_MAX(together * ty_gpu_of(task->device)->multiprocessors / slices, 1);
    ty_cuda_grid grid = {{slices, TY_MIN(ty_ceil_div(arguments.tiles, THREADS / columns), resident)},
                         THREADS};
    int64_t defines[] = {source->dtype, lanes,          channels,       columns,          window[0],
                         window[1],     how->stride[0], how->stride[1], how->dilation[1], tile[0],
                         tile[1],       backward,       together};
    if (task->kernel != TY_KERNEL_CONV_WEIGHT_GRAD)
        return ty_cuda_launch(execution, &apply, defines, &grid, &arguments);

    void *sums;
    TY_TRY(ty_scratch(execution, (size_t)(channels * taps * grid.blocks[1]) * sizeof(float), &sums));
    arguments.partials = sums;
    TY_TRY(ty_cuda_launch(execution, &partials, defines, &grid, &arguments));
    return ty_add_partials(roles.weight, sums, grid.blocks[1], execution);
}
