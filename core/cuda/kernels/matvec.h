/* The arguments of matvec.cu. Strides count elements. */
#ifndef TY_CUDA_KERNELS_MATVEC_H
#define TY_CUDA_KERNELS_MATVEC_H

enum { TY_NO_NORM, TY_LAYER_NORM, TY_RMS_NORM };

typedef struct {
    const void *a, *b;
    const void *bias, *addend, *norm_weight, *norm_bias; /* these may be null */
    void *out;
    double alpha, beta;
    int64_t a_batch, a_row, b_batch, b_column;
    int32_t columns;
    int32_t length; /* of each sum; LENGTH stands for it unless that is 0 */
    float eps;
} ty_matvec_arguments;

#endif
