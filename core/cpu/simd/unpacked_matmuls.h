/* Matmuls that read both factors where they lie, on one thread. They write a plain product, densely. */
#ifndef TY_CPU_SIMD_UNPACKED_MATMULS_H
#define TY_CPU_SIMD_UNPACKED_MATMULS_H

#include "cpu/gemm.h"
#include "cpu/isa.h"

/* `count` float32 products of a matrix, of four or more contiguous rows, and a contiguous vector. */
typedef struct {
    int64_t count, rows, depth;
    const float *matrix, *vector;
    int64_t row_stride, matrix_stride, vector_stride;
    float alpha, *result;
} ty_small_matvecs;

TY_SIMD_DECLARE(void, ty_multiply_small_matvecs, (ty_small_matvecs p));
/* Rows [first, end) of a product of integers, which wraps around. The rows of b are contiguous. */
TY_SIMD_DECLARE(void, ty_multiply_integers, (const ty_gemm *p, int64_t first, int64_t end));

#endif
