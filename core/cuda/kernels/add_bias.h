/* The arguments of add_bias.cu. */
#ifndef TY_CUDA_KERNELS_ADD_BIAS_H
#define TY_CUDA_KERNELS_ADD_BIAS_H

typedef struct {
    const void *bias;
    void *out;
    int64_t columns, count;
} ty_bias_arguments;

#endif
