/* Lining up the positions of two loops. */
#ifndef TY_GRAPH_SPACE_H
#define TY_GRAPH_SPACE_H

#include "graph/loops.h"

/* Dimensions that divide those of both loops. */
typedef struct {
    ty_loop_parameters loop; /* without a program */
    /* For the early loop and the late: a step along dimension d is `scale[d]` steps along its own `dim[d]`,
     * and the first position is `start[k]` steps along its dimension k. A scale of 0 means that it repeats.
     */
    struct {
        int dim[TY_MAX_RANK];
        int64_t scale[TY_MAX_RANK], start[TY_MAX_RANK];
    } side[2];
} ty_space;

/* False if the links do not name the same elements, or the loops would reduce over different dimensions. */
bool ty_find_space(const ty_merger *merger, ty_space *space);
/* An operand of the early loop (side 0) or the late, with the space's strides. */
ty_operand ty_in_space(const ty_space *space, int side, const ty_operand *operand);

#endif
