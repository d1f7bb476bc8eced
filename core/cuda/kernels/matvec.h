/* The arguments of matvec.cu. Strides count elements. */
#ifndef TY_CUDA_KERNELS_MATVEC_H
#define TY_CUDA_KERNELS_MATVEC_H

#include "grouped_matmul.h"
#include "programs.h"

typedef struct {
    const void *a;
    int64_t a_batch, a_row, b_batch;
    int32_t columns;
    int32_t length; /* of each sum; LENGTH stands for it unless that is 0 */
    ty_groups groups;
    ty_program_operand operand[TY_PROGRAM_OPERANDS]; /* a factor's `down` is between its columns */
} ty_matvec_arguments;

#endif
