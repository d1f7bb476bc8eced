/* Asking for a run of memory ahead of its use. GCC drops the calls of a function that does nothing but
 * __builtin_prefetch, so each line here also counts as an effect. */
#ifndef TY_BASE_PREFETCH_H
#define TY_BASE_PREFETCH_H

#include <stdint.h>

typedef enum { TY_FIRST_LEVEL, TY_SECOND_LEVEL } ty_cache_level;

static inline __attribute__((always_inline)) void ty_prefetch(const void *data, int64_t bytes,
                                                              ty_cache_level level)
{
    for (int64_t at = -(int64_t)((uintptr_t)data % 64); at < bytes; at += 64) {
        if (level == TY_FIRST_LEVEL)
            __builtin_prefetch((const char *)data + at);
        else
            __builtin_prefetch((const char *)data + at, 0, 2);
        __asm__ volatile("");
    }
}

#endif
