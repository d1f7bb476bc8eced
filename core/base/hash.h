/* Hashing, and a thread-safe table from byte strings to pointers for static caches that only grow. */
#ifndef TY_BASE_HASH_H
#define TY_BASE_HASH_H

#include "base/status.h"

#include <pthread.h>

uint64_t ty_hash(const void *bytes, size_t length, uint64_t seed);

typedef struct {
    pthread_mutex_t lock;
    atomic_bool is_held_across_forks;
    struct ty_table_entry **buckets;
    size_t bucket_count, count;
} ty_table;

#define TY_TABLE_INIT \
    { \
        .lock = PTHREAD_MUTEX_INITIALIZER \
    }

/* Keys are compared byte for byte: zero a struct's padding before using it as one. */
void *ty_table_get(ty_table *table, const void *key, size_t length);
/* Returns the value now under `key`: `value`, or the one another thread put first. NULL on failure. */
void *ty_table_put(ty_table *table, const void *key, size_t length, void *value);

#endif
