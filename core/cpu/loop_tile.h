/* One thread's work on a loop: the steps of a plan, run at one tile. */
#ifndef TY_CPU_LOOP_TILE_H
#define TY_CPU_LOOP_TILE_H

#include "backend/task.h"
#include "cpu/loop_plan.h"

/* A loop cut into tiles. Columns are the last dimension. */
typedef struct {
    const ty_operand *inputs, *outputs;
    const int64_t *size;
    int rank;
    unsigned reduced;
    int row_dim; /* or -1 */
    int tile_rows, tile_columns;
    bool goes_down; /* to the next rows before the next columns, so that work on columns alone is done once */
    bool only_copies; /* from one operand to another of the same dtype, which needs no steps */
} ty_tiling;

typedef struct {
    ty_fault fault;
    int64_t value, limit;
} ty_failed_check;

typedef struct {
    _Alignas(64) const ty_tiling *tiling; /* neighbours in an array belong to different threads */
    const ty_tile_plan *plan;
    char *workspace;
    ty_strips *values;
    int64_t at[TY_MAX_RANK]; /* the tile's first position */
    int rows, columns;
    ty_row_length row_length;
    ty_failed_check failed; /* once set, no more steps run */
} ty_tile_cursor;

/* A loop of rank 2, with no reductions or checks, that other kernels run on parts of its positions. */
typedef struct {
    ty_tiling tiling;
    const ty_tile_plan *plans[2]; /* for short rows, and for long ones */
} ty_loop_in_parts;

/* False if it needs too much room, or on failure. The task must outlast `loop`. */
bool ty_prepare_loop_parts(const ty_task *task, ty_loop_in_parts *loop);
/* On the calling thread, which may be inside a parallel loop. */
void ty_run_loop_part(const ty_loop_in_parts *loop, int64_t row, int64_t rows, int64_t column,
                      int64_t columns);

/* Runs those steps of a pass that depend on the axes in `moved`. */
void ty_run_pass(ty_tile_cursor *cursor, int pass, int moved);

/* A sweep's reductions are begun, run at each tile, perhaps joined with other threads', and finished. */
void ty_begin_reductions(ty_tile_cursor *cursor, int pass);
/* Finishes them from the totals of `workers` threads, whose workspaces follow one another from `first`. */
void ty_finish_reductions(ty_tile_cursor *cursor, int pass, const char *first, int workers);

/* The steps that touch operands; in loop_access.c. */
void ty_load_tile(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value);
void ty_gather_tile(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value);
void ty_store_tile(const ty_tile_cursor *cursor, const ty_tile_step *step);
/* Does this store and the next at once, if they fill alternate elements as the parts of complex numbers do.
 */
bool ty_store_pair(const ty_tile_cursor *cursor, const ty_tile_step *step);
void ty_copy_tile(const ty_tile_cursor *cursor);
void ty_put_tile(const ty_tile_cursor *cursor, const ty_tile_step *step);
/* The output's own memory if the step's result can be made there, or else NULL. */
void *ty_output_tile(ty_tile_cursor *cursor, const ty_tile_step *step);
/* Where a chain or a gather is to leave a step's result. */
void ty_place_link(ty_tile_cursor *cursor, const ty_tile_step *step, ty_strips *value);

static inline int ty_rows_in(const ty_tile_cursor *cursor, int shape)
{
    return shape & TY_ROWS ? cursor->rows : 1;
}

static inline int ty_columns_in(const ty_tile_cursor *cursor, int shape)
{
    return shape & TY_COLUMNS ? cursor->columns : 1;
}

static inline size_t ty_count_in(const ty_tile_cursor *cursor, int shape)
{
    return (size_t)ty_rows_in(cursor, shape) * (size_t)ty_columns_in(cursor, shape);
}

static inline void *ty_result_place(ty_tile_cursor *cursor, const ty_tile_step *step)
{
    void *direct = step->output < 0 ? NULL : ty_output_tile(cursor, step);
    return direct ? direct : cursor->workspace + step->home;
}

/* Completes the last strip after the step's elements were written to `data`, by repeating the last. */
static inline ty_strips ty_padded(const ty_tile_cursor *cursor, const ty_tile_step *step, char *data)
{
    size_t count = ty_count_in(cursor, step->shape), size = ty_dtype_size(step->type);
    int strip = ty_strip_of(step->type);
    if (count & (size_t)(strip - 1))
        ty_tile.spread(data + (count - 1) * size, data + (count - 1) * size, 1, strip, size);
    return (ty_strips){data, step->shape ? SIZE_MAX : 0};
}

/* A step's value at row i and column j of the tile is element i * row_stride + j * column_stride. */
static inline ty_grid ty_value_grid(const ty_tile_cursor *cursor, int step)
{
    int shape = cursor->plan->steps[step].shape;
    int64_t gap = cursor->values[step].gap;
    gap = gap ? gap / (int64_t)ty_dtype_size(cursor->plan->steps[step].type) : 0;
    return (ty_grid){(char *)cursor->values[step].data,
                     shape & TY_ROWS ? ty_columns_in(cursor, shape) + gap : 0, shape & TY_COLUMNS};
}

static inline int64_t ty_integer_at(const ty_grid *grid, int row, int column)
{
    return ((const int64_t *)grid->data)[row * grid->row_stride + column * grid->column_stride];
}

#endif
