/* The arguments of large_matmul.cu; see MATMUL in backend/kernels.h. */
#ifndef TY_CUDA_KERNELS_LARGE_MATMUL_H
#define TY_CUDA_KERNELS_LARGE_MATMUL_H

#include "box_map.h"
#include "programs.h"

enum {
    TY_LARGE_TILE = 128, /* rows and columns of the result that a group of four warps takes at a time */
    TY_LARGE_LINE = 64,  /* elements in a line of shared memory, and so the width of every box */
    TY_LARGE_STRIP = 16, /* rows of a box of results */
    TY_LARGE_TERMS = 6,
    TY_LARGE_BOXED = 2, /* inputs of the epilogue that the copy engine moves, and outputs */
    TY_LARGE_SHARED_BYTES = 226 * 1024
};

typedef struct {
    ty_box_map a[TY_LARGE_TERMS], b[TY_LARGE_TERMS], input[TY_LARGE_BOXED], output[TY_LARGE_BOXED];
    /* Of the columns' sums: four for each row of tiles, or for moments doubles for each warp. */
    void *partials;
    int rows, columns, length[TY_LARGE_TERMS];
    float rescale[TY_LARGE_TERMS]; /* of the sums so far, after each term */
    ty_program_operand operand[TY_PROGRAM_OPERANDS];
} ty_large_matmul_arguments;

#endif
