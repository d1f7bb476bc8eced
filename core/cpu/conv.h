/* Convolution and its two gradients. */
#ifndef TY_CPU_CONV_H
#define TY_CPU_CONV_H

#include "cpu/image.h"

/* The kernel says which of x, y and weight is written; in a gradient they stand for their gradients. */
typedef struct {
    ty_kernel kernel;
    ty_dtype dtype;
    ty_conv_parameters as; /* with three dimensions */
    ty_image x, y, weight; /* the weight's batch is the output channels */
    void *x_data, *y_data, *weight_data;
    const void *bias;
} ty_convolution;

/* Takes any convolution, as matrix products over copies of its windows. */
ty_status ty_convolve_unfolded(const ty_convolution *conv, ty_execution *execution);

static inline double ty_conv_nanoseconds(const ty_convolution *conv)
{
    return 0.03 * (double)(conv->y.batch * conv->y.pixels * conv->y.channels) *
           (double)(conv->weight.pixels * conv->weight.channels);
}

#endif
