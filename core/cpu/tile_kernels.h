/* The vector loops from which scalar programs are run, a tile of positions at a time. */
#ifndef TY_CPU_TILE_KERNELS_H
#define TY_CPU_TILE_KERNELS_H

#include "backend/program.h"
#include "cpu/isa.h"

#define TY_TILE 1024 /* positions; a handful of such arrays fit in the first-level cache */
#define TY_STRIP 16  /* arithmetic works on whole strips of this many elements */

/* The strip that starts at element i is at data[i & mask]. A mask of 0 repeats one strip, which is how a
 * single number is held; 2^n - 1 repeats a row. */
typedef struct {
    const void *data;
    size_t mask;
} ty_strips;

/* Instructions beyond TY_ARITHMETIC that plans use. */
enum {
    TY_COPY = TY_ARITHMETIC_COUNT,
    TY_DRAW,
    TY_MUL_ADD,
    TY_MUL_SUB,
    TY_SUB_MUL,
    TY_WHOLE_CLAMP,
    TY_WHOLE_IF_NUMBER,
    TY_WHOLE_SQUARED_GAP,
    TY_WHOLE_HARDSWISH,
    TY_WHOLE_RELU_GRAD,
    TY_WHOLE_SIGMOID,
    TY_WHOLE_NORMAL_CDF,
    TY_WHOLE_EXACT_GELU,
    TY_WHOLE_LOGISTIC,
    TY_WHOLE_GELU,
    TY_WHOLE_GELU_GRAD,
    TY_TILE_OPERATIONS
};

/* Elements of any size in two dimensions; strides count elements. */
typedef struct {
    char *data;
    int64_t row_stride, column_stride;
} ty_grid;

/* `out` may be an operand. */
typedef void ty_arithmetic(void *out, const ty_strips *a, const ty_strips *b, const ty_strips *c,
                           size_t count);
typedef void ty_converter(void *to, const void *from, size_t count);
/* Folds dense x[rows, columns] into `totals`. Sums and products of float32 are float64. */
typedef void ty_reducer(void *totals, const void *x, int rows, int columns);

/* The last index of each table is the arithmetic type's ty_type_slot. */
typedef struct {
    ty_arithmetic *arithmetic[TY_TILE_OPERATIONS][3];
    ty_converter *load[TY_DTYPE_COUNT][3], *store[TY_DTYPE_COUNT][3];
    ty_reducer *reduce_each_row[4][3], *reduce_each_column[4][3]; /* from TY_REDUCE_SUM on */
    /* The sum of each row of the products of two float32 arrays. */
    void (*dot_each_row)(double *totals, const float *x, const float *y, int rows, int columns);
    /* Counts positions from 0 instead of `origins`, or negative ones `from_end`. False if one is then out of
     * range. */
    bool (*place)(int64_t *to, const ty_strips *given, const ty_strips *sizes, const ty_strips *origins,
                  bool from_end, size_t count);
    /* Copies between grids that do not overlap. The source may have strides of 0. */
    void (*move)(const ty_grid *to, const ty_grid *from, int rows, int columns, size_t size);
    /* Element (i, j) of dense to[rows, columns] is that of `from`, moved by that of the int64 `offsets`. */
    void (*pick)(void *to, const ty_grid *from, const ty_grid *offsets, int rows, int columns, size_t size);
    /* The reverse, in order, for each put from TY_PUT on, where the output has the arithmetic type. */
    void (*put[5][3])(const ty_grid *to, const ty_grid *values, const ty_grid *offsets, int rows,
                      int columns);
    /* Fills row i of dense to[rows, columns] with from[i]. May write up to a strip past the end. */
    void (*spread)(void *to, const void *from, int rows, int columns, size_t size);
    /* to[j] = first + j * step */
    void (*count_from)(int64_t *to, int64_t first, int64_t step, int count);
} ty_tile_kernels;

extern ty_tile_kernels ty_tile; /* filled when the CPU is opened */

static inline int ty_type_slot(int type)
{
    return type == TY_FLOAT32 ? 0 : type == TY_FLOAT64 ? 1 : 2;
}

TY_SIMD_DECLARE(void, ty_install_arithmetic, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_conversions, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_reductions, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_moves, (ty_tile_kernels *));

#endif
