/* What vmap is made of. A tensor inside it has the shape of one sample, and its storage stands for many: see
 * ty_batch. So operators and the tape know nothing of batches. A task that names such a storage is rewritten
 * to do the work of all samples, and the storages that it writes come to stand for as many. */
#ifndef TY_BACKEND_SAMPLES_H
#define TY_BACKEND_SAMPLES_H

#include "backend/task.h"

typedef enum { TY_DRAWS_REFUSED, TY_DRAWS_DIFFER, TY_DRAWS_SAME } ty_randomness;

/* A call of vmap that is running. */
typedef struct ty_mapping {
    ty_level level;
    ty_randomness randomness;
    uint64_t last_old_storage; /* when it began: older ones belong to its caller */
    const struct ty_mapping *outer;
} ty_mapping;

/* A backward pass that is running. It may go back into calls of vmap that have returned. */
typedef struct ty_pass_levels {
    ty_levels own; /* those of its outputs and their gradients */
    uint64_t last_old_storage;
    const struct ty_node *node; /* whose turn it is */
    const ty_levels *target;    /* see ty_computes_gradient_of */
} ty_pass_levels;

/* Inside the thread's present one. */
ty_mapping ty_new_mapping(uint32_t size, ty_randomness randomness);

static inline bool ty_is_sample(const ty_tensor *x)
{
    return x->storage && x->storage->batch;
}

static inline ty_levels ty_levels_of(const ty_storage *storage)
{
    return storage && storage->batch ? storage->batch->levels : (ty_levels){0};
}

/* The level's place among them, or -1. */
int ty_find_level(const ty_levels *levels, ty_level level);
void ty_add_levels(ty_levels *to, ty_levels more);
bool ty_has_level(const ty_storage *storage, ty_level level);
/* Fails for the level of a vmap that has returned, except in a backward pass. */
ty_status ty_require_running(ty_levels levels);
/* Whether the running backward pass sums a gradient over this level, for a tensor that lacks it. */
bool ty_pass_sums_over(ty_level level);
/* Whether it will do so with what the running task makes. */
bool ty_may_sum_over(ty_level level);

/* These two give views, outside the tape. The samples lie along the first dimension, and a view that lacks
 * the level is repeated. */
ty_tensor *ty_split_samples(const ty_view *all, ty_level level);
ty_tensor *ty_join_samples(const ty_view *sample, ty_level level);
/* The same for every level. */
ty_tensor *ty_join_all_samples(ty_tensor *x);
/* A storage, in the pool, for the samples in `memory`. NULL on failure. */
ty_storage *ty_borrow_samples(const ty_batch *batch, ty_storage *memory, size_t bytes);

/* Fails unless the storage has these levels, or was made after they began. */
ty_status ty_require_room(const ty_storage *storage, ty_levels levels);
/* Gives the view's storage the levels that it lacks, and each new sample the present values. Samples start at
 * multiples of `alignment` bytes. */
ty_status ty_widen(const ty_view *view, ty_levels levels, size_t alignment);
/* Copies `from`, which is the caller's own, or takes its memory if nothing has written `to` yet. */
ty_status ty_move_samples(const ty_view *to, ty_tensor *from);

/* For ty_run. */
ty_status ty_run_on_samples(const ty_task *task);
/* Set by ops/, whose operators rewrite matmuls and convolutions. It returns the task's one output, or NULL to
 * decline. */
extern ty_tensor *(*ty_batch_product)(const ty_task *task, ty_level level);

#endif
