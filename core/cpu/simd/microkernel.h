/* The innermost loop of float32 matmuls and convolutions: a block of the result, held in registers.
 */
#ifndef TY_CPU_SIMD_MICROKERNEL_H
#define TY_CPU_SIMD_MICROKERNEL_H

#include "cpu/gemm.h"
#include "cpu/simd/vector.h"

#define TY_BLOCK_ROWS 6
#define TY_BLOCK_VECTORS (TY_VECTOR_REGISTERS == 32 ? 4 : 2)
#define TY_BLOCK_COLUMNS ((int64_t)TY_BLOCK_VECTORS * TY_LANES)

/* A stretch of the sum: `depth` elements of each row of a, from offset `a` on, and as many rows of b. */
typedef struct {
    int64_t a, b_row, depth;
} ty_segment;

/* Memory that is wanted next: runs of `length` bytes, `stride` apart, from run[at] until `end`. Blocks
 * fetch it a line at a time between their multiplications, which hide the wait. */
typedef struct {
    const char *run, *end;
    int64_t at, length, stride;
} ty_lookahead;

/* c[c_rows[i] + j] = alpha * sum + beta * addend[c_rows[i] + j] + bias[j], where the sum is of
 * a[a_rows[i] + s.a + k * a_step] * b[(s.b_row + k) * b_step + j] for each segment s and k below its depth.
 * Rows of b are read as whole vectors. `addend`, `bias` and `ahead` may be NULL. */
typedef struct {
    const float *a, *b;
    int64_t a_step, b_step;
    const int64_t *a_rows, *c_rows;
    const ty_segment *segments;
    int segment_count;
    float *c;
    const float *addend, *bias;
    float alpha, beta;
    int rows, columns;
    ty_lookahead *ahead;
} ty_gemm_block;

void TY_SIMD(ty_multiply_block)(const ty_gemm_block *block);

/* Copies b[k, n] into panels of TY_BLOCK_COLUMNS columns, `panel_stride` apart; the last is padded with 0. */
void TY_SIMD(ty_pack_panels)(float *to, int64_t panel_stride, const ty_matrix *b, int64_t k, int64_t n);

#endif
