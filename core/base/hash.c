#include "base/hash.h"

#include "base/fork.h"

#include <stdlib.h>
#include <string.h>

typedef struct ty_table_entry {
    struct ty_table_entry *next;
    uint64_t hash;
    void *value;
    size_t length;
    char key[];
} entry;

uint64_t ty_hash(const void *bytes, size_t length, uint64_t seed)
{
    const char *next = bytes;
    uint64_t hash = seed ^ (length * TY_RANDOM_STEP);
    uint64_t word = 0;
    for (; length >= sizeof word; length -= sizeof word, next += sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = (hash ^ word) * UINT64_C(0xbf58476d1ce4e5b9);
        hash ^= hash >> 32;
    }
    for (word = 0; length > 0; length--)
        word = word << 8 | (uint8_t)*next++;
    return ty_mix(hash ^ word);
}

static entry *find(const ty_table *table, const void *key, size_t length, uint64_t hash)
{
    entry *at = table->bucket_count ? table->buckets[hash & (table->bucket_count - 1)] : NULL;
    while (at && (at->hash != hash || at->length != length || memcmp(at->key, key, length) != 0))
        at = at->next;
    return at;
}

static void link_entry(entry **buckets, size_t bucket_count, entry *item)
{
    item->next = buckets[item->hash & (bucket_count - 1)];
    buckets[item->hash & (bucket_count - 1)] = item;
}

static bool make_room(ty_table *table)
{
    if (table->count < table->bucket_count)
        return true;
    size_t bucket_count = table->bucket_count ? 4 * table->bucket_count : 64;
    entry **buckets = ty_calloc(bucket_count, sizeof(entry *));
    if (!buckets)
        return false;
    for (size_t i = 0; i < table->bucket_count; i++)
        for (entry *item = table->buckets[i], *next = NULL; item; item = next) {
            next = item->next;
            link_entry(buckets, bucket_count, item);
        }
    free(table->buckets);
    table->buckets = buckets;
    table->bucket_count = bucket_count;
    return true;
}

static void lock(ty_table *table)
{
    if (!atomic_load_explicit(&table->is_held_across_forks, memory_order_acquire)) {
        ty_hold_across_forks(&table->lock);
        table->is_held_across_forks = true;
    }
    pthread_mutex_lock(&table->lock);
}

void *ty_table_get(ty_table *table, const void *key, size_t length)
{
    uint64_t hash = ty_hash(key, length, 0);
    lock(table);
    entry *found = find(table, key, length, hash);
    pthread_mutex_unlock(&table->lock);
    return found ? found->value : NULL;
}

void *ty_table_put(ty_table *table, const void *key, size_t length, void *value)
{
    uint64_t hash = ty_hash(key, length, 0);
    lock(table);
    entry *item = find(table, key, length, hash);
    if (!item && make_room(table)) {
        item = ty_calloc(1, sizeof *item + length);
        if (item) {
            *item = (entry){.hash = hash, .value = value, .length = length};
            memcpy(item->key, key, length);
            link_entry(table->buckets, table->bucket_count, item);
            table->count++;
        }
    }
    pthread_mutex_unlock(&table->lock);
    return item ? item->value : NULL;
}
