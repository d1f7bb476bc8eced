/* Matmuls and convolutions under vmap. Each becomes one larger product, whose form depends on which factors
 * differ among the samples. */
#include "backend/samples.h"
#include "ops/geometry.h"
#include "ops/layers/window.h"

static bool differs(const ty_tensor *x, ty_level level)
{
    return x && ty_has_level(x->storage, level);
}

static ty_tensor *tensor_of(const ty_operand *operand)
{
    return operand->kind == TY_MEMORY ? ty_from_view(&operand->view) : NULL;
}

/* All the samples, one after another along dimension `dim`. */
static ty_tensor *merged(const ty_tensor *sample, int dim, ty_level level)
{
    ty_tensor *x = ty_move_dim(ty_join_samples(&sample->view, level), 0, dim);
    return ty_with_shape(
        x, ty_spliced(ty_shape_of(x), dim, 2, &(int64_t){ty_size(x, dim) * ty_size(x, dim + 1)}, 1));
}

/* The reverse, as samples of `length` along that dimension. */
static ty_tensor *samples_along(ty_tensor *x, int dim, int64_t length, ty_level level)
{
    x = ty_with_shape(x, ty_spliced(ty_shape_of(x), dim, 1, (int64_t[]){level.size, length}, 2));
    return ty_split_samples(&ty_move_dim(x, dim, 0)->view, level);
}

/* ---- Matmuls ---- */

static ty_tensor *times(ty_tensor *a, ty_tensor *b, ty_tensor *bias, double alpha)
{
    return TY_OP("batched_matmul", a, b, bias, NULL, alpha);
}

/* Where b is shared, the samples are more rows. */
static ty_tensor *rows_times(const ty_tensor *a, ty_tensor *b, ty_tensor *bias, double alpha, ty_level level)
{
    return samples_along(times(merged(a, 1, level), b, bias, alpha), 1, a->size[1], level);
}

/* As a loop it runs at the memory's speed, and fuses with whatever reads it. */
static ty_tensor *outer_products(const ty_task *task, ty_tensor *a, ty_tensor *b)
{
    static ty_formula outer = {"outer", "a b alpha", "y", "y = a * b * alpha"};
    const ty_operand *out = &task->operand[TY_MATMUL_OUT];
    return ty_evaluate(
        &outer, &(ty_evaluation){TY_INPUTS(a, b, task->as.matmul.alpha), out->dtype, .like = tensor_of(out)},
        NULL);
}

static ty_tensor *matmul(const ty_task *task, ty_level level)
{
    const ty_operand *operand = task->operand;
    ty_dtype dtype = operand[TY_MATMUL_OUT].dtype;
    ty_tensor *a = ty_cast(tensor_of(&operand[TY_MATMUL_A]), dtype),
              *b = ty_cast(tensor_of(&operand[TY_MATMUL_B]), dtype);
    ty_tensor *bias = tensor_of(&operand[TY_MATMUL_BIAS]), *addend = tensor_of(&operand[TY_MATMUL_ADDEND]),
              *y;
    double alpha = task->as.matmul.alpha;
    if (!differs(a, level) && !differs(b, level)) {
        y = times(a, b, NULL, alpha);
    } else if (!differs(b, level)) {
        bool takes_bias = !differs(bias, level) && a->dtype == operand[TY_MATMUL_A].dtype;
        y = rows_times(a, b, takes_bias ? bias : NULL, alpha, level);
        bias = takes_bias ? NULL : bias;
    } else if (!differs(a, level)) {
        y = ty_transpose(rows_times(ty_transpose(b, 1, 2), ty_transpose(a, 1, 2), NULL, alpha, level), 1, 2);
    } else if (ty_may_sum_over(level)) {
        y = times(merged(a, 2, level), merged(b, 1, level), NULL, alpha);
    } else if (a->size[2] == 1) {
        y = outer_products(task, a, b);
    } else {
        y = samples_along(times(merged(a, 0, level), merged(b, 0, level), NULL, alpha), 0, a->size[0], level);
    }
    y = bias ? TY_OP("add", y, bias) : y;
    return addend ? TY_OP("add", y, addend, task->as.matmul.beta) : y;
}

/* ---- Convolutions ---- */

/* The task's convolution of other tensors, with `times` as many groups. */
static ty_tensor *convolve(const ty_task *task, ty_tensor *first, ty_tensor *second, ty_tensor *bias,
                           ty_shape shape, int64_t times)
{
    ty_conv_parameters how = task->as.conv;
    how.groups *= times;
    return ty_convolve(task->kernel, &how, first, second, bias, ty_integers_value(shape.size, shape.rank));
}

/* A weight's gradient as the output's gradient times the input's windows, so that all samples take one batch
 * of matmuls. */
static ty_tensor *weight_grads_by_matmul(const ty_task *task, ty_tensor *dy, ty_tensor *x)
{
    const ty_conv_parameters *how = &task->as.conv;
    const int64_t *weight = task->operand[2].size;
    ty_tensor *padded = TY_OP(
        "pad", x, TY_INTS(how->pad_before[1], how->pad_after[1], how->pad_before[0], how->pad_after[0]));
    const int64_t *step = padded->stride;
    ty_view windows = {padded->storage,
                       padded->offset,
                       x->dtype,
                       6,
                       {x->size[0], dy->size[2], dy->size[3], weight[2], weight[3], weight[1]},
                       {step[0], step[2] * how->stride[0], step[3] * how->stride[1],
                        step[2] * how->dilation[0], step[3] * how->dilation[1], step[1]}};
    int64_t places = ty_product(windows.size, 3);
    ty_tensor *columns = TY_RESHAPE(ty_from_view(&windows), places, ty_product(weight + 1, 3));
    ty_tensor *rows = ty_transpose(TY_RESHAPE(ty_move_dim(dy, 1, 3), places, weight[0]), 0, 1);
    return ty_move_dim(TY_RESHAPE(times(rows, columns, NULL, 1), weight[0], weight[2], weight[3], weight[1]),
                       3, 1);
}

static ty_tensor *convolution(const ty_task *task, ty_level level)
{
    const ty_operand *operand = task->operand;
    ty_tensor *first = tensor_of(&operand[0]), *second = tensor_of(&operand[1]);
    ty_shape shape = ty_shape_of(tensor_of(&operand[task->input_count]));
    bool is_for_weight = task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD;
    if (is_for_weight && ty_may_sum_over(level))
        return convolve(task, merged(first, 0, level), merged(second, 0, level), NULL, shape, 1);
    if (is_for_weight && shape.rank == 4 && task->as.conv.groups == 1)
        return weight_grads_by_matmul(task, first, second);
    /* Each sample has channels of its own, and groups of its own unless all read the same input. */
    bool has_bias = task->kernel == TY_KERNEL_CONV && operand[2].kind == TY_MEMORY;
    ty_tensor *bias = has_bias ? merged(tensor_of(&operand[2]), 0, level) : NULL;
    int dim = !is_for_weight;
    int64_t length = shape.size[dim];
    shape.size[dim] *= level.size;
    if (task->kernel == TY_KERNEL_CONV && task->as.conv.groups == 1 && !differs(first, level))
        return samples_along(convolve(task, first, merged(second, 0, level), bias, shape, 1), 1, length,
                             level);
    ty_tensor *y = convolve(task, merged(first, 1, level), merged(second, is_for_weight, level), bias, shape,
                            level.size);
    return samples_along(y, dim, length, level);
}

static ty_tensor *product(const ty_task *task, ty_level level)
{
    bool is_convolution = task->kernel == TY_KERNEL_CONV || task->kernel == TY_KERNEL_CONV_INPUT_GRAD ||
                          task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD;
    if ((!is_convolution && task->kernel != TY_KERNEL_MATMUL) || level.size == 0)
        return NULL;
    ty_thread *thread = ty_this_thread();
    ty_modes outer = thread->modes;
    thread->modes.grad = false;
    thread->modes.autocast = TY_NO_DTYPE;
    ty_tensor *y = is_convolution ? convolution(task, level) : matmul(task, level);
    thread->modes = outer;
    return y;
}

__attribute__((constructor)) static void install_products(void)
{
    ty_batch_product = product;
}
