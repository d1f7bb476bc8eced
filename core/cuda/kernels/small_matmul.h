/* The arguments of small_matmul.cu; see MATMUL in backend/kernels.h. */
#ifndef TY_CUDA_KERNELS_SMALL_MATMUL_H
#define TY_CUDA_KERNELS_SMALL_MATMUL_H

#include "programs.h"

typedef struct {
    const void *a;
    void *a_sums;
    float *shares; /* when sums are split among blocks that form no cluster: [places, splits, outputs] */
    unsigned *counters;
    int32_t m, n, k, a_step, b_step; /* where SIZE_K is 0; otherwise the defines stand for them */
    ty_program_operand operand[TY_PROGRAM_OPERANDS];
} ty_small_matmul_arguments;

#endif
