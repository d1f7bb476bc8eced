/* The arguments of small_matmul.cu; see MATMUL in backend/kernels.h. */
#ifndef TY_CUDA_KERNELS_SMALL_MATMUL_H
#define TY_CUDA_KERNELS_SMALL_MATMUL_H

/* The bits of PARTS: what the epilogue has. */
enum { TY_WITH_BIAS = 1, TY_WITH_ADDEND = 2, TY_WITH_GRAD = 4, TY_WITH_BEFORE = 8, TY_WITH_A_SUMS = 16 };

typedef struct {
    const void *a, *b, *bias, *addend, *grad_at;
    void *out, *before, *a_sums;
    float *shares; /* when sums are split among blocks that form no cluster: [places, splits, outputs] */
    unsigned *counters;
    float alpha, beta;
} ty_small_matmul_arguments;

#endif
