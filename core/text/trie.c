#include "text/trie.h"

#include <stdlib.h>

enum { ENDED = 0, RANKS = 257, FEW_KEYS = 24 };

static int rank_at(const ty_trie_key *key, size_t depth)
{
    return depth < key->length ? (uint8_t)key->text[depth] + 1 : ENDED;
}

/* Stable, by one byte. Not inlined, to keep its counts out of the recursion's frames. */
__attribute__((noinline)) static void sort(ty_trie_key *keys, size_t count, size_t depth, ty_trie_key *spare)
{
    if (count <= FEW_KEYS) {
        for (size_t i = 1; i < count; i++) {
            ty_trie_key moved = keys[i];
            size_t place = i;
            for (; place > 0 && rank_at(&keys[place - 1], depth) > rank_at(&moved, depth); place--)
                keys[place] = keys[place - 1];
            keys[place] = moved;
        }
        return;
    }
    uint32_t places[RANKS + 1] = {0};
    for (size_t i = 0; i < count; i++)
        places[rank_at(&keys[i], depth) + 1]++;
    for (int i = 0; i < RANKS; i++)
        places[i + 1] += places[i];
    for (size_t i = 0; i < count; i++)
        spare[places[rank_at(&keys[i], depth)]++] = keys[i];
    memcpy(keys, spare, count * sizeof *keys);
}

static ty_status add_node(ty_trie *trie, int byte)
{
    return ty_buffer_add(trie, &(ty_trie_node){TY_NOT_FOUND, .byte = (uint8_t)byte}, sizeof(ty_trie_node));
}

/* The keys all start with the `depth` bytes that lead to the node. */
static ty_status fill(ty_trie *trie, size_t place, ty_trie_key *keys, size_t count, size_t depth,
                      ty_trie_key *spare)
{
    sort(keys, count, depth, spare);
    ty_trie_node node = ty_trie_root(trie)[place];
    for (; count && rank_at(keys, depth) == ENDED; keys++, count--)
        node.value = keys->value;
    size_t child = trie->length / sizeof node;
    node.first_child = (int32_t)child;
    for (size_t i = 0; i < count; i++)
        if (!i || rank_at(&keys[i], depth) != rank_at(&keys[i - 1], depth)) {
            TY_TRY(add_node(trie, rank_at(&keys[i], depth) - 1));
            node.child_count++;
        }
    ((ty_trie_node *)trie->data)[place] = node;
    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count && keys[end].text[depth] == keys[start].text[depth])
            end++;
        TY_TRY(fill(trie, child++, keys + start, end - start, depth + 1, spare));
    }
    return TY_OK;
}

ty_status ty_trie_build(ty_trie *trie, ty_trie_key *keys, size_t count)
{
    TY_TRY(add_node(trie, 0));
    ty_trie_key *spare = ty_calloc(count + 1, sizeof *spare);
    ty_status status = spare ? fill(trie, 0, keys, count, 0, spare) : TY_ERR_MEMORY;
    free(spare);
    return status;
}

int32_t ty_trie_longest(const ty_trie *trie, const ty_trie_node *node, ty_string text, size_t *length)
{
    int32_t found = TY_NOT_FOUND;
    for (size_t i = 0; node && i < text.length; i++) {
        node = ty_trie_child(trie, node, text.data[i]);
        if (node && node->value != TY_NOT_FOUND) {
            found = node->value;
            *length = i + 1;
        }
    }
    return found;
}
