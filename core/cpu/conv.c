#include "cpu/conv.h"

#include "cpu/conv_regions.h"
#include "cpu/half_gemm.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/tile_kernels.h"

/* ---- Partial sums of the weight's gradient ---- */

void ty_add_elements(void *to, const void *from, int64_t count, ty_dtype dtype)
{
    int64_t whole = count / TY_STRIP * TY_STRIP;
    ty_strips sum = {to, SIZE_MAX}, term = {from, SIZE_MAX};
    if (whole)
        ty_tile.arithmetic[TY_ADD][ty_type_slot(dtype)](to, &sum, &term, &sum, (size_t)whole);
    for (int64_t i = whole; i < count; i++)
        if (dtype == TY_FLOAT32)
            ((float *)to)[i] += ((const float *)from)[i];
        else
            ((double *)to)[i] += ((const double *)from)[i];
}

ty_status ty_reserve_partial_sums(const ty_convolution *conv, int workers, ty_execution *execution,
                                  char **sums)
{
    size_t bytes = (size_t)((workers - 1) * ty_weight_count(conv)) * ty_dtype_size(conv->dtype);
    *sums = NULL;
    return conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD && bytes ? ty_scratch(execution, bytes, (void **)sums)
                                                               : TY_OK;
}

void *ty_partial_sum(const ty_convolution *conv, char *sums, int worker)
{
    return worker ? ty_element_after(sums, (worker - 1) * ty_weight_count(conv), conv->dtype)
                  : conv->weight_data;
}

typedef struct {
    const ty_convolution *conv;
    char *sums;
    int count;
} partial_sums;

static void add_range(void *context, int64_t first, int64_t end, int worker)
{
    (void)worker;
    const partial_sums *all = context;
    ty_dtype dtype = all->conv->dtype;
    for (int other = 1; other < all->count; other++)
        ty_add_elements(ty_element_after(all->conv->weight_data, first, dtype),
                        ty_element_after(ty_partial_sum(all->conv, all->sums, other), first, dtype),
                        end - first, dtype);
}

void ty_add_partial_sums(const ty_convolution *conv, char *sums, int workers)
{
    if (sums)
        ty_parallel_for(ty_weight_count(conv), 0.3 * workers, add_range,
                        &(partial_sums){conv, sums, workers});
}

/* ---- Choosing a way ---- */

static ty_convolution convolution_of(const ty_task *task)
{
    const ty_operand *in = task->operand, *out = &task->operand[task->input_count];
    const ty_operand *x = task->kernel == TY_KERNEL_CONV              ? in
                          : task->kernel == TY_KERNEL_CONV_INPUT_GRAD ? out
                                                                      : in + 1;
    const ty_operand *y = task->kernel == TY_KERNEL_CONV ? out : in;
    const ty_operand *weight = task->kernel == TY_KERNEL_CONV_WEIGHT_GRAD ? out : in + 1;
    const ty_conv_parameters *given = &task->as.conv;
    ty_convolution conv = {task->kernel,
                           x->dtype,
                           {.groups = given->groups},
                           ty_image_of(x),
                           ty_image_of(y),
                           ty_image_of(weight),
                           ty_operand_data(x),
                           ty_operand_data(y),
                           ty_operand_data(weight),
                           task->input_count > 2 ? ty_operand_data(&in[2]) : NULL};
    ty_three_dims(conv.as.stride, given->stride, x->rank, 1);
    ty_three_dims(conv.as.pad_before, given->pad_before, x->rank, 0);
    ty_three_dims(conv.as.pad_after, given->pad_after, x->rank, 0);
    ty_three_dims(conv.as.dilation, given->dilation, x->rank, 1);
    return conv;
}

/* Weights of more floats outgrow a second-level cache, in which the kernels for regions keep them. */
enum { LARGE_WEIGHT = 128 << 10 };

static bool is_depthwise(const ty_convolution *conv)
{
    return conv->as.groups > 1 && conv->x.channels == conv->as.groups && conv->y.channels == conv->as.groups;
}

static bool suits_dnnl(const ty_convolution *conv)
{
    if (!ty_gemm_is_own(conv->dtype) || conv->as.groups > 1)
        return conv->dtype == TY_FLOAT32 && !(is_depthwise(conv) && ty_gemm_is_own(conv->dtype));
    /* It has taller blocks for results of one vector. Its threads can only take whole images. */
    int64_t written = conv->kernel == TY_KERNEL_CONV_INPUT_GRAD ? conv->x.channels : conv->y.channels;
    double nanoseconds = ty_conv_nanoseconds(conv);
    return ty_cpu_isa() == TY_ISA_AVX512 && written > 4 && written <= 16 && conv->weight.pixels > 1 &&
           nanoseconds >= 20000 && 2 * conv->x.batch > ty_workers_for_time(nanoseconds);
}

static bool is_pointwise(const ty_convolution *conv)
{
    for (int d = 0; d < 3; d++)
        if (conv->as.stride[d] > 1 || conv->as.pad_before[d] || conv->as.pad_after[d])
            return false;
    return conv->weight.pixels == 1 && conv->as.groups == 1;
}

static bool suits_matmul(const ty_convolution *conv)
{
    /* A matmul's threads share out its result, of which a small weight's gradient has too little. */
    bool is_thin = conv->kernel == TY_KERNEL_CONV ? conv->y.channels == 1 : conv->x.channels <= 4;
    return is_pointwise(conv) &&
           (ty_weight_count(conv) >= LARGE_WEIGHT / 4 ||
            (conv->kernel != TY_KERNEL_CONV_WEIGHT_GRAD && (is_thin || ty_is_half(conv->dtype))));
}

bool ty_cpu_supports_conv(const ty_task *task)
{
    ty_convolution conv = convolution_of(task);
    return !ty_is_half(conv.dtype) || (suits_matmul(&conv) && ty_gemm_is_own(TY_FLOAT32));
}

static ty_gemm pointwise_matmul(const ty_convolution *conv)
{
    int64_t pixels = conv->x.batch * conv->x.pixels, in = conv->x.channels, out = conv->y.channels;
    ty_gemm p = {conv->dtype,      pixels, out, in, {conv->x_data, in, 1}, {conv->weight_data, 1, in},
                 .c = conv->y_data};
    if (conv->kernel == TY_KERNEL_CONV_INPUT_GRAD)
        p = (ty_gemm){conv->dtype,      pixels, in, out, {conv->y_data, out, 1}, {conv->weight_data, in, 1},
                      .c = conv->x_data};
    else if (conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD)
        p = (ty_gemm){conv->dtype,           out, in, pixels, {conv->y_data, 1, out}, {conv->x_data, in, 1},
                      .c = conv->weight_data};
    p.c_stride = p.n;
    p.alpha = 1;
    p.bias = conv->bias;
    return p;
}

/* Compares the products for each pair of channels, with the transforms counted as products too. */
static bool suits_winograd(const ty_convolution *conv)
{
    for (int d = 0; d < 3; d++)
        if (conv->weight.size[d] != (d ? 3 : 1) || conv->as.stride[d] > 1 || conv->as.dilation[d] > 1)
            return false;
    const int64_t *size = conv->y.size;
    int64_t planes = conv->y.batch * size[0], in = conv->x.channels, out = conv->y.channels;
    double direct = (double)(planes * (3 * size[1] - 2) * (3 * size[2] - 2));
    double tiles = (double)(planes * ty_divide_up(size[1], 2) * ty_divide_up(size[2], 2));
    double points = tiles * (1 + 8.0 / (double)in + 8.0 / (double)out) + (in * out > LARGE_WEIGHT ? 64 : 12);
    return conv->as.groups == 1 && conv->x.size[0] == size[0] && 16 * points < direct;
}

static bool suits_regions(const ty_convolution *conv)
{
    if (conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD)
        return is_depthwise(conv) || (conv->as.groups == 1 && ty_weight_count(conv) <= LARGE_WEIGHT);
    /* A few channels would leave most lanes idle, where a whole window of them does not. */
    return conv->kernel == TY_KERNEL_CONV || conv->x.channels > 4 || conv->as.groups > 1;
}

static ty_status convolve_in_place(const ty_convolution *conv, ty_execution *execution, bool *taken)
{
    *taken = suits_matmul(conv);
    if (*taken)
        ty_gemm_run((const ty_gemm[]){pointwise_matmul(conv)});
    else if (suits_winograd(conv))
        TY_TRY(TY_SIMD_BEST(ty_convolve_winograd)(conv, execution, taken));
    if (*taken || !suits_regions(conv))
        return TY_OK;
    ty_regions regions;
    TY_TRY(ty_find_regions(conv, execution, &regions));
    *taken = regions.count > 0;
    return !*taken              ? TY_OK
           : is_depthwise(conv) ? TY_SIMD_BEST(ty_convolve_channels)(&regions, execution)
           : conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD
               ? TY_SIMD_BEST(ty_sum_weight_gradient)(&regions, execution)
               : TY_SIMD_BEST(ty_convolve_directly)(&regions, execution);
}

ty_status ty_cpu_conv(const ty_task *task, ty_execution *execution)
{
    ty_convolution conv = convolution_of(task);
    if (ty_is_half(conv.dtype))
        return ty_half_gemm_run((const ty_gemm[]){pointwise_matmul(&conv)}, conv.dtype, execution);
    bool taken = false;
    if (suits_dnnl(&conv))
        TY_TRY(ty_convolve_with_dnnl(&conv, execution, &taken));
    if (!taken && ty_gemm_is_own(conv.dtype))
        TY_TRY(convolve_in_place(&conv, execution, &taken));
    if (!taken && is_depthwise(&conv) && conv.dtype == TY_FLOAT32)
        return TY_SIMD_BEST(ty_convolve_depthwise)(&conv, execution);
    return taken ? TY_OK : ty_convolve_im2col(&conv, execution);
}
