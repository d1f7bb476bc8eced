/* The arguments of quantized.cu. */
#ifndef TY_CUDA_KERNELS_QUANTIZED_H
#define TY_CUDA_KERNELS_QUANTIZED_H

enum {
    TY_QUANTIZED_RUN = 16,     /* neighbouring elements that a thread unpacks at once */
    TY_QUANTIZED_WARP_ROWS = 4 /* of the weight, in a matmul */
};

/* A matrix of blocks whose rows are `row_bytes` apart. `values` is dense: the matrix itself, or a factor. */
typedef struct {
    uint8_t *blocks;
    void *values, *out;
    int64_t rows, columns, row_bytes;
} ty_quantized_arguments;

#endif
