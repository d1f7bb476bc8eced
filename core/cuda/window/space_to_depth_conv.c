/* Strided convolutions of few channels, such as a network's stem, which starve the tensor cores.
 *
 * Space-to-depth: packing each stride-sized cell of the input into one pixel, and the weight likewise, gives
 * a convolution of stride 1 with many channels and the same result. Cells several strides wide give more
 * channels still: each then yields that many neighbouring outputs, from shifted copies of the weight. In
 * channels-last memory those outputs already lie where they belong. */
#include "cuda/window/window.h"

#include <string.h>

#define DEFINES "DTYPE ROWS RUN CHANNELS"
enum { MOST_INPUTS = 4, MOST_CHANNELS = 32, THREADS = 256 };

typedef struct {
    int64_t copies;                /* of the weight */
    int64_t rows, run;             /* a cell's size: `run` counts elements of a row, channels included */
    int64_t x[4], weight[4], y[4]; /* the packed sizes */
} cell_plan;

/* Our own kernel wants no copies and few added zeros; cuDNN wants many channels. */
static cell_plan plan_cells(const ty_task *task, bool for_cudnn)
{
    ty_conv_roles roles = ty_roles_of(task);
    const int64_t *stride = task->as.conv.stride, *weight = roles.weight->size, *y = roles.y->size;
    int64_t copies = 1;
    while (for_cudnn && y[3] % (2 * copies) == 0 &&
           2 * copies * stride[0] * stride[1] * weight[1] <= MOST_CHANNELS)
        copies *= 2;
    int64_t width = copies * stride[1], grain = for_cudnn ? 16 : 4;
    int64_t channels = ty_ceil_div(stride[0] * width * weight[1], grain) * grain;
    int64_t window[] = {ty_ceil_div(weight[2], stride[0]), ty_ceil_div(weight[3] + width - stride[1], width)};
    return (cell_plan){.copies = copies,
                       .rows = stride[0],
                       .run = width * weight[1],
                       .x = {y[0], channels, y[2] + window[0] - 1, y[3] / copies + window[1] - 1},
                       .weight = {copies * weight[0], channels, window[0], window[1]},
                       .y = {y[0], copies * weight[0], y[2], y[3] / copies}};
}

bool ty_space_to_depth_conv_suits(const ty_task *task)
{
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    if (task->kernel == TY_KERNEL_CONV_INPUT_GRAD || !ty_uses_tensor_cores(task) || roles.x->rank != 4 ||
        roles.x->size[1] > MOST_INPUTS || how->groups != 1)
        return false;
    for (int d = 0; d < 2; d++)
        if (how->stride[d] < 2 || how->stride[d] > roles.weight->size[2 + d] || how->dilation[d] != 1)
            return false;
    cell_plan f = plan_cells(task, true);
    return ty_product(f.x, 4) <= INT32_MAX && ty_product(f.weight, 4) <= INT32_MAX &&
           ty_element_count(roles.x) <= INT32_MAX;
}

static void make_channels_last(ty_operand *operand, const int64_t *size)
{
    memcpy(operand->size, size, 4 * sizeof *size);
    memcpy(operand->stride, (const int64_t[]){size[1] * size[2] * size[3], 1, size[1] * size[3], size[1]},
           4 * sizeof *size);
}

static int64_t lanes_for(int64_t channels, ty_dtype dtype)
{
    return channels % 8 == 0 && ty_is_half(dtype) ? 8 : 4;
}

/* Points the operand at scratch of the packed size, and gives the arguments that move elements between the
 * two. */
static ty_status redirect(ty_operand *operand, const int64_t *size, ty_storage *scratch,
                          ty_execution *execution, ty_space_to_depth_arguments *move)
{
    *move = (ty_space_to_depth_arguments){.plain = ty_operand_data(operand),
                                          .images = ty_make_divisor(operand->size[0]),
                                          .packed_height = ty_make_divisor(size[2]),
                                          .packed_width = ty_make_divisor(size[3]),
                                          .height = (int32_t)operand->size[2],
                                          .row = (int32_t)(operand->size[3] * operand->size[1])};
    make_channels_last(operand, size);
    TY_TRY(ty_cuda_move_to_scratch(operand, scratch, execution));
    move->packed = scratch->data;
    move->count = (uint32_t)(ty_product(size, 4) / lanes_for(size[1], operand->dtype));
    return TY_OK;
}

static ty_status launch(const ty_cuda_source *source, const int64_t *defines,
                        const ty_space_to_depth_arguments *move, ty_execution *execution)
{
    ty_cuda_grid grid = {{ty_ceil_div(move->count, THREADS)}, THREADS};
    return ty_cuda_launch(execution, source, defines, &grid, move);
}

ty_status ty_run_space_to_depth_conv(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source space_to_depth = {"space_to_depth.cu", "space_to_depth", DEFINES},
                                depth_to_space = {"space_to_depth.cu", "depth_to_space", DEFINES};
    const ty_conv_parameters *how = &task->as.conv;
    cell_plan f = plan_cells(task, task->kernel == TY_KERNEL_CONV || !execution->replayed);
    ty_operand operand[4];
    memcpy(operand, task->operand, (size_t)(task->input_count + 1) * sizeof *operand);
    ty_task packed = *task;
    packed.operand = operand;
    packed.as.conv = (ty_conv_parameters){.stride = {1, 1},
                                          .dilation = {1, 1},
                                          .groups = 1,
                                          .tf32 = how->tf32,
                                          .deterministic = how->deterministic};

    ty_conv_roles roles = ty_roles_of(&packed);
    int64_t inputs = roles.x->size[1], weights = ty_element_count(roles.weight),
            defines[] = {roles.x->dtype, f.rows, f.run, f.x[1]};
    ty_storage x_scratch = {0}, weight_scratch = {0};
    ty_space_to_depth_arguments x, weight;
    TY_TRY(redirect(roles.x, f.x, &x_scratch, execution, &x));
    TY_TRY(redirect(roles.weight, f.weight, &weight_scratch, execution, &weight));
    make_channels_last(roles.y, f.y);
    x.top = (int32_t)how->pad_before[0], x.left = (int32_t)(how->pad_before[1] * inputs);
    weight.copies = (int32_t)f.copies, weight.shift = (int32_t)(how->stride[1] * inputs);

    TY_TRY(launch(&space_to_depth, defines, &x, execution));
    if (task->kernel == TY_KERNEL_CONV) {
        TY_TRY(launch(&space_to_depth, defines, &weight, execution));
        return ty_run_general_conv(&packed, execution);
    }
    TY_TRY(ty_run_general_conv(&packed, execution));
    weight.count = (uint32_t)weights;
    return launch(&depth_to_space, defines, &weight, execution);
}
