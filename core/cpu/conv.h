/* Convolution and its two gradients. */
#ifndef TY_CPU_CONV_H
#define TY_CPU_CONV_H

#include "cpu/image.h"
#include "cpu/isa.h"

/* The kernel says which of x, y and weight is written; in a gradient they stand for their gradients. */
typedef struct {
    ty_kernel kernel;
    ty_dtype dtype;
    ty_conv_parameters as; /* with three dimensions */
    ty_image x, y, weight; /* the weight's batch is the output channels */
    void *x_data, *y_data, *weight_data;
    const void *bias;
} ty_convolution;

/* Takes any convolution, as matmuls over copies of its windows. */
ty_status ty_convolve_im2col(const ty_convolution *conv, ty_execution *execution);
/* Takes any float32 convolution whose groups have one channel in and one out, however large its window. */
TY_SIMD_DECLARE(ty_status, ty_convolve_depthwise, (const ty_convolution *conv, ty_execution *execution));
/* Is for one group and 3 x 3 windows without stride or dilation, and leaves results that are not finite. */
TY_SIMD_DECLARE(ty_status, ty_convolve_winograd,
                (const ty_convolution *conv, ty_execution *execution, bool *taken));
/* One panel of a group's result channels, from `column` on, with a row for each tap and source channel. */
TY_SIMD_DECLARE(void, ty_pack_filters,
                (const ty_convolution *conv, int64_t group, int64_t column, float *to));
/* Takes the float32 convolutions for which oneDNN is present and has fast code. */
ty_status ty_convolve_with_dnnl(const ty_convolution *conv, ty_execution *execution, bool *taken);

/* Each worker sums the weight's gradient over its own images: the first in place, the others in scratch
 * memory. For the other kernels these do nothing. */
ty_status ty_reserve_partial_sums(const ty_convolution *conv, int workers, ty_execution *execution,
                                  char **sums);
void *ty_partial_sum(const ty_convolution *conv, char *sums, int worker);
void ty_add_partial_sums(const ty_convolution *conv, char *sums, int workers);
void ty_add_elements(void *to, const void *from, int64_t count, ty_dtype dtype);

/* The line of x under line `tap` of the window at `at`, counted through the image, or -1 in the padding. */
static inline int64_t ty_line_under(const ty_convolution *conv, const int64_t *at, const int64_t *tap)
{
    int64_t line = 0;
    for (int d = 0; d < 2; d++) {
        int64_t i = at[d] * conv->as.stride[d] - conv->as.pad_before[d] + tap[d] * conv->as.dilation[d];
        if (i < 0 || i >= conv->x.size[d])
            return -1;
        line = line * conv->x.size[d] + i;
    }
    return line;
}

static inline int64_t ty_weight_count(const ty_convolution *conv)
{
    return conv->weight.batch * conv->weight.pixels * conv->weight.channels;
}

static inline double ty_conv_nanoseconds(const ty_convolution *conv)
{
    return 0.03 * (double)(conv->y.batch * conv->y.pixels * conv->y.channels) *
           (double)(conv->weight.pixels * conv->weight.channels);
}

#endif
