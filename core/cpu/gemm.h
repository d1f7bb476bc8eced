/* Matmuls for the CPU's kernels, in float32 or float64. */
#ifndef TY_CPU_GEMM_H
#define TY_CPU_GEMM_H

#include "backend/kernels.h"

#define TY_BLOCK_ROWS 6 /* of the microkernel */

/* Element (i, j) is data[i * row_stride + j * column_stride]. One stride is 1. */
typedef struct {
    const void *data;
    int64_t row_stride, column_stride;
} ty_matrix;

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

/* A part of a matrix of float32 or of half precision. */
static inline ty_lookahead ty_lookahead_at(ty_matrix x, ty_dtype dtype, int64_t row, int64_t rows,
                                           int64_t column, int64_t columns)
{
    if (rows <= 0 || columns <= 0)
        return (ty_lookahead){NULL};
    int64_t size = dtype == TY_FLOAT32 ? 4 : 2;
    const char *first = (const char *)x.data + (row * x.row_stride + column * x.column_stride) * size;
    int64_t runs = x.column_stride == 1 ? rows : columns, length = x.column_stride == 1 ? columns : rows;
    int64_t stride = size * (x.column_stride == 1 ? x.row_stride : x.column_stride);
    return (ty_lookahead){first, first + runs * stride, 0, length * size, stride};
}

/* Several, to be fetched from the last to the first. */
typedef struct {
    ty_lookahead list[16];
    int count;
} ty_wanted;

/* What is done to each part of c once it is complete, by the thread that has it in its cache. */
typedef struct ty_gemm_ending {
    void (*run)(const struct ty_gemm_ending *, int64_t row, int64_t rows, int64_t column, int64_t columns);
    const float *beside[3]; /* matrices laid out like c that it will touch */
    int beside_count;
} ty_gemm_ending;

/* c[m, n] = alpha * a[m, k] x b[k, n] + beta * c + bias[n]. With beta = 0, c is not read. */
typedef struct {
    ty_dtype dtype;
    int64_t m, n, k;
    ty_matrix a, b;
    const void *packed_b; /* optional: b as ty_gemm_pack left it. `b` must still be given */
    bool b_is_streamed;   /* it is one of a series of packed matrices that outgrows the cache */
    void *c;
    int64_t c_stride; /* between rows */
    double alpha, beta;
    const void *bias;   /* optional */
    const void *addend; /* optional: what beta multiplies in place of c, laid out like it */
    /* These are optional, and only for where ty_gemm_is_own. */
    float *a_sums;
    ty_wanted *wanted; /* by the caller, next */
    const ty_gemm_ending *ending;
    int64_t row, column; /* of c's first element, as `ending` counts them */
    ty_dtype half_b;     /* optional: b alone is of this dtype, and is widened as it is read */
    bool was_column;     /* set by ty_gemm_as_row: the bias is one number, and `ending` takes c transposed */
} ty_gemm;

/* A result of one column lies just as one row does, and the kernels for a row leave no lanes idle. */
static inline bool ty_gemm_is_column(const ty_gemm *p)
{
    return p->n == 1 && p->m > 1 && p->c_stride == 1 && p->b.row_stride == 1 && !p->packed_b &&
           !ty_is_half(p->half_b) && !p->a_sums;
}

ty_gemm ty_gemm_as_row(const ty_gemm *column);

static inline ty_dtype ty_gemm_b_dtype(const ty_gemm *p)
{
    return ty_is_half(p->half_b) ? p->half_b : p->dtype;
}

/* Whether our own kernel does the work, rather than OpenBLAS. */
bool ty_gemm_is_own(ty_dtype dtype);
/* Call once on the task's thread before the matmuls: it opens the library that `dtype` needs, if any. */
ty_status ty_gemm_prepare(ty_dtype dtype);
/* Uses every thread where that pays, and only the calling one inside a parallel loop. */
void ty_gemm_run(const ty_gemm *matmul);
/* Roughly, on one thread. */
double ty_gemm_nanoseconds(const ty_gemm *matmul);

/* NULL stays NULL. */
static inline void *ty_element_after(const void *data, int64_t elements, ty_dtype dtype)
{
    return data ? (char *)data + elements * (int64_t)ty_dtype_size(dtype) : NULL;
}

/* Packing pays when one b serves many matmuls. `packed` is 64-byte aligned. The size may be 0. */
size_t ty_gemm_packed_bytes(ty_dtype dtype, int64_t k, int64_t n);
void ty_gemm_pack(ty_dtype dtype, int64_t k, int64_t n, ty_matrix b, void *packed);

#endif
