/* Threads that work through a queue of jobs and hand the results back in the order of the jobs. */
#ifndef TY_IO_WORKERS_H
#define TY_IO_WORKERS_H

#include "tensor/tensor.h"

/* What passes between threads: bytes by copy, and tensors by reference. It owns both, and starts zeroed. */
typedef struct {
    char *bytes;
    size_t length;
    ty_tensor **tensors;
    int count, capacity;
} ty_payload;

ty_status ty_payload_set_bytes(ty_payload *payload, const void *bytes, size_t length);
ty_status ty_payload_add(ty_payload *payload, ty_tensor *x);
void ty_payload_clear(ty_payload *payload);

/* `setup` is the same for all threads; `*own` starts as NULL on each. */
typedef struct {
    ty_status (*work)(const ty_payload *setup, void **own, const ty_payload *job, ty_payload *result);
    void (*finish)(void *own); /* as a thread with something in `own` ends */
    bool uses_all_cores;       /* otherwise a job's kernels stay on its thread */
} ty_worker_kind;

typedef struct ty_workers ty_workers;

/* Takes over what `setup` holds, even on failure. */
ty_status ty_workers_start(const ty_worker_kind *kind, ty_payload *setup, int thread_count, ty_workers **out);
/* Takes over what `job` holds, even on failure. */
ty_status ty_workers_submit(ty_workers *workers, ty_payload *job);
/* Whether the oldest job is done, after waiting up to `seconds` for that or for a question. */
bool ty_workers_wait(ty_workers *workers, double seconds);
/* Moves the result of the oldest job, which must be done, into `result`, or fails as that job did. */
ty_status ty_workers_take(ty_workers *workers, ty_payload *result);
/* What a worker is waiting to be told, or NULL. */
const char *ty_workers_question(ty_workers *workers);
/* Takes over what `answer` holds. */
void ty_workers_answer(ty_workers *workers, ty_payload *answer);
/* Whether this process was forked since they started. It has none of their threads, and may only stop them.
 */
bool ty_workers_are_parents(const ty_workers *workers);
/* Drops waiting jobs, waits for running ones, and frees everything. */
void ty_workers_stop(ty_workers *workers);

/* On a worker's thread: waits for the owner's answer, which lasts until the next. NULL if it is stopping. */
const ty_payload *ty_worker_ask(const char *question);
/* Whether the calling thread is a worker whose result nobody wants any more. */
bool ty_worker_is_stopping(void);

/* The seed for what happens at one position of one epoch. */
static inline uint64_t ty_sample_seed(uint64_t seed, int64_t epoch, int64_t position)
{
    return ty_random_bits(ty_random_bits(ty_mix(seed), (uint64_t)epoch), (uint64_t)position);
}

#endif
