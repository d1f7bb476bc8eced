/* One exchange of dense memory between all the processes of a job. */
#ifndef TY_BACKEND_COLLECTIVE_H
#define TY_BACKEND_COLLECTIVE_H

#include "tycho/tycho.h"

typedef enum { TY_ALL_REDUCE, TY_BROADCAST, TY_ALL_GATHER, TY_REDUCE_SCATTER } ty_collective_kind;
enum { TY_COLLECTIVE_KINDS = TY_REDUCE_SCATTER + 1 };

typedef enum {
    TY_COMBINE_SUM,
    TY_COMBINE_PRODUCT,
    TY_COMBINE_MAX,
    TY_COMBINE_MIN,
    TY_COMBINE_AVERAGE,
} ty_combination;

/* Elements are never bool or int16, and those that are only moved are uint8. */
typedef struct {
    ty_collective_kind kind;
    ty_combination combination;
    int root; /* of a broadcast */
    ty_dtype dtype;
    int64_t count; /* of one process's share */
    const void *from;
    void *to; /* the same as `from` in an all-reduce or a broadcast */
} ty_collective;

#endif
