/* Rows of quantised weights, on one thread. Lengths count elements, and are whole blocks. */
#ifndef TY_CPU_SIMD_QUANTIZED_H
#define TY_CPU_SIMD_QUANTIZED_H

#include "cpu/isa.h"
#include "tensor/dtype.h"

/* A tile of a row of activations, rounded to int8 in the weight's groups. The codes are in the order in which
 * the weight's are unpacked, and `scale` and `sum` are what its factors are multiplied by. */
typedef struct {
    _Alignas(64) int8_t codes[TY_LONGEST_BLOCK];
    float scale[TY_MOST_GROUPS], sum[TY_MOST_GROUPS];
} ty_rounded_tile;

static inline int64_t ty_rounded_tiles(int64_t length)
{
    return (length + TY_LONGEST_BLOCK - 1) / TY_LONGEST_BLOCK;
}

/* out[i * n + j] = the dot product of row i of `a`, of m, and row j of `blocks`, of n. */
typedef struct {
    ty_dtype dtype;
    int64_t m, n, k;
    const ty_rounded_tile *a;
    const uint8_t *blocks;
    float *out;
} ty_integer_dots;

TY_SIMD_DECLARE(void, ty_quantize_run, (ty_dtype dtype, const float *x, int64_t length, uint8_t *blocks));
TY_SIMD_DECLARE(void, ty_dequantize_run, (ty_dtype dtype, const uint8_t *blocks, int64_t length, float *x));
/* These two need more than the baseline. */
TY_SIMD_DECLARE(void, ty_round_row, (ty_dtype dtype, const float *x, int64_t length, ty_rounded_tile *tiles));
TY_SIMD_DECLARE(void, ty_multiply_rounded, (const ty_integer_dots *dots));

#endif
