/* The arguments of large_matmul.cu; see MATMUL in backend/kernels.h. */
#ifndef TY_CUDA_KERNELS_LARGE_MATMUL_H
#define TY_CUDA_KERNELS_LARGE_MATMUL_H

#include "box_map.h"
#include "grouped_matmul.h"
#include "programs.h"

enum {
    TY_LARGE_TILE = 128, /* rows of the result that a block takes at a time */
    TY_LARGE_LINE = 64,  /* elements in a line of shared memory, and lines in a box */
    TY_LARGE_TERMS = 6,
    TY_LARGE_FINISHERS = 7, /* warps that run the epilogue */
    TY_LARGE_SHARED_BYTES = 226 * 1024
};

typedef struct {
    ty_box_map a[TY_LARGE_TERMS], b[TY_LARGE_TERMS]; /* of each term, or a b for each product */
    const void *bias;
    void *partials; /* of the columns' sums: [rows of tiles, finishers, sums, columns]; doubles for moments */
    unsigned *counters; /* of the tiles dealt and the clusters done; NULL to deal in rotation */
    ty_groups groups;
    int rows, columns, length[TY_LARGE_TERMS];
    float rescale[TY_LARGE_TERMS]; /* of the sums so far, after each term */
    ty_program_operand operand[TY_PROGRAM_OPERANDS];
} ty_large_matmul_arguments;

#endif
