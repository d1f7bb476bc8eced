/* The innermost loop of float32 matrix products and convolutions: a block of the result, held in registers.
 */
#ifndef TY_CPU_SIMD_BLOCK_PRODUCT_H
#define TY_CPU_SIMD_BLOCK_PRODUCT_H

#include "cpu/gemm.h"
#include "cpu/simd/vector.h"

#define TY_BLOCK_ROWS 6
#define TY_BLOCK_VECTORS (TY_VECTOR_BYTES == 64 ? 4 : 2)
#define TY_BLOCK_COLUMNS ((int64_t)TY_BLOCK_VECTORS * TY_LANES)

/* c[i, j] = alpha * sum of a[i][offsets[s] + k * a_step] * b[(s * depth + k) * b_step + j] over s and k
 *           + beta * addend[i, j] + bias[j]
 * Rows of b are read as whole vectors. `addend` is laid out like c. It and `bias` may be NULL. */
typedef struct {
    const float *a[TY_BLOCK_ROWS], *b;
    int64_t a_step, b_step, depth;
    const int64_t *offsets;
    int64_t segments;
    float *c;
    const float *addend, *bias;
    int64_t c_stride;
    float alpha, beta;
    int rows, columns;
} ty_block_product;

void TY_SIMD(ty_multiply_block)(const ty_block_product *block);

/* Copies b[k, n] into panels of TY_BLOCK_COLUMNS columns, `panel_stride` apart; the last is padded with 0. */
void TY_SIMD(ty_pack_panels)(float *to, int64_t panel_stride, const ty_matrix *b, int64_t k, int64_t n);

#endif
