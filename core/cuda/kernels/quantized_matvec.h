/* The arguments of quantized_matvec.cu, and the sizes of its work. */
#ifndef TY_CUDA_KERNELS_QUANTIZED_MATVEC_H
#define TY_CUDA_KERNELS_QUANTIZED_MATVEC_H

#include "grouped_matmul.h"
#include "programs.h"

enum {
    TY_WEIGHT_TILE = 16,  /* rows of the weight that are multiplied together */
    TY_WEIGHT_SPAN = 256, /* elements of each that a warp takes at once */
};

typedef struct {
    const void *a;
    int64_t a_row, b_group; /* elements and bytes */
    ty_groups groups;
    int32_t rows, columns;
    int32_t block_columns;                           /* how many of each product's a block takes */
    ty_program_operand operand[TY_PROGRAM_OPERANDS]; /* a factor's `down` is the bytes of a weight's row */
} ty_quantized_matvec_arguments;

#endif
