/* The thread's pool of temporaries. Internal functions return objects that the pool owns, so code that
 * chains them needs no clean-up; each operator call drains what it added. */
#ifndef TY_BASE_POOL_H
#define TY_BASE_POOL_H

#include "base/status.h"

/* Hands `object` to the pool. On failure it is released at once and the result is false. */
bool ty_pool_add(void *object, void (*release)(void *));
/* Zeroed memory that the pool owns, or NULL with a failure pending. */
void *ty_pool_calloc(size_t count, size_t size);
/* Releases what was added since `mark`. */
void ty_pool_drain(int mark);

static inline int ty_pool_mark(void)
{
    return ty_this_thread()->pool_count;
}

#endif
