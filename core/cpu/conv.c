#include "cpu/conv.h"

#include "cpu/gemm.h"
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

bool ty_cpu_supports_conv(const ty_task *task)
{
    return !ty_is_half(task->operand[0].dtype);
}

/* Where they are measurably faster than oneDNN, or the work is too small to repay loading it. */
static bool suits_implicit_gemm(const ty_convolution *conv)
{
    if (!ty_gemm_is_own(conv->dtype) || conv->as.groups > 1)
        return false;
    double nanoseconds = ty_conv_nanoseconds(conv);
    /* oneDNN's threads can only take whole images. */
    if (nanoseconds < 20000 || 2 * conv->x.batch <= ty_workers_for_time(nanoseconds))
        return true;
    bool wide = ty_cpu_isa() == TY_ISA_AVX512;
    if (conv->kernel == TY_KERNEL_CONV_WEIGHT_GRAD) {
        bool is_stem = conv->x.channels <= 4 && conv->weight.pixels * conv->x.channels >= 128;
        return wide ? is_stem : conv->x.channels >= 32;
    }
    int64_t written = conv->kernel == TY_KERNEL_CONV ? conv->y.channels : conv->x.channels;
    return !wide || written <= 4 || written >= 32;
}

ty_status ty_cpu_conv(const ty_task *task, ty_execution *execution)
{
    ty_convolution conv = convolution_of(task);
    bool taken = false;
    if (!suits_implicit_gemm(&conv) && conv.dtype == TY_FLOAT32)
        TY_TRY(ty_convolve_with_dnnl(&conv, execution, &taken));
    bool is_depthwise =
        conv.as.groups > 1 && conv.x.channels == conv.as.groups && conv.y.channels == conv.as.groups;
    if (!taken && is_depthwise && conv.dtype == TY_FLOAT32)
        return TY_SIMD_BEST(ty_convolve_depthwise)(&conv, execution);
    if (!taken && ty_gemm_is_own(conv.dtype) && conv.kernel != TY_KERNEL_CONV_WEIGHT_GRAD)
        TY_TRY(TY_SIMD_BEST(ty_convolve_directly)(&conv, execution, &taken));
    return taken ? TY_OK : ty_convolve_im2col(&conv, execution);
}
