/* Storages without memory, whose values are fetched for each task that uses them: a weight that is divided
 * among the ranks, or one that is still in a file. Views, the tape and checkpointed regions hold such a
 * storage as they would any other, and so hold none of its bytes. */
#ifndef TY_BACKEND_ON_DEMAND_H
#define TY_BACKEND_ON_DEMAND_H

#include "backend/task.h"

typedef struct ty_supplier {
    /* A tensor, in the pool, whose storage starts with the elements in memory order: as they are with
     * TY_NO_DTYPE, and otherwise converted. */
    ty_tensor *(*fetch)(struct ty_supplier *, ty_dtype);
    /* A task has written to what `fetch` gave. */
    void (*store)(struct ty_supplier *, ty_tensor *fetched);
    void (*release)(struct ty_supplier *);
} ty_supplier;

/* A tensor with the dense layout of `like`. It lies on the device of `source`, and counts as changed when
 * that does. It owns the supplier, even on failure. */
ty_tensor *ty_on_demand(const ty_view *like, ty_storage *source, ty_supplier *supplier);
/* The same view of a float32 tensor on demand in half precision, read-only and outside the tape. */
ty_tensor *ty_converted_on_demand(const ty_tensor *x, ty_dtype dtype);

/* For ty_run. */
ty_status ty_run_on_demand(const ty_task *task);

static inline bool ty_is_on_demand(const ty_tensor *x)
{
    return x->storage && x->storage->is_on_demand;
}

#endif
