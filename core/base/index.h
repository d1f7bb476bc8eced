/* A map from addresses to small numbers, for one thread. Starts zeroed. */
#ifndef TY_BASE_INDEX_H
#define TY_BASE_INDEX_H

#include "base/status.h"

typedef struct {
    struct ty_index_entry *entries;
    size_t capacity, count;
} ty_index;

int ty_index_get(const ty_index *index, const void *key);        /* -1 if absent */
bool ty_index_put(ty_index *index, const void *key, int number); /* false with a failure pending */
void ty_index_free(ty_index *index);

#endif
