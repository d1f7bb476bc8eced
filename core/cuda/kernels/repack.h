/* The arguments of repack.cu. */
#ifndef TY_CUDA_KERNELS_REPACK_H
#define TY_CUDA_KERNELS_REPACK_H

typedef struct {
    const void *from;
    void *to; /* dense and row-major */
    int64_t from_rows, from_columns, from_leading, from_batch_stride;
    int64_t rows, columns, count;
} ty_repack_arguments;

#endif
