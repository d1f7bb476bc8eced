/* Matmuls on the processor's dot products of narrow numbers: quantised weights, 8-bit integers and bfloat16.
 */
#ifndef TY_CPU_NARROW_GEMM_H
#define TY_CPU_NARROW_GEMM_H

#include "backend/task.h"
#include "cpu/isa.h"

/* A matrix whose rows are contiguous. Integers have a zero point for each row, of their own dtype. */
typedef struct {
    ty_dtype dtype;
    const uint8_t *data;
    int64_t row_bytes;
    const uint8_t *zeros;
    int64_t zero_stride;
    int64_t column_stride; /* in elements, for bfloat16 whose columns are contiguous instead; else 0 */
} ty_narrow_rows;

static inline ty_narrow_rows ty_rows_of(const ty_operand *matrix)
{
    return (ty_narrow_rows){matrix->dtype, ty_operand_data(matrix),
                            matrix->stride[0] * (int64_t)ty_dtype_size(matrix->dtype)};
}

/* A dense result. Floats get alpha * the product + bias + beta * addend, of which those two may be NULL. */
typedef struct {
    ty_dtype dtype;
    void *data;
    float alpha, beta;
    const void *bias, *addend;
    bool is_transposed; /* for bfloat16: `data` and `addend` are [n, m], and the bias is [m] */
} ty_narrow_result;

/* out[m, n] = a[m, k] x the transpose of w[n, k], for k > 0.
 *
 *     w                 a                       out
 *     a block format    float32, rounded        float32
 *     int8 or uint8     int8 or uint8           int32
 *     bfloat16          bfloat16                bfloat16 or float32, from sums in float32 */
typedef struct {
    int64_t m, n, k;
    ty_narrow_rows a, w;
    ty_narrow_result out;
    void *packed_a; /* set when it runs */
} ty_narrow_gemm;

bool ty_narrow_gemm_takes(ty_dtype w);
ty_status ty_narrow_gemm_run(ty_narrow_gemm matmul, ty_execution *execution);

/* ---- On one thread ---- */

/* Finishes part of a row of the result from its sums, which it may overwrite. */
TY_SIMD_DECLARE(void, ty_write_sums,
                (const ty_narrow_gemm *matmul, int64_t row, int64_t column, int64_t count, float *sums));

/* The rows of a are packed in panels, and a piece of the result has whole panels, and columns by the unit. */
enum { TY_NARROW_DEPTH = 512, TY_MOST_PIECE_ROWS = 512, TY_MOST_PIECE_COLUMNS = 128, TY_COLUMN_UNIT = 32 };

typedef struct {
    int64_t row, rows, column, columns;
} ty_narrow_piece;

TY_SIMD_DECLARE(int64_t, ty_narrow_panel_rows, (void));
TY_SIMD_DECLARE(int64_t, ty_narrow_panel_bytes, (const ty_narrow_gemm *matmul));
/* Packs up to TY_NARROW_DEPTH elements of a panel's rows, from `depth_at` on. */
TY_SIMD_DECLARE(void, ty_pack_narrow, (const ty_narrow_gemm *matmul, int64_t panel, int64_t depth_at));
TY_SIMD_DECLARE(void, ty_multiply_narrow, (const ty_narrow_gemm *matmul, ty_narrow_piece piece));

#endif
