/* The innermost loop of float32 matmuls and convolutions: a block of the result, held in registers.
 */
#ifndef TY_CPU_SIMD_MICROKERNEL_H
#define TY_CPU_SIMD_MICROKERNEL_H

#include "cpu/gemm.h"
#include "cpu/simd/vector.h"

#define TY_BLOCK_VECTORS (TY_VECTOR_REGISTERS == 32 ? 4 : 2)
#define TY_BLOCK_COLUMNS ((int64_t)TY_BLOCK_VECTORS * TY_LANES)

TY_INLINE void ty_fetch_line(ty_lookahead *ahead)
{
    __builtin_prefetch(ahead->run + ahead->at, 0, 2);
    ahead->at += 64;
    if (ahead->at >= ahead->length) {
        ahead->at = 0;
        ahead->run += ahead->stride;
    }
}

/* Floats [first, end) of `data`, as far as it has `count`. */
static inline ty_lookahead ty_lookahead_over(const float *data, int64_t count, int64_t first, int64_t end)
{
    return (ty_lookahead){(const char *)(data + TY_MIN(first, count)),
                          (const char *)(data + TY_MIN(end, count)), 0, 64, 64};
}

/* The first of two that has more to fetch. */
static inline ty_lookahead *ty_unfinished(ty_lookahead *pair)
{
    return pair[0].run < pair[0].end ? pair : pair[1].run < pair[1].end ? pair + 1 : NULL;
}

static inline ty_lookahead *ty_next_wanted(ty_wanted *wanted)
{
    for (; wanted && wanted->count > 0; wanted->count--)
        if (wanted->list[wanted->count - 1].run < wanted->list[wanted->count - 1].end)
            return &wanted->list[wanted->count - 1];
    return NULL;
}

/* For work in steps that are too short to fetch by themselves: `bytes` more of a ty_lookahead_over. */
TY_INLINE void ty_fetch_bytes(ty_lookahead *ahead, int64_t bytes)
{
    const char *at = ahead->run;
    for (const char *end = at + TY_MIN(bytes, ahead->end - at); at < end; at += 64)
        __builtin_prefetch(at, 0, 2);
    ahead->run = at;
}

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
    /* Optional, for one segment of all the rows, which lie side by side: where to pack a as it is read. */
    float *a_copy;
} ty_gemm_block;

void TY_SIMD(ty_multiply_block)(const ty_gemm_block *block);

/* The rows of the next block. Under four would wait on their own sums, so the last two blocks share. */
static inline int ty_block_rows(int64_t left)
{
    return (int)(left <= TY_BLOCK_ROWS ? left : left < TY_BLOCK_ROWS + 4 ? left - left / 2 : TY_BLOCK_ROWS);
}

/* Copies b[k, n] into panels of TY_BLOCK_COLUMNS columns, `panel_stride` apart; 0 fills the last vector. */
void TY_SIMD(ty_pack_panels)(float *to, int64_t panel_stride, const ty_matrix *b, int64_t k, int64_t n);

#endif
