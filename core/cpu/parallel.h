/* Parallel loops, on the OpenMP pool that OpenBLAS and oneDNN use too. Bodies must not fail, allocate
 * tensors or ask for scratch. A loop started inside another runs on the calling thread alone. */
#ifndef TY_CPU_PARALLEL_H
#define TY_CPU_PARALLEL_H

#include "device/device.h"

/* How many threads repay their wake-up on work that would take one of them about `nanoseconds`. */
int ty_workers_for_time(double nanoseconds);
/* The same for `count` items of about `nanoseconds` each, which cannot be divided. */
int ty_workers_for(int64_t count, double nanoseconds);

/* Calls `body` once on each of at most ty_workers_for() threads, with its share of the items [0, count). */
typedef void ty_range_body(void *context, int64_t first, int64_t end, int worker);
void ty_parallel_for(int64_t count, double nanoseconds, ty_range_body *body, void *context);

/* Calls `body` on each thread of a team of at most `workers`, for work in several steps. */
typedef void ty_team_body(void *context, int worker, int workers);
void ty_parallel_team(int workers, ty_team_body *body, void *context);
/* Waits for the whole team. `workers` is what the body was given. */
void ty_team_barrier(int workers);

/* Where share `part` of `parts` begins, among `count` items. */
static inline int64_t ty_share_start(int64_t count, int64_t part, int64_t parts)
{
    return count / parts * part + TY_MIN(part, count % parts);
}

static inline int64_t ty_divide_up(int64_t count, int64_t step)
{
    return (count + step - 1) / step;
}

static inline int64_t ty_round_up(int64_t count, int64_t step)
{
    return ty_divide_up(count, step) * step;
}

/* Makes the libraries' own loops, when started from this thread, use `threads`. */
void ty_limit_library_threads(int threads);

#endif
