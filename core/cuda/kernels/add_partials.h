/* The arguments of add_partials.cu. */
#ifndef TY_CUDA_KERNELS_ADD_PARTIALS_H
#define TY_CUDA_KERNELS_ADD_PARTIALS_H

typedef struct {
    const void *partials; /* [blocks, count] */
    void *total;
    int32_t blocks, count;
} ty_partials_arguments;

#endif
