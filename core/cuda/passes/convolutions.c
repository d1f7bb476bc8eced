/* A convolution whose windows do not overlap is a matmul of its patches, and so are its gradients. As one it
 * takes epilogues, and the copy that gathers the patches joins the loops beside it. */
#include "backend/matmul.h"
#include "backend/transfer.h"
#include "cuda/passes/passes.h"
#include "cuda/window/window.h"

static bool has_separate_windows(const ty_task *task)
{
    const ty_conv_parameters *how = &task->as.conv;
    ty_conv_roles roles = ty_roles_of(task);
    for (int d = 0; d < roles.x->rank - 2; d++) {
        int64_t window = roles.weight->size[2 + d];
        if (how->pad_before[d] || how->pad_after[d] ||
            (window > 1 && (how->dilation[d] > 1 || (window > how->stride[d] && roles.y->size[2 + d] > 1))))
            return false;
    }
    return how->groups == 1;
}

static ty_operand matrix_in(const ty_operand *dense, int64_t rows, int64_t columns)
{
    ty_view view = {dense->storage, dense->offset, dense->dtype, 3, {1, rows, columns}, {0, columns, 1}};
    return (ty_operand){.view = view, .kind = TY_MEMORY};
}

/* The loop's dimensions are the images, then for each axis the windows and their taps, then the channels. */
static void copy_patches(ty_graph *graph, const ty_step *conv, ty_operand patches)
{
    ty_conv_roles roles = ty_roles_of(&conv->task);
    ty_operand image = *roles.x;
    int64_t stride[TY_MAX_RANK], of_taps = image.size[1], of_windows = patches.size[2];
    ty_channels_last_strides(image.size, image.rank, stride);
    ty_loop_parameters loop = {ty_copy_program(image.dtype), 2 * image.rank - 2, .size = {image.size[0]}};
    loop.size[loop.rank - 1] = image.size[1];
    image.stride[loop.rank - 1] = patches.stride[loop.rank - 1] = 1;
    for (int d = image.rank - 3; d >= 0; d--) {
        image.stride[2 * d + 1] = stride[2 + d] * conv->task.as.conv.stride[d];
        image.stride[2 * d + 2] = stride[2 + d];
        patches.stride[2 * d + 1] = of_windows;
        patches.stride[2 * d + 2] = of_taps;
        of_windows *= loop.size[2 * d + 1] = roles.y->size[2 + d];
        of_taps *= loop.size[2 * d + 2] = roles.weight->size[2 + d];
    }
    image.stride[0] = stride[0];
    patches.stride[0] = of_windows;
    bool spreads = conv->task.kernel == TY_KERNEL_CONV_INPUT_GRAD;
    ty_operand operand[] = {spreads ? patches : image, spreads ? image : patches};
    ty_task copy = {TY_KERNEL_LOOP, conv->task.device, "patches", 1, 1, operand, .as.loop = loop};
    if (ty_failure())
        return;
    ty_simplify_loop(&copy);
    ty_squeeze_in_step(graph, conv, ty_new_step(graph, &copy, NULL, NULL));
}

static void restate(ty_graph *graph, ty_step *conv)
{
    const ty_task *task = &conv->task;
    ty_conv_roles roles = ty_roles_of(task);
    int64_t outputs = roles.y->size[1], windows = ty_element_count(roles.y) / outputs;
    int64_t patch = ty_element_count(roles.weight) / outputs,
            pixels = ty_element_count(roles.x) / roles.x->size[1];
    ty_operand x = matrix_in(roles.x, windows, patch), weight = matrix_in(roles.weight, outputs, patch),
               y = matrix_in(roles.y, windows, outputs);
    bool gathers = pixels != windows, spreads = task->kernel == TY_KERNEL_CONV_INPUT_GRAD;
    if (spreads && windows * patch != ty_element_count(roles.x))
        return; /* cuDNN writes the zeros between the windows as it goes */
    if (gathers) {
        ty_buffer *buffer =
            ty_new_buffer(graph, task->device, (size_t)(windows * patch) * ty_dtype_size(x.dtype));
        if (!buffer)
            return;
        x.storage = buffer->storage;
        x.offset = 0;
    }
    bool is_forward = task->kernel == TY_KERNEL_CONV;
    ty_operand operand[TY_MATMUL_OPERANDS] = {[TY_MATMUL_A] = is_forward ? x
                                                              : spreads  ? y
                                                                         : ty_transposed_matrix(y),
                                              [TY_MATMUL_B] = is_forward ? ty_transposed_matrix(weight)
                                                              : spreads  ? weight
                                                                         : x,
                                              [TY_MATMUL_OUT] = is_forward ? y
                                                                : spreads  ? x
                                                                           : weight};
    if (is_forward)
        operand[TY_MATMUL_BIAS] = task->operand[2];
    ty_task matmul = ty_plain_matmul(task->device, task->name, operand);
    matmul.as.matmul.tf32 = task->as.conv.tf32 && x.dtype == TY_FLOAT32;
    if (gathers && !spreads)
        copy_patches(graph, conv, x);
    ty_squeeze_in_step(graph, conv, ty_new_step(graph, &matmul, conv, NULL));
    if (gathers && spreads)
        copy_patches(graph, conv, x);
    ty_remove_step(graph, conv);
}

void ty_restate_convolutions(ty_graph *graph)
{
    for (int at = 0; at < graph->count && !ty_failure(); at++) {
        ty_step *step = graph->order[at];
        ty_kernel kernel = step ? step->task.kernel : TY_KERNEL_LOOP;
        bool convolves = kernel == TY_KERNEL_CONV || kernel == TY_KERNEL_CONV_INPUT_GRAD ||
                         kernel == TY_KERNEL_CONV_WEIGHT_GRAD;
        if (convolves && ty_is_cuda_step(step) && has_separate_windows(&step->task) &&
            !ty_thin_conv_suits(&step->task) && !ty_depthwise_conv_suits(&step->task))
            restate(graph, step);
    }
}
