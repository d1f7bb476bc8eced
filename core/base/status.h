/* Failures. The first one on a thread stays pending until ty_clear_failure(): later ones are usually its
 * consequences. Whoever recovers from a failure clears it; the public entry points clear on the way in. */
#ifndef TY_BASE_STATUS_H
#define TY_BASE_STATUS_H

#include "base/thread.h"

#define TY_PRINTF(format_at, first_at) __attribute__((format(printf, format_at, first_at)))
#define TY_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define TY_MIN(a, b) ((a) < (b) ? (a) : (b))
#define TY_MAX(a, b) ((a) > (b) ? (a) : (b))

static inline int64_t ty_ceil_div(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

#define TY_TRY(call) \
    do { \
        ty_status status_ = (call); \
        if (status_) \
            return status_; \
    } while (0)

/* Keeps the message, after the name of the running operator if there is one. */
void ty_note_failure(ty_status status, const char *format, ...) TY_PRINTF(2, 3);

/* Records a failure and evaluates to `status`. A macro, so that analysers see that it is not TY_OK. */
#define ty_fail(status, ...) (ty_note_failure(status, __VA_ARGS__), (ty_status)(status))

static inline ty_status ty_failure(void)
{
    return ty_this_thread()->status;
}

static inline void ty_clear_failure(void)
{
    ty_this_thread()->status = TY_OK;
}

/* Zeroed host memory for free(), or NULL with a failure pending. */
void *ty_calloc(size_t count, size_t size);
/* Makes room for one more item in the array *items. False, with a failure pending, if there is none. */
bool ty_grow(void *items, int count, int *capacity, size_t item_size);

#endif
