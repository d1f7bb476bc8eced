/* Running some members of a family chunk by chunk. */
#ifndef TY_GRAPH_SWEEPS_H
#define TY_GRAPH_SWEEPS_H

#include "graph/family.h"

typedef struct {
    ty_family *family;
    ty_member **order; /* the members, as they stood in the graph */
    int position;      /* where the next step goes */
    bool repeats;      /* there are several sweeps, which must all see the same products */
    /* The first matmul's last rows, from the end backwards, which a sweep of rows leaves for one of columns.
     * Some may lie transposed in a weight's gradient, which replaces them. A piece with no storage is given
     * one. */
    ty_piece kept[2];
    int kept_count;
} ty_sweeper;

/* Sets `is_needed` for the sinks of one level, and for the members that lead to them. False if none is. */
bool ty_mark_needed(const ty_sweeper *sweeper, int level);
/* Adds steps that do the work of those members. */
void ty_sweep(ty_sweeper *sweeper, ty_axis axis, int kept_count);

#endif
