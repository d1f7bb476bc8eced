#include "cpu/simd/unpacked_matmuls.h"

#include "cpu/simd/vector.h"

void TY_SIMD(ty_multiply_small_matvecs)(ty_small_matvecs p)
{
    for (; p.count > 0; p.count--, p.matrix += p.matrix_stride, p.vector += p.vector_stride) {
        for (int64_t next = 0; next < p.rows; next += 4) {
            int64_t row = TY_MIN(next, p.rows - 4); /* the last four may overlap those before */
            ty_floats sum[4] = {{0}};
            for (int64_t k = 0; k < p.depth; k += TY_LANES) {
                ty_floats x = ty_load_up_to(p.vector + k, p.depth - k);
                TY_EACH (i, 4)
                    sum[i] = ty_fma(ty_load_up_to(p.matrix + (row + i) * p.row_stride + k, p.depth - k), x,
                                    sum[i]);
            }
            float sums[4];
            ty_four_lane_sums(sums, sum);
            TY_EACH (i, 4)
                p.result[row + i] = p.alpha * sums[i];
        }
        p.result += p.rows;
    }
}

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
/* Up to four rows of the result take up to four terms at a visit, and share each read of b. `Wide` keeps a
 * product from being promoted to a signed int. */
#define INTEGER_ROWS(T, Wide) \
    TY_INLINE void add_terms_##T(const ty_gemm *p, int64_t row, int rows, int64_t k, int terms) \
    { \
        const T *a = (const T *)p->a.data + row * p->a.row_stride + k * p->a.column_stride; \
        int64_t n = p->n, stride = p->b.row_stride; \
        const T *b = (const T *)p->b.data + k * stride; \
        T *c = (T *)p->c + row * n; \
        Wide factor[4][4] = {{0}}; \
        TY_EACH (r, rows) \
            TY_EACH (i, terms) \
                factor[r][i] = a[r * p->a.row_stride + i * p->a.column_stride]; \
        TY_INDEPENDENT for (int64_t j = 0; j < n; j++) \
        { \
            Wide b0 = b[j], b1 = terms == 4 ? b[stride + j] : 0, b2 = terms == 4 ? b[2 * stride + j] : 0, \
                 b3 = terms == 4 ? b[3 * stride + j] : 0; \
            TY_EACH (r, rows) \
                c[r * n + j] += \
                    (T)(factor[r][0] * b0 + factor[r][1] * b1 + factor[r][2] * b2 + factor[r][3] * b3); \
        } \
    } \
    TY_INLINE void multiply_strip_##T(const ty_gemm *p, int64_t row, int rows) \
    { \
        memset((T *)p->c + row * p->n, 0, (size_t)(rows * p->n) * sizeof(T)); \
        int64_t k = 0; \
        for (; k + 4 <= p->k; k += 4) \
            add_terms_##T(p, row, rows, k, 4); \
        for (; k < p->k; k++) \
            add_terms_##T(p, row, rows, k, 1); \
    } \
    static void multiply_rows_##T(const ty_gemm *p, int64_t row, int64_t end) \
    { \
        for (; row + 4 <= end; row += 4) \
            multiply_strip_##T(p, row, 4); \
        for (; row < end; row++) \
            multiply_strip_##T(p, row, 1); \
    }
// NOLINTEND(bugprone-macro-parentheses)

INTEGER_ROWS(uint8_t, uint32_t)
INTEGER_ROWS(uint16_t, uint32_t)
INTEGER_ROWS(uint32_t, uint32_t)
INTEGER_ROWS(uint64_t, uint64_t)

void TY_SIMD(ty_multiply_integers)(const ty_gemm *p, int64_t first, int64_t end)
{
    size_t size = ty_dtype_size(p->dtype);
    (size == 8   ? multiply_rows_uint64_t
     : size == 4 ? multiply_rows_uint32_t
     : size == 2 ? multiply_rows_uint16_t
                 : multiply_rows_uint8_t)(p, first, end);
}
