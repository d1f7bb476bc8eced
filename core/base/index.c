#include "base/index.h"

#include <stdlib.h>

typedef struct ty_index_entry {
    const void *key;
    int number;
} entry;

static entry *place_of(const ty_index *index, const void *key)
{
    size_t at = (size_t)((uintptr_t)key * TY_RANDOM_STEP >> 32) & (index->capacity - 1);
    while (index->entries[at].key && index->entries[at].key != key)
        at = (at + 1) & (index->capacity - 1);
    return &index->entries[at];
}

int ty_index_get(const ty_index *index, const void *key)
{
    const entry *found = index->capacity ? place_of(index, key) : NULL;
    return found && found->key ? found->number : -1;
}

static bool enlarge(ty_index *index)
{
    ty_index larger = {.capacity = index->capacity ? 4 * index->capacity : 128, .count = index->count};
    larger.entries = ty_calloc(larger.capacity, sizeof(entry));
    if (!larger.entries)
        return false;
    for (size_t i = 0; i < index->capacity; i++)
        if (index->entries[i].key)
            *place_of(&larger, index->entries[i].key) = index->entries[i];
    free(index->entries);
    *index = larger;
    return true;
}

bool ty_index_put(ty_index *index, const void *key, int number)
{
    if (2 * index->count >= index->capacity && !enlarge(index))
        return false;
    entry *place = place_of(index, key);
    index->count += !place->key;
    *place = (entry){key, number};
    return true;
}

void ty_index_free(ty_index *index)
{
    free(index->entries);
    *index = (ty_index){0};
}
