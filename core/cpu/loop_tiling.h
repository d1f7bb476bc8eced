/* The choice of a loop's tiles, and of the plan that goes with them. */
#ifndef TY_CPU_LOOP_TILING_H
#define TY_CPU_LOOP_TILING_H

#include "cpu/loop_tile.h"

#define TY_SHORT_ROW 16 /* a shorter one does not fill a strip */

/* Completes a tiling that has the task's operands and shape. NULL on failure. */
const ty_tile_plan *ty_choose_tiles(const ty_task *task, ty_tiling *tiling);
/* The key of the plan for tiles of at most TY_TILE positions. */
void ty_describe_tiling(const ty_tiling *tiling, const ty_program *program, ty_plan_key *key);

static inline bool ty_is_reduced(const ty_tiling *tiling, int dim)
{
    return tiling->reduced >> dim & 1;
}

static inline int ty_axis_of(const ty_tiling *tiling, int dim)
{
    return dim == tiling->rank - 1 ? TY_COLUMNS : dim == tiling->row_dim ? TY_ROWS : TY_OTHER_DIMS;
}

static inline int64_t ty_step_along(const ty_tiling *tiling, int dim)
{
    return dim == tiling->rank - 1 ? tiling->tile_columns : dim == tiling->row_dim ? tiling->tile_rows : 1;
}

#endif
