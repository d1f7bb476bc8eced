/* The arguments of matvec.cu. Strides count elements. */
#ifndef TY_CUDA_KERNELS_MATVEC_H
#define TY_CUDA_KERNELS_MATVEC_H

typedef struct {
    const void *a, *b, *bias, *addend; /* the last two may be null */
    void *out;
    double alpha, beta;
    int64_t a_batch, a_row, b_batch, b_column;
    int64_t columns;
    int32_t length; /* of each sum */
} ty_matvec_arguments;

typedef struct {
    const void *bias;
    void *out;
    int64_t columns, count;
} ty_bias_arguments;

#endif
