/* The groups of an EACH task, taken apart into loops and put together again. */
#ifndef TY_GRAPH_GROUPS_H
#define TY_GRAPH_GROUPS_H

#include "graph/loops.h"

#define TY_MOST_GROUPS 1024 /* a step's operands are searched one by one */

typedef struct {
    ty_loop loop;
    ty_step *source;  /* the step whose work it took in, or NULL */
    int source_group; /* of which that step is relieved, or -1 if it still does the work too */
    bool placed;
} ty_group;

/* A flat loop counts as one group. */
int ty_group_count(const ty_task *task);
int ty_group_of(const ty_task *task, int operand);
/* For free(); NULL on failure. */
ty_group *ty_groups_of(const ty_task *task);
/* Whether two loops run one program on one device, with the same dtypes and numbers. */
bool ty_do_like_work(const ty_task *a, const ty_task *b);
/* Joins two groups of one length. False if they cannot be. */
bool ty_merge_groups(const ty_merger *merger, ty_loop *out);

/* These make steps of the groups that are not placed, one for all that are alike. The first puts them where
 * `old` is. The second puts them in front of `position`, and returns how many they are. */
void ty_place_groups(ty_graph *graph, ty_group *groups, int count, ty_step *old);
int ty_insert_groups(ty_graph *graph, ty_group *groups, int count, const ty_step *old, int position);

#endif
