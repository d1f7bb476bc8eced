/* The vector loops from which scalar programs are run, a tile of positions at a time. */
#ifndef TY_CPU_TILE_KERNELS_H
#define TY_CPU_TILE_KERNELS_H

#include "backend/program.h"
#include "cpu/isa.h"

#define TY_TILE 1024                  /* positions; a handful of such arrays fit in the first-level cache */
#define TY_LARGEST_TILE (8 * TY_TILE) /* for loops that keep fewer arrays */
#define TY_STRIP \
    16 /* arithmetic works on whole strips of this many elements, or of 64 bytes if that is more */

/* The strip that starts at element i is at data[i & mask]. A mask of 0 repeats one strip, which is how a
 * single number is held; 2^n - 1 repeats a row. */
typedef struct {
    const void *data;
    size_t mask;
    int64_t gap; /* bytes from the end of a row to the start of the next; only where a step `has_gaps` */
} ty_strips;

/* Instructions beyond TY_ARITHMETIC that plans use. */
enum {
    TY_COPY = TY_ARITHMETIC_COUNT,
    TY_DRAW,
    TY_MUL_ADD,
    TY_MUL_SUB,
    TY_SUB_MUL,
    TY_FROM_PAIRS, /* the first float32 of each */
    TY_FROM_BOOL,  /* to float32, and back */
    TY_FROM_BFLOAT16,
    TY_FROM_FLOAT16,
    TY_TO_BOOL,
    TY_TO_BFLOAT16,
    TY_TO_FLOAT16,
    TY_ROUND_TO_BFLOAT16,
    TY_ROUND_TO_FLOAT16,
    TY_WHOLE_SIGMOID,
    TY_WHOLE_NORMAL_CDF,
    TY_WHOLE_EXACT_GELU,
    TY_WHOLE_GELU,
    TY_WHOLE_GELU_GRAD,
    TY_TILE_OPERATIONS
};

/* The type in which every other float32 is loaded, each with its neighbour. */
#define TY_PAIRS TY_COMPLEX64

/* Elements of any size in two dimensions; strides count elements. */
typedef struct {
    char *data;
    int64_t row_stride, column_stride;
} ty_grid;

/* Columns whose offsets rise in ones. A list of these ends with an empty one at the end of the row. */
typedef struct {
    int start, end;
} ty_run_of_columns;

/* Where a gather or a put reaches. */
typedef struct {
    ty_grid grid;                  /* of int64 */
    const ty_run_of_columns *runs; /* in each row; NULL if none are known */
    const int64_t *starts;         /* a gather's further offset for each row, if all share `grid`; or NULL */
} ty_offsets;

/* `out` may be an operand. */
typedef void ty_arithmetic(void *out, const ty_strips *a, const ty_strips *b, const ty_strips *c,
                           size_t count);
typedef void ty_converter(void *to, const void *from, size_t count);
/* Folds x[rows, columns] into `totals`. Sums and products of float32 are float64. */
typedef void ty_reducer(void *totals, const void *x, int64_t row_stride, int rows, int columns);
typedef void ty_putter(const ty_grid *to, const ty_grid *values, const ty_offsets *offsets, int rows,
                       int columns);

#define TY_TYPE_SLOTS 7

/* The last index of each table is the arithmetic type's ty_type_slot. */
typedef struct {
    ty_arithmetic *arithmetic[TY_TILE_OPERATIONS][TY_TYPE_SLOTS];
    ty_converter *load[TY_DTYPE_COUNT][TY_TYPE_SLOTS], *store[TY_DTYPE_COUNT][TY_TYPE_SLOTS];
    /* From TY_REDUCE_SUM on. Narrow integers have no product, and their sums are int64. */
    ty_reducer *reduce_each_row[4][TY_TYPE_SLOTS], *reduce_each_column[4][TY_TYPE_SLOTS];
    /* The sum of each row of the products of two float32 arrays. */
    void (*dot_each_row)(double *totals, const float *x, const float *y, int rows, int columns);
    /* Counts positions from 0 instead of `origins`, or negative ones `from_end`. False if one is then out of
     * range. */
    bool (*place)(int64_t *to, const ty_strips *given, const ty_strips *sizes, const ty_strips *origins,
                  bool from_end, size_t count);
    /* Copies between grids that do not overlap. The source may have strides of 0 or less. */
    void (*move)(const ty_grid *to, const ty_grid *from, int rows, int columns, size_t size);
    /* Element (i, j) of `to`, whose rows are dense, is that of `from`, moved by that of `offsets`. */
    void (*pick)(const ty_grid *to, const ty_grid *from, const ty_offsets *offsets, int rows, int columns,
                 size_t size);
    /* The reverse, in order: overwriting elements of 1, 2, 4 or 8 bytes, and then each put from TY_PUT_ADD
     * on, where the output has the arithmetic type. */
    ty_putter *put[4], *combine[4][3];
    /* Fills row i of dense to[rows, columns] with from[i]. May write up to 64 bytes past the end. */
    void (*spread)(void *to, const void *from, int rows, int columns, size_t size);
    /* to[j] = first + j * step */
    void (*count_from)(int64_t *to, int64_t first, int64_t step, int count);
} ty_tile_kernels;

extern ty_tile_kernels ty_tile; /* filled when the CPU is opened */

/* The three arithmetic types come first, then narrow integers. Other dtypes are only stored, and give -1. */
static inline int ty_type_slot(int type)
{
    static const int8_t places[TY_DTYPE_COUNT] = {
        [TY_FLOAT32] = 1, [TY_FLOAT64] = 2, [TY_INT64] = 3, [TY_UINT8] = 4,
        [TY_INT8] = 5,    [TY_INT16] = 6,   [TY_INT32] = 7};
    return places[type] - 1;
}

static inline int ty_strip_of(int type)
{
    return type == TY_BOOL || type == TY_UINT8 || type == TY_INT8 ? 64 : type == TY_INT16 ? 32 : TY_STRIP;
}

TY_SIMD_DECLARE(void, ty_install_arithmetic, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_common_floats, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_narrow_integers, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_conversions, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_reductions, (ty_tile_kernels *));
TY_SIMD_DECLARE(void, ty_install_moves, (ty_tile_kernels *));

#endif
