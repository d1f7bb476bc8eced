/* Work in shares, on the one pool of threads. Bodies must not fail, allocate tensors, ask for scratch or wait
 * for one another: the caller runs every share that no other thread has started, so a busy machine slows the
 * work but never stalls it. Work started inside a share stays on that share's thread. */
#ifndef TY_CPU_PARALLEL_H
#define TY_CPU_PARALLEL_H

#include "device/device.h"

#define TY_MAX_THREADS 1024

/* How many threads repay their start on work that would take one of them about `nanoseconds`. */
int ty_workers_for_time(double nanoseconds);
/* The same for `count` items of about `nanoseconds` each, which cannot be divided. */
int ty_workers_for(int64_t count, double nanoseconds);

/* Calls `body` for each `worker` below `workers`. While it can, one thread keeps taking the same number. */
typedef void ty_share_body(void *context, int worker, int workers);
void ty_parallel_shares(int workers, ty_share_body *body, void *context);

/* Pieces of work for shares to claim. Each starts on its own run of them, from the front, and then helps its
 * neighbours from the back, as cores are seldom equally fast. A result must not depend on who made it. */
typedef struct {
    struct {
        _Alignas(64) _Atomic uint64_t bounds;
    } runs[TY_MAX_THREADS];
    int workers;
    int64_t count, grain;
} ty_work_queue;

/* Cuts the items [0, count) into pieces of `grain` or more. */
void ty_fill_queue(ty_work_queue *queue, int workers, int64_t count, int64_t grain);
/* Gives the items of one piece, or false when there is none left for this worker. */
bool ty_claim(ty_work_queue *queue, int worker, int64_t *first, int64_t *end);
/* A grain for items of about `nanoseconds` each, where starting a piece costs little. */
int64_t ty_grain_for(int64_t count, int workers, double nanoseconds);
/* ty_parallel_for with the division given. `workers` is at most `count`, or 1. */
void ty_parallel_pieces(int64_t count, int workers, int64_t grain, ty_range_body *body, void *context);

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

#endif
