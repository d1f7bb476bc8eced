/* The arguments of quantized.cu. */
#ifndef TY_CUDA_KERNELS_QUANTIZED_H
#define TY_CUDA_KERNELS_QUANTIZED_H

enum { TY_QUANTIZED_RUN = 16 }; /* neighbouring elements that a thread unpacks at once */

/* Matrices of blocks, `matrix_bytes` apart, whose rows are `row_bytes` apart. `values` is the same, dense. */
typedef struct {
    uint8_t *blocks;
    void *values;
    int64_t rows, columns, row_bytes, matrix_bytes;
} ty_quantized_arguments;

#endif
