/* Byte strings with a number each, found by the starts of a text. */
#ifndef TY_TEXT_TRIE_H
#define TY_TEXT_TRIE_H

#include "text/buffer.h"

enum { TY_NOT_FOUND = -1 };

typedef struct {
    const char *text;
    uint32_t length;
    int32_t value;
} ty_trie_key;

typedef struct {
    int32_t value;
    int32_t first_child; /* they follow each other in the order of their bytes */
    uint16_t child_count;
    uint8_t byte;
} ty_trie_node;

/* Of ty_trie_node, with the root first. Starts zeroed; free(data) when done. */
typedef ty_buffer ty_trie;

/* Reorders the keys. Of equal ones the last counts. */
ty_status ty_trie_build(ty_trie *trie, ty_trie_key *keys, size_t count);

static inline const ty_trie_node *ty_trie_root(const ty_trie *trie)
{
    return (const ty_trie_node *)trie->data;
}

/* NULL if there is none. */
static inline const ty_trie_node *ty_trie_child(const ty_trie *trie, const ty_trie_node *node, char byte)
{
    const ty_trie_node *child = ty_trie_root(trie) + node->first_child;
    for (int count = node->child_count; count > 1; count -= count / 2)
        child += child[count / 2].byte <= (uint8_t)byte ? count / 2 : 0;
    return node->child_count && child->byte == (uint8_t)byte ? child : NULL;
}

/* The value of the longest key that goes on from `node` with a start of `text`, whose length it gives. */
int32_t ty_trie_longest(const ty_trie *trie, const ty_trie_node *node, ty_string text, size_t *length);

#endif
