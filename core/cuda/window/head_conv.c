/* Convolutions from many channels to a few, such as a generator's last, which would leave most of a tile of
 * results empty. One matmul multiplies each pixel by every tap, and kernels/add_taps.cu adds the products
 * where they belong. */
#include "backend/matmul.h"
#include "cuda/blas/matmul.h"
#include "cuda/window/window.h"

enum {
    THREADS = 256,
    MOST_CHANNELS = 4,
    FEWEST_SOURCE_CHANNELS = 16,
    MOST_TAPS = 64,
    MOST_PRODUCTS = 1 << 27 /* floats of scratch */
};

bool ty_head_conv_suits(const ty_task *task)
{
    const ty_conv_parameters *how = &task->as.conv;
    const ty_operand *source = &task->operand[0], *weight = &task->operand[1],
                     *target = &task->operand[task->input_count];
    if (task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD || source->rank != 4 || !ty_is_half(source->dtype) ||
        ty_gpu_of(task->device)->architecture < 80 || how->groups != 1 || target->size[1] > MOST_CHANNELS ||
        source->size[1] < FEWEST_SOURCE_CHANNELS)
        return false;
    int64_t taps = weight->size[2] * weight->size[3];
    bool suits = taps <= MOST_TAPS &&
                 ty_element_count(source) / source->size[1] * taps * target->size[1] <= MOST_PRODUCTS &&
                 ty_element_count(target) <= 1 << 30;
    for (int d = 0; d < 2; d++)
        suits &= how->dilation[d] == 1 && how->stride[d] <= weight->size[2 + d] &&
                 how->pad_before[d] < weight->size[2 + d];
    return suits;
}

ty_status ty_run_head_conv(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source kernel = {"add_taps.cu", "add_taps",
                                          "DTYPE CHANNELS HEIGHT WIDTH DOWN ACROSS TURNED"};
    const ty_conv_parameters *how = &task->as.conv;
    const ty_operand *source = &task->operand[0], *weight = &task->operand[1],
                     *target = &task->operand[task->input_count];
    bool turned = task->kernel == TY_KERNEL_CONV_INPUT_GRAD;
    int64_t terms = source->size[1], pixels = ty_element_count(source) / terms,
            rows = ty_element_count(weight) / terms;
    ty_storage scratch = {0};
    ty_operand operand[TY_MATMUL_OPERANDS] =
        {[TY_MATMUL_A] = {.view = {weight->storage,
                                   weight->offset,
                                   weight->dtype,
                                   3,
                                   {1, rows, terms},
                                   {0, turned ? 1 : terms, turned ? rows : 1}},
                          .kind = TY_MEMORY},
         [TY_MATMUL_B] =
             {.view = {source->storage, source->offset, source->dtype, 3, {1, terms, pixels}, {0, 1, terms}},
              .kind = TY_MEMORY},
         [TY_MATMUL_OUT] = {.view = {source->storage, 0, TY_FLOAT32, 3, {1, rows, pixels}, {0, pixels, 1}},
                            .kind = TY_MEMORY}};
    TY_TRY(ty_cuda_move_to_scratch(&operand[TY_MATMUL_OUT], &scratch, execution));
    ty_task matmul = ty_plain_matmul(task->device, task->name, operand);
    matmul.as.matmul.sizes_vary = execution->sizes_vary;
    TY_TRY(ty_cuda_matmul(&matmul, execution));
    ty_add_taps_arguments arguments = {
        .products = scratch.data,
        .target = ty_operand_data(target),
        .sources = (uint32_t)pixels,
        .targets = (uint32_t)(ty_element_count(target) / target->size[1]),
        .target_size = {ty_make_divisor(target->size[2]), ty_make_divisor(target->size[3])},
        .source_size = {(int32_t)source->size[2], (int32_t)source->size[3]},
        .pad = {(int32_t)how->pad_before[0], (int32_t)how->pad_before[1]}};
    const int64_t defines[] = {source->dtype,  target->size[1], weight->size[2], weight->size[3],
                               how->stride[0], how->stride[1],  turned};
    ty_cuda_grid grid = {{ty_ceil_div(arguments.targets, THREADS)}, THREADS};
    return ty_cuda_launch(execution, &kernel, defines, &grid, &arguments);
}
