/* A hash table from pairs of numbers to numbers, and a trie of byte strings in such a table. */
#ifndef TY_TEXT_TRIE_H
#define TY_TEXT_TRIE_H

#include "text/buffer.h"

enum { TY_NOT_FOUND = -1 };

typedef struct {
    int32_t left, right;
    int32_t value_after; /* the value plus one, so that zeroed slots are empty */
} ty_pair_slot;

/* Starts zeroed; free(slots) when done. */
typedef struct {
    ty_pair_slot *slots;
    size_t mask, count;
    uint64_t seed;
} ty_pair_table;

ty_status ty_pair_table_reserve(ty_pair_table *table, size_t count);
ty_status ty_pair_table_put(ty_pair_table *table, int32_t left, int32_t right, int32_t value);

static inline ty_pair_slot *ty_pair_table_slot(const ty_pair_table *table, int32_t left, int32_t right)
{
    for (size_t at = ty_mix(((uint64_t)left << 32 | (uint32_t)right) ^ table->seed);; at++) {
        ty_pair_slot *slot = &table->slots[at & table->mask];
        if (!slot->value_after || (slot->left == left && slot->right == right))
            return slot;
    }
}

static inline int32_t ty_pair_table_get(const ty_pair_table *table, int32_t left, int32_t right)
{
    return table->slots ? ty_pair_table_slot(table, left, right)->value_after - 1 : TY_NOT_FOUND;
}

/* Starts zeroed. The root is node 0. */
typedef struct {
    ty_pair_table children; /* by node and byte */
    ty_buffer values;       /* an int32_t for each node */
} ty_trie;

ty_status ty_trie_put(ty_trie *trie, ty_string key, int32_t value);
void ty_trie_free(ty_trie *trie);

static inline int32_t ty_trie_child(const ty_trie *trie, int32_t node, char byte)
{
    return ty_pair_table_get(&trie->children, node, (uint8_t)byte);
}

/* Of any node but the root. */
static inline int32_t ty_trie_value(const ty_trie *trie, int32_t node)
{
    return ((const int32_t *)trie->values.data)[node - 1];
}

/* The value of the longest key that goes on from `node` with a start of `text`, whose length it gives. */
int32_t ty_trie_longest(const ty_trie *trie, int32_t node, ty_string text, size_t *length);

#endif
