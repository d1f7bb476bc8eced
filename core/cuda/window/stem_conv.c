/* Launches the convolutions of kernels/stem_conv.cu. */
#include "cuda/window/window.h"

#define DEFINES \
    "DTYPE INPUTS OUTPUTS WIDE HEIGHT WIDTH DOWN ACROSS TALL TURNED SPAN BLOCKS_PER_MULTIPROCESSOR"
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

/* With a stride of 1, the gradients of a convolution to few channels are those of one from them. */
static bool is_turned(const ty_task *task)
{
    return task->kernel == TY_KERNEL_CONV_INPUT_GRAD ||
           (task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD && ty_roles_of(task).x->size[1] > MOST_INPUTS);
}

static ty_conv_roles roles_in_kernel(const ty_task *task)
{
    ty_conv_roles roles = ty_roles_of(task);
    return is_turned(task) ? (ty_conv_roles){roles.y, roles.weight, roles.x} : roles;
}

bool ty_stem_conv_suits(const ty_task *task)
{
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = roles_in_kernel(task);
    const int64_t *x = roles.x->size, *y = roles.y->size, *window = roles.weight->size + 2;
    if (roles.x->rank != 4 || !ty_is_half(roles.x->dtype) || ty_gpu_of(task->device)->architecture < 80 ||
        how->groups != 1 || x[1] > MOST_INPUTS || y[1] > MOST_OUTPUTS || window[0] * window[1] > MOST_TAPS)
        return false;
    double pixels = 1, reach = 1; /* of a tile, and of the offsets within an image */
    for (int d = 0; d < 2; d++) {
        int64_t results = d ? RESULTS / tile_height(roles.y) : tile_height(roles.y);
        if (how->dilation[d] != 1 || (is_turned(task) && how->stride[d] != 1))
            return false;
        pixels *= (double)((results - 1) * how->stride[d] + window[d]);
        reach *= (double)(x[2 + d] + how->pad_before[d] + how->pad_after[d] + results * how->stride[d] +
                          window[d]);
    }
    return pixels <= MOST_PIXELS && reach <= 0x1p28 &&
           x[0] * tiles_along(roles.y, 0) * tiles_along(roles.y, 1) <= 1 << 30 &&
           ty_cuda_lanes(roles.y, y[1], 8) == 8;
}

ty_status ty_run_stem_conv(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source whole = {"stem_conv.cu", "stem_conv", DEFINES};
    static const ty_cuda_source partials = {"stem_conv.cu", "stem_conv_partials", DEFINES};
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = roles_in_kernel(task);
    const int64_t *x = roles.x->size, *y = roles.y->size, *window = roles.weight->size + 2;
    int64_t wide = y[1] > 32 ? 64 : 32, together = wide == 64 ? 2 : 3, slices = ty_ceil_div(y[1], wide);
    /* A large window's gradient is bound by shared memory, so fewer warps each do more with what they load.
     */
    int64_t span = task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD && wide == 64 && window[0] * window[1] > 32 &&
                           x[1] < MOST_INPUTS
                       ? 2
                       : 1,
            warps = WARPS / span;
    int64_t tiles = x[0] * tiles_along(roles.y, 0) * tiles_along(roles.y, 1);
    const int64_t defines[] = {roles.x->dtype,
                               x[1],
                               y[1],
                               wide,
                               window[0],
                               window[1],
                               how->stride[0],
                               how->stride[1],
                               tile_height(roles.y),
                               is_turned(task),
                               span,
                               together};
    ty_stem_conv_arguments arguments = {
        .x = ty_operand_data(roles.x),
        .weight = ty_operand_data(roles.weight),
        .bias = task->kernel == TY_KERNEL_CONV ? ty_operand_data(&task->operand[2]) : NULL,
        .y = ty_operand_data(roles.y),
        .tiles = (uint32_t)tiles,
        .tiles_down = ty_make_divisor(tiles_along(roles.y, 0)),
        .tiles_across = ty_make_divisor(tiles_along(roles.y, 1)),
        .input = {(int32_t)x[2], (int32_t)x[3]},
        .output = {(int32_t)y[2], (int32_t)y[3]}};
    for (int d = 0; d < 2; d++)
        arguments.pad[d] =
            (int32_t)(is_turned(task) ? window[d] - 1 - how->pad_before[d] : how->pad_before[d]);
    int64_t resident = TY_MAX(together * ty_gpu_of(task->device)->multiprocessors / slices, 1);
    ty_cuda_grid grid = {{TY_MIN(tiles, resident), slices}, 32 * (int)warps};
    if (task->kernel != TY_KERNEL_CONV_WEIGHT_GRAD)
        return ty_cuda_launch(execution, &whole, defines, &grid, &arguments);

    int64_t groups = ty_ceil_div(window[0] * window[1], 8 * span), shares = warps / groups,
            count = grid.blocks[0] * shares;
    grid.threads = (int)(32 * groups * shares);
    TY_TRY(ty_scratch(execution, (size_t)(count * ty_element_count(roles.weight)) * sizeof(float),
                      (void **)&arguments.partials));
    TY_TRY(ty_cuda_launch(execution, &partials, defines, &grid, &arguments));
    return ty_add_partials(roles.weight, arguments.partials, count, execution);
}
