/* Devices: memory, streams and events behind one table of functions. */
#ifndef TY_DEVICE_DEVICE_H
#define TY_DEVICE_DEVICE_H

#include "base/text.h"

typedef struct ty_stream ty_stream;               /* a queue of work; NULL on the CPU */
typedef struct ty_event ty_event;                 /* a point in a stream */
typedef struct ty_captured_work ty_captured_work; /* a stream's work, kept for replay */

#define TY_COMMIT_BYTES ((size_t)2 << 20)

typedef enum { TY_TO_DEVICE, TY_TO_HOST, TY_BETWEEN_DEVICES } ty_direction;

typedef struct {
    char model[128];
    size_t free_bytes, total_bytes;
} ty_device_facts;

/* Any thread may call these; the driver makes its device current itself. The CPU's work is done when a
 * call returns, so its driver has only the first four. */
typedef struct {
    /* At least 64-byte aligned. NULL, with no failure pending, when memory has run out. */
    void *(*allocate)(ty_device *, size_t bytes);
    void (*release)(ty_device *, void *data, size_t bytes);
    ty_status (*describe)(ty_device *, ty_device_facts *);
    /* Queues a copy. Pageable host memory may be reused on return; TY_TO_HOST needs a synchronisation. */
    ty_status (*copy)(ty_device *, void *to, const void *from, size_t bytes, ty_direction, ty_stream *);

    /* Addresses without memory; memory for the next part of them; and the end of both. All sizes are
     * multiples of TY_COMMIT_BYTES. Like `allocate`, the first two leave no failure pending. */
    void *(*reserve)(ty_device *, size_t bytes);
    bool (*commit)(ty_device *, void *data, size_t bytes);
    void (*release_reserved)(ty_device *, void *data, size_t committed, size_t reserved);

    void *(*allocate_pinned)(ty_device *, size_t bytes);
    void (*release_pinned)(ty_device *, void *data);

    ty_status (*create_stream)(ty_device *, ty_stream **);
    void (*destroy_stream)(ty_device *, ty_stream *);
    /* Waits for the stream, or for the whole device if NULL, then reports any fault a kernel flagged. */
    ty_status (*synchronize)(ty_device *, ty_stream *);

    ty_status (*create_event)(ty_device *, bool timed, ty_event **);
    void (*destroy_event)(ty_device *, ty_event *);
    ty_status (*record_event)(ty_device *, ty_event *, ty_stream *);
    ty_status (*stream_wait)(ty_device *, ty_stream *, ty_event *);
    ty_status (*host_wait)(ty_device *, ty_event *);
    ty_status (*seconds_between)(ty_device *, ty_event *start, ty_event *end, double *seconds);

    /* Other streams join a capture by waiting for an event of it. end_capture ends it even on failure. */
    ty_status (*begin_capture)(ty_device *, ty_stream *);
    ty_status (*end_capture)(ty_device *, ty_stream *, ty_captured_work **);
    ty_status (*replay)(ty_device *, ty_captured_work *, ty_stream *);
    void (*destroy_capture)(ty_device *, ty_captured_work *);
    const char *capture_name; /* what users know a capture as */
} ty_driver;

struct ty_device {
    char name[16]; /* "cpu", "cuda:0" */
    int slot;      /* 0 for the CPU, 1 + index for a GPU */
    const ty_driver *driver;
    const struct ty_backend *backend;
    ty_stream *default_stream;
    void *state; /* the driver's own */
    struct ty_allocator *allocator;
};

/* What cpu/ and cuda/ provide. `open` fills in driver, backend, default_stream and state. */
ty_status ty_cpu_open(ty_device *device);
ty_status ty_cuda_count(int *count);  /* fails, saying why, when there is no usable driver or GPU */
ty_status ty_cuda_check_usable(void); /* after a count: whether the first GPU can run our kernels */
ty_status ty_cuda_open(ty_device *device, int index);
/* These append "name<TAB>value" lines about their libraries; a name starts with ! where something is wrong.
 */
void ty_cpu_report(ty_text *report);
void ty_cuda_report(ty_text *report);
void ty_cuda_mark_range(const char *name); /* opens an NVTX range, or for NULL closes the last */

ty_device *ty_cpu(void);
/* Opens "cpu", "cuda" or "cuda:N" on first use. */
ty_status ty_find_device(const char *name, ty_device **out);
ty_device *ty_opened_device(int slot); /* NULL if nothing has used it */
int ty_cpu_threads(void);              /* the most that a parallel loop started here and now would use */
int ty_own_gpu(void);                  /* what "cuda" means: 0, or in a job the GPU of the local rank */
int ty_gpu_count(void);                /* 0, with a warning if there is a GPU, when none is usable */

/* Calls `body` on the thread pool for pieces of the items [0, count), each of about `nanoseconds`.
 * cpu/parallel.h says what a body may do. */
typedef void ty_range_body(void *context, int64_t first, int64_t end, int worker);
void ty_parallel_for(int64_t count, double nanoseconds, ty_range_body *body, void *context);

static inline bool ty_is_cpu(const ty_device *device)
{
    return device->slot == 0;
}

static inline ty_stream *ty_current_stream(const ty_device *device)
{
    ty_stream *chosen = ty_this_thread()->stream[device->slot];
    return chosen ? chosen : device->default_stream;
}

/* Waits for the calling thread's stream and reports faults. */
ty_status ty_wait_for(ty_device *device);

#endif
