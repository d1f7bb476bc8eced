/* Launches the pooling kernels. */
#include "cuda/window/window.h"

#define DEFINES "DTYPE LANES CHOICE ADAPTIVE W0 W1 W2 S0 S1 S2 D0 D1 D2"
enum {
    DTYPE,
    LANES,
    CHOICE,
    ADAPTIVE,
    WINDOW,
    STRIDE = WINDOW + 3,
    DILATION = STRIDE + 3,
    DEFINE_COUNT = DILATION + 3
};
enum { THREADS = 256 };

static int64_t elements_per_image(const ty_operand *operand)
{
    return ty_product(operand->size + 1, operand->rank - 1);
}

static void *from_image(const ty_operand *operand, int64_t image)
{
    if (operand->kind == TY_ABSENT)
        return NULL;
    ty_view view = operand->view;
    view.offset += image * elements_per_image(operand);
    return ty_view_data(&view);
}

static void describe_axes(const ty_pool_parameters *how, const ty_operand *image, const ty_operand *pooled,
                          ty_pool_arguments *arguments, int64_t *defines)
{
    int rank = image->rank;
    for (int d = 0; d < 3; d++) {
        arguments->input[d] = ty_make_divisor(ty_spatial(image->size + 2, rank, d, 1));
        arguments->output[d] = ty_make_divisor(ty_spatial(pooled->size + 2, rank, d, 1));
        arguments->pad[d] = how->adaptive ? 0 : (int32_t)ty_spatial(how->pad, rank, d, 0);
        defines[WINDOW + d] = how->adaptive ? 1 : ty_spatial(how->window, rank, d, 1);
        defines[STRIDE + d] = how->adaptive ? 1 : ty_spatial(how->stride, rank, d, 1);
        defines[DILATION + d] = how->adaptive ? 1 : ty_spatial(how->dilation, rank, d, 1);
    }
}

static bool has_small_cells(const ty_task *task)
{
    const ty_pool_parameters *how = &task->as.pool;
    return task->kernel == TY_KERNEL_POOL_GRAD && how->maximum && !how->adaptive &&
           task->operand[0].rank == 4 && how->dilation[0] == 1 && how->dilation[1] == 1 &&
           TY_MAX(how->stride[0], how->stride[1]) <= 2 && TY_MAX(how->window[0], how->window[1]) <= 3 &&
           task->operand[2].size[2] > 2 && task->operand[2].size[3] > 2;
}

ty_status ty_cuda_pool(const ty_task *task, ty_execution *execution)
{
    static const ty_cuda_source forward_source = {"pool.cu", "pool", DEFINES},
                                backward_source = {"pool.cu", "pool_grad", DEFINES},
                                cell_source = {"pool.cu", "max_pool_grad", DEFINES};
    const ty_pool_parameters *how = &task->as.pool;
    bool forward = task->kernel == TY_KERNEL_POOL;
    const ty_operand *image = &task->operand[forward ? 0 : 2], *pooled = &task->operand[forward ? 1 : 0],
                     *choice = &task->operand[forward ? 2 : 1];
    int64_t channels = image->size[1], images = image->size[0];
    int lanes = 16 / (int)ty_dtype_size(image->dtype);
    for (int i = 0; i < 3; i++)
        lanes = ty_cuda_lanes(&task->operand[i], channels, lanes);

    /* The kernels count vectors in 32 bits, so a huge batch takes several launches. */
    int64_t images_at_once =
        (INT64_C(1) << 30) / (TY_MAX(elements_per_image(image), elements_per_image(pooled)) / lanes);
    if (images_at_once == 0 || channels > INT32_MAX)
        return ty_fail(
            TY_ERR_UNSUPPORTED,
            "one sample of %s is too large to pool on a GPU; split it into pieces of up to 2^30 elements",
            ty_format_shape(image->size, image->rank).text);
    ty_pool_arguments arguments = {.vectors = ty_make_divisor(channels / lanes),
                                   .count_padding = how->count_padding,
                                   .divisor = how->divisor};
    int64_t defines[DEFINE_COUNT] = {image->dtype, lanes,
                                     !how->maximum               ? 0
                                     : choice->kind == TY_MEMORY ? choice->dtype
                                                                 : TY_UINT8,
                                     how->adaptive};
    describe_axes(how, image, pooled, &arguments, defines);
    const ty_cuda_source *source = forward ? &forward_source : &backward_source;
    int64_t threads = elements_per_image(forward ? pooled : image) / lanes; /* for each image */
    if (has_small_cells(task)) {
        source = &cell_source;
        threads = channels / lanes;
        for (int d = 0; d < 3; d++) {
            int64_t cells = ty_ceil_div(arguments.input[d].value + arguments.pad[d], defines[STRIDE + d]);
            arguments.cells[d] = ty_make_divisor(cells);
            threads *= cells;
        }
    }
    for (int64_t first = 0; first < images; first += images_at_once) {
        arguments.image = from_image(image, first);
        arguments.pooled = from_image(pooled, first);
        arguments.choice = from_image(choice, first);
        arguments.count = (uint32_t)(TY_MIN(images_at_once, images - first) * threads);
        ty_cuda_grid grid = {{ty_ceil_div(arguments.count, THREADS)}, THREADS};
        TY_TRY(ty_cuda_launch(execution, source, defines, &grid, &arguments));
    }
    return TY_OK;
}
